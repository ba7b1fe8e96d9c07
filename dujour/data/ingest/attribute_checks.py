"""Finds the declared attributes that no source provides or that cannot be parsed, for `init`, ingest and `doctor`."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import duckdb
import pyarrow as pa

from dujour.core.columns import DataType, TableSchema
from dujour.core.errors import DujourError
from dujour.core.schema import Schema
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.ingest.source_changes import find_configured_files
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.value_macros import install_macros
from dujour.data.stored_tables import OBSERVATIONS
from dujour.data.validation.row_rules import INVALID_ATTRIBUTE_HINT, describe_invalid_attribute

MAX_INVALID_FRACTION = 0.1  # With more unparsable values in a column, `doctor` fails.


class SourceColumns(NamedTuple):
    """The stored `names` of the columns that the file at `path` provides for `table`. `path` may be empty."""

    table: str
    path: str
    names: Collection[str]


def list_stored_columns(log: EventLog) -> list[SourceColumns]:
    """Return the columns of the last read of each file, and the attributes of which a batch has a value."""
    filled_columns = [
        SourceColumns("places" if table == OBSERVATIONS.name else table, "", names)
        for batch in log.batches
        for table, names in batch.filled_attributes.items()
    ]
    return [*filled_columns, *(SourceColumns(read.table, read.path, read.columns) for read in log.files.values())]


def _describe_attribute(table: str, name: str, last_paths: Mapping[str, str]) -> str:
    declaration = f"[attributes.{table}] declares {name}"
    if table not in last_paths:
        events_file = (
            f", and {last_paths['events']} has no such column" if table == "places" and last_paths.get("events") else ""
        )
        return (
            f"{declaration}, but no {table} file has been read{events_file}. "
            f"Set `logs.{table}` to a file with that column, or remove the attribute."
        )
    other_sources = " Only posted events and request context can fill it until then." if table == "events" else ""
    return (
        f"{declaration}, but {last_paths[table]} has no such column. Add the column, map its header with "
        f'{name} = "HEADER" in `logs.columns` in dujour.toml, or remove the attribute.{other_sources}'
    )


def describe_missing_attributes(schema: Schema, sources: Iterable[SourceColumns]) -> dict[tuple[str, str], str]:
    """Return, by table and name, a message for each attribute that none of `sources` has. They are oldest first."""
    names_by_table: dict[str, set[str]] = {"events": set(), "places": set(), "users": set()}
    last_paths = {}
    for source in sources:
        names_by_table.setdefault(source.table, set()).update(source.names)
        if source.path and source.names:
            last_paths[source.table] = source.path
    return {
        (table.name, column.public_name): _describe_attribute(table.name, column.public_name, last_paths)
        for table in (schema.places, schema.users, schema.events)
        for column in table.declared_columns
        if column.stored_name not in names_by_table[table.name]
        and not (column.in_event_files and column.stored_name in names_by_table["events"])
    }


def count_invalid_values(
    db: duckdb.DuckDBPyConnection, rows: pa.Table, schema: TableSchema
) -> dict[str, tuple[int, int]]:
    """Return, by quarantine reason, the numbers of unparsable and of present values of each attribute with the former.

    `rows` is the result of `read_rows` for `schema`, and `db` must have the parsing macros.
    """
    db.register("_rows", rows)
    counts = {}
    for column in schema.declared_columns.use_stored_names():
        if column.data_type is not DataType.STRING:
            value = format_column_sql(column, "_rows")
            [(value_count, parsed_count)] = db.sql(
                f"SELECT count(*), count({value}) FROM _rows WHERE is_present({column.name})"
            ).fetchall()
            if parsed_count < value_count:
                counts[describe_invalid_attribute(column)] = (value_count - parsed_count, value_count)
    db.unregister("_rows")
    return counts


def check_attributes(workspace: Workspace) -> str:
    """Check the declared attributes against the stored log and the last file of each table, and return a summary.

    Raises:
        DujourError: If no source has an attribute, or over MAX_INVALID_FRACTION of its values cannot be parsed.
    """
    settings = workspace.settings
    sources = list_stored_columns(EventLog.open(workspace))
    problems = []
    notes = []
    with open_duckdb(settings.logs.timezone, limit_memory=True) as db:
        install_macros(db, settings.logs)
        for schema in settings.schema.input_tables:
            for file in find_configured_files(workspace, schema)[-1:] if schema.declared_columns.names else ():
                rows, column_mapping = read_rows(db, file, schema, settings.logs)
                sources.append(SourceColumns(schema.name, str(file), column_mapping.mapping))
                for reason, (invalid_count, value_count) in count_invalid_values(db, rows, schema).items():
                    message = f"{file}: {reason} in {invalid_count:,} of {value_count:,} rows."
                    if invalid_count > MAX_INVALID_FRACTION * value_count:
                        problems.append(f"{message} {INVALID_ATTRIBUTE_HINT}")
                    else:
                        notes.append(message)
    problems += describe_missing_attributes(settings.schema, sources).values()
    if problems:
        raise DujourError(" ".join(problems))
    return " ".join(["Each declared attribute has a source.", *notes])
