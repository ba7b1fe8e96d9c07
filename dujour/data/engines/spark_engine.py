"""The Spark query engine. Spark runs the joins and aggregations, and each executor reads and writes with DuckDB."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot
from duckdb import DuckDBPyConnection
from py4j.protocol import Py4JError
from pyspark import AccumulatorParam
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema
from sqlglot.errors import SqlglotError

import dujour
from dujour.core.columns import TableSchema
from dujour.core.errors import DujourError, QueryError
from dujour.core.process import LOOPBACK
from dujour.core.settings import SparkSettings
from dujour.data.engines.base import ParquetScan, QueryEngine, TablePart, build_empty_query
from dujour.data.engines.day_partitions import write_day_partitions
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.engines.user_queries import cancel_on_timeout, describe_query_error
from dujour.storage.base import Store

PARTITION_BYTES = 32 << 20
FILE_ROWS = 2_000_000
BATCH_ROWS = 50_000
_DEFAULT_CONFIG: dict[str, Any] = {
    "spark.app.name": "dujour",
    "spark.driver.memory": "4g",
    "spark.driver.maxResultSize": 0,
    "spark.log.level": "ERROR",
    # A task in a nested-loop join never notices its cancellation. The reaper then restarts its executor.
    "spark.task.reaper.enabled": True,
    "spark.task.reaper.killTimeout": "60s",
    "spark.ui.enabled": False,
    "spark.ui.showConsoleProgress": False,
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": True,  # Otherwise each table keeps 200 partitions.
}


@contextmanager
def open_spark_session(settings: SparkSettings) -> Iterator[SparkSession]:
    """Open a Spark session in UTC with `settings`, and translate Spark's errors to DujourError."""
    if settings.master.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", LOOPBACK)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    config = _DEFAULT_CONFIG | settings.config | {"spark.master": settings.master, "spark.sql.session.timeZone": "UTC"}
    try:
        with SparkSession.builder.config(map=config).getOrCreate() as spark:
            yield spark
    except (PySparkException, Py4JError) as error:
        raise DujourError(
            f"Spark failed: {str(error)[:2000]}",
            "It needs Java 17 or later, and this version of dujour on each executor. `dujour doctor` checks both.",
        ) from error


class _DictAccumulatorParam(AccumulatorParam[dict[int, Any]]):
    """Merges dicts that are keyed by part index, so that a retried task adds nothing."""

    def zero(self, value: dict[int, Any]) -> dict[int, Any]:
        return {}

    def addInPlace(self, accumulated: dict[int, Any], update: dict[int, Any]) -> dict[int, Any]:
        accumulated.update(update)
        return accumulated


def _scan_file(
    store: Store, scan: ParquetScan, schema: TableSchema, columns: Sequence[str], db: DuckDBPyConnection
) -> Iterator[tuple[str, None]]:
    """Register the one file of `scan`, and yield the SQL for its `columns`."""
    [file] = scan.files
    needs_other_columns = scan.where != "true" or not scan.computed.keys().isdisjoint(columns)
    parquet_file = pq.ParquetFile(pa.BufferReader(store.read_uncached(file)))
    table = parquet_file.read(None if needs_other_columns else columns)  # It skips the columns that the file lacks.
    db.register("_file", table.append_column("filename", pa.repeat("/".join(file.path.parts[-2:]), len(table))))
    rows = f"FROM _file UNION ALL BY NAME {build_empty_query(schema)}"
    yield f"SELECT {scan.format_projection(columns)} FROM ({rows}) WHERE {scan.where}", None


@contextmanager
def _open_executor_duckdb(timezone: str) -> Iterator[DuckDBPyConnection]:
    with open_duckdb(timezone, limit_memory=True) as db:
        db.execute("SET threads = 1")  # A Spark task has one core.
        yield db


