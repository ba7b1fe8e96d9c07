"""Tracks which source files hold each stored event, and which events a rewritten file retracts.

A file's claims are a bitmap over the events' `seq`, with one row for each block of 32. A claim is current if the last
read of the file had the event. An earlier claim is kept when the event leaves the file without being retracted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

from dujour.data.batch_manifest import JOURNAL_SOURCE_KEY
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.data.ingest.source_file import RetractionScope, SourceFile

ALL_TIME = (-(2**62), 2**62)


def _format_block(seq: str) -> str:
    return f"CAST({seq} DIV 32 AS BIGINT)"


def _format_bit(seq: str) -> str:
    return f"shiftleft(CAST(1 AS BIGINT), CAST({seq} % 32 AS INT))"


def _format_membership(seq: str) -> str:
    """Return the SQL condition that the bitmap row (block, bits) has the event `seq`."""
    return f"block = {_format_block(seq)} AND (bits & {_format_bit(seq)}) <> 0"


def _get_local_time(micros: int, zone_name: str) -> datetime:
    return datetime.fromtimestamp(micros / 10**6, ZoneInfo(zone_name)).replace(tzinfo=None)


class TimeRange(NamedTuple):
    """The earliest and latest timestamps of a file's valid rows, in microseconds, and the number of those rows."""

    start: int
    end: int
    row_count: int


