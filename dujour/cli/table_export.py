"""Exports tables as CSV or Parquet files."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.storage.atomic_files import write_atomically


def _format_csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format lists as text, and prefix formula-like strings with an apostrophe to prevent CSV injection.

    A signed integer is not treated as a formula.
    """
    if column.type == pa.list_(pa.string()):  # categories, which are written as ingest reads them
        column = pc.binary_join(column, "|")
    if pa.types.is_list(column.type):
        return pc.binary_join_element_wise("[", pc.binary_join(column.cast(pa.list_(pa.string())), ","), "]", "")
    if not pa.types.is_string(column.type):
        return column
    has_formula_prefix = pc.match_substring_regex(column, r"^[=+\-@\t\r]")
    is_signed_integer = pc.match_substring_regex(column, r"^[+-]\d+$")
    is_formula = pc.and_not(has_formula_prefix, is_signed_integer)
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def write_tables(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write `tables` atomically to `path`, as Parquet if it has that suffix or else as CSV. Return the row count."""
    row_count = 0
    writer = None
    with write_atomically(path) as staging_path, staging_path.open("wb") as file, ExitStack() as exit_stack:
        for index, table in enumerate(tables):
            if path.suffix.lower() == ".parquet":
                writer = writer or exit_stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table)
            else:
                flat_table = table.flatten()  # A struct becomes one column `NAME.FIELD` for each field.
                formatted_table = pa.table(list(map(_format_csv_column, flat_table.columns)), flat_table.column_names)
                formatted_table.to_pandas().to_csv(file, header=index == 0, index=False)
            row_count += len(table)
    return row_count
