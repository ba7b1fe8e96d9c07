"""Brings the offline files of earlier days up to the current schema."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.columns import TableSchema
from dujour.core.sql_features import is_sql_column
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.features.delta_files import conform_table
from dujour.features.offline_store import TIMESTAMP_COLUMN, fetch_offline_files, write_offline_file


def _build_arrow_schema(table_schema: TableSchema) -> pa.Schema:
    with open_duckdb() as db:
        db.execute(f"CREATE TABLE features ({table_schema.format_ddl()})")
        return db.table("features").to_arrow_table().schema


def conform_offline_file(workspace: Workspace, path: Path, fields: Sequence[pa.Field]) -> None:
    """Give the file `path` exactly the columns `fields`, besides its timestamp.

    Feast reads every file of a view with the columns of the oldest, so all must have the same. Callers conform the
    newest file first, because a day is read with the columns of its own file.
    """
    file_schema = pq.read_schema(path)
    schema = pa.schema([*fields, file_schema.field(TIMESTAMP_COLUMN)], file_schema.metadata)
    if {field.name: field.type for field in schema} != {field.name: field.type for field in file_schema}:
        write_offline_file(workspace, path, conform_table(pq.read_table(path), schema))


def migrate_offline_files(workspace: Workspace) -> None:
    """Give every offline file of `users` and `places` the columns of the workspace's schema.

    The columns of SQL views are kept. The caller must hold the online state's lock.
    """
    schema = workspace.settings.schema
    for view in (schema.user_features, schema.place_features):
        fields = _build_arrow_schema(view)
        for path in fetch_offline_files(workspace, view.name):
            file_schema = pq.read_schema(path)
            attribute_names = view.declared_columns.names  # Only an attribute can change its type.
            stored_fields = {field.name: field for field in file_schema if field.name not in attribute_names}
            own_fields = [stored_fields.get(field.name, field) for field in fields]
            sql_fields = [field for field in file_schema if is_sql_column(field.name)]
            conform_offline_file(workspace, path, [*own_fields, *sql_fields])
