"""Computes the features of attributes, request context and SQL feature views, for training and for serving alike."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from dujour.core.columns import AttributeType
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.ranking.attributes.encodings import AttributeEncodings, ColumnEncoding
from dujour.ranking.attributes.place_columns import PlaceColumns, list_place_feature_names
from dujour.ranking.attributes.segments import SegmentLifts, list_segment_feature_names
from dujour.storage.atomic_files import read_record, write_record

ENCODINGS_FILE = "attribute_encodings.json"
SEGMENT_COUNTS_FILE = "segment_counts.npz"
LOG_LIFT_SUFFIXES = (".user_log_lift", ".place_log_lift", ".attribute_log_lift")
MAX_COLD_START_VISITORS = 2
MAX_COLD_START_PLACES = 1000


def _list_value_features(encodings: Sequence[ColumnEncoding]) -> list[str]:
    return [name for encoding in encodings for name in encoding.value_feature_names]


def _encode_rows(
    encodings: Sequence[ColumnEncoding], rows: Sequence[Mapping[str, Any]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value features and the codes of each of `rows`. An object that is repeated is encoded once."""
    if not encodings:
        return np.empty((len(rows), 0), np.float32), np.empty((len(rows), 0), np.int64)
    index_by_id = {}
    features: list[list[float]] = []
    codes = []
    for row_id, row in dict(zip(map(id, rows), rows, strict=True)).items():
        index_by_id[row_id] = len(features)
        encoded_values = [encoding.encode_value(row.get(encoding.column)) for encoding in encodings]
        features.append([value for values, _ in encoded_values for value in values])
        codes.append([code for _, code in encoded_values])
    indices = list(map(index_by_id.__getitem__, map(id, rows)))
    return np.array(features, np.float32).take(indices, 0), np.array(codes, np.int64).take(indices, 0)


def list_attribute_feature_names(encodings: AttributeEncodings) -> list[str]:
    """Return the names of the columns of `AttributeFeatures.compute_features`."""
    names = [
        *list_place_feature_names(encodings.places),
        *_list_value_features([*encodings.users, *encodings.context]),
        *list_segment_feature_names(encodings.segment_columns),
    ]
    for place_ids_column, view_encodings in encodings.pairs.items():
        names += [f"{place_ids_column}.is_present", *_list_value_features(view_encodings)]
    return names


class AttributeArtifacts(NamedTuple):
    """What a release stores for these features."""

    encodings: AttributeEncodings
    segment_counts: sp.csr_array  # see `SegmentLifts`

    def write_files(self, model_directory: Path) -> None:
        write_record(model_directory / ENCODINGS_FILE, self.encodings)
        sp.save_npz(model_directory / SEGMENT_COUNTS_FILE, self.segment_counts)

    @classmethod
    def from_directory(cls, model_directory: Path) -> "AttributeArtifacts | None":
        """Return the artifacts of a model, or None if it reads no attribute."""
        if not (model_directory / ENCODINGS_FILE).exists():
            return None
        encodings = read_record(model_directory / ENCODINGS_FILE, AttributeEncodings)
        return cls(encodings, sp.load_npz(model_directory / SEGMENT_COUNTS_FILE))


class AttributeRequests(NamedTuple):
    """A batch of requests. Each field has one entry per request."""

    liked_rows: np.ndarray  # [requests, length], oldest first, and left-padded with -1
    times: np.ndarray  # epoch seconds
    users: Sequence[Mapping[str, Any]]  # the user's attributes and SQL features, by column
    contexts: Sequence[Mapping[str, Any]]


