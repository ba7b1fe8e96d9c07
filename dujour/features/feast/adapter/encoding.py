"""Converts entity ids and feature values to and from the bytes that Feast's online stores hold."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from feast.infra.key_encoding_utils import serialize_entity_key
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import NULL_TIMESTAMP_INT_VALUE

from dujour.core.sql_features import is_sql_column
from dujour.features.delta_files import OfflineDay
from dujour.features.feast.adapter.base import BATCH_SIZE, EncodedBatch

KEY_SERIALIZATION_VERSION = 3
_TIMESTAMP_FIELD = "unix_timestamp_val"  # In whole epoch seconds.
_VALUE_FIELDS = {
    pa.string(): "string",
    pa.int32(): "int32",
    pa.int64(): "int64",
    pa.float64(): "double",
    pa.float32(): "float",
    pa.bool_(): "bool",
}


def encode_entity_key(ids: Mapping[str, str]) -> bytes:
    """Return the key of the row that has `ids`, which are by join key."""
    entity_values = [Value(string_val=entity_id) for entity_id in ids.values()]
    entity_key = EntityKey(join_keys=list(ids), entity_values=entity_values)
    return serialize_entity_key(entity_key, KEY_SERIALIZATION_VERSION)


def _encode_column(column: pa.Array) -> list[bytes]:
    """Return a serialized Feast `Value` for each row of `column`. Each distinct scalar is serialized once."""
    if pa.types.is_list(column.type):
        field = f"{_VALUE_FIELDS[column.type.value_type]}_list_val"
        list_values: list[Any] = [None if items is None else {"val": items} for items in column.to_pylist()]
        return [Value(**{field: list_value}).SerializeToString() for list_value in list_values]
    if pa.types.is_timestamp(column.type):
        field = _TIMESTAMP_FIELD
        column = pc.floor_temporal(column.cast(pa.timestamp("us")), unit="second").cast("timestamp[s]").cast("int64")
    else:
        field = f"{_VALUE_FIELDS[column.type]}_val"
    encoded_column = column.dictionary_encode(null_encoding="encode")
    distinct_values = [Value(**{field: value}).SerializeToString() for value in encoded_column.dictionary.to_pylist()]
    return [distinct_values[index] for index in encoded_column.indices.to_numpy().tolist()]


def _encode_pair_column(column: pa.Array) -> list[bytes]:
    """Return a `Value` with the JSON of each list in `column`, because Feast's typed lists cannot hold a null."""
    texts: Iterator[Any] = (
        None if items is None else json.dumps(items, separators=(",", ":")) for items in column.to_pylist()
    )
    return [Value(json_val=text).SerializeToString() for text in texts]


def encode_offline_day(view: str, offline_day: OfflineDay) -> Iterator[EncodedBatch]:
    """Yield the rows of `offline_day`, a day of `view`.

    The columns of SQL views in `users` are stored too, although Feast does not declare them, so that a request needs
    one look-up. Those in `places` are not: a server reads them from the offline store.
    """
    key_columns = offline_day.key_columns
    encoders = {
        field.name: _encode_pair_column
        if is_sql_column(field.name) and pa.types.is_list(field.type)
        else _encode_column
        for field in offline_day.schema
        if field.name not in key_columns and not (view == "places" and is_sql_column(field.name))
    }
    for rows in offline_day.iter_batches([*key_columns, *encoders], BATCH_SIZE, use_threads=False):
        entity_keys = [encode_entity_key(ids) for ids in rows.select(key_columns).to_pylist()]
        yield EncodedBatch(entity_keys, {name: encode(rows[name]) for name, encode in encoders.items()})


def decode_row(row: Mapping[str, bytes]) -> dict[str, Any]:
    """Convert the serialized Feast values in `row` to Python values, omitting nulls."""
    decoded_row = {}
    for name, serialized_value in row.items():
        value = Value.FromString(serialized_value)
        field = value.WhichOneof("val")
        if field is None:
            continue
        content = getattr(value, field)
        if field.endswith("_list_val"):
            content = content.val[:]
        elif field == "json_val":
            content = json.loads(content)
        elif field == _TIMESTAMP_FIELD:
            if content == NULL_TIMESTAMP_INT_VALUE:  # Feast's SDK writes a null timestamp as this value.
                continue
            content = datetime.fromtimestamp(content, UTC)
        decoded_row[name] = content
    return decoded_row
