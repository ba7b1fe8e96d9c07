"""The `ingest` step."""

from contextlib import closing
from typing import Any

from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.ingest.report import IngestReport
from dujour.data.journal.factory import open_journal
from dujour.deployment.run_status import StartKind, record_start_status


def ingest_with_journal(workspace: Workspace, **options: Any) -> IngestReport:
    """Ingest the source files and drain the journal. `options` are passed to `ingest_batch`."""
    with closing(open_journal(workspace)) as journal:
        report = ingest_batch(
            workspace, **options, journal=journal.read_entries_after, read_posted_rows=journal.read_rows_after
        )
        journal.discard_entries(EventLog.open(workspace).journal_cursor)
    return report


def ingest_sources(workspace: Workspace, **options: Any) -> IngestReport:
    """Call `ingest_with_journal` outside a daily run, and record its status."""
    with record_start_status(workspace, StartKind.INGEST):
        return ingest_with_journal(workspace, **options)


def format_ingest_report(report: IngestReport) -> list[str]:
    """Return the lines that summarize `report`."""
    date_range = f" The log runs from {report.first_day} to {report.last_day}." if report.first_day else ""
    counts = f"{report.accepted:,} accepted, {report.quarantined:,} quarantined, {report.duplicates:,} duplicates"
    if report.retracted:
        counts += f", {report.retracted:,} retracted"
    return [
        f"Events: {counts}.{date_range}",
        *(f"  {row_count:,}: {reason}" for reason, row_count in report.reasons.items()),
    ]
