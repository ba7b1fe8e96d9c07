"""Validates the stored events, places and users with a team's own suites."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, NamedTuple

import pandas as pd

from dujour.core.base_model import compute_digest
from dujour.core.columns import TableSchema
from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.stored_tables import OBSERVATIONS
from dujour.data.validation.expectations import Finding
from dujour.data.validation.suite_files import CustomSuite, describe_expectation, load_suites
from dujour.data.validation.suite_runner import SuiteRunner, get_aggregates

MAX_EXAMPLES = 5
_MAX_REASON_LENGTH = 300


class SuiteFailure(NamedTuple):
    """A failed expectation. `examples` may be personal data, so they are never stored or logged."""

    finding: Finding
    examples: list[Any]


def _read_table(workspace: Workspace, log: EventLog, table: TableSchema, day: date) -> pd.DataFrame:
    """Return every row, since a sample would falsify counts and uniqueness. The events are those of `day`."""
    with open_duckdb(workspace.settings.logs.timezone) as db:
        log.register_in_duckdb(db, [day], [table.name])
        source = f"stored_{table.name}"
        if table.name == "places" and not log.fetch_table_files("places"):
            log.register_in_duckdb(db, [day], [OBSERVATIONS.name])
            source = f"""(FROM stored_places UNION ALL BY NAME
                (SELECT DISTINCT ON (place_id) * FROM stored_{OBSERVATIONS.name} ORDER BY timestamp DESC, seq DESC))"""
        columns = ", ".join(f'"{name}"' for name in table.names)
        order = "timestamp, seq" if table.name == "events" else table.key
        return db.sql(f"SELECT {columns} FROM {source} ORDER BY {order}").df()


def _find_exception_message(result: Any) -> str | None:
    """Return the message if the expectation raised. Its `exception_info` is one record, or one for each metric."""
    exception_info = result.exception_info or {}
    records = [exception_info] if "raised_exception" in dict(exception_info.items()) else exception_info.values()
    return next((str(record["exception_message"]) for record in records if record["raised_exception"]), None)


def _describe_outcome(result: Any) -> str:
    aggregates = get_aggregates(result)
    if aggregates.get("unexpected_count"):
        return f" in {aggregates['unexpected_count']:,} of {aggregates['element_count']:,} rows"
    observed_value = aggregates.get("observed_value")
    return f" with the value {observed_value:,.10g}" if isinstance(observed_value, int | float) else ""


def run_custom_suite(
    runner: SuiteRunner, workspace: Workspace, log: EventLog, suite: CustomSuite, day: date
) -> Iterator[SuiteFailure]:
    """Yield the failures of `suite` on the events of `day`, or on the current places or users table.

    Raises:
        UsageError: If an expectation cannot be evaluated, for example because its bounds have the wrong type.
    """
    table_name = suite.table.name
    frame = _read_table(workspace, log, suite.table, day)
    data_name = f"events-{day}" if table_name == "events" else table_name
    suite_name = suite.origin.rpartition(".")[0]
    try:
        results = runner.run_suite(suite_name, suite.expectations, frame, data_name, "BASIC", suite.parameters)
    except Exception as error:  # An unresolved parameter, for example, is not caught for its expectation alone.
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH].rstrip(".")
        raise UsageError(f"{suite.origin} cannot be evaluated: {reason}.", "Correct the suite.") from None
    for result in results:
        config = result.expectation_config
        description = describe_expectation(config.type, config.kwargs)
        message = _find_exception_message(result)
        if message is not None and len(frame):
            raise UsageError(
                f"{suite.origin}: {description} cannot be evaluated: {message[:_MAX_REASON_LENGTH].rstrip('.')}.",
                f"Correct its arguments for the column types of {table_name}. It must support pandas.",
            )
        severity = config.severity.value
        if severity == "info":
            continue
        arguments = {key: value for key, value in config.kwargs.items() if key != "batch_id"}
        check = f"{suite.origin}:{compute_digest([config.type, arguments])}"
        text = f"the {table_name} fail {description}{_describe_outcome(result)} ({suite.origin})"
        examples = list(dict.fromkeys(map(str, result.result.get("partial_unexpected_list") or [])))
        yield SuiteFailure(Finding(check, severity == "critical", text), examples[:MAX_EXAMPLES])


def validate_custom_suites(
    runner: SuiteRunner, workspace: Workspace, log: EventLog, day: date, earlier_days: Sequence[date]
) -> Iterator[tuple[date, Finding]]:
    """Yield each finding of the suites in `checks/` with its day. Only suites of events apply to `earlier_days`.

    Raises:
        UsageError: If a suite is invalid.
    """
    days_with_events = [earlier_day for earlier_day in earlier_days if earlier_day in log.days]
    for suite in load_suites(workspace):
        for checked_day in [day, *days_with_events] if suite.table.name == "events" else [day]:
            for failure in run_custom_suite(runner, workspace, log, suite, checked_day):
                yield checked_day, failure.finding
