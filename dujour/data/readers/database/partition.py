"""The input types of a SQL source. Importing them loads no database library."""

from dataclasses import dataclass

from dujour.core.settings import DatabaseSettings

Bound = str | int | float


@dataclass(frozen=True)
class DatabasePartition:
    """About one day of the events of a SQL source, or all of its places or users."""

    label: str  # Stands for the path of a file, in manifests and messages. It holds neither the URL nor the query.
    database: DatabaseSettings
    statement: str  # Selects each row as the text of a JSON object. Empty if the partition no longer has rows.
    row_count: int = 0
    checksum: str = ""
    lower_bound: Bound | None = None  # The minimum of the timestamp column, if later days have greater values.
    min_row_count: int = 0  # Fetching fewer rows is an error, because the missing ones would be retracted.

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class DatabaseBatch:
    """Consecutive rows of a partition as JSON Lines, with the subset of the `Path` interface that the readers use."""

    label: str
    content: bytes
    name = "rows.jsonl"

    def __str__(self) -> str:
        return self.label

    def read_bytes(self) -> bytes:
        return self.content
