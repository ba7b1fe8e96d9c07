"""The vocabularies and quantiles with which a release reads attributes, request context and SQL features.

They are stored in the release, so its inputs do not change with the settings. A value that is absent, or that does not
have the encoding's type, is unknown.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.base_model import FrozenModel
from dujour.core.columns import AttributeType
from dujour.core.sql_features import is_sql_column
from dujour.core.time_units import SECONDS_PER_DAY

MAX_LABELS_PER_VALUE = 4  # the number of labels that are read from a value of type `categories`
LABEL_TYPES = (AttributeType.CATEGORY, AttributeType.CATEGORIES)
QUANTITY_TYPES = (AttributeType.NUMBER, AttributeType.TIMESTAMP)

_ARROW_TYPE_TESTS = {
    AttributeType.NUMBER: lambda data_type: pa.types.is_integer(data_type) or pa.types.is_floating(data_type),
    AttributeType.BOOLEAN: pa.types.is_boolean,
    AttributeType.TIMESTAMP: pa.types.is_timestamp,
    AttributeType.CATEGORY: pa.types.is_string,
    AttributeType.CATEGORIES: pa.types.is_string,
}


def read_numbers(values: pa.ChunkedArray) -> np.ndarray:
    """Return numbers, booleans or timestamps as float64, with NaN for null. A timestamp becomes epoch days."""
    if pa.types.is_timestamp(values.type):
        return read_numbers(values.cast(pa.timestamp("us", "UTC")).cast(pa.int64())) / (1e6 * SECONDS_PER_DAY)
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(), np.float64)


def split_labels(values: pa.ChunkedArray, value_type: AttributeType) -> pa.ListArray:
    """Return the list of labels in each of the strings `values`, or null."""
    strings = values.combine_chunks()
    if value_type is AttributeType.CATEGORIES:
        return pc.list_slice(pc.split_pattern(strings, "|"), 0, MAX_LABELS_PER_VALUE)
    return pa.ListArray.from_arrays(np.arange(len(strings) + 1, dtype=np.int32), strings)


class ColumnEncoding(FrozenModel):
    """Maps one column's values to features, and to codes: a bucket or a label's index, from 1. 0 is unknown."""

    column: str  # the name in its table
    name: str  # `places:COLUMN`, `users:COLUMN`, `context:COLUMN` or `VIEW:COLUMN`, with which its features begin
    value_type: AttributeType
    labels: list[str] = []  # in descending order of frequency
    one_hot_count: int = 0  # the number of first labels that have a feature each
    boundaries: list[float] = []  # the inclusive upper bound of each bucket but the last
    quantiles: list[float] = []  # at equally spaced probabilities
    has_missing_values: bool = False

    @property
    def code_count(self) -> int:
        """The number of codes, including 0."""
        return len(self.labels) + 1 if self.value_type in LABEL_TYPES else len(self.boundaries) + 2

    @property
    def one_hot_names(self) -> list[str]:
        return [f"{self.name}={label}" for label in self.labels[: self.one_hot_count]]

    @cached_property
    def value_feature_names(self) -> list[str]:
        """The features that `encode_value` returns."""
        if self.value_type in LABEL_TYPES:
            return self.one_hot_names
        return [self.name, f"{self.name}.percentile"] if self.value_type is AttributeType.NUMBER else [self.name]

    @cached_property
    def _code_by_label(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels, 1)}

    def is_readable(self, table: pa.Table) -> bool:
        """Return whether `table` has this column, with this type."""
        return self.column in table.column_names and _ARROW_TYPE_TESTS[self.value_type](table[self.column].type)

    def read_numbers(self, table: pa.Table) -> np.ndarray:
        return read_numbers(table[self.column]) if self.is_readable(table) else np.full(len(table), np.nan)

    def compute_percentiles(self, numbers: np.ndarray) -> np.ndarray:
        """Return the mid-rank of each of `numbers` among the quantiles, from 0 to 100, or NaN."""
        rank_sums = np.searchsorted(self.quantiles, numbers, "left") + np.searchsorted(self.quantiles, numbers, "right")
        return np.where(np.isnan(numbers), np.nan, rank_sums * 50 / len(self.quantiles))

    def read_codes(self, table: pa.Table) -> np.ndarray:
        """Return [len(table), slots], padded with 0. Only the type `categories` can have more than one slot."""
        if not self.is_readable(table):
            return np.zeros((len(table), 1), np.int32)
        if self.value_type not in LABEL_TYPES:
            numbers = self.read_numbers(table)
            return np.where(np.isnan(numbers), 0, np.searchsorted(self.boundaries, numbers) + 1)[:, None].astype("i4")
        label_lists = split_labels(table[self.column], self.value_type)
        lengths = pc.list_value_length(label_lists).fill_null(0).to_numpy()
        codes = np.zeros((len(table), max(1, lengths.max(initial=0))), np.int32)
        indices = pc.index_in(pc.list_flatten(label_lists), pa.array(self.labels, pa.string()))
        codes[np.arange(codes.shape[1]) < lengths[:, None]] = indices.fill_null(-1).to_numpy() + 1
        return codes

    def _convert_to_number(self, value: object) -> float | None:
        if self.value_type is AttributeType.TIMESTAMP:
            if type(value) is int:  # The online store has epoch seconds.
                return value / SECONDS_PER_DAY
            if isinstance(value, str):
                with suppress(ValueError):
                    value = datetime.fromisoformat(value)
            return value.timestamp() / SECONDS_PER_DAY if isinstance(value, datetime) else None
        if isinstance(value, int | float) and isinstance(value, bool) == (self.value_type is AttributeType.BOOLEAN):
            return float(value)
        return None

    def encode_value(self, value: object) -> tuple[list[float], int]:
        """Return the values of `value_feature_names` for one Python `value`, and its first code."""
        if self.value_type in LABEL_TYPES:
            if not isinstance(value, str):
                return [math.nan] * self.one_hot_count, 0
            labels = value.split("|") if self.value_type is AttributeType.CATEGORIES else [value]
            codes = [self._code_by_label.get(label, 0) for label in labels[:MAX_LABELS_PER_VALUE]]
            one_hot = [0.0] * self.one_hot_count
            for code in codes:
                if 0 < code <= self.one_hot_count:
                    one_hot[code - 1] = 1.0
            return one_hot, codes[0]
        number = self._convert_to_number(value)
        if number is None:
            return [math.nan] * len(self.value_feature_names), 0
        features = [number]
        if self.value_type is AttributeType.NUMBER:
            rank_sum = bisect_left(self.quantiles, number) + bisect_right(self.quantiles, number)
            features.append(rank_sum * 50 / len(self.quantiles))
        return features, bisect_left(self.boundaries, number) + 1

    @property
    def defines_segments(self) -> bool:
        """Whether, as a user or context column, it divides requests into segments whose preferences are counted.

        The buckets of a timestamp or of a numeric SQL feature drift from day to day.
        """
        if self.value_type is AttributeType.NUMBER:
            return not is_sql_column(self.column)
        return self.value_type is not AttributeType.TIMESTAMP


def get_code_offsets(encodings: Sequence[ColumnEncoding]) -> np.ndarray:
    """Return where each encoding's codes start in one shared range, followed by the size of that range."""
    return np.cumsum([0, *(encoding.code_count for encoding in encodings)])


class AttributeEncodings(FrozenModel):
    """Every column that a release reads, by what it describes."""

    places: list[ColumnEncoding] = []
    users: list[ColumnEncoding] = []
    context: list[ColumnEncoding] = []
    pairs: dict[str, list[ColumnEncoding]] = {}  # each user-place view's columns, by its column `VIEW:place_id`
    history_length: int  # the number of a user's latest likes that place columns are crossed with

    @property
    def segment_columns(self) -> list[ColumnEncoding]:
        return [encoding for encoding in (*self.users, *self.context) if encoding.defines_segments]

    @property
    def user_column_names(self) -> list[str]:
        """The columns to read from the users' feature table."""
        pair_encodings = (encoding for encodings in self.pairs.values() for encoding in encodings)
        return [*self.pairs, *(encoding.column for encoding in (*self.users, *pair_encodings))]
