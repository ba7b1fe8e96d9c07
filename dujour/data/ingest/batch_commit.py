"""Builds the manifest of a new batch, and writes the batch atomically."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

import duckdb

from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import BatchManifest
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.data.ingest import quarantine
from dujour.data.ingest.dimension_update import DimensionUpdate
from dujour.data.ingest.event_update import EventUpdate
from dujour.data.ingest.file_reads import FileReads
from dujour.data.stored_tables import APPEND_ONLY_TABLES, EVENTS, FILE_ROW_TABLES
from dujour.storage.atomic_files import write_record
from dujour.storage.base import MANIFEST_FILE


def _compute_count_changes(
    db: duckdb.DuckDBPyConnection, log: EventLog, update: EventUpdate, file_reads: FileReads
) -> dict[date, dict[str, int]]:
    changes = update.compute_count_changes()
    entry_counts = Counter(quarantine.count_entries_by_day(db, file_reads.list_superseded_paths()))
    entry_counts.subtract({day: counts["quarantined"] for day, counts in log.days.items()})
    for day, difference in entry_counts.items():
        if difference:
            changes.setdefault(day, Counter())["quarantined"] = difference
    return {day: {name: count for name, count in sorted(changes[day].items()) if count} for day in sorted(changes)}


def _list_filled_attributes(
    db: duckdb.DuckDBPyConnection, log: EventLog, tables: Sequence[str]
) -> dict[str, list[str]]:
    """Return, for the events and each of the new `tables`, the attributes that have a value in this batch."""
    aggregates = {table: ("count", f"new_{table}") for table in tables} | {EVENTS.name: ("sum", "event_counts")}
    filled_attributes = {}
    for table, (aggregate, source) in aggregates.items():
        names = log.tables[table].declared_columns.names
        if names:
            [counts] = db.table(source).aggregate(", ".join(f"{aggregate}({name})" for name in names)).fetchall()
            filled_attributes[table] = [name for name, count in zip(names, counts, strict=True) if count]
    return filled_attributes


def commit_batch(
    workspace: Workspace,
    log: EventLog,
    engine: QueryEngine,
    *,
    file_reads: FileReads,
    dimensions: DimensionUpdate,
    events: EventUpdate,
    journal_cursor: int,
) -> None:
    """Write the batch, unless it would change nothing."""
    db = engine.db
    file_reads.finish_reads(db)
    days = _compute_count_changes(db, log, events, file_reads)
    has_same_reads = all(log.files.get(key) == read for key, read in file_reads.reads.items())
    if has_same_reads and journal_cursor == log.journal_cursor and not (days or dimensions.row_counts):
        return
    optional_tables = [*APPEND_ONLY_TABLES, *map(FILE_ROW_TABLES.__getitem__, dimensions.row_counts)]
    tables = [name for name in optional_tables if db.sql(f"FROM new_{name} LIMIT 1").fetchall()]
    tables += dimensions.row_counts
    batch = BatchManifest(
        format=2,
        number=log.number + 1,
        created=workspace.clock.now(),
        timezone=workspace.settings.logs.timezone,
        journal_cursor=journal_cursor,
        files=file_reads.reads,
        days=days,
        tables=tables,
        rewritten_days=events.rewritten_days,
        held=dimensions.held_changes,
        filled_attributes=_list_filled_attributes(db, log, tables),
    )
    with log.store.write_atomically(log.get_batch_path(batch)) as staging_path:
        staging_path.mkdir()
        engine.write_days("batch_events", log.tables[EVENTS.name], log.store, log.get_batch_path(batch), staging_path)
        for table in batch.tables:
            rows = db.table(f"new_{table}").order("ALL")
            rows.to_parquet(str(staging_path / f"{table}.parquet"), compression="zstd")
        write_record(staging_path / MANIFEST_FILE, batch)
