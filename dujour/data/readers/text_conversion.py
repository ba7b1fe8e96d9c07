"""Converts the columns of parsed files to text in canonical form.

Each query covers several files, because planning it takes longer than running it on a small file. The id format, the
date order and the category separator are still inferred from each file alone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import duckdb
import pyarrow as pa

from dujour.core.columns import Column, DataType, TableSchema, TextFormat
from dujour.core.settings import LogSettings
from dujour.data.readers.categories import LIST_PREFIX, format_categories_sql, reject_category_lists
from dujour.data.readers.column_mapping import ColumnMapping
from dujour.data.readers.date_formats import NUMERIC_DATE_PATTERN, count_numeric_dates, infer_date_order
from dujour.data.readers.parsed_file import FILE_INDEX, repeat_file_indices

_MALFORMED_SCHEMA = pa.schema({FILE_INDEX: pa.int32(), "row": pa.int64(), "malformed_text": pa.string()})


class MappedFile(NamedTuple):
    """A parsed file under the canonical column names."""

    path: object
    table: pa.Table  # The column `row` and the mapped columns, in the types that the file has.
    malformed_rows: dict[int, str]
    column_mapping: ColumnMapping
    constant_names: tuple[str, ...]  # The columns from partition directories, which do not make a row non-empty.


class TextRows(NamedTuple):
    """The rows of consecutive files. FILE_INDEX in `table` is an index into `column_mappings`."""

    table: pa.Table
    column_mappings: list[ColumnMapping]


def _format_text_cast(column: Column, data_type: pa.DataType) -> str:
    """Return SQL that converts `column`, which the file stores as the Arrow type `data_type`, to text."""
    name = column.name
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        prefix = LIST_PREFIX if column.text_format is TextFormat.CATEGORIES else ""
        return f"'{prefix}' || array_to_string({name}, '|')"
    if pa.types.is_floating(data_type):  # pandas converts integer ids to floats when one is missing.
        return f"nullif(regexp_replace({name}::VARCHAR, '\\.0$', ''), 'nan')"
    return f"{name}::VARCHAR"


class _GroupConverter:
    """Converts `files`, which are keyed by FILE_INDEX and have no column whose type differs between them."""

    def __init__(self, db: duckdb.DuckDBPyConnection, files: Mapping[int, MappedFile], settings: LogSettings) -> None:
        self._db = db
        self._files = files
        self._settings = settings
        self.date_orders: dict[int, str] = {}

    def _list_origins(self, name: str) -> dict[int, str]:
        """Return the path and the header of the column `name` in each file that has it, for error messages."""
        return {
            index: f"{file.path}, {file.column_mapping.mapping[name]}"
            for index, file in self._files.items()
            if name in file.column_mapping.mapping
        }

    def _format_id_text(self, name: str, text: str) -> str:
        """Return SQL for `text` without its `.0` in each file in which a data frame has written every id as a float."""
        # The subquery is cheaper than the regular expression, and usually excludes every file.
        float_files = self._db.sql(
            f"""SELECT {FILE_INDEX} FROM _files
            WHERE {FILE_INDEX} IN (SELECT {FILE_INDEX} FROM _files WHERE contains({name}::VARCHAR, '.0'))
            GROUP BY 1 HAVING bool_and(regexp_full_match({text}, '-?[0-9]{{1,15}}[.]0'))"""
        ).fetchall()
        indices = [index for (index,) in float_files]
        return f"if(list_contains({indices}, {FILE_INDEX}), {text}[:-3], {text})" if indices else text

    def _format_iso_date_text(self, name: str, text: str) -> str:
        """Return SQL for `text`, the column `name`, with a leading numeric date replaced by its ISO 8601 form."""
        origins = self._list_origins(name)
        replacements = []
        for index, value_counts in count_numeric_dates(self._db, "_files", text).items():
            iso_dates, date_order = infer_date_order(value_counts, self._settings.date_order, origins[index])
            self.date_orders[index] = self.date_orders.get(index) or date_order
            replacements += [{"file": index, "original": original, "iso": iso} for original, iso in iso_dates.items()]
        if not replacements:
            return text
        self._db.register(f"_{name}", pa.Table.from_pylist(replacements))
        iso_date = f"""(SELECT iso FROM _{name}
            WHERE file = {FILE_INDEX} AND original = regexp_extract({text}, '{NUMERIC_DATE_PATTERN}'))"""
        return f"coalesce({iso_date} || regexp_replace({text}, '{NUMERIC_DATE_PATTERN},?', ''), {text})"

    def _format_text(self, column: Column, data_type: pa.DataType) -> str:
        """Return SQL for the canonical text of `column`, which has the Arrow type `data_type` in `_files`."""
        name = column.name
        settings = self._settings
        text = f"nullif(trim({_format_text_cast(column, data_type)}), '')"
        if column.text_format is TextFormat.CATEGORIES:
            if not settings.category_separator:
                reject_category_lists(self._db, "_files", name, text, self._list_origins(name))
            return format_categories_sql(text, settings.category_separator)
        if column.text_format is TextFormat.ID:
            return self._format_id_text(name, text)
        if column.data_type in (DataType.TIMESTAMP, DataType.DATE) and not settings.time_format:
            return self._format_iso_date_text(name, text)
        return text

    def convert_rows(self, schema: TableSchema, constant_names: Sequence[str]) -> pa.Table:
        """Return the malformed rows, and the rows that have a value in a column that is not in `constant_names`."""
        db = self._db
        tables = [file.table for file in self._files.values()]
        table = pa.concat_tables(tables, promote_options="default")
        db.register("_files", table.append_column(FILE_INDEX, [repeat_file_indices(self._files, map(len, tables))]))
        malformed_rows = [(index, *row) for index, file in self._files.items() for row in file.malformed_rows.items()]
        db.register("_malformed", pa.table(list(zip(*malformed_rows, strict=True)) or [()] * 3, _MALFORMED_SCHEMA))
        expressions = dict.fromkeys(schema.names, "NULL::VARCHAR")
        for column in schema:
            if column.name in table.column_names:
                expressions[column.name] = self._format_text(column, table[column.name].type)
        projection = ", ".join(f"{expression} AS {name}" for name, expression in expressions.items())
        value_names = [name for name in schema.names if name not in constant_names]
        rows = db.sql(f"""
            FROM (SELECT {FILE_INDEX}, row, {projection} FROM _files)
            WHERE coalesce({", ".join(value_names)}) IS NOT NULL
            UNION ALL BY NAME FROM _malformed""").to_arrow_table()
        db.unregister("_files")
        return rows


def convert_to_text(
    db: duckdb.DuckDBPyConnection, files: Sequence[MappedFile], schema: TableSchema, settings: LogSettings
) -> TextRows:
    """Return the rows of `files` as text, with every column of `schema`.

    Raises:
        DataValidationError: If a file's date order or category separator is ambiguous.
    """
    groups: dict[tuple[tuple[str, ...], frozenset[tuple[str, str]]], dict[int, MappedFile]] = defaultdict(dict)
    for index, file in enumerate(files):
        # A text column that a file lacks is filled with NULL, so only the other types separate the groups.
        types = frozenset((field.name, str(field.type)) for field in file.table.schema if field.type != pa.string())
        groups[file.constant_names, types][index] = file
    tables = []
    date_orders: dict[int, str] = {}
    for (constant_names, _), group in groups.items():
        converter = _GroupConverter(db, group, settings)
        tables.append(converter.convert_rows(schema, constant_names))
        date_orders |= converter.date_orders
    column_mappings = [
        file.column_mapping._replace(date_order=date_orders.get(index, "")) for index, file in enumerate(files)
    ]
    return TextRows(pa.concat_tables(tables), column_mappings)
