"""Reads the columns of a Parquet input file."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dujour.data.readers.limits import check_expansion
from dujour.data.readers.nested_paths import KeyPath, PathFinder, extract_values, list_parent_headers
from dujour.data.readers.parsed_file import FILE_INDEX, SCALAR_IDS, ColumnSelector, ParsedFile, create_nested_id_error
from dujour.data.readers.value_macros import quote_literal


@contextmanager
def _register_documents(db: duckdb.DuckDBPyConnection, table: pa.Table) -> Iterator[str]:
    """Yield a subquery with each row of `table` as a JSON object in `line`, and its number in `row`."""
    aliases = [f"column_{index}" for index in range(table.num_columns)]
    pairs = ", ".join(
        f"{quote_literal(name)}, {alias}" for name, alias in zip(table.column_names, aliases, strict=True)
    )
    db.register("_nested", table.rename_columns(aliases).append_column("row", [np.arange(1, len(table) + 1)]))
    try:
        yield f"(SELECT 0 AS {FILE_INDEX}, row, json_object({pairs}) AS line FROM _nested)"
    finally:
        db.unregister("_nested")


def _walk_paths(data_type: pa.DataType, prefix: KeyPath, mapped_names: Collection[str]) -> Iterator[KeyPath]:
    """Yield the path of each leaf of `data_type`. The keys of a map are data, so only mapped ones are listed."""
    if pa.types.is_map(data_type):
        mapped_paths = (tuple(name.split(".")) for name in mapped_names)
        yield from (path for path in mapped_paths if path[: len(prefix)] == prefix)
    elif pa.types.is_struct(data_type):
        for field in data_type:
            yield from _walk_paths(field.type, (*prefix, field.name), mapped_names)
    elif pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        yield from _walk_paths(data_type.value_type, prefix, mapped_names)
    else:
        yield prefix


def _read_flat_columns(
    path: object, parquet_file: pq.ParquetFile, headers: dict[str, str]
) -> dict[str, pa.ChunkedArray]:
    """Read the column `headers[name]` as each name. INT96, as Spark writes times, is UTC but names no zone."""
    table = parquet_file.read(list(set(headers.values())))
    int96_headers = {column.path for column in parquet_file.schema if column.physical_type == "INT96"}
    columns = {}
    for name, header in headers.items():
        column = table[header]
        if name in SCALAR_IDS and pa.types.is_nested(column.type):
            raise create_nested_id_error(path, header, name)
        columns[name] = column.cast(pa.timestamp("us", "UTC")) if header in int96_headers else column
    return columns


def parse_parquet(
    db: duckdb.DuckDBPyConnection, path: object, file_size: int, stream: pa.NativeFile, selector: ColumnSelector
) -> ParsedFile:
    """Read the mapped columns and paths."""
    parquet_file = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
    metadata = parquet_file.metadata
    page_size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    check_expansion(path, file_size, max(page_size, metadata.num_rows * np.int64().itemsize))
    schema = parquet_file.schema_arrow
    leaves = _walk_paths(pa.struct(list(schema)), (), selector.mapped_names)
    paths = {".".join(leaf): leaf for leaf in leaves if ".".join(leaf) not in schema.names}
    headers = [*schema.names, *paths]
    mapping = {name: headers[index] for name, index in selector.select_columns(headers).items()}
    column_paths = {name: paths[header] for name, header in mapping.items() if header in paths}
    columns = _read_flat_columns(path, parquet_file, {name: mapping[name] for name in mapping.keys() - column_paths})
    if not column_paths:
        return ParsedFile(headers, columns, np.arange(1, metadata.num_rows + 1), {}, list_parent_headers(paths))
    roots = list({key_path[0] for key_path in column_paths.values()})
    with _register_documents(db, parquet_file.read(roots)) as documents:
        array_prefix = PathFinder(db, documents).find_array_prefix(0, column_paths)
        values = extract_values(db, documents, column_paths, array_prefix, selector.category_columns)
    nested_ids = values["_nested_id"].drop_null()
    if len(nested_ids):
        name = nested_ids[0].as_py()
        raise create_nested_id_error(path, mapping[name], name)
    row_numbers = values["row"].to_numpy()
    columns = {name: column.take(row_numbers - 1) for name, column in columns.items()}
    columns |= {name: values[name] for name in column_paths}
    return ParsedFile(headers, columns, row_numbers, {}, list_parent_headers(paths)).renumber_repeated_rows()
