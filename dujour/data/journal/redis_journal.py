"""The journal in Redis, for several hosts. It is as durable as that server's `appendonly` file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice

from pydantic_core import from_json, to_json
from redis import RedisError, ResponseError

from dujour.core.circuit_breaker import CircuitBreaker
from dujour.core.errors import UnavailableError
from dujour.core.redis_connection import connect_redis
from dujour.core.schema import MAX_VISITS
from dujour.core.time_units import SECONDS_PER_HOUR
from dujour.data.journal.base import USER_PREFIX, Journal, JournalEntry, RecentInteractions
from dujour.data.journal.interactions import Interaction
from dujour.data.journal.posted_rows import PostedRow, RowValues
from dujour.data.journal.shown_lists import MAX_SHOWN_LISTS, SHOWN_LIST_TTL_SECONDS, ShownList

_ENTRIES_KEY = "dujour:journal:entries"
_LAST_ENTRY_KEY = "dujour:journal:last"
_SUBJECTS_KEY = "dujour:journal:askers"
_POSTED_ROWS_KEY = "dujour:journal:rows"
_VISITOR_COUNTS_KEY = "dujour:journal:visitors"
_RECENT_KEY_PREFIX = "dujour:journal:recent:"
_VISITS_KEY_PREFIX = "dujour:journal:visits:"
_CHANGES_KEY_PREFIX = "dujour:journal:changes:"
_SHOWN_KEY_PREFIX = "dujour:journal:shown:"
_PAGE_SIZE = 500

# XDEL and XTRIM only mark an entry. Its bytes stay in memory and in rewritten files while its node has other entries.
_REBUILD_STREAM_SCRIPT = """
    local entries = redis.call('XRANGE', KEYS[1], '-', '+')
    redis.call('DEL', KEYS[1])
    for _, entry in ipairs(entries) do redis.call('XADD', KEYS[1], entry[1], unpack(entry[2])) end"""

# An entry number is at least the time in microseconds, so it exceeds every cursor even if the server has lost writes.
_ADD_ENTRY_LUA = """
    local now = redis.call('TIME')
    local entry = string.format('%.0f', math.max(now[1] * 1e6 + now[2], (redis.call('GET', KEYS[2]) or 0) + 1))
    redis.call('SET', KEYS[2], entry)
    redis.call('XADD', KEYS[1], entry .. '-0', 'rows', ARGV[1])"""
_APPEND_ROW_SCRIPT = f"""{_ADD_ENTRY_LUA}
    redis.call('XADD', KEYS[3], entry .. '-0', 'table', ARGV[2], 'values', ARGV[3])"""
_APPEND_SCRIPT = f"""{_ADD_ENTRY_LUA}
    for index = 1, (#KEYS - 4) / 3 do
        local recent_key, visits_key, changes_key = unpack(KEYS, 3 * index + 2, 3 * index + 4)
        local field, visit_field, interaction = unpack(ARGV, 3 * index - 1, 3 * index + 1)
        local timestamp = interaction:match('^%S+')
        local previous = redis.call('HGET', recent_key, field)
        local place_id = field:sub(3)
        local other_field = (field:sub(1, 1) == '0' and '1 ' or '0 ') .. place_id
        if visit_field ~= '' and not previous and redis.call('HEXISTS', recent_key, other_field) == 0 then
            redis.call('HINCRBY', KEYS[4], math.floor(timestamp / {SECONDS_PER_HOUR}) .. ' ' .. place_id, 1)
        end
        if not previous or tonumber(previous:match('^%d+ (%S+)')) <= tonumber(timestamp) then
            redis.call('HSET', recent_key, field, entry .. ' ' .. interaction)
            redis.call('ZADD', changes_key, entry, field)
            redis.call('SADD', KEYS[3], recent_key)
        end
        if visit_field ~= '' then
            redis.call('HSET', recent_key, visit_field, entry .. ' ' .. interaction)
            redis.call('ZADD', changes_key, entry, visit_field)
            redis.call('ZADD', visits_key, timestamp, visit_field)
            if redis.call('ZCARD', visits_key) > {MAX_VISITS} then
                local oldest_field = redis.call('ZPOPMIN', visits_key)[1]
                redis.call('HDEL', recent_key, oldest_field)
                redis.call('ZREM', changes_key, oldest_field)
            end
        end
    end"""
_PRUNE_SCRIPT = """
    for index = 2, #KEYS, 3 do
        local recent_key, visits_key, changes_key = unpack(KEYS, index, index + 2)
        local fields = redis.call('HGETALL', recent_key)
        for field = 1, #fields, 2 do
            local entry, timestamp = fields[field + 1]:match('^(%d+) (%S+)')
            if tonumber(entry) <= tonumber(ARGV[1]) and tonumber(timestamp) < tonumber(ARGV[2]) then
                redis.call('HDEL', recent_key, fields[field])
                redis.call('ZREM', visits_key, fields[field])
                redis.call('ZREM', changes_key, fields[field])
            end
        end
        if redis.call('EXISTS', recent_key) == 0 then redis.call('SREM', KEYS[1], recent_key) end
    end"""
_READ_CHANGES_SCRIPT = """
    local values = {}
    for _, field in ipairs(redis.call('ZRANGEBYSCORE', KEYS[3], '(' .. ARGV[1], '+inf')) do
        values[#values + 1] = redis.call('HGET', KEYS[1], field) or nil
    end
    return values"""


def _list_redis_keys(subject_keys: Iterable[str]) -> list[str]:
    """Return the key of the hash and then the keys of the two sorted sets, for each of `subject_keys`."""
    prefixes = (_RECENT_KEY_PREFIX, _VISITS_KEY_PREFIX, _CHANGES_KEY_PREFIX)
    return [prefix + key for key in subject_keys for prefix in prefixes]


def _build_append_arguments(entry: JournalEntry) -> tuple[list[str], list[str | bytes]]:
    """Return the keys and the arguments of _APPEND_SCRIPT."""
    arguments: list[str | bytes] = [to_json(entry.rows)]
    for index, (_, interaction) in enumerate(entry.interactions):
        field = f"{interaction.is_explicit_feedback:d} {interaction.place_id}"
        visit_field = f"visit {float(interaction.timestamp)!r} {interaction.event} {interaction.place_id}"
        value = f"{interaction.timestamp!r} {index} {json.dumps(interaction)}"
        arguments += [field, visit_field if interaction.is_visit else "", value]
    keys = _list_redis_keys(subject_key for subject_key, _ in entry.interactions)
    return [_ENTRIES_KEY, _LAST_ENTRY_KEY, _SUBJECTS_KEY, _VISITOR_COUNTS_KEY, *keys], arguments


def _parse_interactions(values: Iterable[str]) -> list[Interaction]:
    """Return the distinct interactions in the hash values `values`, oldest first."""
    records = [value.split(" ", 3) for value in set(values)]
    records.sort(key=lambda record: (float(record[1]), int(record[0]), int(record[2])))
    return [Interaction(*json.loads(record[3])) for record in records]


class RedisJournal(Journal):
    """Stores the entries in a stream, and the recent interactions in one hash for each subject.

    A hash has a field for each place and feedback type, and one for each visit. Each value is
    `ENTRY_NUMBER TIMESTAMP ROW_INDEX INTERACTION`. A sorted set orders the visits' fields by timestamp, for trimming.
    Another orders all fields by entry number, for `read_recent_after`.
    A list with a TTL holds each subject's shown lists, newest first. A second stream has the posted places and users,
    and one hash has the visitor counts, under `HOUR PLACE_ID`.
    """

    def __init__(self, address: str, durable: bool, timeout_seconds: float) -> None:
        self._redis = connect_redis(address, timeout_seconds)
        self._append_script = self._redis.register_script(_APPEND_SCRIPT)
        self._append_row_script = self._redis.register_script(_APPEND_ROW_SCRIPT)
        self._prune_script = self._redis.register_script(_PRUNE_SCRIPT)
        self._read_changes_script = self._redis.register_script(_READ_CHANGES_SCRIPT)
        failure_types = () if durable else (RedisError,)
        self._breaker = CircuitBreaker("The journal", *failure_types)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with self._breaker.guard_call():
                yield
        except RedisError as error:
            # Only the type is reported, because the message quotes the command, which contains a user id.
            raise UnavailableError(
                f"The journal cannot be used ({type(error).__name__}).", "Check Redis, and try again."
            ) from None

    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        with self._translate_errors():
            pipeline = self._redis.pipeline()
            for entry in entries:
                self._append_script(*_build_append_arguments(entry), client=pipeline)
            pipeline.execute()

    def append_row(self, table: str, values: RowValues) -> None:
        with self._translate_errors():
            self._append_row_script([_ENTRIES_KEY, _LAST_ENTRY_KEY, _POSTED_ROWS_KEY], ["[]", table, to_json(values)])

    def _read_stream(self, key: str, cursor: int) -> list[tuple[int, dict[str, str]]]:
        """Read up to the entry that is newest when the call starts, so that concurrent appends cannot prolong it."""
        entries = []
        with self._translate_errors():
            last_entry = self._redis.get(_LAST_ENTRY_KEY) or 0
            while page := self._redis.xrange(key, cursor + 1, last_entry, _PAGE_SIZE):
                entries += [(int(number.removesuffix("-0")), fields) for number, fields in page]
                cursor = entries[-1][0]
        return entries

    def read_rows_after(self, cursor: int) -> list[PostedRow]:
        entries = self._read_stream(_POSTED_ROWS_KEY, cursor)
        return [PostedRow(number, fields["table"], from_json(fields["values"])) for number, fields in entries]

    def delete_rows(self, entry_numbers: Sequence[int]) -> None:
        with self._translate_errors():
            for start in range(0, len(entry_numbers), _PAGE_SIZE):
                self._redis.xdel(_POSTED_ROWS_KEY, *entry_numbers[start : start + _PAGE_SIZE])

    def read_visitor_counts(self) -> list[tuple[int, str, int]]:
        with self._translate_errors():
            counts = dict(self._redis.hscan_iter(_VISITOR_COUNTS_KEY, count=_PAGE_SIZE))  # A scan may repeat a field.
        records = ((*field.split(" ", 1), count) for field, count in counts.items())
        return [(int(hour), place_id, int(count)) for hour, place_id, count in records]

    def read_recent(self, subject_keys: Sequence[str]) -> list[Interaction]:
        with self._translate_errors():
            return _parse_interactions(
                value for subject_key in subject_keys for value in self._redis.hvals(_RECENT_KEY_PREFIX + subject_key)
            )

    def read_recent_after(self, subject_key: str, cursor: int) -> RecentInteractions:
        with self._translate_errors():
            if cursor:
                values = self._read_changes_script(_list_redis_keys([subject_key]), [cursor])
            else:
                values = self._redis.hvals(_RECENT_KEY_PREFIX + subject_key)
        last_entry_number = max((int(value.partition(" ")[0]) for value in values), default=cursor)
        return RecentInteractions(_parse_interactions(values), last_entry_number)

    def add_shown_list(self, subject_key: str, shown_list: ShownList) -> None:
        key = _SHOWN_KEY_PREFIX + subject_key
        with self._translate_errors():
            pipeline = self._redis.pipeline()
            pipeline.lpush(key, to_json(tuple(shown_list)))
            pipeline.ltrim(key, 0, MAX_SHOWN_LISTS - 1)
            pipeline.expire(key, SHOWN_LIST_TTL_SECONDS)
            pipeline.execute()

    def read_shown_lists(self, subject_key: str, scenario: str) -> list[ShownList]:
        with self._translate_errors():
            values = self._redis.lrange(_SHOWN_KEY_PREFIX + subject_key, 0, -1)
        shown_lists = (ShownList(*from_json(value)) for value in values)
        return [shown_list for shown_list in shown_lists if shown_list.scenario == scenario]

    def list_shown_user_ids(self) -> set[str]:
        prefix = _SHOWN_KEY_PREFIX + USER_PREFIX
        with self._translate_errors():
            return {key.removeprefix(prefix) for key in self._redis.scan_iter(f"{prefix}*", _PAGE_SIZE)}

    def list_user_interactions(self) -> list[tuple[str, Interaction]]:
        prefix = _RECENT_KEY_PREFIX + USER_PREFIX
        interactions = []
        with self._translate_errors():
            keys = self._redis.sscan_iter(_SUBJECTS_KEY, f"{prefix}*", _PAGE_SIZE)
            while page := list(islice(keys, _PAGE_SIZE)):
                pipeline = self._redis.pipeline(transaction=False)
                for key in page:
                    pipeline.hvals(key)
                for key, values in zip(page, pipeline.execute(), strict=True):
                    user_id = key.removeprefix(prefix)
                    interactions += [(user_id, interaction) for interaction in _parse_interactions(values)]
        return interactions

    def read_entries_after(self, cursor: int) -> list[tuple[int, str]]:
        return [(number, fields["rows"]) for number, fields in self._read_stream(_ENTRIES_KEY, cursor)]

    def discard_entries(self, cursor: int) -> None:
        with self._translate_errors():
            self._redis.xtrim(_ENTRIES_KEY, minid=cursor + 1, approximate=False)

    def prune_recent(self, cursor: int, end: datetime) -> None:
        with self._translate_errors():
            keys = self._redis.sscan_iter(_SUBJECTS_KEY, count=_PAGE_SIZE)
            while page := list(islice(keys, _PAGE_SIZE)):
                subject_keys = (key.removeprefix(_RECENT_KEY_PREFIX) for key in page)
                self._prune_script([_SUBJECTS_KEY, *_list_redis_keys(subject_keys)], [cursor, end.timestamp()])
            end_hour = end.timestamp() // SECONDS_PER_HOUR
            fields = [f"{hour} {place_id}" for hour, place_id, _ in self.read_visitor_counts() if hour < end_hour]
            for start in range(0, len(fields), _PAGE_SIZE):
                self._redis.hdel(_VISITOR_COUNTS_KEY, *fields[start : start + _PAGE_SIZE])

    def erase_subjects(self, subject_keys: Sequence[str]) -> None:
        with self._translate_errors():
            keys = _list_redis_keys(subject_keys)
            if subject_keys:
                self._redis.delete(*keys, *(_SHOWN_KEY_PREFIX + subject_key for subject_key in subject_keys))
                self._redis.srem(_SUBJECTS_KEY, *keys)

    def purge_deleted_data(self) -> None:
        with self._translate_errors():
            for key in (_ENTRIES_KEY, _POSTED_ROWS_KEY):
                self._redis.eval(_REBUILD_STREAM_SCRIPT, 1, key)
            with suppress(ResponseError):  # A managed Redis rejects these commands, and maintains its own files.
                if self._redis.info().get("aof_enabled"):
                    self._redis.bgrewriteaof()

    def close(self) -> None:
        self._redis.close()
