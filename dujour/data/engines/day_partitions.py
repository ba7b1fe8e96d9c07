"""Writes events as Parquet files that are partitioned by day. Both engines write through DuckDB."""

from pathlib import Path
from typing import TYPE_CHECKING

from dujour.core.columns import TableSchema

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def write_day_partitions(
    db: "DuckDBPyConnection", name: str, schema: TableSchema, output_directory: Path, file_prefix: str = "data"
) -> None:
    """Write the `schema` columns of the table `name` as `events/day=DAY/*.parquet` under `output_directory`."""
    columns = ", ".join(f"{column.name}::{column.data_type} AS {column.name}" for column in schema)
    db.execute(
        f"""COPY (SELECT {columns}, day FROM {name} ORDER BY day, seq) TO ?
        (FORMAT parquet, COMPRESSION zstd, PARTITION_BY day,
            FILENAME_PATTERN '{file_prefix}_{{i}}', OVERWRITE_OR_IGNORE)""",
        [str(output_directory / "events")],
    )
