"""Starts a daily run, and runs one from ingest to promotion without Airflow, for `dujour run` and the Python API."""

import logging
from datetime import date, datetime

from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.ingest.report import IngestReport
from dujour.deployment.run_status import StartKind, clear_failed_starts, record_log_wait, record_start_status
from dujour.monitoring.notifications import send_alerts
from dujour.pipeline.graph import run_steps
from dujour.pipeline.launchers.fork_server import share_fork_server
from dujour.pipeline.recipe_validation import validate_recipes
from dujour.pipeline.run import PipelineRun, choose_day, has_log_arrived, plan_run
from dujour.pipeline.steps.ingest import format_ingest_report, ingest_sources, ingest_with_journal
from dujour.registry.recipes import load_configured_recipes

logger = logging.getLogger(__name__)


def _log_report(report: IngestReport) -> None:
    logger.info("%s", "\n".join(format_ingest_report(report)))


def ingest_and_open_log(workspace: Workspace) -> EventLog:
    """Ingest the new rows, log their counts, and return the updated event log."""
    _log_report(ingest_sources(workspace))
    return EventLog.open(workspace)


def start_run(
    workspace: Workspace,
    day: date | None = None,
    budget: float | None = None,
    *,
    scheduled_at: datetime | None = None,
    deadline: datetime | None = None,
    backfill: bool = False,
) -> PipelineRun | None:
    """Validate the recipes, ingest, and plan a run. A failure of any of these is recorded as one of `ingest`.

    Args:
        workspace: The workspace to run.
        day: The day to run. By default it is the day before `scheduled_at`, or else the latest complete day.
        budget: The training time per model in seconds, by default `training.budget`.
        scheduled_at: The logical date of a scheduled run or a backfill.
        deadline: The time until which a scheduled run waits for its day's log. None means that it does not wait.
        backfill: Whether the run only validates the day and stores its features.

    Returns:
        The run, or None if `deadline` is set and the log has not arrived.
    """
    kind = StartKind.INGEST if backfill else StartKind.SCHEDULE if deadline else StartKind.TRIGGER
    send_alerts(workspace)  # This run replaces the status of a killed one, which could send nothing.
    try:
        with record_start_status(workspace, kind):
            validate_recipes(load_configured_recipes(workspace).values(), workspace.root)
            _log_report(ingest_with_journal(workspace))
            log = EventLog.open(workspace)
            run = plan_run(workspace, log, choose_day(workspace, log, day, scheduled_at), budget, backfill=backfill)
    except Exception:
        send_alerts(workspace)
        raise
    if deadline and not has_log_arrived(workspace, log, run.day):
        logger.info("The log for %s is missing, or far below its usual volume.", run.day)
        record_log_wait(workspace, run.day, deadline)
        send_alerts(workspace)
        return None
    if not backfill:
        clear_failed_starts(workspace, run.day)
    return run


def run_day(workspace: Workspace, day: date | None = None, budget: float | None = None) -> None:
    """Ingest, and run the steps of `day`, by default the latest complete day. `budget` is in seconds per model."""
    run = start_run(workspace, day, budget)
    assert run
    with share_fork_server():  # It imports TensorFlow during `validate` and `features`.
        run_steps(workspace, run)
