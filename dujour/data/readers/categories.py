"""Converts a file's category column to the stored form, in which `|` separates several categories."""

from collections import Counter
from collections.abc import Mapping, Sequence

import duckdb

from dujour.core.errors import DataValidationError
from dujour.data.readers.parsed_file import FILE_INDEX
from dujour.data.readers.value_macros import quote_literal

# The readers put this before the joined elements of a JSON or Parquet list, so that those are never split again.
LIST_PREFIX = "|"
_MIN_RECOMBINED_FRACTION = 0.2


def _find_list_example(values: Sequence[str], separator: str) -> str | None:
    """Return one of the distinct `values` if `separator` appears to join categories, and None if it is part of names.

    It joins them if most values contain it, or if many values recombine the parts of other values.
    """
    parts_by_value = {value: {part.strip() for part in value.split(separator)} for value in values}
    part_counts = Counter(part for parts in parts_by_value.values() for part in parts)
    candidates = [value for value in values if separator in value and "|" not in value]
    recombined = [value for value in candidates if any(part_counts[part] > 1 for part in parts_by_value[value])]
    if len(recombined) >= max(2, _MIN_RECOMBINED_FRACTION * len(values)):
        return min(recombined)
    return min(candidates) if len(candidates) >= 3 and 2 * len(candidates) > len(values) else None


def _format_list_text(text_sql: str) -> str:
    """Return SQL that converts a list that a data frame has written to CSV, such as ['a', 'b'], to a marked list."""
    return f"""coalesce(CASE WHEN {text_sql}[:2] IN ('["', '[''', '[]')
        THEN '{LIST_PREFIX}' || array_to_string(try_cast({text_sql} AS VARCHAR[]), '|') END, {text_sql})"""


def reject_category_lists(
    db: duckdb.DuckDBPyConnection, table: str, name: str, text_sql: str, origins: Mapping[int, str]
) -> None:
    """Raise DataValidationError if the column `name` of a file appears to hold lists separated by `,` or `;`.

    `text_sql` is the text of that column of `table`. `origins` has the path and the header for each FILE_INDEX.
    """
    query = f"""SELECT {FILE_INDEX}, list({_format_list_text(text_sql)})
        FROM (SELECT DISTINCT {FILE_INDEX}, {name} FROM {table}) WHERE {text_sql} IS NOT NULL GROUP BY 1 ORDER BY 1"""
    for file_index, values in db.sql(query).fetchall():
        for separator in ",;":
            example = _find_list_example(values, separator)
            if example:
                raise DataValidationError(
                    f"{origins[file_index]} appears to hold lists of categories, such as {example[:100]!r}.",
                    f'Split them with `--category-separator "{separator}"` or `logs.category_separator`. '
                    f'If "{separator}" is part of the names, set it to "|".',
                )


def format_categories_sql(text_sql: str, separator: str) -> str:
    """Return SQL for `text_sql` with `|` between its categories, which `separator` separates if it is not empty."""
    text = _format_list_text(text_sql)
    return f"""CASE WHEN starts_with({text}, '{LIST_PREFIX}') THEN nullif({text}[2:], '')
        ELSE replace({text_sql}, {quote_literal(separator or "|")}, '|') END"""
