"""The stored event log: numbered, immutable batches, each a directory that is written atomically."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dujour.core.columns import TableSchema
from dujour.core.schema import Schema
from dujour.core.workspace import Workspace
from dujour.data.batch_directory import select_batches
from dujour.data.batch_manifest import BatchManifest, FileRead, HeldChange, list_table_versions, sum_day_counts
from dujour.data.engines.base import ParquetScan, QueryEngine
from dujour.data.engines.duckdb_engine import DuckDBEngine
from dujour.data.log_scanner import LogScanner
from dujour.data.stored_tables import CONTENT_HASH, DAY, DEFAULT_TABLES, DIMENSION_TABLES, EVENTS, build_stored_tables
from dujour.storage.base import Store
from dujour.storage.factory import get_store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@dataclass(frozen=True)
class EventLog:
    """A read-only view of the log as of one batch, with the attributes that `schema` declares."""

    store: Store
    directory: Path
    batches: list[BatchManifest]
    schema: Schema

    @classmethod
    def open(cls, workspace: Workspace, last_batch: int | None = None) -> "EventLog":
        """Open the log as of the batch numbered `last_batch`, or as of the newest batch if that is None."""
        batches = select_batches(workspace, last_batch)
        return cls(get_store(workspace), workspace.paths.log_batches, batches, workspace.settings.schema)

    def use_stored_names(self) -> "EventLog":
        """Return a view in which the attributes have their stored names, for the code that writes batches."""
        return replace(self, schema=self.schema.use_stored_names())

    @cached_property
    def tables(self) -> dict[str, TableSchema]:
        return build_stored_tables(self.schema)

    @property
    def number(self) -> int:
        return self.batches[-1].number if self.batches else 0

    @property
    def journal_cursor(self) -> int:
        return self.batches[-1].journal_cursor if self.batches else 0

    @cached_property
    def files(self) -> dict[str, FileRead]:
        """The last read of each source file by its key, in the order of those reads."""
        reads: dict[str, FileRead] = {}
        for batch in self.batches:
            for key, read in batch.files.items():
                reads.pop(read.path, None)  # Format 1 used the absolute path as the key.
                reads.pop(key, None)
                reads[key] = read
        return reads

    @cached_property
    def days(self) -> dict[date, Counter[str]]:
        """Each day's counts summed over all batches, oldest day first. A day with no positive count is omitted."""
        return {day: +counts for day, counts in sorted(sum_day_counts(self.batches).items()) if +counts}

    @cached_property
    def held_changes(self) -> dict[str, HeldChange]:
        """The updates of the places and users tables that wait for `dujour accept`, by table."""
        latest = {table: change for batch in self.batches for table, change in batch.held.items()}
        return {table: change for table, change in latest.items() if change}

    def find_batch_number(self, end: datetime, tables: Iterable[str] = DIMENSION_TABLES) -> int:
        """Return the last batch that stored a version of one of `tables` before `end`, or 0 if there is none."""
        versions = (
            version for table in tables for version, _ in list_table_versions(self.directory, self.batches, table)
        )
        return max((version.batch_number for version in versions if version.ingested_at < end), default=0)

    def get_batch_path(self, batch: BatchManifest) -> Path:
        return self.directory / batch.name

    @cached_property
    def _scanner(self) -> LogScanner:
        return LogScanner(self.store, self.directory, self.batches)

    def fetch_table_files(self, table: str, days: Iterable[date] = ()) -> list[Path]:
        """Return the local files of the events of `days`, or of the current places or users table."""
        return self.store.fetch_files([file for scan in self._scanner.list_scans(table, days) for file in scan.files])

    def register_tables(
        self,
        engine: QueryEngine,
        days: Iterable[date],
        tables: Iterable[str] = DEFAULT_TABLES,
        event_columns: Sequence[str] = (),
        dimension_batch: int | None = None,
    ) -> None:
        """Register each of `tables` on `engine` as `stored_NAME`.

        Args:
            engine: The engine that will query the tables.
            days: The days to which `events` and `sightings` (observations of place attributes) are restricted.
            tables: Keys of `self.tables`.
            event_columns: The columns of `events`, which may include `day` and `content_hash`. Empty means all stored
                columns.
            dimension_batch: The batch as of which `places` and `users` are read. None means the newest. An attribute
                that had no value by then is read from the earliest later version that has one.
        """
        days = list(days)
        for table in tables:
            schema = self.tables[table]
            if table == EVENTS.name:
                self.register_events(engine, "stored_events", days, event_columns or schema.names)
            elif table in DIMENSION_TABLES and schema.declared_columns.names:
                self._register_backfilled_version(engine, schema, dimension_batch)
            else:
                scans = self._scanner.list_scans(table, days, dimension_batch)
                self._register_scans(engine, f"stored_{table}", schema, scans, schema.names)

    def _register_scans(
        self, engine: QueryEngine, name: str, schema: TableSchema, scans: Sequence[ParquetScan], columns: Sequence[str]
    ) -> None:
        """Register `columns` of `scans` as `name`. The files have each attribute under its stored name."""
        renamed = schema.filter_columns(lambda column: column.name != column.stored_name)
        aliases = {column.name: column.stored_name for column in renamed}
        aliased_scans = [scan._replace(computed={**scan.computed, **aliases}) for scan in scans]
        engine.register_scans(name, schema.add_columns(*renamed.use_stored_names()), self.store, aliased_scans, columns)

    def _register_backfilled_version(self, engine: QueryEngine, schema: TableSchema, batch_number: int | None) -> None:
        table = schema.name
        scans = self._scanner.list_scans(table, (), batch_number)
        self._register_scans(engine, f"{table}_version", schema, scans, schema.names)
        sources = dict.fromkeys(schema.names, f"{table}_version")
        joins: list[str] = []
        stored_names = schema.declared_columns.use_stored_names().names
        for filled_names, scan in self._scanner.list_backfill_scans(table, batch_number, stored_names):
            source = f"{table}_backfill_{len(joins)}"
            names = [column.name for column in schema if column.stored_name in filled_names]
            self._register_scans(engine, source, schema, [scan], [schema.key, *names])
            sources |= dict.fromkeys(names, source)
            joins.append(f"LEFT JOIN {source} ON {source}.{schema.key} = {table}_version.{schema.key}")
        selection = ", ".join(f"{source}.`{name}`" for name, source in sources.items())
        engine.define_table(
            f"stored_{table}", f"SELECT {selection} FROM {table}_version {' '.join(joins)}", as_view=True
        )

    def register_events(self, engine: QueryEngine, name: str, days: Iterable[date], columns: Sequence[str]) -> None:
        """Register `columns` of the events of `days` on `engine` as the table `name`."""
        scans = self._scanner.list_scans(EVENTS.name, days)
        self._register_scans(engine, name, self.tables[EVENTS.name].add_columns(DAY, CONTENT_HASH), scans, columns)

    def register_in_duckdb(
        self, db: "DuckDBPyConnection", days: Iterable[date], tables: Iterable[str] = DEFAULT_TABLES
    ) -> None:
        """Register each of `tables` in `db` as `stored_NAME`, as `register_tables` does on an engine."""
        self.register_tables(DuckDBEngine(db), days, tables)


def count_user_events(counts: Counter[str]) -> int:
    """Return the number of user actions in one day's `counts`.

    Impressions are excluded, because dujour logs them itself even when no source file arrives.
    """
    return sum(counts[kind] for kind in ("visit", "like", "dislike", "click", "conversion", "follow"))
