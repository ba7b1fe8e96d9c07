"""Collects the records of the source files that one batch has read, or has found to be deleted."""

from collections.abc import Sequence

import duckdb

from dujour.core.columns import TableSchema, get_public_name
from dujour.data.batch_manifest import FileRead
from dujour.data.event_log import EventLog
from dujour.data.ingest import quarantine
from dujour.data.ingest.source_file import SourceFile


class FileReads:
    """The `files` of a batch's manifest, and the columns that those files have lost."""

    def __init__(self, log: EventLog, deleted_files: dict[str, FileRead]) -> None:
        self._log = log
        self.reads = dict(deleted_files)  # By source key.
        self.missing_columns: dict[str, list[str]] = {}  # By path.

    def record_reads(self, schema: TableSchema, sources: Sequence[SourceFile], reads: Sequence[FileRead]) -> None:
        """Store `reads`, and record each changed file that lacks a column of its last read or of the previous file."""
        earlier_reads = (
            read for read in reversed(self._log.files.values()) if read.table == schema.name and read.columns
        )
        columns = next((read.columns for read in earlier_reads), [])
        for source, read in zip(sources, reads, strict=True):
            expected_columns = source.previous_read.columns if source.previous_read else columns
            missing_columns = [
                get_public_name(name) for name in expected_columns if name in schema.names and name not in read.columns
            ]
            if source.has_changed and read.columns and missing_columns:
                self.missing_columns[read.path] = missing_columns
            columns = read.columns or columns
            self.reads[source.key] = read.replace(table=schema.name)

    def list_superseded_paths(self) -> list[str]:
        """Return the paths whose quarantine entries this batch replaces. They differ once the workspace has moved."""
        earlier_reads = (self._log.files[key] for key in self.reads if key in self._log.files)
        return [read.path for read in (*self.reads.values(), *earlier_reads)]

    def finish_reads(self, db: duckdb.DuckDBPyConnection) -> None:
        """Set the `quarantined_count` of each read, and add the deletion records of moved files."""
        entry_counts = dict(db.sql("SELECT file, count(*) FROM new_quarantine GROUP BY file").fetchall())
        paths = set(self.list_superseded_paths())
        moved_files = quarantine.find_moved_files(db, self._log)
        reads = {path: read for path, read in moved_files.items() if path not in paths} | self.reads
        self.reads = {
            key: read.replace(quarantined_count=entry_counts.get(read.path, 0)) for key, read in reads.items()
        }
