"""Feast's Redis format: a hash for each entity, with a field for each feature and a timestamp field for each view.

dujour adds these keys for each view:

- `members`, the set of all its hashes, so that removed entities are found even after a crash;
- `loaded`, the set of the hashes that the current load has written;
- `fields`, the set of its hash fields, so that the values of a removed feature are deleted;
- `incomplete`, which exists until the first load has finished.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache

from google.protobuf.timestamp_pb2 import Timestamp

from dujour.core.redis_connection import connect_redis
from dujour.features.feast.adapter.base import BATCH_SIZE, EncodedBatch
from dujour.features.offline_store import PROJECT

_HASH_KEY_SUFFIX = PROJECT.encode()


def _get_view_key(view: str, name: str) -> str:
    return f"{PROJECT}:{view}:{name}"


def _get_timestamp_field(view: str) -> bytes:
    return f"_ts:{view}".encode()


@cache
def _get_feature_field(view: str, feature: str) -> bytes:
    from feast.infra.online_stores.helpers import _mmh3

    return bytes(_mmh3(f"{view}:{feature}"))


class RedisOnlineStore:
    """An `OnlineStore` in the Redis server of `connection_string`."""

    def __init__(self, connection_string: str, timeout_seconds: float) -> None:
        self._client = connect_redis(connection_string, timeout_seconds, decode_responses=False)

    def read_rows(self, view: str, entity_keys: Sequence[bytes], features: Sequence[str]) -> list[dict[str, bytes]]:
        fields = [_get_feature_field(view, feature) for feature in features]
        with self._client.pipeline(transaction=False) as pipeline:
            for entity_key in entity_keys:
                pipeline.hmget(entity_key + _HASH_KEY_SUFFIX, fields)
            rows = pipeline.execute()
        return [{name: value for name, value in zip(features, row, strict=True) if value is not None} for row in rows]

    def read_timestamp(self, view: str) -> int:
        hash_key = self._client.srandmember(_get_view_key(view, "members"))
        if hash_key is None or self._client.exists(_get_view_key(view, "incomplete")):
            return 0
        return Timestamp.FromString(self._client.hget(hash_key, _get_timestamp_field(view)) or b"").seconds

    def replace_view(self, view: str, batches: Iterable[EncodedBatch], timestamp: int) -> None:
        """Replace the rows of `view`, atomically for each entity."""
        members_key = _get_view_key(view, "members")
        loaded_key = _get_view_key(view, "loaded")
        incomplete_key = _get_view_key(view, "incomplete")
        if not self._client.exists(members_key):
            self._client.set(incomplete_key, 1)
        serialized_timestamp = Timestamp(seconds=timestamp).SerializeToString()
        fields_key = _get_view_key(view, "fields")
        stored_fields = self._client.smembers(fields_key)
        fields = [_get_timestamp_field(view)]
        self._client.delete(loaded_key)
        for entity_keys, values_by_feature in batches:
            hash_keys = [entity_key + _HASH_KEY_SUFFIX for entity_key in entity_keys]
            fields[1:] = [_get_feature_field(view, feature) for feature in values_by_feature]
            removed_fields = stored_fields.difference(fields)
            value_columns = [itertools.repeat(serialized_timestamp), *values_by_feature.values()]
            field_columns = map(itertools.repeat, fields)
            argument_columns = itertools.chain.from_iterable(zip(field_columns, value_columns, strict=True))
            with self._client.pipeline(transaction=False) as pipeline:
                pipeline.sadd(fields_key, *fields)
                pipeline.sadd(members_key, *hash_keys)
                pipeline.sadd(loaded_key, *hash_keys)
                for command in zip(itertools.repeat("HSET"), hash_keys, *argument_columns):
                    pipeline.execute_command(*command)
                for hash_key in hash_keys if removed_fields else ():
                    pipeline.hdel(hash_key, *removed_fields)
                pipeline.execute()
        if self._client.scard(members_key) > self._client.scard(loaded_key):
            self._remove_stale_entities(members_key, loaded_key, [*stored_fields.union(fields)])
        for field in stored_fields.difference(fields):
            self._client.srem(fields_key, field)
        self._client.unlink(loaded_key, incomplete_key)

    def _remove_stale_entities(self, members_key: str, loaded_key: str, fields: Sequence[bytes]) -> None:
        """Delete `fields` from the hashes that are in the set `members_key` and not in the set `loaded_key`."""
        members = self._client.sscan_iter(members_key, count=BATCH_SIZE)
        while hash_keys := list(itertools.islice(members, BATCH_SIZE)):
            with self._client.pipeline(transaction=False) as pipeline:
                for hash_key, is_loaded in zip(hash_keys, self._client.smismember(loaded_key, hash_keys), strict=True):
                    if not is_loaded:
                        pipeline.hdel(hash_key, *fields)
                        pipeline.srem(members_key, hash_key)
                pipeline.execute()

    def erase_entities(self, keys_by_view: dict[str, list[bytes]]) -> None:
        for view, entity_keys in keys_by_view.items():
            for entity_key in entity_keys:
                self._client.delete(entity_key + _HASH_KEY_SUFFIX)
                self._client.srem(_get_view_key(view, "members"), entity_key + _HASH_KEY_SUFFIX)

    def close(self) -> None:
        self._client.close()
