"""The features of place columns: their values, and their crosses with a user's likes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dujour.ranking.attributes.encodings import LABEL_TYPES, QUANTITY_TYPES, ColumnEncoding, get_code_offsets

PRIOR_LIKE_COUNT = 1  # A user's lift is shrunk as if they had this many more likes with the value, all expected.


def _list_stored_features(encoding: ColumnEncoding) -> list[str]:
    """Return the features of a number, a timestamp or a boolean that depend on the place alone."""
    names = [encoding.name]
    if encoding.value_type in QUANTITY_TYPES:
        names.append(f"{encoding.name}.percentile")
    if encoding.has_missing_values:
        names.append(f"{encoding.name}.is_missing")
    return names


def _list_owned_features(encodings: Sequence[ColumnEncoding]) -> list[tuple[ColumnEncoding, str]]:
    """Return each feature's column and name, in the order of `PlaceColumns.compute_features`."""
    labelled = [encoding for encoding in encodings if encoding.value_type in LABEL_TYPES]
    numeric = [encoding for encoding in encodings if encoding.value_type not in LABEL_TYPES]
    quantities = [encoding for encoding in encodings if encoding.value_type in QUANTITY_TYPES]
    return [
        *((encoding, name) for encoding in numeric for name in _list_stored_features(encoding)),
        *((encoding, name) for encoding in labelled for name in encoding.one_hot_names),
        *((encoding, f"{encoding.name}.popularity") for encoding in labelled),
        *((encoding, f"{encoding.name}.user_log_lift") for encoding in encodings),
        *((encoding, f"{encoding.name}.user_difference") for encoding in quantities),
    ]


def list_place_feature_names(encodings: Sequence[ColumnEncoding]) -> list[str]:
    return [name for _, name in _list_owned_features(encodings)]


class PlaceColumns:
    """The columns `encodings` of the place features `places`, by row. The row -1 is a place with no known value.

    A request costs the same number of array operations for any number of columns.

    Attributes:
        codes: [places + 1, slots]: each place's codes, offset into one shared range. 0 is an empty slot.
        code_count: The size of that range.
    """

    def __init__(self, encodings: Sequence[ColumnEncoding], places: pa.Table) -> None:
        offsets = get_code_offsets(encodings)
        self.code_count = max(1, int(offsets[-1]))
        code_type = np.min_scalar_type(self.code_count)
        code_blocks = []
        for encoding, offset in zip(encodings, offsets, strict=False):
            codes = encoding.read_codes(places)
            code_blocks.append(np.where(codes > 0, codes + offset, 0).astype(code_type))
        self.codes = np.pad(np.hstack([np.empty((len(places), 0), code_type), *code_blocks]), ((0, 1), (0, 0)))
        slot_counts = np.array([block.shape[1] for block in code_blocks], np.int64)
        self._columns_by_slot = np.eye(len(encodings), dtype=np.float32).repeat(slot_counts, 0)

        visitors = np.append(places["visitors"].fill_null(0).to_numpy(), 0)
        visitors_by_code = np.zeros(self.code_count)
        for slot_codes in self.codes.T:
            visitors_by_code += np.bincount(slot_codes, visitors, self.code_count)
        visitors_by_code[0] = 0
        self._shares = (visitors_by_code / max(visitors.sum(), 1)).astype(np.float32)

        self._store_numbers(encodings, places)
        self._index_labels(encodings, offsets)
        is_readable = {encoding.name: encoding.is_readable(places) for encoding in encodings}
        self._unknown_features = np.flatnonzero(
            [not is_readable[encoding.name] for encoding, _ in _list_owned_features(encodings)]
        )

    def _store_numbers(self, encodings: Sequence[ColumnEncoding], places: pa.Table) -> None:
        numeric = [encoding for encoding in encodings if encoding.value_type not in LABEL_TYPES]
        starts = np.cumsum([0, *(len(_list_stored_features(encoding)) for encoding in numeric)])
        self._numbers = np.full((len(places) + 1, starts[-1]), np.nan, np.float32)
        percentile_indices = []
        for encoding, start in zip(numeric, starts, strict=False):
            numbers = encoding.read_numbers(places)
            columns = [numbers]
            if encoding.value_type in QUANTITY_TYPES:
                columns.append(encoding.compute_percentiles(numbers))
                percentile_indices.append(start + 1)
            if encoding.has_missing_values:
                columns.append(np.isnan(numbers))
            self._numbers[:-1, start : start + len(columns)] = np.column_stack(columns)
        self._percentile_indices = np.array(percentile_indices, np.int64)

    def _index_labels(self, encodings: Sequence[ColumnEncoding], offsets: np.ndarray) -> None:
        is_labelled = np.array([encoding.value_type in LABEL_TYPES for encoding in encodings], bool)
        self._labelled_columns_by_slot = self._columns_by_slot[:, is_labelled]
        one_hot_codes = [
            offset + code
            for encoding, offset in zip(encodings, offsets, strict=False)
            for code in range(1, encoding.one_hot_count + 1)
        ]
        self._one_hot_count = len(one_hot_codes)
        self._one_hot_indices = np.full(self.code_count, self._one_hot_count)  # The last index is discarded.
        self._one_hot_indices[one_hot_codes] = np.arange(self._one_hot_count)

    def compute_log_lifts(self, liked_rows: np.ndarray) -> np.ndarray:
        """Return [requests, code_count]: the log ratio of a user's likes with each code to those that are expected.

        `liked_rows` is [requests, length], padded with -1.
        """
        request_count = len(liked_rows)
        keys = self.codes.take(liked_rows, 0) + (np.arange(request_count) * self.code_count)[:, None, None]
        counts = np.bincount(keys.ravel(), None, request_count * self.code_count).reshape(request_count, -1)
        counts[:, 0] = 0
        expected_counts = (liked_rows >= 0).sum(1, np.float32, keepdims=True) * self._shares
        ratios = (counts.astype(np.float32) + PRIOR_LIKE_COUNT) / (expected_counts + PRIOR_LIKE_COUNT)
        return np.asarray(np.log(ratios))

    def _compute_mean_percentiles(self, liked_rows: np.ndarray) -> np.ndarray:
        """Return [requests, numbers and timestamps]: the mean over a user's likes, or NaN."""
        percentiles = self._numbers.take(liked_rows, 0).take(self._percentile_indices, 2)
        is_known = ~np.isnan(percentiles)
        known_counts = is_known.sum(1, np.float32)
        return np.asarray(np.where(is_known, percentiles, 0).sum(1) / np.where(known_counts, known_counts, np.nan))

    def compute_features(self, liked_rows: np.ndarray, request_indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return [len(rows), features]. `request_indices` has the index in `liked_rows` for each of `rows`."""
        codes = self.codes.take(rows, 0).astype(np.intp)
        numbers = self._numbers.take(rows, 0)
        one_hot = np.zeros((len(rows), self._one_hot_count + 1), np.float32)
        one_hot[np.arange(len(rows))[:, None], self._one_hot_indices.take(codes)] = 1
        log_lifts = self.compute_log_lifts(liked_rows).take(codes + (request_indices * self.code_count)[:, None])
        mean_percentiles = self._compute_mean_percentiles(liked_rows).take(request_indices, 0)
        blocks = [
            numbers,
            one_hot[:, :-1],
            self._shares.take(codes) @ self._labelled_columns_by_slot,
            log_lifts @ self._columns_by_slot,
            numbers.take(self._percentile_indices, 1) - mean_percentiles,
        ]
        features = np.concatenate(blocks, 1)
        features[:, self._unknown_features] = np.nan
        return features
