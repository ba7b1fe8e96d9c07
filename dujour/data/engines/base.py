"""The protocol that the DuckDB and Spark engines implement, and the types of its arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dujour.core.columns import TableSchema
from dujour.storage.base import FileInfo, Store

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection


class TablePart(NamedTuple):
    """A subset of a table's rows that is loaded independently of the others.

    `prepare` takes a DuckDB connection, on any host, and yields a query and metadata for each chunk of the rows.
    The engine runs each query before it requests the next.
    """

    prepare: Callable[["DuckDBPyConnection"], Iterable[tuple[str, Any]]]
    size: int  # The approximate size in bytes.


class ParquetScan(NamedTuple):
    """The rows of the Parquet `files` that meet `where`. Expressions are in DuckDB SQL, and may use `filename`."""

    files: Sequence[FileInfo]
    where: str = "true"
    computed: Mapping[str, str] = {}  # The expression of each column that the files do not store.

    def format_projection(self, columns: Sequence[str]) -> str:
        return ", ".join(f'{self.computed[name]} AS "{name}"' if name in self.computed else name for name in columns)


def build_empty_query(schema: TableSchema) -> str:
    """Return a DuckDB query with the columns of `schema` and no rows."""
    null_values = ", ".join(f'NULL::{column.data_type} AS "{column.name}"' for column in schema)
    return f"SELECT {null_values} WHERE false"


class QueryEngine(Protocol):
    """Runs queries over the whole log. Each `query` is in Spark SQL, whichever engine runs it."""

    db: "DuckDBPyConnection"  # The local database, which holds the results that fit on one machine.

    def register_scans(
        self, name: str, schema: TableSchema, store: Store, scans: Sequence[ParquetScan], columns: Sequence[str]
    ) -> None:
        """Register `columns` of the union of `scans` as the table `name`.

        A column of `schema` is NULL in the rows of a file that was written before the column was declared.
        """

    def load_parts(
        self,
        name: str,
        ddl: str,
        parts: Sequence[TablePart],
        setup_connection: Callable[["DuckDBPyConnection"], None],
    ) -> list[Any]:
        """Load `parts` as the table `name`, and return the metadata of each chunk in order. Raise the first error.

        `ddl` has the column definitions in DuckDB SQL. `setup_connection` is called on each DuckDB connection before it
        prepares a part.
        """

    def register_table(self, name: str, table: "pa.Table") -> None:
        """Register the Arrow `table` as `name`."""

    def define_table(self, name: str, query: str, *, as_view: bool = False) -> None:
        """Define the table `name` as the result of `query`. With `as_view`, the query may run again at each use."""

    def drop_table(self, name: str) -> None:
        """Drop the table `name`, if it exists."""

    def collect_table(self, name: str, query: str) -> None:
        """Make the result of `query` available in `db` as `name`."""

    def collect_user_query(self, name: str, query: str, timeout_seconds: float) -> AbstractContextManager[None]:
        """Run a user's `query`, which is in DuckDB SQL, in the workspace's time zone.

        The result is available in `db` as `name` until the context exits.

        Raises:
            QueryError: If the query fails, or cannot be translated for this engine.
            TimeoutError: If it runs for longer than `timeout_seconds`.
        """

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Return the rows of `query`."""
        self.collect_table("_rows", query)
        return self.db.table("_rows").fetchall()

    def get_dataframe(self, name: str) -> Any:
        """Return the table `name`, or a sample of it, as a data frame that Great Expectations can validate."""

    def write_days(self, name: str, schema: TableSchema, store: Store, target_path: Path, staging_path: Path) -> None:
        """Write the `schema` columns of the table `name` as `events/day=DAY/*.parquet` under `staging_path`.

        `staging_path` is the directory that `store` will commit as `target_path`.
        """
