"""Copies the views' results into the users and places tables, in the layout of `dujour.core.sql_features`.

So they reach the catalog, a training job and the request's one online look-up with dujour's own features.
"""

from collections.abc import Mapping

import pyarrow as pa
from duckdb import DuckDBPyConnection

from dujour.core.sql_features import is_sql_column
from dujour.features.offline_store import get_key_columns

_ROWS_PER_CHUNK = 100_000  # One chunk of an Arrow string column holds at most 2 GB.


def remove_view_columns(table: pa.Table) -> pa.Table:
    """Return the users or places `table` with only dujour's own features and the attributes."""
    return table.drop_columns([name for name in table.column_names if is_sql_column(name)])


def add_view_columns(db: DuckDBPyConnection, table: pa.Table, view_tables: Mapping[str, pa.Table]) -> pa.Table:
    """Return the users or places `table` with the columns of those of `view_tables` that have the same first key."""
    [key] = get_key_columns(table.schema)
    for view_name, view_table in view_tables.items():
        key_columns = get_key_columns(view_table.schema)
        if key_columns[0] != key:
            continue
        names = view_table.column_names[1:]
        rows = db.from_arrow(view_table)
        if len(key_columns) > 1:
            lists = ", ".join(f'list("{name}" ORDER BY place_id) AS "{name}"' for name in names)
            rows = rows.aggregate(f"{key}, {lists}", key)
        ids = db.from_arrow(pa.table({key: table[key], "_row": pa.arange(0, len(table))}))
        joined = ids.set_alias("ids").join(rows.set_alias("view_rows"), key, how="left").order("_row")
        aligned_table = joined.to_arrow_table(_ROWS_PER_CHUNK)
        for name in names:
            table = table.append_column(f"{view_name}:{name}", aligned_table[name])
    return table
