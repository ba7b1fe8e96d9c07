"""Merges a week's small batches into one, so that frequent ingests do not leave the log in many small files."""

import shutil
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path
from zoneinfo import ZoneInfo

from dujour.core.schema import EVENT_KINDS
from dujour.core.workspace import Workspace
from dujour.data.batch_directory import list_stored_batches
from dujour.data.batch_manifest import BatchManifest, TableVersion, list_table_versions, sum_day_counts
from dujour.data.engines.day_partitions import write_day_partitions
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.engines.duckdb_engine import DuckDBEngine
from dujour.data.event_log import EventLog
from dujour.data.stored_tables import DAY, EVENTS, VERSIONED_TABLES
from dujour.storage.atomic_files import write_record
from dujour.storage.base import MANIFEST_FILE
from dujour.storage.factory import get_store

SMALL_BATCH_MAX_ROWS = 1_000_000
# The delay before a merge, for runs that have pinned a batch, and again before a removal, for readers of its files.
GRACE_PERIOD = timedelta(days=2)
_ROW_COUNT_NAMES = (*EVENT_KINDS, "quarantined")


def _find_merge_groups(log: EventLog, now: datetime) -> Iterator[list[BatchManifest]]:
    """Yield each run of two or more small, unmerged batches of one ISO week that ended over GRACE_PERIOD ago."""

    def get_merge_week(batch: BatchManifest) -> tuple[int, int] | None:
        row_count = sum(max(0, counts.get(name, 0)) for counts in batch.days.values() for name in _ROW_COUNT_NAMES)
        is_small = not batch.first and row_count + sum(batch.rewritten_days.values()) < SMALL_BATCH_MAX_ROWS
        return batch.created.isocalendar()[:2] if is_small else None

    cutoff_week = (now - GRACE_PERIOD).isocalendar()[:2]
    for week, batches in groupby(log.batches, get_merge_week):
        group = list(batches)
        if week and week < cutoff_week and len(group) > 1:
            yield group


def _list_daily_versions(log: EventLog, table: str, zone: ZoneInfo) -> list[tuple[TableVersion, Path]]:
    """Return the first version of `table`, and the last of each day: the only versions that a backfill reads."""
    versions = list_table_versions(log.directory, log.batches, table)
    last_of_day = {version.ingested_at.astimezone(zone).date(): index for index, (version, _) in enumerate(versions)}
    return [versions[index] for index in sorted({0, *last_of_day.values()})] if versions else []


def _merge_group(log: EventLog, group: list[BatchManifest], now: datetime) -> None:
    """Write one merged batch with the contents of the batches in `group`."""
    group_log = EventLog(log.store, log.directory, group, log.schema).use_stored_names()
    events = group_log.tables[EVENTS.name]
    tables = sorted({table for batch in group for table in batch.tables})
    days = {day: dict(counts) for day, counts in sum_day_counts(group).items()}
    append_only_tables = [table for table in tables if table not in VERSIONED_TABLES]
    version_paths = {
        version.replace(file_name=f"{table}-{version.batch_number:06}.parquet"): path
        for table in VERSIONED_TABLES
        for version, path in _list_daily_versions(group_log, table, ZoneInfo(group[0].timezone))
    }
    merged = group[-1].replace(
        format=2,
        first=group[0].number,
        created=now,
        files=group_log.files,
        days=days,
        tables=tables,
        held={table: change for batch in group for table, change in batch.held.items()},
        merged_versions=list(version_paths),
        filled_attributes={
            table: sorted({name for batch in group for name in batch.filled_attributes.get(table, ())})
            for table in {table for batch in group for table in batch.filled_attributes}
        },
    )
    with (
        open_duckdb(merged.timezone, limit_memory=True) as db,
        log.store.write_atomically(log.get_batch_path(merged)) as staging_path,
    ):
        staging_path.mkdir()
        event_columns = events.add_columns(DAY).names
        group_log.register_tables(DuckDBEngine(db), days, ["events", *append_only_tables], event_columns)
        write_day_partitions(db, "stored_events", events, staging_path)
        for table in append_only_tables:
            rows = db.table(f"stored_{table}").order("ALL")
            rows.to_parquet(str(staging_path / f"{table}.parquet"), compression="zstd")
        for version, path in version_paths.items():
            shutil.copyfile(log.store.pull_path(path), staging_path / version.file_name)
        row_counts = dict(db.sql("SELECT day, count(*) FROM stored_events GROUP BY day").fetchall())
        rewritten_days = {day: row_counts.get(day, 0) for batch in group for day in batch.rewritten_days}
        write_record(staging_path / MANIFEST_FILE, merged.replace(rewritten_days=rewritten_days))


def merge_batches(workspace: Workspace) -> int:
    """Merge the small batches of past weeks, and return the number of batches that were merged.

    The replaced batches are removed by a later call, once GRACE_PERIOD has passed.
    """
    now = workspace.clock.now()
    with get_store(workspace).acquire_lock(workspace.paths.log_batches):
        log = EventLog.open(workspace)
        groups = list(_find_merge_groups(log, now))
        for group in groups:
            _merge_group(log, group, now)
        mature_batches = [batch for batch in log.batches if batch.first and batch.created < now - GRACE_PERIOD]
        for batch in list_stored_batches(workspace):
            if any(merged.is_replacement_for(batch) for merged in mature_batches):
                log.store.remove_path(log.get_batch_path(batch))
    return sum(map(len, groups))
