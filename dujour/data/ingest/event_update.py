"""Computes the changes that the event files and the journal make to the stored log.

The engine's queries process every event. The DuckDB queries process only what fits on one machine: observations of
place attributes (`sightings`), counts and invalid rows.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import partial

import pyarrow as pa

from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import JOURNAL_SOURCE_KEY, FileRead
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.data.ingest import deduplication, format_1_migration
from dujour.data.ingest.attribute_updates import AttributeUpdates
from dujour.data.ingest.provenance import Provenance, TimeRange
from dujour.data.ingest.source_changes import source_exists
from dujour.data.ingest.source_file import RetractionScope, SourceFile
from dujour.data.ingest.staging import JournalEntries, load_incoming
from dujour.data.stored_tables import EVENTS, OBSERVATIONS
from dujour.data.validation.row_rules import TYPED_PLACE_COLUMNS

logger = logging.getLogger(__name__)
ONE_DAY = timedelta(days=1)
_MAX_PARTITION_SPAN = timedelta(days=2)  # Between the first and the last local day of a database partition.


class EventUpdate:
    """The changes that one ingest makes to the events.

    Call `load_rows`, then `resolve_changes`. The engine then has `batch_events`, and DuckDB has `event_counts`
    (by part, day and kind) and the `new_NAME` tables. `log` must use the stored names.
    """

    def __init__(self, workspace: Workspace, log: EventLog, engine: QueryEngine, sources: Sequence[SourceFile]) -> None:
        self._workspace = workspace
        self._log = log
        self._engine = engine
        self._sources = dict(enumerate(sources))
        self._attributes = AttributeUpdates(engine, log.schema.events.declared_columns.names)
        self._ranges: dict[int, TimeRange] = {}
        self._days_by_part: dict[int, set[date]] = {}
        self._flag_counts: Counter[str] = Counter()
        self.reads: dict[str, FileRead] = {}
        self.part_paths: list[str] = []
        self.reason_counts: Counter[str] = Counter()
        self.rewritten_days: dict[date, int] = {}
        self.accepted_count = self.retracted_count = 0

    @property
    def valid_count(self) -> int:
        return sum(time_range.row_count for time_range in self._ranges.values())

    def _summarize_incoming(self) -> None:
        invalid_attribute_counts: Counter[str] = Counter()
        for part, day, reason, row_count, start, end, invalid_attribute_count, *flag_counts in self._engine.fetch_rows(
            f"""SELECT part, day, reason, count(*), min(unix_micros(timestamp)), max(unix_micros(timestamp)),
                count(CASE WHEN has_invalid_attribute THEN 1 END), count(event_id),
                count(CASE WHEN {deduplication.HAS_UNBOUNDED_RETRY_SQL} THEN 1 END),
                count(CASE WHEN is_date_only THEN 1 END)
            FROM incoming GROUP BY part, day, reason"""
        ):
            if reason:
                self.reason_counts[reason] += row_count
                continue
            time_range = self._ranges.get(part, TimeRange(start, end, 0))
            self._ranges[part] = TimeRange(
                min(time_range.start, start), max(time_range.end, end), time_range.row_count + row_count
            )
            self._days_by_part.setdefault(part, set()).add(day)
            self._flag_counts.update(dict(zip(("event_id", "unbounded_retry", "date_only"), flag_counts, strict=True)))
            invalid_attribute_counts[self.part_paths[part]] += invalid_attribute_count
        for path, row_count in (+invalid_attribute_counts).items():
            logger.warning(
                "%s: %s cannot be read in %s rows, which are kept without it.",
                path,
                " or ".join(TYPED_PLACE_COLUMNS),
                f"{row_count:,}",
            )

    def load_rows(self, entries: JournalEntries, deleted_users: DeletedUsers) -> None:
        """Load the files and the journal's `entries` as the table `incoming`."""
        workspace = self._workspace
        files = [source.file for source in self._sources.values()]
        column_mappings = load_incoming(
            self._engine,
            files,
            entries,
            self._log.schema,
            workspace.settings.logs,
            workspace.clock.now(),
            self._log.number + 1,
            deleted_users,
        )
        self.part_paths = [*map(str, files), *[JOURNAL_SOURCE_KEY] * (len(column_mappings) - len(files))]
        self._summarize_incoming()
        for part, source in self._sources.items():
            start = self._ranges[part].start if part in self._ranges else None
            self.reads[source.key] = source.read.replace(
                columns=list(column_mappings[part].mapping), start_micros=start
            )

    def _list_affected_days(self, *, is_whole_log: bool) -> list[date]:
        """Return the stored days that hold an event which an incoming row can equal or replace."""
        days = set().union(*self._days_by_part.values())
        reread_days = [
            self._days_by_part[part]
            for part, source in self._sources.items()
            if source.previous_read and part in self._ranges
        ]
        spans = {(min(part_days), max(part_days)) for part_days in reread_days}
        for source in self._sources.values():
            start_micros = source.previous_read and source.previous_read.start_micros
            if start_micros and source.retraction_scope is RetractionScope.LAST_READ:
                start_day = datetime.fromtimestamp(start_micros / 10**6, self._workspace.clock.zone).date()
                spans.add((start_day, start_day + _MAX_PARTITION_SPAN))
        return [
            day
            for day in self._log.days
            if is_whole_log or day in days or any(first_day <= day <= last_day for first_day, last_day in spans)
        ]

    def _register_retry_candidates(self) -> None:
        days = {
            day + offset * ONE_DAY
            for part_days in self._days_by_part.values()
            for day in part_days
            for offset in (-1, 0, 1)
        }
        stored_days = self._log.days if self._flag_counts["unbounded_retry"] else days
        self._log.register_events(self._engine, "identified_events", stored_days, deduplication.RETRY_COLUMNS)

    def _find_changes(self, deleted_keys: list[str], *, replace: bool) -> list[date]:
        """Define `retractions` and `new_events`, and create `new_provenance`. Return the stored days that were read."""
        engine = self._engine
        log = self._log
        is_migration = bool(format_1_migration.list_parts(self._sources))
        has_new_settings = any(
            source.has_only_new_settings or source.has_new_source_timezone for source in self._sources.values()
        )
        days = self._list_affected_days(is_whole_log=replace or is_migration or has_new_settings)
        columns = (
            "seq",
            "timestamp",
            "day",
            "content_hash",
            *self._attributes.names,
            *(format_1_migration.EXTRA_EVENT_COLUMNS if is_migration else ()),
        )
        log.register_events(engine, "stored_events", days, columns)
        deduplication.match_copies(engine, has_date_only_rows=self._flag_counts["date_only"] > 0)
        self._attributes.define_values(
            {part: self.reads[source.key].columns for part, source in self._sources.items() if source.previous_read}
        )

        inferred = format_1_migration.infer_claims(engine, log, self._sources)
        provenance = Provenance(engine, log, self._sources, self._ranges, replace)
        provenance.prepare_claims(deleted_keys, inferred.adopted)
        provenance.find_retractions(partial(source_exists, self._workspace), inferred.superseded)

        has_event_ids = self._flag_counts["event_id"] > 0
        if has_event_ids:
            self._register_retry_candidates()
        deduplication.match_retries(engine, has_event_ids=has_event_ids)
        provenance.build_table()
        return days

    def _build_observations(self, days: list[date]) -> None:
        """Create `new_sightings` and `stale_days`: the days with a retraction or a changed attribute."""
        engine = self._engine
        attributes = [f"attributes.{name}" for name in self._log.schema.observed_place_columns.names]
        engine.collect_table(
            "_observations",
            f"""SELECT place_id, day, timestamp, event_seq AS seq, {", ".join(attributes)} FROM (
                SELECT *, row_number() OVER (
                    PARTITION BY place_id, day ORDER BY timestamp DESC, event_seq DESC, part DESC) AS recency_rank
                FROM resolved_rows
                WHERE place_id IS NOT NULL AND NOT is_retry
                    AND ({" OR ".join(f"{attribute} IS NOT NULL" for attribute in attributes)})) ranked
            WHERE recency_rank = 1""",
        )
        engine.collect_table("_retractions", "SELECT seq, day FROM retractions")
        engine.collect_table("_changed_days", self._attributes.build_changed_days_query())
        self._log.register_in_duckdb(engine.db, days, [OBSERVATIONS.name])
        engine.db.execute(
            """CREATE TABLE new_sightings AS FROM _observations EXCEPT FROM stored_sightings;
            CREATE TABLE stale_rows AS FROM _retractions
                UNION ALL SELECT seq, day FROM stored_sightings SEMI JOIN new_sightings USING (seq);
            CREATE TABLE stale_days AS SELECT day FROM stale_rows UNION FROM _changed_days;
            INSERT INTO new_sightings
                FROM stored_sightings SEMI JOIN stale_days USING (day) ANTI JOIN stale_rows USING (seq)"""
        )

    def _define_batch_events(self, stale_days: list[date]) -> None:
        """Define `batch_events`: the new events, and the remaining ones of `stale_days`. Create `new_retracted`."""
        engine = self._engine
        columns = self._log.tables[EVENTS.name].names
        selection = ", ".join(f"`{name}`" for name in columns)
        self._log.register_events(engine, "stale_events", stale_days, (*columns, "day"))
        events_query = f"""SELECT {selection}, day, part FROM new_events
            UNION ALL SELECT {selection}, day, NULL AS part FROM stale_events ANTI JOIN retractions USING (seq)"""
        engine.define_table(
            "batch_events", self._attributes.build_updated_query(events_query, (*columns, "day", "part")), as_view=True
        )
        engine.collect_table(
            "_retracted",
            f"SELECT part, {selection} FROM stale_events JOIN retractions USING (seq)",
        )
        engine.db.execute(
            f"""CREATE TABLE new_retracted AS
            SELECT {self._log.number + 1}::INTEGER AS batch, ($1::VARCHAR[])[part + 1] AS file, * EXCLUDE (part)
            FROM _retracted""",
            [self.part_paths],
        )

    def resolve_changes(self, deleted_keys: list[str], catalog_places: pa.Table, *, replace: bool) -> None:
        """Match `incoming` with the stored log. With `replace`, each file replaces all of its earlier events."""
        engine = self._engine
        db = engine.db
        affected_days = self._find_changes(deleted_keys, replace=replace)
        self._build_observations(affected_days)
        stale_days = [day for (day,) in db.table("stale_days").fetchall()]
        self._define_batch_events(stale_days)
        engine.register_table("catalog_places", catalog_places)
        value_counts = "".join(f"count({name}) AS {name}, " for name in self._attributes.names)
        engine.collect_table(
            "_event_counts",
            f"""SELECT part, day, event, {value_counts} count(*) AS event_count, count(rating) AS rated, count(CASE
                WHEN {bool(len(catalog_places))} AND catalog_places.place_id IS NULL
                    AND event NOT IN ('impression', 'follow')
                THEN 1 END) AS unknown_place
            FROM batch_events LEFT JOIN catalog_places ON catalog_places.place_id = batch_events.place_id
            GROUP BY part, day, event""",
        )
        db.execute("CREATE TABLE event_counts AS FROM _event_counts")
        row_counts = dict(db.sql("SELECT day, sum(event_count) FROM event_counts GROUP BY day").fetchall())
        self.rewritten_days = {day: row_counts.get(day, 0) for day in stale_days}
        [(self.accepted_count, self.retracted_count)] = db.sql(
            """SELECT coalesce(sum(event_count), 0), (SELECT count(*) FROM new_retracted)
            FROM event_counts WHERE part IS NOT NULL"""
        ).fetchall()

    def compute_count_changes(self) -> dict[date, Counter[str]]:
        """Return how the batch changes each day's event counts."""
        changes = {
            day: Counter({name: -count for name, count in self._log.days.get(day, {}).items() if name != "quarantined"})
            for day in self.rewritten_days
        }
        names = ("rated", "unknown_place", *self._attributes.names)
        for day, event, *counts in self._engine.db.sql(
            f"""SELECT day, event, sum(event_count), {", ".join(f"sum({name})" for name in names)}
            FROM event_counts GROUP BY ALL"""
        ).fetchall():
            event_counts = Counter(dict(zip((event, *names), counts, strict=True)))
            if event == "impression":
                for name in self._attributes.names:
                    del event_counts[name]
            changes.setdefault(day, Counter()).update(event_counts)
        return changes
