"""The manifest of a batch of the stored log."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime
from pathlib import Path
from typing import Literal

from dujour.core.base_model import FrozenModel
from dujour.core.schema import EVENT_KINDS

JOURNAL_SOURCE_KEY = "journal"  # The source key and file name of the rows that were posted to the API.


class FileRead(FrozenModel):
    """The last read of one source file. It supersedes the provenance and quarantine entries of earlier reads.

    A manifest of format 1 has only `fingerprint` and `columns`, and supersedes nothing.
    """

    fingerprint: str  # The digest of the file's version and the `logs` settings. Empty once the file is deleted.
    columns: list[str] = []  # The canonical names of the columns that were read.
    table: str = ""
    path: str = ""  # The absolute path, as in the quarantine table.
    version: str = ""  # The digest of the file's version, without the settings.
    start_micros: int | None = None  # The earliest timestamp among its valid rows.
    quarantined_count: int = 0
    attributes: dict[str, list[str]] = {}  # The attributes that were declared, by stored name, with their mapping.
    source_timezone: str = ""  # The value of `logs.source_timezone`.
    row_count: int = 0  # This and `lower_bound` are set only for a `DatabasePartition`.
    lower_bound: str | int | float | None = None

    @property
    def has_provenance(self) -> bool:
        return bool(self.path)


class HeldChange(FrozenModel):
    """An update of the places or users table that failed its checks, and waits for `dujour accept`."""

    findings: list[str]
    files: list[str]


class TableVersion(FrozenModel):
    """One stored version of the places or users table."""

    table: str
    batch_number: int
    ingested_at: datetime
    file_name: str
    filled_attributes: tuple[str, ...] = ()


class BatchManifest(FrozenModel):
    """The metadata of one batch: the files that it read, the tables that it stores and its changes to day counts."""

    format: Literal[1, 2] = 1
    number: int
    created: datetime
    timezone: str
    journal_cursor: int
    files: dict[str, FileRead]  # Keyed by source key.
    # The change in each day's count of each event kind, and of `quarantined`, `rated` and `unknown_place`. Under
    # an attribute's stored name is the count of the user actions that have a value of it.
    days: dict[date, dict[str, int]]
    tables: list[str]
    first: int | None = None  # Set in a merged batch, which replaces the batches from `first` to `number`.
    rewritten_days: dict[date, int] = {}  # Row counts of the days whose events and observations it stores in full.
    held: dict[str, HeldChange | None] = {}  # Keyed by table. None ends an earlier batch's hold.
    merged_versions: list[TableVersion] = []
    filled_attributes: dict[str, list[str]] = {}  # By table: the stored names of the attributes that have a value.

    @property
    def name(self) -> str:
        return f"{self.first:06}-{self.number:06}" if self.first else f"{self.number:06}"

    def is_replacement_for(self, other: "BatchManifest") -> bool:
        """Return whether this is a merged batch that contains the unmerged batch `other`."""
        return self.first is not None and other.first is None and self.first <= other.number <= self.number

    def has_events(self, day: date) -> bool:
        """Return whether this batch stores event files for `day`."""
        if day in self.rewritten_days:
            return self.rewritten_days[day] > 0
        return not self.days.get(day, {}).keys().isdisjoint(EVENT_KINDS)

    def list_versions(self, table: str) -> list[TableVersion]:
        """Return the versions of the places or users `table` that this batch holds, oldest first."""
        if self.merged_versions:
            return [version for version in self.merged_versions if version.table == table]
        if table not in self.tables:
            return []
        version = TableVersion(
            table=table,
            batch_number=self.number,
            ingested_at=self.created,
            file_name=f"{table}.parquet",
            filled_attributes=tuple(self.filled_attributes.get(table, ())),
        )
        return [version]


def list_table_versions(
    directory: Path, batches: Iterable[BatchManifest], table: str
) -> list[tuple[TableVersion, Path]]:
    """Return each version of the places or users `table` in `batches`, oldest first, with its file in `directory`."""
    return [
        (version, directory / batch.name / version.file_name)
        for batch in batches
        for version in batch.list_versions(table)
    ]


def sum_day_counts(batches: Iterable[BatchManifest]) -> dict[date, Counter[str]]:
    """Add up the batches' changes to each day's counts. Negative and zero sums are kept."""
    days: dict[date, Counter[str]] = {}
    for batch in batches:
        for day, counts in batch.days.items():
            days.setdefault(day, Counter()).update(counts)
    return days
