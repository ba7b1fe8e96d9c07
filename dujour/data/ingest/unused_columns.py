"""Suggests an attribute for each column of a file that is not read. `dujour init` lists them, and declares none."""

import re
from collections import Counter
from collections.abc import Sequence

import duckdb

from dujour.core.attributes import MAX_ATTRIBUTES, convert_to_attribute_name, is_reserved_name
from dujour.core.base_model import FrozenModel
from dujour.core.columns import AttributeType, Column, TableSchema
from dujour.core.errors import DataValidationError
from dujour.core.settings import LogSettings
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.column_mapping import format_mapping_options, normalize_header
from dujour.data.readers.date_formats import NUMERIC_DATE_PATTERN
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.input_files import InputFile

SAMPLE_ROW_COUNT = 10_000
_MIN_MATCHING_FRACTION = 0.95
_MIN_TEXT_LENGTH = 40  # Values with a greater mean length are free text rather than labels.
# The values of such columns look like numbers: 1,62 may be two tags.
_IDENTIFIER_PATTERN = re.compile(r"(.*_)?(id|code|zip|no)")
_LIST_PATTERN = re.compile(r"(.*_)?(ids|tags?|genres?|labels|categories)")


class UnusedColumn(FrozenModel):
    """A column that is not read, with the options of `dujour init` that would declare it as an attribute."""

    header: str
    options: str


def _suggest_type(db: duckdb.DuckDBPyConnection, column_name: str, attribute_name: str) -> AttributeType:
    """Return the first type that nearly all values of the column `column_name` of `_sample` have."""

    def format_parse_test(attribute_type: AttributeType) -> str:
        return f"{format_column_sql(Column(column_name, attribute_type=attribute_type), '_sample')} IS NOT NULL"

    is_date = f"regexp_matches({column_name}, '{NUMERIC_DATE_PATTERN}|^\\d{{4}}[-/]\\d+[-/]\\d')"
    tests = {
        AttributeType.BOOLEAN: format_parse_test(AttributeType.BOOLEAN),
        AttributeType.TIMESTAMP: is_date,
        AttributeType.NUMBER: format_parse_test(AttributeType.NUMBER),
    }
    fractions = ", ".join(f"avg(({test})::INTEGER)" for test in tests.values())
    [(has_lists, mean_length, *matching_fractions)] = db.sql(
        f"""SELECT bool_or(contains({column_name}, '|') OR starts_with({column_name}, '[')),
            avg(length({column_name})), {fractions}
        FROM _sample WHERE is_present({column_name})"""
    ).fetchall()
    if _LIST_PATTERN.fullmatch(attribute_name):
        return AttributeType.CATEGORIES
    if mean_length is None or _IDENTIFIER_PATTERN.fullmatch(attribute_name):
        return AttributeType.CATEGORY
    for attribute_type, fraction in zip(tests, matching_fractions, strict=True):
        if fraction >= _MIN_MATCHING_FRACTION:
            return attribute_type
    if has_lists:
        return AttributeType.CATEGORIES
    return AttributeType.TEXT if mean_length > _MIN_TEXT_LENGTH else AttributeType.CATEGORY


def _is_constant_per_place(db: duckdb.DuckDBPyConnection, column_name: str) -> bool:
    """Return whether the column varies between the places in `_sample`, and never between the rows of one place."""
    [(is_constant,)] = db.sql(
        f"""SELECT max(value_count) = 1 AND count(DISTINCT first_value) > 1 AND avg(row_count) >= 2 FROM (
            SELECT count(DISTINCT {column_name}) AS value_count, min({column_name}) AS first_value,
                count(*) AS row_count
            FROM _sample WHERE {column_name} IS NOT NULL GROUP BY place_id)"""
    ).fetchall()
    return bool(is_constant)


def _format_options(table_name: str, name: str, header: str, attribute_type: str) -> str:
    if is_reserved_name(table_name, name):
        name = f"{table_name.removesuffix('s')}_{name}"
    mapping = {} if name == normalize_header(header) else {name: header}
    return f"--attribute {table_name}.{name}={attribute_type} {format_mapping_options(mapping)}".strip()


def describe_unused_columns(
    db: duckdb.DuckDBPyConnection,
    file: InputFile,
    schema: TableSchema,
    settings: LogSettings,
    headers: Sequence[str],
    *,
    suggest_types: bool,
) -> list[UnusedColumn]:
    """Return a suggestion for each of the unused `headers` of `file`, up to MAX_ATTRIBUTES.

    With `suggest_types` the file is read again, and the types come from its first SAMPLE_ROW_COUNT rows. Otherwise the
    options have the placeholder TYPE. A blank or repeated header cannot be mapped, and is omitted.
    """
    header_counts = Counter(map(normalize_header, headers))
    headers = [header for header in headers if header.strip() and header_counts[normalize_header(header)] == 1]
    headers = headers[:MAX_ATTRIBUTES]
    columns = [Column(f"unused_{index}") for index in range(len(headers))]
    if suggest_types and columns:
        mapping = {column.name: [header] for column, header in zip(columns, headers, strict=True)}
        required_names = {name for group in schema.required_groups for name in group}
        sample_schema = schema.filter_columns(lambda column: column.name in required_names).add_columns(*columns)
        try:
            rows, _ = read_rows(db, file, sample_schema, settings.replace(columns=settings.columns | mapping))
            db.register("_sample", rows.slice(0, SAMPLE_ROW_COUNT))
        except (DataValidationError, duckdb.Error):  # A column that nobody asked for must not stop `init`.
            suggest_types = False
    suggestions = []
    for index, (column, header) in enumerate(zip(columns, headers, strict=True), 1):
        name = convert_to_attribute_name(header) or f"column_{index}"
        table_name = schema.name
        if suggest_types and table_name == "events" and _is_constant_per_place(db, column.name):
            table_name = "places"
        attribute_type = _suggest_type(db, column.name, name) if suggest_types else "TYPE"
        suggestions.append(
            UnusedColumn(header=header, options=_format_options(table_name, name, header, attribute_type))
        )
    return suggestions
