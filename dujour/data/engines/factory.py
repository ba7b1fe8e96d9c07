"""Selects the engine for queries over the whole log: in-process DuckDB or Spark. Both take the same Spark SQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from dujour.core.errors import UsageError
from dujour.core.settings import Settings
from dujour.data.engines.base import QueryEngine
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.engines.duckdb_engine import DuckDBEngine


@contextmanager
def open_engine(settings: Settings, *, limit_memory: bool = False) -> Iterator[QueryEngine]:
    """Open a Spark engine if `spark.master` is set, and a DuckDB engine otherwise.

    `limit_memory` is passed to `open_duckdb`.

    Raises:
        UsageError: If `spark.master` is set and PySpark is not installed.
    """
    with open_duckdb(settings.logs.timezone, limit_memory=limit_memory) as db:
        if not settings.spark.master:
            yield DuckDBEngine(db)
            return
        if not find_spec("pyspark"):
            raise UsageError("`spark.master` is set, and PySpark is not installed.", "Install dujour's extra `spark`.")
        from dujour.data.engines.spark_engine import SparkEngine, open_spark_session

        with open_spark_session(settings.spark) as spark:
            yield SparkEngine(db, spark, settings.logs.timezone)