class AttributeFeatures:
    """A release's `artifacts`, joined to the place features `places`.

    Args:
        artifacts: The release's encodings and counts.
        places: The place features, whose rows are the candidates' rows.
        row_by_id: The row of each place id.
        place_rows: The row of each of the release's places, or -1.
        is_eligible: Whether each row may be recommended.
    """

    def __init__(
        self,
        artifacts: AttributeArtifacts,
        places: pa.Table,
        row_by_id: Mapping[str, int],
        place_rows: np.ndarray,
        is_eligible: np.ndarray,
    ) -> None:
        encodings = artifacts.encodings
        self.encodings = encodings
        self.names = list_attribute_feature_names(encodings)
        self._row_by_id = row_by_id
        self.place_columns = PlaceColumns(encodings.places, places)
        self._segments = SegmentLifts(
            encodings.segment_columns, artifacts.segment_counts, self.place_columns, place_rows
        )
        request_encodings = [*encodings.users, *encodings.context]
        self._segment_indices = np.flatnonzero([encoding.defines_segments for encoding in request_encodings])
        timestamp_names = {
            encoding.name
            for encoding in (*encodings.places, *request_encodings)
            if encoding.value_type is AttributeType.TIMESTAMP
        }
        self._timestamp_indices = np.flatnonzero([name in timestamp_names for name in self.names])
        self._cold_start_rows = _select_cold_start_rows(places, is_eligible)
        self._cold_start_codes = np.ascontiguousarray(self.place_columns.codes[self._cold_start_rows].T, np.intp)

    def _encode_requests(self, requests: AttributeRequests) -> tuple[np.ndarray, np.ndarray]:
        """Return each request's features of the user and context columns, and its codes of the segment columns."""
        user_features, user_codes = _encode_rows(self.encodings.users, requests.users)
        context_features, context_codes = _encode_rows(self.encodings.context, requests.contexts)
        codes = np.concatenate([user_codes, context_codes], 1).take(self._segment_indices, 1)
        return np.concatenate([user_features, context_features], 1), codes

    def _compute_pair_features(
        self, place_ids_column: str, users: Sequence[Mapping[str, Any]], request_indices: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return whether one user-place view has a row for each of `rows`, followed by its columns' features."""
        encodings = self.encodings.pairs[place_ids_column]
        features = np.full((len(rows), 1 + len(_list_value_features(encodings))), math.nan, np.float32)
        features[:, 0] = 0
        previous_request_index = -1
        entry_by_row: dict[int | None, int] = {}
        for index, (request_index, row) in enumerate(zip(request_indices.tolist(), rows.tolist(), strict=True)):
            if request_index != previous_request_index:
                previous_request_index = request_index
                place_ids = users[request_index].get(place_ids_column) or ()
                entry_by_row = dict(zip(map(self._row_by_id.get, place_ids), range(len(place_ids)), strict=True))
            if row in entry_by_row:
                row_features = [1.0]
                for encoding in encodings:
                    values = users[request_index].get(encoding.column)
                    row_features += encoding.encode_value(values[entry_by_row[row]] if values else None)[0]
                features[index] = row_features
        return features

    def _truncate_likes(self, liked_rows: np.ndarray) -> np.ndarray:
        return liked_rows[:, max(0, liked_rows.shape[1] - self.encodings.history_length) :]

    def compute_features(
        self, requests: AttributeRequests, request_indices: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return the float32 array [len(rows), len(names)]. A timestamp's feature is its age in days.

        Args:
            requests: The requests.
            request_indices: For each of `rows`, the index of its request, in ascending order.
            rows: The candidates of all the requests.
        """
        blocks = [np.empty((len(rows), 0), np.float32)]
        if self.encodings.places:
            liked_rows = self._truncate_likes(requests.liked_rows)
            blocks.append(self.place_columns.compute_features(liked_rows, request_indices, rows))
        if self.encodings.users or self.encodings.context:
            request_features, codes = self._encode_requests(requests)
            blocks.append(request_features.take(request_indices, 0))
            blocks.append(self._segments.compute_features(codes.take(request_indices, 0), rows))
        for place_ids_column in self.encodings.pairs:
            blocks.append(self._compute_pair_features(place_ids_column, requests.users, request_indices, rows))
        features = np.concatenate(blocks, 1)
        if len(self._timestamp_indices):
            request_days = requests.times[request_indices, None] / SECONDS_PER_DAY
            features[:, self._timestamp_indices] = request_days - features[:, self._timestamp_indices]
        return features

    def find_cold_start_rows(self, request: AttributeRequests) -> np.ndarray:
        """Return the places with few or no visitors whose values have a positive lift for one request, best first."""
        [log_lifts] = self.place_columns.compute_log_lifts(self._truncate_likes(request.liked_rows))
        if len(self._segment_indices):
            _, [codes] = self._encode_requests(request)
            log_lifts += self._segments.log_lifts_by_code[codes + self._segments.offsets].sum(0)
        scores = log_lifts.take(self._cold_start_codes).sum(0)
        return np.asarray(self._cold_start_rows[(-scores).argsort()[: np.count_nonzero(scores > 0)]])


def _select_cold_start_rows(places: pa.Table, is_eligible: np.ndarray) -> np.ndarray:
    """Return a sample of the eligible places with few visitors. It changes as the log grows."""
    visitors = places["visitors"].fill_null(0).to_numpy()
    rows = np.flatnonzero(is_eligible & (visitors <= MAX_COLD_START_VISITORS))
    return np.asarray(np.random.default_rng(visitors.sum()).permutation(rows)[:MAX_COLD_START_PLACES])
