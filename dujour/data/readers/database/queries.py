"""Lists the partitions of a SQL source, and fetches their rows.

The server groups the rows by day, and returns only each day's row count and checksum. A row that is committed late
therefore changes its day's version whatever its timestamp or id, which a high-water mark would miss.
"""

import re
from collections.abc import Iterator, Sequence

from sqlglot import exp

from dujour.core.columns import TableSchema
from dujour.core.errors import DataValidationError, DujourError
from dujour.core.schema import SCHEMA
from dujour.core.settings import LogSettings, Settings
from dujour.data.readers.column_mapping import match_columns
from dujour.data.readers.database.connection import connect_database
from dujour.data.readers.database.dialects import SOURCE_ALIAS, Dialect
from dujour.data.readers.database.partition import Bound, DatabaseBatch, DatabasePartition
from dujour.data.readers.database.source_names import SQL_PREFIX, get_source_label

MAX_PARTITIONS = 50_000
BATCH_BYTES = 32 << 20
_FETCH_ROWS = 2000
_IDENTIFIER = r'(?:\w+|"[^"]+")'
_TABLE_NAME = re.compile(rf"{_IDENTIFIER}(?:\.{_IDENTIFIER})*")
_ORDERED_KEY = re.compile(r"\d{4}-\d\d-\d\d|\d{5}")


def _format_relation(source: str) -> str:
    """Return the table or the query of `source` as an item of a FROM clause."""
    text = source.removeprefix(SQL_PREFIX).strip().rstrip(";")
    return f"{text} AS {SOURCE_ALIAS}" if _TABLE_NAME.fullmatch(text) else f"(\n{text}\n) AS {SOURCE_ALIAS}"


def _format_partition_key(timestamp: str) -> str:
    """Return SQL for the date in `timestamp`, or for the first five digits of an epoch number, which span 28 hours."""
    text = f"CAST({timestamp} AS TEXT)"
    return f"substr({text}, 1, CASE WHEN substr({text}, 5, 1) IN ('-', '/', '.') THEN 10 ELSE 5 END)"


def _format_literal(value: Bound, dialect: Dialect) -> str:
    return exp.convert(value).sql(dialect.name)


def _match_source_columns(label: str, columns: Sequence[str], schema: TableSchema, logs: LogSettings) -> dict[str, str]:
    """Return the column, or the path into a JSON column, that each canonical column is read from."""
    logs = logs.select_table(schema.name)
    mapped_names = {name for names in logs.columns.values() for name in names} - set(columns)
    headers = [*columns, *sorted(name for name in mapped_names if name.partition(".")[0] in columns)]
    return {name: headers[index] for name, index in match_columns(label, headers, schema, logs).items()}


def list_partitions(
    source: str, schema: TableSchema, settings: Settings, lower_bound: Bound | None = None
) -> list[DatabasePartition]:
    """Return the partitions of the `sql:` source of the table `schema`, oldest first.

    Args:
        source: `sql:` followed by a table name or a query.
        schema: The table to read. Only events are partitioned by time.
        settings: The workspace's settings.
        lower_bound: If set, the rows whose timestamp is below it are ignored.

    Raises:
        DataValidationError: If a required column is missing, or the timestamp cannot partition the rows.
        DujourError: If the database cannot be read.
    """
    label = get_source_label(source, schema.name, settings.logs)
    relation = _format_relation(source)
    with connect_database(settings.database, label) as (connection, dialect):
        columns = list(connection.exec_driver_sql(f"SELECT * FROM {relation} LIMIT 0").keys())
        mapping = _match_source_columns(label, columns, schema, settings.logs)
        row_json = dialect.format_row_json(columns)
        statement = f"SELECT {row_json} FROM {relation}"
        version = f"count(*), sum({dialect.checksum_sql.format(row_json)})"
        if schema.name != SCHEMA.events.name:
            row_count, checksum = connection.exec_driver_sql(f"SELECT {version} FROM {relation}").one()
            return [DatabasePartition(label, settings.database, statement, row_count, str(checksum))]
        if mapping["timestamp"] not in columns:
            raise DataValidationError(
                f"{label}: the timestamp {mapping['timestamp']} is inside a JSON column.",
                "Select it as a column of its own, with a `sql:` query.",
            )
        timestamp = exp.to_identifier(mapping["timestamp"], quoted=True).sql(dialect.name)
        key_sql = _format_partition_key(timestamp)
        bounds = ", ".join(dialect.bound_sql.format(f"{function}({timestamp})") for function in ("min", "max"))
        condition = ""
        if lower_bound is not None:
            condition = f"WHERE {timestamp} >= {_format_literal(lower_bound, dialect)} OR {timestamp} IS NULL"
        summaries = connection.exec_driver_sql(
            f"""SELECT {key_sql}, {bounds}, {version} FROM {relation} {condition}
            GROUP BY 1 ORDER BY min({timestamp}) NULLS FIRST LIMIT {MAX_PARTITIONS + 1}"""
        ).all()
    if len(summaries) > MAX_PARTITIONS:
        raise DataValidationError(
            f"{label}: the column {mapping['timestamp']} has over {MAX_PARTITIONS:,} distinct dates.",
            "Map `timestamp` to the column that holds the time of each event.",
        )
    partitions = []
    for key, minimum, maximum, row_count, checksum in summaries:
        condition = f"{timestamp} IS NULL"
        if key is not None:  # The range lets the server use an index, and the key keeps the partitions disjoint.
            condition = f"""{timestamp} BETWEEN {_format_literal(minimum, dialect)}
                AND {_format_literal(maximum, dialect)} AND {key_sql} = {_format_literal(key, dialect)}"""
        partitions.append(
            DatabasePartition(
                f"{label}/{'null' if key is None else key}",
                settings.database,
                f"{statement} WHERE {condition}",
                row_count,
                str(checksum),
                minimum if _ORDERED_KEY.fullmatch(key or "") else None,
            )
        )
    return partitions


def fetch_batches(partition: DatabasePartition) -> Iterator[DatabaseBatch]:
    """Yield the rows of `partition` through a server-side cursor, in one or more batches of about BATCH_BYTES."""
    content = bytearray()
    row_count = 0
    if partition.statement:
        with connect_database(partition.database, partition.label) as (connection, _):
            result = connection.exec_driver_sql(partition.statement, execution_options={"yield_per": _FETCH_ROWS})
            for row_json in result.scalars():
                row_count += 1
                if len(content) >= BATCH_BYTES:
                    yield DatabaseBatch(partition.label, bytes(content))
                    content.clear()
                # A column of type json keeps its whitespace.
                content += row_json.replace("\n", " ").replace("\r", " ").encode() + b"\n"
    if row_count < partition.min_row_count:
        raise DujourError(f"Rows of {partition} were deleted while it was read.", "Run the command again.")
    yield DatabaseBatch(partition.label, bytes(content))
