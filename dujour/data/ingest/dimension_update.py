"""Computes the changes that the source files and the posted rows make to the places and users tables."""

from collections.abc import Sequence

import duckdb
import pyarrow as pa

from dujour.core.columns import TableSchema
from dujour.core.schema import SCHEMA
from dujour.core.workspace import Workspace
from dujour.data.batch_manifest import HeldChange
from dujour.data.deleted_users import DeletedUsers
from dujour.data.event_log import EventLog
from dujour.data.ingest.dimension_tables import DELISTED_TIMESTAMP, update_dimension_table
from dujour.data.ingest.file_reads import FileReads
from dujour.data.ingest.posted_row_merge import format_file_rows_query, merge_posted_rows, restore_posted_values
from dujour.data.ingest.source_changes import (
    list_backfilled_attributes,
)
from dujour.data.ingest.source_file import SourceFile
from dujour.data.journal.posted_rows import PostedRow
from dujour.data.stored_tables import FILE_ROW_TABLES
from dujour.data.validation.dimension_checks import check_dimension_update, hold_dimension_update


class DimensionUpdate:
    """The changes that one ingest makes to the places and users. `db` gets `new_NAME` for each updated table."""

    def __init__(
        self,
        workspace: Workspace,
        log: EventLog,
        db: duckdb.DuckDBPyConnection,
        file_reads: FileReads,
        deleted_users: DeletedUsers,
    ) -> None:
        self._workspace = workspace
        self._log = log
        self._db = db
        self._file_reads = file_reads
        self._deleted_users = deleted_users
        self.held_changes: dict[str, HeldChange | None] = {}
        self.row_counts: dict[str, int] = {}  # The number of rows read for each updated table.

    def _apply_files(
        self, schema: TableSchema, sources: Sequence[SourceFile], *, is_accepted: bool, is_explicit: bool
    ) -> None:
        is_full_update = is_explicit or schema.name in self._log.held_changes
        backfilled_names = None if is_full_update else list_backfilled_attributes(sources)
        files = [source.file for source in sources]
        results = update_dimension_table(
            self._db, schema, format_file_rows_query(schema), files, self._workspace.settings.logs, backfilled_names
        )
        restore_posted_values(self._db, schema)
        self.row_counts[schema.name] = sum(result.row_count for result in results)
        reads = [source.read.replace(columns=result.columns) for source, result in zip(sources, results, strict=True)]
        self._file_reads.record_reads(schema, sources, reads)
        self.held_changes[schema.name] = None
        if not is_accepted:
            failed_checks = check_dimension_update(self._db, schema, self._workspace.clock.now().isoformat())
            if failed_checks:
                hold_dimension_update(self._db, schema, failed_checks)
                file_rows = FILE_ROW_TABLES[schema.name]
                self._db.execute(f"CREATE OR REPLACE TABLE new_{file_rows} AS FROM stored_{file_rows}")
                paths = [read.path for read in reads]
                self.held_changes[schema.name] = HeldChange(findings=list(failed_checks.values()), files=paths)

    def update_table(
        self,
        schema: TableSchema,
        sources: Sequence[SourceFile],
        posted_rows: Sequence[PostedRow],
        *,
        is_accepted: bool,
        is_explicit: bool,
    ) -> None:
        """Update the places or users table from `sources`, and then from `posted_rows`.

        Unless `is_accepted`, an update from files that fails its checks is held.
        """
        name = schema.name
        if sources:
            self._apply_files(schema, sources, is_accepted=is_accepted, is_explicit=is_explicit)
        if posted_rows:
            merge_posted_rows(self._db, schema, posted_rows)
            self.row_counts[name] = self.row_counts.get(name, 0) + len(posted_rows)
        if name == SCHEMA.users.name and name in self.row_counts:
            for table in (name, FILE_ROW_TABLES[name]):
                self._db.execute(f"DELETE FROM new_{table} WHERE {self._deleted_users.format_sql_condition('user_id')}")

    def list_catalog_places(self) -> pa.Table:
        """Return the ids of the places table, or none if only posted places are in it, since it is then no catalog."""
        version = "new" if SCHEMA.places.name in self.row_counts else "stored"
        return self._db.sql(
            f"""SELECT place_id FROM {version}_places WHERE (SELECT count(*) FROM {version}_places) > (
                SELECT count(*) FROM {version}_{FILE_ROW_TABLES["places"]} WHERE closed_at = {DELISTED_TIMESTAMP})"""
        ).to_arrow_table()
