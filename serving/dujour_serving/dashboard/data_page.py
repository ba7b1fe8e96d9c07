"""The data page, with daily volumes and validation results, and the page of quarantined rows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog, count_user_events
from dujour.data.validation.results import DayValidationResult, read_validation_results
from dujour_serving.dashboard.charts import MAX_CHART_DAYS, Chart, build_chart
from dujour_serving.dashboard.pagination import compute_pagination

DAYS_PER_PAGE = 14
ROWS_PER_PAGE = 50
MAX_SUMMARY_REASONS = 8
MAX_FILTER_OPTIONS = 500
MAX_TEXT_LENGTH = 300


@contextmanager
def _open_quarantine(log: EventLog) -> Iterator[DuckDBPyConnection]:
    """Yield a connection that has the table `stored_quarantine`."""
    with open_duckdb() as db:
        log.register_in_duckdb(db, [], ["quarantine"])
        yield db


def _count_rows_by(db: DuckDBPyConnection, column: str, limit: int) -> dict[str, int]:
    """Return the row counts of the `limit` most frequent values of `column`, in descending order."""
    query = f"SELECT {column}, count(*) FROM stored_quarantine GROUP BY ALL ORDER BY 2 DESC, 1 LIMIT ?"
    return dict(db.execute(query, [limit]).fetchall())


def _build_volume_chart(log: EventLog, validated_days: Sequence[date], yesterday: date) -> Chart | None:
    """Plot the days up to the last complete one: it has ended, and has been validated or has user events.

    A later day has only impressions or a part of its events, so it would look like an outage.
    """
    event_counts = {day: count_user_events(counts) for day, counts in log.days.items()}
    days_with_events = [day for day, event_count in event_counts.items() if event_count]
    complete_days = [day for day in (*days_with_events, *validated_days) if day <= yesterday]
    if not complete_days:
        return None
    last_day = max(complete_days)
    day_count = min(MAX_CHART_DAYS, (last_day - min(complete_days)).days + 1)
    days = [last_day - timedelta(days=offset) for offset in range(day_count)]
    series = {
        "events": {day: event_counts.get(day, 0) for day in days},
        "quarantined": {day: log.days[day]["quarantined"] if day in log.days else 0 for day in days},
    }
    return build_chart("Events per day", series, ",.0f")


def _get_day_status(result: DayValidationResult | None, *, has_ended: bool) -> str:
    if result is None:
        return "waiting" if has_ended else "unfinished"
    if result.blocking_failures:
        return "rejected"
    return "warning" if result.failed or result.warnings else "passed"


def build_data_page(workspace: Workspace, page: int) -> dict[str, Any]:
    """Return the variables of `data.html`, with the days of `page`, newest first."""
    log = EventLog.open(workspace)
    results = read_validation_results(workspace).days
    yesterday = workspace.clock.get_yesterday()
    days = sorted(log.days.keys() | results.keys(), reverse=True)
    pagination = compute_pagination(len(days), DAYS_PER_PAGE, page)
    day_summaries = []
    for day in pagination.select_items(days):
        counts = log.days.get(day)
        result = results.get(day)
        day_summaries.append(
            {
                "day": day,
                "status": _get_day_status(result, has_ended=day <= yesterday),
                "event_count": count_user_events(counts) if counts else 0,
                "impression_count": counts["impression"] if counts else 0,
                "quarantined_count": counts["quarantined"] if counts else 0,
                "findings": [*result.failed.values(), *result.warnings.values()] if result else [],
            }
        )
    with _open_quarantine(log) as db:
        [(quarantined_count,)] = db.sql("SELECT count(*) FROM stored_quarantine").fetchall()
        counts_by_reason = _count_rows_by(db, "reason", MAX_SUMMARY_REASONS)
    return {
        "volume_chart": _build_volume_chart(log, list(results), yesterday),
        "quarantined_count": quarantined_count,
        "counts_by_reason": counts_by_reason,
        "day_summaries": day_summaries,
        "pagination": pagination,
    }


def _shorten_paths(paths: Sequence[str]) -> dict[str, str]:
    """Map each of `paths` to a label, which omits the directory that all the absolute ones share."""
    directories = [Path(path).parent for path in paths if Path(path).is_absolute()]
    common_prefix = f"{os.path.commonpath(directories)}/" if directories else ""
    return {path: path.removeprefix(common_prefix) for path in paths}


def build_quarantine_page(workspace: Workspace, file: str, reason: str, page: int) -> dict[str, Any]:
    """Return the variables of `quarantine.html`, newest day first. An empty `file` or `reason` matches every row."""
    matching_rows = "FROM stored_quarantine WHERE $file IN ('', file) AND $reason IN ('', reason)"
    filters = {"file": file, "reason": reason}
    with _open_quarantine(EventLog.open(workspace)) as db:
        [(row_count,)] = db.execute(f"SELECT count(*) {matching_rows}", filters).fetchall()
        pagination = compute_pagination(row_count, ROWS_PER_PAGE, page)
        rows = db.execute(
            f"""SELECT file, row, reason, left(text, {MAX_TEXT_LENGTH}) {matching_rows}
            ORDER BY day DESC, file, row, reason LIMIT {ROWS_PER_PAGE} OFFSET {pagination.start}""",
            filters,
        ).fetchall()
        counts_by_file = _count_rows_by(db, "file", MAX_FILTER_OPTIONS)
        counts_by_reason = _count_rows_by(db, "reason", MAX_FILTER_OPTIONS)
    file_labels = _shorten_paths([*counts_by_file, *(row[0] for row in rows)])
    file_options = {path: f"{file_labels[path]} ({count:,})" for path, count in sorted(counts_by_file.items())}
    reason_options = {text: f"{text} ({count:,})" for text, count in counts_by_reason.items()}
    return {
        "rows": rows,
        "pagination": pagination,
        "filters": filters,
        "file_labels": file_labels,
        "file_options": {"": "All files"} | file_options,
        "reason_options": {"": "All reasons"} | reason_options,
    }
