"""Evaluates a `filter` expression on the place features with DuckDB, which releases the GIL while it runs."""

import threading
from functools import cache

import duckdb
import numpy as np
import pyarrow as pa

from dujour.core.errors import UnavailableError, UsageError
from dujour.recommend.filter_parser import LABEL_MACRO_NAME, ParsedFilter, parse_filter

TIMEOUT_SECONDS = 5
MAX_CONCURRENT_EVALUATIONS = 2  # in one process, so that new filters cannot take every core from other requests
_MAX_REASON_LENGTH = 200
_ELIGIBILITY_COLUMNS = ("open", "private")

_evaluation_slots = threading.BoundedSemaphore(MAX_CONCURRENT_EVALUATIONS)


@cache
def _get_database(timezone: str) -> duckdb.DuckDBPyConnection:
    """Return an empty database that has no access to files, the network or Python's variables."""
    db = duckdb.connect(config={"threads": 1, "memory_limit": "1GB", "temp_directory": ""})
    db.execute("SET GLOBAL TimeZone = ?", [timezone])
    db.execute(f"CREATE MACRO {LABEL_MACRO_NAME}(labels, label) AS list_contains(string_split(labels, '|'), label)")
    db.execute("SET enable_external_access = false; SET lock_configuration = true")
    return db


def list_filter_columns(features: pa.Table) -> list[str]:
    """Return the columns of `features` that a filter may read."""
    return [
        field.name
        for field in features.schema
        if not pa.types.is_nested(field.type) and field.name not in _ELIGIBILITY_COLUMNS
    ]


def _build_type_error(reason: str, parsed_filter: ParsedFilter, places: pa.Table) -> UsageError:
    columns = ", ".join(f"`{name}` ({places[name].type})" for name in parsed_filter.column_names)
    return UsageError(
        f"`filter` cannot be evaluated: {reason}. It reads {columns or 'no column'}.",
        "Write a condition that compares each column with a value of its type. Text goes in 'single quotes'.",
    )


def _run_query(parsed_filter: ParsedFilter, places: pa.Table, timezone: str) -> pa.ChunkedArray:
    """Return the value of the filter for each row of `places`."""
    with _get_database(timezone).cursor() as cursor:
        cursor.register("places", places.to_reader())
        timer = threading.Timer(TIMEOUT_SECONDS, cursor.interrupt)
        timer.start()
        try:
            return cursor.sql(f"SELECT ({parsed_filter.sql}) AS is_match FROM places").to_arrow_table()[0]
        except duckdb.InterruptException:
            raise UsageError(
                f"`filter` took more than {TIMEOUT_SECONDS} seconds to evaluate.",
                "Use fewer operations on text, or compute the condition in a SQL feature view.",
            ) from None
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].partition("Error: ")[2].partition(". You might")[0]
            raise _build_type_error(reason[:_MAX_REASON_LENGTH].rstrip("."), parsed_filter, places) from None
        finally:
            timer.cancel()
            timer.join()


def evaluate_filter(text: str, features: pa.Table, is_eligible: np.ndarray, timezone: str) -> np.ndarray:
    """Return the eligible rows of `features` for which the filter `text` is true, in ascending order.

    DuckDB never sees an ineligible row, so no error and no timing depends on the values of a private place.
    A time with no offset is in `timezone`.

    Raises:
        UsageError: If `text` is refused, has a type error, or takes more than TIMEOUT_SECONDS.
        UnavailableError: If other filters occupy every evaluation slot for TIMEOUT_SECONDS.
    """
    if not _evaluation_slots.acquire(timeout=TIMEOUT_SECONDS):
        raise UnavailableError("Too many new filters are being evaluated.", "Retry, and reuse the text of filters.")
    try:
        parsed_filter = parse_filter(text, list_filter_columns(features))
        places = features.select(parsed_filter.column_names or ["place_id"]).filter(is_eligible)
        is_match = _run_query(parsed_filter, places, timezone)
    finally:
        _evaluation_slots.release()
    if not pa.types.is_boolean(is_match.type):
        raise _build_type_error(f"its result is {is_match.type}, not boolean", parsed_filter, places)
    return np.asarray(np.flatnonzero(is_eligible)[is_match.fill_null(False).to_numpy()])