class SparkEngine(QueryEngine):
    """Runs queries on Spark, and collects their results into the driver's DuckDB."""

    def __init__(self, db: DuckDBPyConnection, spark: SparkSession, timezone: str) -> None:
        self.db = db
        self.spark = spark
        self._timezone = timezone

    def _build_dataframe(
        self,
        ddl: str,
        columns: Sequence[str],
        parts: Sequence[TablePart],
        setup_connection: Callable[[DuckDBPyConnection], None],
        on_part_done: Callable[[int, Any], None],
    ) -> DataFrame:
        """Return a lazy data frame of `columns` of `parts`.

        `on_part_done` is called on the executor with each part's index, and its chunks' metadata or its error.
        """
        context = self.spark.sparkContext
        timezone = self._timezone
        broadcast_parts = context.broadcast(list(parts))
        selection = ", ".join(f'"{name}"' for name in columns)
        select_query = f"SELECT {selection or '*'} FROM _part"
        create_statement = f"CREATE OR REPLACE TABLE _part ({ddl})"
        self.db.execute(create_statement)
        spark_schema = from_arrow_schema(self.db.sql(select_query).to_arrow_table().schema)

        driver_version = dujour.__version__

        def read_parts(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            if dujour.__version__ != driver_version:  # The executor has imported its own `dujour`.
                raise DujourError(f"An executor has dujour {dujour.__version__}, and the driver has {driver_version}.")
            with _open_executor_duckdb(timezone) as db:
                setup_connection(db)
                for part_index in (index for batch in batches for index in batch["id"].to_pylist()):
                    chunk_metadata = []
                    try:
                        for query, metadata in broadcast_parts.value[part_index].prepare(db):
                            db.execute(f"{create_statement}; INSERT INTO _part BY NAME {query}; SET TimeZone = 'UTC'")
                            yield from db.sql(select_query).to_arrow_reader(BATCH_ROWS)
                            db.execute("SET TimeZone = ?", [timezone])
                            chunk_metadata.append(metadata)
                    except DujourError as error:
                        on_part_done(part_index, error)
                    else:
                        on_part_done(part_index, chunk_metadata)

        target_partition_count = max(context.defaultParallelism, sum(part.size for part in parts) // PARTITION_BYTES)
        partition_count = max(1, min(len(parts), target_partition_count))
        return self.spark.range(len(parts), numPartitions=partition_count).mapInArrow(read_parts, spark_schema)

    def register_scans(
        self, name: str, schema: TableSchema, store: Store, scans: Sequence[ParquetScan], columns: Sequence[str]
    ) -> None:
        def raise_part_error(part_index: int, result: DujourError | list[None]) -> None:
            if isinstance(result, DujourError):
                raise result

        parts = [
            TablePart(partial(_scan_file, store, scan._replace(files=[file]), schema, columns), file.size)
            for scan in scans
            for file in scan.files
        ]
        frame = self._build_dataframe(schema.format_ddl(), columns, parts, lambda db: None, raise_part_error)
        frame.createOrReplaceTempView(name)

    def load_parts(
        self, name: str, ddl: str, parts: Sequence[TablePart], setup_connection: Callable[[DuckDBPyConnection], None]
    ) -> list[Any]:
        accumulator = self.spark.sparkContext.accumulator({}, _DictAccumulatorParam())
        frame = self._build_dataframe(
            ddl, (), parts, setup_connection, lambda part_index, result: accumulator.add({part_index: result})
        )
        # With a cache instead, the loss of an executor would make Spark reread files that may have grown since.
        frame.localCheckpoint().createOrReplaceTempView(name)
        results = [accumulator.value[part_index] for part_index in range(len(parts))]
        errors = [result for result in results if isinstance(result, DujourError)]
        if errors:
            raise errors[0]
        return [metadata for chunk_metadata in results for metadata in chunk_metadata]

    def register_table(self, name: str, table: pa.Table) -> None:
        self.spark.createDataFrame(table).createOrReplaceTempView(name)

    def define_table(self, name: str, query: str, *, as_view: bool = False) -> None:
        self.spark.sql(query).localCheckpoint().createOrReplaceTempView(name)

    def drop_table(self, name: str) -> None:
        self.spark.catalog.dropTempView(name)

    def collect_table(self, name: str, query: str) -> None:
        self.db.register(name, self.spark.sql(query).toArrow())

    @contextmanager
    def _use_duckdb_semantics(self) -> Iterator[None]:
        """Use the workspace's time zone, and let a division by zero succeed, as DuckDB does."""
        overrides = {"spark.sql.session.timeZone": self._timezone, "spark.sql.ansi.enabled": "false"}
        original_values = {key: str(self.spark.conf.get(key)) for key in overrides}
        try:
            for key, value in overrides.items():
                self.spark.conf.set(key, value)
            yield
        finally:
            for key, value in original_values.items():
                self.spark.conf.set(key, value)

    @contextmanager
    def collect_user_query(self, name: str, query: str, timeout_seconds: float) -> Iterator[None]:
        context = self.spark.sparkContext
        job_group = uuid.uuid4().hex
        # PySpark's `cancelJobGroup` would miss the query's later jobs.
        cancel_jobs = partial(context._jsc.sc().cancelJobGroupAndFutureJobs, job_group)
        context.setJobGroup(job_group, name, interruptOnCancel=True)
        try:
            [spark_query] = sqlglot.transpile(query, "duckdb", "spark", unsupported_level=sqlglot.ErrorLevel.RAISE)
            with self._use_duckdb_semantics(), cancel_on_timeout(timeout_seconds, cancel_jobs):
                self.collect_table(name, spark_query)
        except (PySparkException, Py4JError, SqlglotError) as error:
            raise QueryError(f"On Spark: {describe_query_error(error)}") from None
        finally:
            context._jsc.clearJobGroup()
        try:
            yield
        finally:
            self.db.unregister(name)

    def get_dataframe(self, name: str) -> DataFrame:
        return self.spark.table(name)

    def write_days(self, name: str, schema: TableSchema, store: Store, target_path: Path, staging_path: Path) -> None:
        [(max_day_row_count,)] = self.fetch_rows(
            f"SELECT max(row_count) FROM (SELECT count(*) AS row_count FROM {name} GROUP BY day)"
        )
        shard_count = (max_day_row_count or 0) // FILE_ROWS + 1

        def write_shard(key: tuple[pa.Scalar, ...], rows: pa.Table) -> pa.Table:
            with (
                _open_executor_duckdb("UTC") as db,
                store.add_staged_files(target_path, staging_path) as output_directory,
            ):
                db.register("_group", rows)
                write_day_partitions(db, "_group", schema, output_directory, f"data_{key[1]}")
            return pa.table({"rows": [len(rows)]})

        frame = self.spark.sql(f"SELECT *, pmod(seq, {shard_count}) AS shard FROM {name}")
        frame.groupBy("day", "shard").applyInArrow(write_shard, "rows long").collect()
