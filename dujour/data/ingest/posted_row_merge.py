"""Merges posted rows into the places and users tables, and decides between them and later files.

For each column of a row, the latest change wins. Files are snapshots that repeat old values, so a repeated value is not
a change. The table `NAME_from_files` therefore keeps, for each id that was ever posted, the row as the files alone
would have it, and an update from files is a three-way merge against that row.
"""

from collections.abc import Sequence

import duckdb

from dujour.core.columns import TableSchema
from dujour.core.schema import SCHEMA
from dujour.data.ingest.dimension_tables import DELISTED_TIMESTAMP
from dujour.data.journal.posted_rows import RETAINED_COLUMN, PostedRow, RowValues, apply_posted_row, build_row_table
from dujour.data.stored_tables import FILE_ROW_TABLES


def format_file_rows_query(schema: TableSchema) -> str:
    """Return a query for the stored table `schema` as the files alone would have it."""
    file_rows = f"stored_{FILE_ROW_TABLES[schema.name]}"
    return f"FROM stored_{schema.name} ANTI JOIN {file_rows} USING ({schema.key}) UNION ALL BY NAME FROM {file_rows}"


def _format_change_condition(name: str) -> str:
    """Return the SQL condition that the files have changed the column `name` from `earlier` to `later`."""
    if name == RETAINED_COLUMN:
        return f"coalesce(later.{name}, true) <> coalesce(earlier.{name}, true)"
    has_changed = f"later.{name} IS DISTINCT FROM earlier.{name}"
    if name != "closed_at":
        return has_changed
    # Being listed ends only a closure that being unlisted has caused.
    is_listed = f"earlier.closed_at IS NOT DISTINCT FROM {DELISTED_TIMESTAMP} AND later.closed_at IS NULL"
    return f"{has_changed} AND NOT ({is_listed} AND served.closed_at IS DISTINCT FROM {DELISTED_TIMESTAMP})"


def restore_posted_values(db: duckdb.DuckDBPyConnection, schema: TableSchema) -> None:
    """Restore the posted values that the files have not changed in `new_NAME`, and create `new_NAME_from_files`.

    `new_NAME` must be the result of applying files to `format_file_rows_query`.
    """
    name = schema.name
    key = schema.key
    file_rows = FILE_ROW_TABLES[name]
    assignments = ", ".join(
        f"{column} = CASE WHEN {_format_change_condition(column)} THEN later.{column} ELSE served.{column} END"
        for column in schema.names[1:]
    )
    db.execute(f"""
        CREATE TABLE new_{file_rows} AS FROM new_{name} SEMI JOIN stored_{file_rows} USING ({key});
        UPDATE new_{name} AS later SET {assignments}
        FROM stored_{file_rows} earlier, stored_{name} served
        WHERE later.{key} = earlier.{key} AND served.{key} = earlier.{key}""")


def merge_posted_rows(db: duckdb.DuckDBPyConnection, schema: TableSchema, posted_rows: Sequence[PostedRow]) -> None:
    """Apply `posted_rows`, oldest first, to `new_NAME` and `new_NAME_from_files`, by default the stored tables."""
    name = schema.name
    key = schema.key
    file_rows = FILE_ROW_TABLES[name]
    values_by_id: dict[str, RowValues] = {}
    for row in posted_rows:
        apply_posted_row(values_by_id, row)
    db.register("_posted", build_row_table(schema, values_by_id.values()))
    unlisted_columns = f"{key}, {DELISTED_TIMESTAMP} AS closed_at" if name == SCHEMA.places.name else key
    assignments = ", ".join(
        f"{column} = coalesce(_posted.{column}, new_{name}.{column})"
        if column == RETAINED_COLUMN
        else f"{column} = _posted.{column}"
        for column in schema.names[1:]
    )
    db.execute(f"""
        CREATE TABLE IF NOT EXISTS new_{name} AS FROM stored_{name};
        CREATE TABLE IF NOT EXISTS new_{file_rows} AS FROM stored_{file_rows};
        INSERT INTO new_{file_rows} BY NAME
            FROM new_{name} SEMI JOIN _posted USING ({key}) ANTI JOIN new_{file_rows} USING ({key});
        INSERT INTO new_{file_rows} BY NAME
            SELECT {unlisted_columns} FROM _posted ANTI JOIN new_{file_rows} USING ({key});
        MERGE INTO new_{name} USING _posted USING ({key})
        WHEN MATCHED THEN UPDATE SET {assignments}
        WHEN NOT MATCHED THEN INSERT BY NAME""")
    db.unregister("_posted")
