"""Reads the changes in the source files and the journal, and commits them as one batch."""

from collections.abc import Callable, Collection, Sequence

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.data.batch_directory import advance_head
from dujour.data.deleted_users import DeletedUsers, read_deleted_users
from dujour.data.engines.base import QueryEngine
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest import quarantine
from dujour.data.ingest.batch_commit import commit_batch
from dujour.data.ingest.dimension_update import DimensionUpdate
from dujour.data.ingest.event_update import EventUpdate
from dujour.data.ingest.file_reads import FileReads
from dujour.data.ingest.report import IngestReport, build_report, finish_report
from dujour.data.ingest.source_changes import (
    list_deleted_files,
    list_dimension_files,
    list_files_to_read,
)
from dujour.data.ingest.staging import JournalEntries
from dujour.data.journal.posted_rows import PostedRow
from dujour.data.readers.value_macros import install_macros
from dujour.data.stored_tables import QUARANTINE, VERSIONED_TABLES
from dujour.data.user_deletion import erase_from_entries
from dujour.storage.factory import get_store


def _quarantine_event_rows(
    engine: QueryEngine, log: EventLog, update: EventUpdate, file_reads: FileReads, deleted_users: DeletedUsers
) -> None:
    """Add the invalid event rows to `new_quarantine`, and then erase `deleted_users` from all of its entries."""
    if update.reason_counts:
        format_1_paths = [path for path, read in log.files.items() if not read.has_provenance]
        earlier_paths = [*file_reads.list_superseded_paths(), *format_1_paths]
        quarantine.add_event_entries(engine, log, update.part_paths, earlier_paths)
    if log.schema.event_file.declared_columns.names:
        quarantine.add_attribute_entries(engine, update.part_paths)
    erase_from_entries(engine.db, "new_quarantine", deleted_users)


def ingest_batch(
    workspace: Workspace,
    events: Sequence[str] | None = None,
    places: Sequence[str] | None = None,
    users: Sequence[str] | None = None,
    journal: Callable[[int], JournalEntries] = lambda cursor: (),
    *,
    read_posted_rows: Callable[[int], Sequence[PostedRow]] = lambda cursor: (),
    replace: bool = False,
    accepted_tables: Collection[str] = (),
) -> IngestReport:
    """Read new data into one batch of the log, and return its counts. An error leaves the log unchanged.

    Args:
        workspace: The workspace whose log is extended.
        events: The event sources to read. None means the configured files that have changed.
        places: The same for the places table.
        users: The same for the users table.
        journal: A function that returns the journal entries after a cursor.
        read_posted_rows: A function that returns the journal's places and users after a cursor.
        replace: If True, each file of `events` replaces all of its earlier rows.
        accepted_tables: The tables whose updates are applied without checks.

    Raises:
        UsageError: If `replace` is set without `events`, or a source does not exist.
        DataValidationError: If a file cannot be read.
    """
    if replace and not events:
        raise UsageError(
            "`--replace` needs the event files whose earlier rows to replace.", "Pass their paths as arguments."
        )
    with get_store(workspace).acquire_lock(workspace.paths.log_batches):
        log = EventLog.open(workspace).use_stored_names()
        explicit_sources = {log.schema.places: places, log.schema.users: users}
        dimension_sources = {
            schema: list_dimension_files(workspace, log, schema, sources)
            for schema, sources in explicit_sources.items()
        }
        event_sources = list_files_to_read(workspace, log, log.schema.event_file, events)
        deleted_files = list_deleted_files(workspace, log) if events is None else {}
        entries = journal(log.journal_cursor)
        journal_cursor = entries[-1][0] if entries else log.journal_cursor
        posted_rows = [row for row in read_posted_rows(log.journal_cursor) if row.entry_number <= journal_cursor]
        report = IngestReport()
        if entries or event_sources or deleted_files or any(dimension_sources.values()):
            with open_engine(workspace.settings, limit_memory=True) as engine:
                db = engine.db
                deleted_users = read_deleted_users(workspace)
                install_macros(db, workspace.settings.logs)
                log.register_in_duckdb(db, [], ["quarantine", *VERSIONED_TABLES])
                db.execute(f"CREATE TABLE new_quarantine ({QUARANTINE.format_ddl()})")
                file_reads = FileReads(log, deleted_files)

                dimensions = DimensionUpdate(workspace, log, db, file_reads, deleted_users)
                for schema, sources in dimension_sources.items():
                    dimensions.update_table(
                        schema,
                        sources,
                        [row for row in posted_rows if row.table == schema.name],
                        is_accepted=schema.name in accepted_tables,
                        is_explicit=explicit_sources[schema] is not None,
                    )

                update = EventUpdate(workspace, log, engine, event_sources)
                update.load_rows(entries, deleted_users)
                file_reads.record_reads(log.schema.event_file, event_sources, list(update.reads.values()))
                update.resolve_changes(list(deleted_files), dimensions.list_catalog_places(), replace=replace)
                _quarantine_event_rows(engine, log, update, file_reads, deleted_users)

                commit_batch(
                    workspace,
                    log,
                    engine,
                    file_reads=file_reads,
                    dimensions=dimensions,
                    events=update,
                    journal_cursor=journal_cursor,
                )
                report = build_report(db, file_reads, dimensions, update)
            log = EventLog.open(workspace)
        advance_head(workspace, log.number)
        return finish_report(log, report)