@dataclass(frozen=True)
class Provenance:
    """Updates provenance for one ingest. `sources` and `ranges` are keyed by part, and any other is the journal's."""

    engine: QueryEngine
    log: EventLog
    sources: Mapping[int, SourceFile]
    ranges: Mapping[int, TimeRange]
    replace: bool

    def _load_claims(self, deleted_keys: list[str]) -> None:
        """Define `claims` (part, is_current, block, bits) for the files that are read. Deleted ones have no part."""
        db = self.engine.db
        self.log.register_in_duckdb(db, [], ["provenance"])
        keys = [*(source.key for source in self.sources.values()), *deleted_keys]
        parts = [*self.sources, *[None] * len(deleted_keys)]
        db.register(
            "source_parts", pa.table({"source_key": pa.array(keys, pa.string()), "part": pa.array(parts, pa.int32())})
        )
        db.execute("CREATE TABLE old_provenance AS FROM stored_provenance JOIN source_parts USING (source_key)")

    def prepare_claims(self, deleted_keys: list[str], adopted_claims: str | None) -> None:
        """Load the earlier claims. `adopted_claims` is a query for more, as (part, seq)."""
        self._load_claims(deleted_keys)
        if adopted_claims:
            self.engine.collect_table("_adopted", self._format_bitmaps(adopted_claims))
            self.engine.db.execute(
                """INSERT INTO old_provenance BY NAME
                SELECT *, true AS is_current FROM _adopted JOIN source_parts USING (part)"""
            )
        claims = self.engine.db.sql("SELECT part, is_current, block, bits FROM old_provenance WHERE part IS NOT NULL")
        self.engine.register_table("claims", claims.to_arrow_table())

    @staticmethod
    def _format_bitmaps(query: str) -> str:
        return f"""SELECT part, {_format_block("seq")} AS block, bit_or({_format_bit("seq")}) AS bits
            FROM ({query}) members GROUP BY part, {_format_block("seq")}"""

    def _has_shifted_start(self, source: SourceFile, time_range: TimeRange) -> bool:
        """Return whether a new `logs.source_timezone` explains the new start, so the file has its old first row."""
        previous_read = source.previous_read
        if not (source.has_new_source_timezone and previous_read and previous_read.start_micros):
            return False
        default_zone = self.log.batches[-1].timezone
        previous_start = _get_local_time(previous_read.start_micros, previous_read.source_timezone or default_zone)
        return previous_start == _get_local_time(time_range.start, source.read.source_timezone or default_zone)

    def _get_scope(self, part: int, *, is_current: bool) -> tuple[int, int, bool] | None:
        """Return the time range in which the claims of `part` can end, and whether `_list_overwritten` is bypassed."""
        source = self.sources[part]
        time_range = self.ranges.get(part)
        scope = source.retraction_scope
        if self.replace or (is_current and scope is RetractionScope.LAST_READ):
            return *ALL_TIME, True
        if time_range and is_current and scope is RetractionScope.LAST_READ_IN_RANGE:
            return time_range.start, time_range.end, True
        if not time_range or scope is not RetractionScope.FILE:
            return None
        if is_current and (source.has_only_new_settings or self._has_shifted_start(source, time_range)):
            return *ALL_TIME, True
        return time_range.start, time_range.end, False

    def _register_scopes(self) -> None:
        """Define `scopes`: the time range in which each file's current claims, and its earlier ones, can end."""
        scopes = []
        for part in self.sources:
            for is_current in (True, False):
                scope = self._get_scope(part, is_current=is_current)
                if scope:
                    scopes.append((part, is_current, *scope))
        columns = {"part": "int32", "is_current": "bool", "low": "int64", "high": "int64", "is_forced": "bool"}
        self.engine.register_table("scopes", pa.table(list(zip(*scopes, strict=True)) or [()] * 5, pa.schema(columns)))

    def _list_overwritten(self) -> list[tuple[int, bool]]:
        """Return each (part, is_current) whose claims are exempt from retraction, though the time ranges overlap.

        That is a file that is overwritten with later events, some of which are late: it keeps under half of the
        claims in its range, at least half of its rows are later than all of those, and it starts at another time.
        """
        candidates = self.engine.fetch_rows(
            """SELECT overlap.part, is_current, count(*) FROM (
                SELECT part, is_current, max(micros) AS last_micros FROM claims_in_scope WHERE NOT is_forced
                GROUP BY part, is_current HAVING 2 * count_if(is_kept) < count(*)
            ) overlap JOIN incoming ON incoming.part = overlap.part
            WHERE code IS NULL AND unix_micros(timestamp) > last_micros GROUP BY overlap.part, is_current"""
        )
        overwritten = []
        for part, is_current, later_count in candidates:
            time_range = self.ranges[part]
            previous_read = self.sources[part].previous_read
            has_same_start = is_current and previous_read and previous_read.start_micros == time_range.start
            if 2 * later_count >= time_range.row_count and not has_same_start:
                overwritten.append((part, is_current))
        return overwritten

    def _register_other_claims(self, source_exists: Callable[[str], bool]) -> None:
        """Define `other_claims`: the current ones, near a withdrawn event, of the files that are not read now."""
        db = self.engine.db
        self.engine.collect_table("_blocks", f"SELECT DISTINCT {_format_block('seq')} AS block FROM withdrawals")
        db.execute(
            """CREATE TABLE _other_claims AS FROM stored_provenance
            SEMI JOIN _blocks USING (block) ANTI JOIN source_parts USING (source_key) WHERE is_current"""
        )
        keys = [key for (key,) in db.sql("SELECT DISTINCT source_key FROM _other_claims").fetchall()]
        existing_keys = [key for key in keys if key == JOURNAL_SOURCE_KEY or source_exists(key)]
        claims = db.sql(
            "SELECT block, bits FROM _other_claims WHERE source_key IN (SELECT unnest(?::VARCHAR[]))",
            params=[existing_keys],
        )
        self.engine.register_table("other_claims", claims.to_arrow_table())

    def find_retractions(self, source_exists: Callable[[str], bool], superseded_claims: str | None) -> None:
        """Define `withdrawals` (part, seq, day), and `retractions`: those whose event no other source holds.

        `source_exists` returns whether the file with a source key still exists. `superseded_claims` is a query for
        the (part, seq, day) that are withdrawn regardless of their time.
        """
        self._register_scopes()
        self.engine.define_table(
            "claims_in_scope",
            f"""SELECT claims.part, claims.is_current, is_forced, stored_events.seq, day,
                unix_micros(timestamp) AS micros, kept.event_seq IS NOT NULL AS is_kept
            FROM stored_events JOIN claims ON {_format_membership("stored_events.seq")}
            JOIN scopes ON scopes.part = claims.part AND scopes.is_current = claims.is_current
            LEFT JOIN (SELECT DISTINCT part, event_seq FROM matches) kept
                ON kept.part = claims.part AND kept.event_seq = stored_events.seq
            WHERE unix_micros(timestamp) BETWEEN low AND high""",
        )
        overwritten = self._list_overwritten()
        exempt = [{"part": part, "is_current": is_current} for part, is_current in overwritten]
        self.engine.register_table(
            "exempt", pa.Table.from_pylist(exempt, pa.schema({"part": "int32", "is_current": "bool"}))
        )
        missing_claims_query = (
            "SELECT part, seq, day FROM claims_in_scope ANTI JOIN exempt USING (part, is_current) WHERE NOT is_kept"
        )
        self.engine.define_table("withdrawals", " UNION ".join(filter(None, [missing_claims_query, superseded_claims])))
        self._register_other_claims(source_exists)
        self.engine.define_table(
            "retractions",
            f"""SELECT seq, day, min(part) AS part FROM (
                SELECT * FROM withdrawals ANTI JOIN other_claims ON {_format_membership("seq")}
            ) unclaimed ANTI JOIN matches ON matches.event_seq = unclaimed.seq GROUP BY seq, day""",
        )

    def build_table(self) -> None:
        """Create `new_provenance` in DuckDB: the claims of the files that were read or deleted, and the journal's."""
        self.engine.collect_table("_current", self._format_bitmaps("SELECT part, event_seq AS seq FROM resolved_rows"))
        self.engine.collect_table("_withdrawn", self._format_bitmaps("SELECT part, seq FROM withdrawals"))
        self.engine.db.execute(
            f"""CREATE TABLE current_provenance AS FROM _current;
            CREATE TABLE new_provenance AS
            SELECT coalesce(source_key, '{JOURNAL_SOURCE_KEY}') AS source_key, true AS is_current, block, bits
            FROM current_provenance LEFT JOIN source_parts USING (part)
            UNION ALL
            SELECT source_key, false, block,
                earlier.bits & ~coalesce(current_provenance.bits, 0) & ~coalesce(_withdrawn.bits, 0) AS remaining_bits
            FROM (SELECT source_key, part, block, bit_or(bits) AS bits FROM old_provenance GROUP BY ALL) earlier
            LEFT JOIN current_provenance USING (part, block) LEFT JOIN _withdrawn USING (part, block)
            WHERE remaining_bits <> 0"""
        )
