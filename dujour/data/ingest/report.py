"""Reports the counts of an ingest, and logs a warning for each problem that it found."""

import logging
from collections.abc import Sequence
from datetime import date

import duckdb

from dujour.core.base_model import FrozenModel
from dujour.data.event_log import EventLog, count_user_events
from dujour.data.ingest.attribute_checks import describe_missing_attributes, list_stored_columns
from dujour.data.ingest.dimension_update import DimensionUpdate
from dujour.data.ingest.event_update import EventUpdate
from dujour.data.ingest.file_reads import FileReads
from dujour.data.validation.quarantine_codes import QuarantineCode
from dujour.data.validation.row_rules import INVALID_ATTRIBUTE_HINT

logger = logging.getLogger(__name__)


class IngestReport(FrozenModel):
    """`accepted + quarantined + duplicates` is the number of event rows read. The days span the whole log."""

    accepted: int = 0
    quarantined: int = 0
    duplicates: int = 0
    retracted: int = 0  # The number of stored events that their file no longer has.
    first_day: date | None = None
    last_day: date | None = None
    reasons: dict[str, int] = {}
    places: int = 0
    users: int = 0
    batch: int = 0
    missing_columns: dict[str, list[str]] = {}  # By file: the columns that only the previous file had.
    held: dict[str, list[str]] = {}  # By table: the findings for which its update waits for `dujour accept`.


def build_report(
    db: duckdb.DuckDBPyConnection, file_reads: FileReads, dimensions: DimensionUpdate, events: EventUpdate
) -> IngestReport:
    """Return this ingest's counts, and log a warning for each problem in the files."""
    error_counts = db.sql(
        f"""SELECT file, reason, code = '{QuarantineCode.INVALID_ATTRIBUTE}' AS is_attribute, count(*)
        FROM new_quarantine WHERE source <> 'events' OR is_attribute GROUP BY ALL"""
    )
    for file, reason, is_attribute, row_count in error_counts.fetchall():
        remedy = f" {INVALID_ATTRIBUTE_HINT}" if is_attribute else ""
        logger.warning("%s: %s in %s rows. See `dujour quarantine`.%s", file, reason, f"{row_count:,}", remedy)
    for path, columns in file_reads.missing_columns.items():
        logger.warning(
            "%s has no column for %s, which was read before. If it was renamed, map it in `logs.columns`.",
            path,
            ", ".join(columns),
        )
    return IngestReport(
        accepted=events.accepted_count,
        quarantined=events.reason_counts.total(),
        duplicates=events.valid_count - events.accepted_count,
        retracted=events.retracted_count,
        reasons=dict(events.reason_counts.most_common()),
        missing_columns=file_reads.missing_columns,
        **dimensions.row_counts,
    )


def describe_held_change(table: str, findings: Sequence[str]) -> str:
    """Return the message for an update of `table` that is held for `findings`."""
    return (
        f"The update of the {table} table is held: {'; '.join(findings)}. "
        f"Correct the file, or override the checks with `dujour accept {table}`."
    )


def finish_report(log: EventLog, report: IngestReport) -> IngestReport:
    """Return `report` with the state of `log` after the ingest, and warn of held updates and missing attributes."""
    for table, change in log.held_changes.items():
        logger.warning("%s", describe_held_change(table, change.findings))
    for message in describe_missing_attributes(log.schema, list_stored_columns(log)).values():
        logger.warning("%s", message)
    days = [day for day, counts in log.days.items() if count_user_events(counts) or counts["impression"]]
    return report.replace(
        first_day=min(days, default=None),
        last_day=max(days, default=None),
        batch=log.number,
        held={table: change.findings for table, change in log.held_changes.items()},
    )
