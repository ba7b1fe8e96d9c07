"""The in-process query engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dujour.core.columns import TableSchema
from dujour.core.errors import QueryError
from dujour.core.progress import track_progress
from dujour.data.engines.base import ParquetScan, QueryEngine, TablePart, build_empty_query
from dujour.data.engines.day_partitions import write_day_partitions
from dujour.data.engines.user_queries import cancel_on_timeout, describe_query_error
from dujour.storage.base import Store

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection


MAX_VALIDATION_SAMPLE_ROWS = 200_000


@lru_cache(256)
def _translate_query(query: str) -> str:
    """Translate `query` from Spark SQL to DuckDB SQL."""
    import sqlglot

    return sqlglot.transpile(query, "spark", "duckdb", unsupported_level=sqlglot.ErrorLevel.RAISE)[0]


def _build_scan_query(scan: ParquetScan, schema: TableSchema, paths: Sequence[Path], columns: Sequence[str]) -> str:
    from duckdb import ConstantExpression

    fields = ", ".join(
        f"'{column.name}': {{name: '{column.name}', type: '{column.data_type}', default_value: NULL}}"
        for column in schema
        if column.name not in scan.computed
    )
    return f"""SELECT {scan.format_projection(columns)}
        FROM read_parquet({ConstantExpression(list(map(str, paths)))},
            schema = MAP {{{fields}}}, hive_partitioning = false, filename = true)
        WHERE {scan.where}"""


class DuckDBEngine(QueryEngine):
    """Translates each query with SQLGlot, and runs it in `db`."""

    def __init__(self, db: "DuckDBPyConnection") -> None:
        self.db = db

    def register_scans(
        self, name: str, schema: TableSchema, store: Store, scans: Sequence[ParquetScan], columns: Sequence[str]
    ) -> None:
        queries = [
            _build_scan_query(scan, schema, store.fetch_files(scan.files), columns) for scan in scans if scan.files
        ]
        query = " UNION ALL ".join(queries) or build_empty_query(schema.select_columns(columns))
        self.db.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def load_parts(
        self,
        name: str,
        ddl: str,
        parts: Sequence[TablePart],
        setup_connection: Callable[["DuckDBPyConnection"], None],
    ) -> list[Any]:
        setup_connection(self.db)
        self.db.execute(f"CREATE TABLE {name} ({ddl})")
        chunk_metadata = []
        for part in track_progress(parts, len(parts), "Reading events"):
            for query, metadata in part.prepare(self.db):
                self.db.execute(f"INSERT INTO {name} BY NAME {query}")
                chunk_metadata.append(metadata)
        return chunk_metadata

    def register_table(self, name: str, table: "pa.Table") -> None:
        self.db.register(name, table)

    def define_table(self, name: str, query: str, *, as_view: bool = False) -> None:
        relation_type = "VIEW" if as_view else "TABLE"
        self.db.execute(f"CREATE OR REPLACE TEMP {relation_type} {name} AS {_translate_query(query)}")

    def drop_table(self, name: str) -> None:
        self.db.execute(f"DROP TABLE IF EXISTS {name}")

    def collect_table(self, name: str, query: str) -> None:
        self.db.execute(f"CREATE OR REPLACE TEMP VIEW {name} AS {_translate_query(query)}")

    @contextmanager
    def collect_user_query(self, name: str, query: str, timeout_seconds: float) -> Iterator[None]:
        import duckdb

        try:
            with cancel_on_timeout(timeout_seconds, self.db.interrupt):
                self.db.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {query}")
        except duckdb.Error as error:
            raise QueryError(describe_query_error(error)) from None
        try:
            yield
        finally:
            self.drop_table(name)

    def get_dataframe(self, name: str) -> Any:
        """Return a sample, because a pandas frame must fit in memory."""
        return self.db.sql(f"FROM {name} USING SAMPLE reservoir({MAX_VALIDATION_SAMPLE_ROWS} ROWS) REPEATABLE (0)").df()

    def write_days(self, name: str, schema: TableSchema, store: Store, target_path: Path, staging_path: Path) -> None:
        write_day_partitions(self.db, name, schema, staging_path)
