"""Determines which source files an ingest must read, and which have been deleted."""

from collections.abc import Sequence
from pathlib import Path

from dujour.core.columns import TableSchema
from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import FileRead
from dujour.data.event_log import EventLog
from dujour.data.ingest.database_changes import describe_partitions
from dujour.data.ingest.snapshot_order import sort_oldest_first
from dujour.data.ingest.source_file import ParseOptions, SourceFile, describe_file
from dujour.data.readers.database.source_names import LABEL_PREFIX, is_sql_source, resolve_label
from dujour.data.readers.input_files import FORMAT_HINT, InputFile
from dujour.data.readers.sources import find_configured_inputs, find_files, is_remote
from dujour.data.stored_frames import find_frame_files
from dujour.data.stored_tables import DIMENSION_TABLES


def find_configured_files(workspace: Workspace, schema: TableSchema) -> list[InputFile]:
    """Return the files or the database partitions that the settings name for `schema`, and then its stored frames."""
    roots = [workspace.root, workspace.paths.home, *filter(None, [workspace.settings.storage.url])]
    workspace_prefixes = tuple(
        f"{root}/{path.name}/" for root in roots for path in (workspace.paths.data, workspace.paths.feature_repo)
    )
    files = find_configured_inputs(workspace.settings, schema, workspace.root)
    user_files = [file for file in files if not str(file).startswith(workspace_prefixes)]
    return [*user_files, *find_frame_files(workspace, schema.name)]


def _describe_explicit_source(
    workspace: Workspace, log: EventLog, schema: TableSchema, source: str, options: ParseOptions
) -> list[SourceFile]:
    logs = workspace.settings.logs
    source = resolve_label(source, schema.name, logs)
    if is_sql_source(source):
        return describe_partitions(workspace, log, source, schema, options, is_explicit=True)
    files = find_files(source, Path.cwd(), logs.format)
    if not files:
        raise UsageError(
            f"{source} has no CSV, TSV, JSON Lines, Parquet or .xlsx file.", f"Correct the path. {FORMAT_HINT}"
        )
    return [describe_file(workspace, log, file, options) for file in files]


def _describe_configured_source(
    workspace: Workspace, log: EventLog, schema: TableSchema, options: ParseOptions
) -> list[SourceFile]:
    source = getattr(workspace.settings.logs, schema.name)
    if not is_sql_source(source):
        return [describe_file(workspace, log, file, options) for file in find_configured_files(workspace, schema)]
    frames = [describe_file(workspace, log, file, options) for file in find_frame_files(workspace, schema.name)]
    return [*describe_partitions(workspace, log, source, schema, options, is_explicit=False), *frames]


def list_files_to_read(
    workspace: Workspace, log: EventLog, schema: TableSchema, explicit_sources: Sequence[str] | None
) -> list[SourceFile]:
    """Return all the files of `explicit_sources`, or if that is None, the configured ones that have changed.

    The configured files of the places or the users table are read together if any of them has changed. A file
    also counts as changed if the attributes of `schema` have. A database partition counts as a file.
    """
    options = ParseOptions.from_settings(workspace.settings.logs, schema)
    if explicit_sources is not None:
        groups = (_describe_explicit_source(workspace, log, schema, source, options) for source in explicit_sources)
        return list({source.key: source for group in groups for source in group}.values())
    sources = _describe_configured_source(workspace, log, schema, options)
    changed = [source for source in sources if source.has_changed or source.has_new_attributes]
    return sources if changed and schema.name in DIMENSION_TABLES else changed


def list_dimension_files(
    workspace: Workspace, log: EventLog, schema: TableSchema, explicit_sources: Sequence[str] | None
) -> list[SourceFile]:
    """Return the files oldest first. Sources that are named one after another keep that order."""
    groups = [None] if explicit_sources is None else [[source] for source in explicit_sources]
    sources = (
        source for group in groups for source in sort_oldest_first(list_files_to_read(workspace, log, schema, group))
    )
    return list({source.key: source for source in sources}.values())


def list_backfilled_attributes(sources: Sequence[SourceFile]) -> set[str] | None:
    """Return the stored names of the attributes that are new or have a new mapping, or None if a file has changed."""
    if any(source.has_changed for source in sources):
        return None
    return {
        name
        for source in sources
        for name, headers in source.read.attributes.items()
        if source.previous_read and source.previous_read.attributes.get(name) != headers
    }


def source_exists(workspace: Workspace, key: str) -> bool:
    """Return whether the file with the source `key` is still there."""
    if key.startswith(LABEL_PREFIX):  # A partition that has lost its rows is read as an empty one.
        return bool(workspace.settings.database.url)
    return bool(find_files(key, workspace.root)) if is_remote(key) else (workspace.root / key).is_file()


def list_deleted_files(workspace: Workspace, log: EventLog) -> dict[str, FileRead]:
    """Return, by key, the record of deletion for each missing file that may still have quarantine entries."""
    return {
        key: FileRead(fingerprint="", path=read.path or key)
        for key, read in log.files.items()
        if (read.quarantined_count or not read.has_provenance) and not source_exists(workspace, key)
    }
