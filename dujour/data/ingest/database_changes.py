"""Compares the partitions of a SQL source with their last reads."""

from collections.abc import Collection
from dataclasses import replace

from dujour.core.base_model import compute_digest
from dujour.core.columns import TableSchema
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import FileRead
from dujour.data.event_log import EventLog
from dujour.data.ingest.source_file import ParseOptions, RetractionScope, SourceFile, describe_file
from dujour.data.readers.database.partition import DatabasePartition
from dujour.data.readers.database.source_names import get_source_label


def _find_lookback_start(reads: Collection[FileRead], lookback_days: int, options: ParseOptions) -> FileRead | None:
    """Return the newest of `reads` that starts `lookback_days` before the newest one, or None to check every row.

    Every row is checked after a change of the settings, the attributes or the query.
    """
    reads_by_start = {read.start_micros: read for read in reads if read.start_micros and read.lower_bound is not None}
    if not (lookback_days and reads_by_start):
        return None
    cutoff_micros = max(reads_by_start) - lookback_days * SECONDS_PER_DAY * 10**6
    read = reads_by_start.get(max((start for start in reads_by_start if start <= cutoff_micros), default=0))
    return read if read and options.has_same_settings(read) and read.attributes == options.attributes else None


def _is_before(read: FileRead, other: FileRead) -> bool:
    """Compare two partitions by their first events, or by their labels if one has no valid row."""
    if read.start_micros and other.start_micros:
        return read.start_micros < other.start_micros
    return read.path < other.path


def _choose_retraction_scope(
    partition: DatabasePartition, previous_read: FileRead | None, options: ParseOptions
) -> RetractionScope:
    """A partition that has shrunk may have been purged, so its events are kept unless deletes are mirrored."""
    if not previous_read or partition.database.mirror_deletes or partition.row_count >= previous_read.row_count:
        return RetractionScope.LAST_READ
    return RetractionScope.NONE if options.has_same_settings(previous_read) else RetractionScope.LAST_READ_IN_RANGE


def describe_partitions(
    workspace: Workspace, log: EventLog, source: str, schema: TableSchema, options: ParseOptions, *, is_explicit: bool
) -> list[SourceFile]:
    """Return the partitions of the `sql:` source, and an empty one for each that had rows and now has none.

    With `is_explicit`, it returns only those that have rows, and ignores `database.lookback_days`.
    """
    from dujour.data.readers.database.queries import list_partitions  # Importing SQLAlchemy slows start-up.

    settings = workspace.settings
    options = options._replace(settings_digest=compute_digest([options.settings_digest, source]))
    prefix = f"{get_source_label(source, schema.name, settings.logs)}/"
    reads = [read for key, read in log.files.items() if key.startswith(prefix) and read.row_count and not is_explicit]
    first_read = _find_lookback_start(reads, settings.database.lookback_days, options)
    if first_read:
        reads = [read for read in reads if not _is_before(read, first_read)]
    partitions = list_partitions(source, schema, settings, first_read.lower_bound if first_read else None)
    labels = {partition.label for partition in partitions}
    partitions += [DatabasePartition(read.path, settings.database, "") for read in reads if read.path not in labels]
    sources = []
    for partition in partitions:
        described = describe_file(workspace, log, partition, options)
        read = described.read.replace(row_count=partition.row_count, lower_bound=partition.lower_bound)
        scope = _choose_retraction_scope(partition, described.previous_read, options)
        if scope is RetractionScope.LAST_READ and described.previous_read and not settings.database.mirror_deletes:
            partition = replace(partition, min_row_count=described.previous_read.row_count)
        sources.append(described._replace(file=partition, read=read, retraction_scope=scope))
    return sources
