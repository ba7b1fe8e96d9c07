"""Parses numeric dates such as 01/02/2026. The order of day and month is inferred once for a file's column."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime

import duckdb

from dujour.core.errors import DataValidationError
from dujour.data.readers.parsed_file import FILE_INDEX

NUMERIC_DATE_PATTERN = r"^\d{1,2}[/.-]\d{1,2}[/.-](?:\d{4}|\d{2})\b"
_FORMAT_BY_ORDER = {"day": "%d/%m/{}", "month": "%m/%d/{}", "year": "%y/%m/%d"}


def _parse_date(text: str, order: str) -> date | None:
    """Parse `text` with the component `order` first, and return None if that gives no valid date."""
    parts = re.split(r"[/.-]", text)
    year_format = "%Y" if len(parts[2]) == 4 else "%y"
    with suppress(ValueError):
        return datetime.strptime("/".join(parts), _FORMAT_BY_ORDER[order].format(year_format)).date()  # noqa: DTZ007
    return None


def count_numeric_dates(db: duckdb.DuckDBPyConnection, table: str, text_sql: str) -> dict[int, dict[str, int]]:
    """Count the values of `text_sql` in `table` by FILE_INDEX and by leading numeric date, which may be empty."""
    query = f"""SELECT {FILE_INDEX}, regexp_extract(text, ?), count(*)
        FROM (SELECT {FILE_INDEX}, {text_sql} AS text FROM {table}) GROUP BY 1, 2 ORDER BY 1"""
    value_counts: dict[int, dict[str, int]] = defaultdict(dict)
    for file_index, date_text, value_count in db.execute(query, [NUMERIC_DATE_PATTERN]).fetchall():
        if date_text is not None:
            value_counts[file_index][date_text] = value_count
    return value_counts


def infer_date_order(value_counts: Mapping[str, int], configured_order: str, origin: str) -> tuple[dict[str, str], str]:
    """Convert the numeric dates in a column of one file to ISO 8601.

    If their order is ambiguous or inconsistent and they are at most half of the values, they are left unparsed.

    Args:
        value_counts: That file's entry in the result of `count_numeric_dates`.
        configured_order: "day", "month" or "year" for the first component, or empty to try all three.
        origin: The file and header, for error messages.

    Returns:
        The ISO form of each date, and the order if exactly one parses all the dates, or else an empty string.

    Raises:
        DataValidationError: If the order is ambiguous or inconsistent, and most of the values are numeric dates.
    """
    date_counts = dict(value_counts)
    other_count = date_counts.pop("", 0)
    orders = [configured_order] if configured_order else list(_FORMAT_BY_ORDER)
    dates_by_order = {
        order: {text: str(day) for text in date_counts if (day := _parse_date(text, order))} for order in orders
    }
    parsable_texts = set().union(*dates_by_order.values())
    complete_orders = [order for order in orders if dates_by_order[order].keys() == parsable_texts]
    candidates = [dates_by_order[order] for order in complete_orders]
    if candidates and all(iso_dates == candidates[0] for iso_dates in candidates):
        inferred_order = complete_orders[0] if len(complete_orders) == 1 and parsable_texts else ""
        return candidates[0], inferred_order
    if sum(date_counts.values()) <= other_count:
        return {}, ""
    if candidates:
        example = next(
            text for text in sorted(parsable_texts) if len({iso_dates[text] for iso_dates in candidates}) > 1
        )
        alternatives = " or ".join(iso_dates[example] for iso_dates in candidates)
        cause = f"{example} may be {alternatives}, and no other row determines the order"
    else:
        examples = (min(parsable_texts - dates_by_order[order].keys()) for order in ("day", "month"))
        cause = "{} and {} do not have the day and the month in the same order".format(*examples)
    raise DataValidationError(
        f"{origin}: {cause}.",
        'Set the first field with `logs.date_order` or `--date-order`: "day", "month" or "year".',
    )
