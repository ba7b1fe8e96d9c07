"""Determines the Parquet files and rows that make up each table of the log."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

from dujour.core.errors import DujourError
from dujour.data.batch_manifest import BatchManifest, TableVersion, list_table_versions
from dujour.data.engines.base import ParquetScan
from dujour.data.stored_tables import (
    CONTENT_HASH,
    CONTENT_HASH_SQL,
    DAY,
    EVENTS,
    OBSERVATIONS,
    PROVENANCE,
    QUARANTINE,
    VERSIONED_TABLES,
)
from dujour.data.validation.quarantine_codes import FORMAT_1_CODE_SQL
from dujour.storage.base import FileInfo, Store

_COMPUTED_EVENT_COLUMNS = {
    CONTENT_HASH.name: CONTENT_HASH_SQL,
    DAY.name: r"regexp_extract(filename, 'day=([\d-]+)/[^/]+$', 1)::DATE",
}


def _format_list(values: Iterable[object]) -> str:
    """Return a DuckDB subquery with one row of text for each value."""
    from dujour.data.readers.value_macros import quote_literal

    return f"(SELECT unnest([{', '.join(quote_literal(str(value)) for value in values)}]::VARCHAR[]))"


@dataclass(frozen=True)
class LogScanner:
    """Builds scans over `batches`, which are in `directory`, oldest first. It lists their files once."""

    store: Store
    directory: Path
    batches: list[BatchManifest]

    @cached_property
    def _table_files(self) -> dict[Path, list[FileInfo]]:
        return {file.path: [file] for file in self.store.list_files(self.directory, "*/*.parquet")}

    @cached_property
    def _event_files(self) -> dict[Path, list[FileInfo]]:
        files_by_directory: dict[Path, list[FileInfo]] = {}
        for file in self.store.list_files(self.directory, "*/events/*/*.parquet"):
            files_by_directory.setdefault(file.path.parent, []).append(file)
        return files_by_directory

    def _require_files(self, path: Path, index: dict[Path, list[FileInfo]]) -> list[FileInfo]:
        if path not in index:
            raise DujourError(f"{path} is missing from the log.", "Restore it from a backup.")
        return index[path]

    def _list_batch_days(self, days: Iterable[date]) -> Iterator[tuple[BatchManifest, set[date]]]:
        """Yield each batch, newest first, with those of `days` that no later batch has rewritten."""
        remaining_days = set(days)
        for batch in reversed(self.batches):
            yield batch, remaining_days
            if batch.rewritten_days:
                remaining_days = remaining_days - batch.rewritten_days.keys()

    def _scan_events(self, days: Iterable[date]) -> ParquetScan:
        directories = [
            self.directory / batch.name / "events" / f"day={day}"
            for batch, batch_days in reversed(list(self._list_batch_days(days)))
            for day in sorted(batch_days & batch.days.keys())
            if batch.has_events(day)
        ]
        files = [file for directory in directories for file in self._require_files(directory, self._event_files)]
        return ParquetScan(files, computed=_COMPUTED_EVENT_COLUMNS)

    def _list_versions_from(self, table: str, batch_number: int | None) -> list[tuple[TableVersion, Path]]:
        """Return the version of `table` as of `batch_number`, or its first if there was none, and the later ones."""
        versions = list_table_versions(self.directory, self.batches, table)
        eligible_count = sum(batch_number is None or version.batch_number <= batch_number for version, _ in versions)
        return versions[max(0, eligible_count - 1) :]

    def _scan_version(self, table: str, batch_number: int | None) -> ParquetScan:
        paths = [path for _, path in self._list_versions_from(table, batch_number)[:1]]
        return ParquetScan([file for path in paths for file in self._require_files(path, self._table_files)])

    def list_backfill_scans(
        self, table: str, batch_number: int | None, stored_names: Iterable[str]
    ) -> list[tuple[set[str], ParquetScan]]:
        """Return the sources of the attributes that have no value in the places or users `table` as of `batch_number`.

        Each is the earliest later version that has values of some of `stored_names`, and is returned with those names.
        """
        missing_names = set(stored_names)
        scans = []
        for index, (version, path) in enumerate(self._list_versions_from(table, batch_number)):
            filled_names = missing_names.intersection(version.filled_attributes)
            missing_names -= filled_names
            if index and filled_names:
                scans.append((filled_names, ParquetScan(self._require_files(path, self._table_files))))
        return scans

    def _list_conditions(self, table: str, days: Iterable[date]) -> Iterator[tuple[BatchManifest, str]]:
        """Yield the batches that hold `table`, each with the condition on its rows that no later batch supersedes."""
        reread_keys: set[str] = set()
        for batch, batch_days in self._list_batch_days(days):
            if table in batch.tables:
                superseded = {key: read.path or key for key, read in batch.files.items() if key in reread_keys}
                if table == OBSERVATIONS.name:
                    yield batch, f"day::VARCHAR IN {_format_list(sorted(batch_days))}"
                elif table == QUARANTINE.name and superseded:
                    yield batch, f"file NOT IN {_format_list(superseded.values())}"
                elif table == PROVENANCE.name and superseded:
                    yield batch, f"source_key NOT IN {_format_list(superseded)}"
                else:
                    yield batch, "true"
            reread_keys.update(
                name for key, read in batch.files.items() if read.has_provenance for name in (key, read.path)
            )

    def list_scans(self, table: str, days: Iterable[date], dimension_batch: int | None = None) -> list[ParquetScan]:
        """Return the scans of the current rows of `table`. The arguments are those of `EventLog.register_tables`."""
        if table == EVENTS.name:
            return [self._scan_events(days)]
        if table in VERSIONED_TABLES:
            return [self._scan_version(table, dimension_batch)]
        groups: dict[tuple[str, bool], list[FileInfo]] = {}
        for batch, condition in self._list_conditions(table, days):
            files = self._require_files(self.directory / batch.name / f"{table}.parquet", self._table_files)
            groups.setdefault((condition, table == QUARANTINE.name and batch.format == 1), []).extend(files)
        return [
            ParquetScan(files, condition, {"code": FORMAT_1_CODE_SQL} if lacks_codes else {})
            for (condition, lacks_codes), files in groups.items()
        ]
