"""The preferences of segments. A segment is the users with one value of an attribute, or the requests with one context.

Its lift for a place is the ratio of its events there to those that the other segments of its column predict.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from dujour.ranking.attributes.encodings import ColumnEncoding, get_code_offsets
from dujour.ranking.attributes.place_columns import PlaceColumns

PRIOR_EVENT_COUNT = 3  # A lift is shrunk as if the segment had this many more events there, all of them expected.


def list_segment_feature_names(encodings: Sequence[ColumnEncoding]) -> list[str]:
    return [f"{encoding.name}.{kind}_log_lift" for kind in ("place", "attribute") for encoding in encodings]


def count_segment_events(
    encoding: ColumnEncoding, codes: np.ndarray, model_rows: np.ndarray, place_count: int
) -> sp.csr_array:
    """Return [encoding.code_count, place_count]: the events by code and model row. Row 0 sums the others.

    `codes` and `model_rows` have one entry per event. An event with the code 0 or the row -1 is ignored.
    """
    is_known = (codes > 0) & (model_rows >= 0)
    coordinates = (np.append(codes[is_known], 0 * codes[is_known]), np.tile(model_rows[is_known], 2))
    return sp.csr_array((np.ones(len(coordinates[0]), np.float32), coordinates), (encoding.code_count, place_count))


def _compute_log_lifts(counts: np.ndarray, expected_counts: np.ndarray) -> np.ndarray:
    return np.asarray(np.log((counts + PRIOR_EVENT_COUNT) / (expected_counts + PRIOR_EVENT_COUNT)))


class SegmentLifts:
    """The log lifts of the segments of `encodings`, for places and for the values of place columns.

    Args:
        encodings: The user and context columns that define segments.
        counts: The results of `count_segment_events` for `encodings`, stacked.
        place_columns: The place columns, by catalog row.
        place_rows: The catalog row of each model row, or -1.

    Attributes:
        offsets: The first segment of each column. A code plus its column's offset is a segment.
        log_lifts_by_code: [segments, place_columns.code_count].
    """

    def __init__(
        self,
        encodings: Sequence[ColumnEncoding],
        counts: sp.csr_array,
        place_columns: PlaceColumns,
        place_rows: np.ndarray,
    ) -> None:
        self._place_columns = place_columns
        boundaries = get_code_offsets(encodings)
        self.offsets = boundaries[:-1]
        total_segments = self.offsets.repeat(np.diff(boundaries))
        event_counts = counts.sum(1)
        self._segment_shares = (event_counts / np.maximum(event_counts[total_segments], 1)).astype(np.float32)

        entries = counts.tocoo()
        rows = place_rows[entries.col]
        is_listed = rows >= 0
        self._counts_by_place = sp.csr_array(
            (entries.data[is_listed], (rows[is_listed], entries.row[is_listed])),
            (len(place_columns.codes), counts.shape[0]),
        )

        shape = (counts.shape[0], place_columns.code_count)
        counts_by_code = np.zeros(shape, np.float32)
        for slot_codes in place_columns.codes.T:
            indices = entries.row * np.int64(shape[1]) + slot_codes[rows]
            np.add.at(counts_by_code.ravel(), indices, entries.data)
        counts_by_code[:, 0] = 0
        expected_counts = counts_by_code[total_segments] * self._segment_shares[:, None]
        self.log_lifts_by_code = _compute_log_lifts(counts_by_code, expected_counts)

    def compute_features(self, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return [len(rows), features], from `codes` [len(rows), columns]. The code 0 gives unknown features."""
        if not codes.size:
            return np.empty((len(rows), 2 * len(self.offsets)), np.float32)
        segments = codes + self.offsets
        columns = np.concatenate([segments - codes, segments], 1)
        counts = self._counts_by_place[rows.repeat(columns.shape[1]), columns.ravel()].reshape(columns.shape)
        expected_counts = counts[:, : len(self.offsets)] * self._segment_shares.take(segments)
        place_lifts = _compute_log_lifts(counts[:, len(self.offsets) :], expected_counts)
        place_codes = self._place_columns.codes.take(rows, 0)[:, None]
        indices = segments[:, :, None] * self._place_columns.code_count + place_codes
        features = np.concatenate([place_lifts, self.log_lifts_by_code.take(indices).sum(2)], 1)
        features[np.tile(codes == 0, 2)] = np.nan
        return features
