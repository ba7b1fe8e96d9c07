"""Fits the vocabularies and quantiles of attributes, request context and SQL features to a snapshot."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.columns import AttributeType
from dujour.core.sql_features import FeatureEntity, SqlFeature, SqlFeatureType, is_sql_column
from dujour.ranking.attributes.encodings import LABEL_TYPES, ColumnEncoding, split_labels
from dujour.snapshot.layout import PLACES_FILE, USERS_FILE

QUANTILE_COUNT = 65
BUCKET_COUNT = 8
MAX_DISCRETE_VALUES = 12  # A number with at most this many distinct values has a bucket for each.
MIN_USERS_PER_LABEL = 5  # A rarer label of a user or an event could identify someone, so no release stores it.

_TYPES_BY_SQL_TYPE = {
    SqlFeatureType.INTEGER: AttributeType.NUMBER,
    SqlFeatureType.FLOAT: AttributeType.NUMBER,
    SqlFeatureType.BOOLEAN: AttributeType.BOOLEAN,
    SqlFeatureType.STRING: AttributeType.CATEGORY,
}

ColumnTypes = Mapping[str, AttributeType]


class _LabelLimits(NamedTuple):
    """The numbers of labels in a vocabulary and of one-hot features. Over 8 columns of labels share 8 times these."""

    vocabulary_size: int
    one_hot_count: int

    def divide_among(self, column_count: int) -> "_LabelLimits":
        return _LabelLimits(*(max(2, limit * 8 // max(8, column_count)) for limit in self))


_PLACE_LIMITS = _LabelLimits(1024, 8)
_REQUEST_LIMITS = _LabelLimits(128, 16)


def get_sql_types(features: list[SqlFeature], entity: FeatureEntity) -> dict[str, AttributeType]:
    """Return the attribute type that each of `features` with `entity` is read as, by column."""
    return {feature.name: _TYPES_BY_SQL_TYPE[feature.value_type] for feature in features if feature.entity is entity}


def _list_labels(table: pa.Table, encoding: ColumnEncoding) -> list[str]:
    """Return the labels in descending order of their rows, or of their distinct users if `table` has `user_id`."""
    label_lists = split_labels(table[encoding.column], encoding.value_type)
    row_indices = pc.list_parent_indices(label_lists)
    has_users = "user_id" in table.column_names
    owners = table["user_id"].take(row_indices) if has_users else row_indices
    entries = pa.table({"label": pc.list_flatten(label_lists), "owner": owners}).drop_null()
    counts = entries.group_by("label").aggregate([("owner", "count_distinct")])
    counts = counts.filter(pc.field("owner_count_distinct") >= (MIN_USERS_PER_LABEL if has_users else 1))
    return list(counts.sort_by([("owner_count_distinct", "descending"), ("label", "ascending")])["label"].to_pylist())


def _fit_encoding(table: pa.Table, encoding: ColumnEncoding, limits: _LabelLimits) -> ColumnEncoding | None:
    """Return `encoding` with the statistics of its column in `table`, or None if that has no usable value."""
    if not encoding.is_readable(table):
        return None
    if encoding.value_type in LABEL_TYPES:
        labels = _list_labels(table, encoding)[: limits.vocabulary_size]
        return encoding.replace(labels=labels, one_hot_count=min(len(labels), limits.one_hot_count)) if labels else None
    numbers = encoding.read_numbers(table)
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return None
    boundaries = np.unique(numbers)[:-1]
    if len(boundaries) >= MAX_DISCRETE_VALUES:
        boundaries = np.unique(np.quantile(numbers, np.arange(1, BUCKET_COUNT) / BUCKET_COUNT))
    return encoding.replace(
        boundaries=boundaries.tolist(),
        quantiles=np.quantile(numbers, np.linspace(0, 1, QUANTILE_COUNT)).tolist(),
        has_missing_values=len(numbers) < len(table),
    )


def fit_encodings(table: pa.Table, table_name: str, types: ColumnTypes) -> list[ColumnEncoding]:
    """Return an encoding for each column in `types` that is not text, and has a usable value in `table`.

    Args:
        table: The columns. Unless it describes places, it also has `user_id`.
        table_name: `places`, `users` or `context`, with which the names of an attribute's features begin.
        types: The type of each column.
    """
    limits = _PLACE_LIMITS if table_name == "places" else _REQUEST_LIMITS
    limits = limits.divide_among(sum(value_type in LABEL_TYPES for value_type in types.values()))
    encodings = []
    for column, value_type in types.items():
        if value_type is not AttributeType.TEXT:
            name = column if is_sql_column(column) else f"{table_name}:{column}"
            encodings.append(
                _fit_encoding(table, ColumnEncoding(column=column, name=name, value_type=value_type), limits)
            )
    return [encoding for encoding in encodings if encoding]


def read_columns(path: Path, names: list[str]) -> pa.Table:
    """Return those of the columns `names` that the Parquet file `path` has."""
    with pq.ParquetFile(path) as file:
        return file.read([name for name in dict.fromkeys(names) if name in file.schema_arrow.names])


def fit_place_encodings(snapshot: Path, types: ColumnTypes) -> list[ColumnEncoding]:
    return fit_encodings(read_columns(snapshot / PLACES_FILE, list(types)), "places", types)


def fit_user_encodings(snapshot: Path, types: ColumnTypes) -> list[ColumnEncoding]:
    return fit_encodings(read_columns(snapshot / USERS_FILE, ["user_id", *types]), "users", types)


def fit_pair_encodings(snapshot: Path, features: list[SqlFeature]) -> dict[str, list[ColumnEncoding]]:
    """Return the value of `AttributeEncodings.pairs` for those of `features` that describe a user and a place."""
    types = get_sql_types(features, FeatureEntity.USER_PLACE)
    encodings: dict[str, list[ColumnEncoding]] = {}
    for feature in features:
        if feature.name in types:
            users = read_columns(snapshot / USERS_FILE, ["user_id", feature.name])
            user_ids = users["user_id"].take(pc.list_parent_indices(users[feature.name].combine_chunks()))
            pairs = pa.table({"user_id": user_ids, feature.name: pc.list_flatten(users[feature.name])})
            view_encodings = encodings.setdefault(feature.place_ids_column, [])
            view_encodings += fit_encodings(pairs, "users", {feature.name: types[feature.name]})
    return encodings
