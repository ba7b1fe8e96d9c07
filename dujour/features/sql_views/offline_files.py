"""Writes the views' offline files, so that Feast's point-in-time join agrees with the online store."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.sql_features import is_sql_column
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.features.offline_migration import conform_offline_file
from dujour.features.offline_store import (
    ENTITY_COLUMNS,
    TIMESTAMP_COLUMN,
    MissingOfflineFileError,
    fetch_offline_files,
    find_adjacent_days,
    get_key_columns,
    read_offline_table,
)
from dujour.features.offline_writer import write_offline_table
from dujour.storage.factory import get_store


def _add_tombstones(table: pa.Table, previous_table: pa.Table) -> pa.Table:
    """Add a row of nulls for each key that has a value in `previous_table`, and no row in `table`.

    Feast joins a key's latest row, however old, so a key that a view no longer returns would keep its last value.
    """
    key_columns = get_key_columns(table.schema)
    keys = ", ".join(key_columns)
    has_value = " OR ".join(f'"{name}" IS NOT NULL' for name in previous_table.column_names if name not in key_columns)
    with open_duckdb(limit_memory=True) as db:
        db.register("current_rows", table)
        db.register("previous_rows", previous_table)
        removed_keys = db.sql(f"""
            SELECT {keys} FROM (FROM previous_rows WHERE {has_value}) ANTI JOIN current_rows USING ({keys})
            ORDER BY ALL""").to_arrow_table()
    return pa.concat_tables([table, removed_keys], promote_options="default")


def write_view_file(workspace: Workspace, view: str, day: date, table: pa.Table) -> None:
    """Write `table` as the offline file of `view` for `day`, with tombstones in it and in the next day's file."""
    previous_day, next_day = find_adjacent_days(workspace, view, day)
    if next_day:
        with suppress(MissingOfflineFileError):
            next_table = _add_tombstones(read_offline_table(workspace, view, next_day), table)
            write_offline_table(workspace, view, next_day, next_table)
    if previous_day:
        with suppress(MissingOfflineFileError):  # A day that has lost a file must not block later runs.
            table = _add_tombstones(table, read_offline_table(workspace, view, previous_day))
    write_offline_table(workspace, view, day, table)


def migrate_view_files(workspace: Workspace, tables: Mapping[str, pa.Table]) -> None:
    """Give earlier offline files the SQL features of `tables`, which are by view.

    A file with other keys than its view's is removed.
    """
    store = get_store(workspace)
    for view, table in tables.items():
        for path in fetch_offline_files(workspace, view):
            file_schema = pq.read_schema(path)
            if get_key_columns(file_schema) != get_key_columns(table.schema):
                store.remove_path(path)
                continue
            fields = list(table.schema)
            if view in ENTITY_COLUMNS:
                own_fields = [
                    field for field in file_schema if not is_sql_column(field.name) and field.name != TIMESTAMP_COLUMN
                ]
                fields = [*own_fields, *(field for field in fields if is_sql_column(field.name))]
            conform_offline_file(workspace, path, fields)
