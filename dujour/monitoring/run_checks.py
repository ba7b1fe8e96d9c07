"""Finds the alerts about the daily run, its input and the tuning runs."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta

from dujour.core.base_model import compute_digest
from dujour.core.errors import DataValidationError
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.validation.results import ValidationResults, read_validation_results
from dujour.deployment.run_status import INGEST_STEP, StepStatus, read_run_statuses, read_tuning_status
from dujour.deployment.state_store import read_state
from dujour.monitoring.alerts import Alert, AlertCode, create_alert

MAX_REJECTED_DAY_ALERTS = 5
STALLED_AFTER = timedelta(hours=1)


def check_held_tables(workspace: Workspace) -> Iterator[Alert]:
    for table, change in EventLog.open(workspace).held_changes.items():
        yield create_alert(AlertCode.TABLE_HELD, compute_digest(change), table=table, findings=change.findings)


def _is_rejection(status: StepStatus) -> bool:
    """Return whether `status` is that of a `validate` step that rejected its day."""
    return status.step == "validate" and status.exit_code == DataValidationError.exit_code


def _check_step(status: StepStatus, step_name: str) -> Iterator[Alert]:
    if status.state == "killed":
        yield create_alert(AlertCode.RUN_KILLED, f"{step_name} {status.started}", step=step_name, day=status.day)
    elif status.state == "failed" and not _is_rejection(status):
        # Airflow's retries are one occurrence.
        occurrence = compute_digest([step_name, status.run or (status.started and status.started.date()), status.error])
        yield create_alert(AlertCode.STEP_FAILED, occurrence, detail=status.error, step=step_name, day=status.day)


def _check_progress(steps: Sequence[StepStatus]) -> Iterator[Alert]:
    """Yield RUN_STALLED for a run that ended between two steps, as it does if a team's own gate fails."""
    if {status.state for status in steps} != {"done", "waiting"}:
        return
    last_end = max(status.started + timedelta(seconds=status.seconds or 0) for status in steps if status.started)
    next_step = next(status for status in steps if status.state == "waiting")
    if datetime.now(UTC) - last_end > STALLED_AFTER:
        yield create_alert(AlertCode.RUN_STALLED, next_step.run, step=next_step.step, day=next_step.day)


def _check_accepted_day(results: ValidationResults, steps: Sequence[StepStatus], last_run_day: date) -> Iterator[Alert]:
    """Yield DAY_NOT_RUN for the newest accepted day, until a run of it or of a later day is past its rejection."""
    day = max((day for day in results.accepted if day not in results.failed_days), default=None)
    if day is None or day <= last_run_day:
        return
    if not steps or (steps[0].day or date.min) < day or (steps[0].day == day and _is_rejection(steps[0])):
        yield create_alert(AlertCode.DAY_NOT_RUN, day, day=day)


def _check_tuning(status: StepStatus) -> Iterator[Alert]:
    """Yield TUNING_FAILED, except for a DataValidationError: the log is too short, or `ingest` has its own alert."""
    if status.state in ("failed", "killed") and status.exit_code != DataValidationError.exit_code:
        outcome = "was killed" if status.state == "killed" else "failed"
        yield create_alert(AlertCode.TUNING_FAILED, status.started, detail=status.error, outcome=outcome)


def check_runs(workspace: Workspace) -> Iterator[Alert]:
    """Yield the alerts about the latest run, the attempts to start another, the rejected days and tuning."""
    starts, steps = read_run_statuses(workspace)
    results = read_validation_results(workspace)
    last_run_day = read_state(workspace).day or date.min
    handled_days = {*results.failed_days, *results.accepted}
    for status in starts:
        yield from _check_step(status, INGEST_STEP)
        if status.state == "timed_out" and status.day not in handled_days and (status.day or date.min) > last_run_day:
            yield create_alert(AlertCode.RUN_TIMED_OUT, status.day, day=status.day)
    for status in steps:
        yield from _check_step(status, status.step)
    yield from _check_progress(steps)
    for day, findings in list(results.failed_days.items())[-MAX_REJECTED_DAY_ALERTS:]:
        yield create_alert(AlertCode.DAY_REJECTED, day, day=day, findings=findings)
    yield from _check_accepted_day(results, steps, last_run_day)
    yield from _check_tuning(read_tuning_status(workspace))
