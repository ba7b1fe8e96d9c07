"""Records the status of each step of the latest run, of the latest attempts to start a run, and of tuning."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.storage.atomic_files import read_record
from dujour.storage.factory import get_store

INGEST_STEP = "ingest"
TUNING_STEP = "tuning"  # `dujour propose` or the weekly DAG. It belongs to no daily run.

_MAX_ERROR_LENGTH = 2000
_FAILURE_STATES = ("failed", "killed", "timed_out")


class StartKind(StrEnum):
    """What started an ingest. Each has its own status, so that a waiting schedule does not hide a failed trigger."""

    INGEST = INGEST_STEP  # A command that starts no daily run.
    TRIGGER = "trigger"  # `dujour run`, or a manual run of the DAG.
    SCHEDULE = "schedule"


class StepStatus(FrozenModel):
    """The status of a step. "timed_out" and most "killed" states are inferred by the reader, and are not stored."""

    step: str
    run: str | None = None  # `run`, `day` and `steps` are set for every step after ingest.
    day: date | None = None
    steps: list[str] = []
    state: Literal["waiting", "running", "done", "failed", "killed", "timed_out"] = "waiting"
    started: datetime | None = None
    seconds: float | None = None
    error: str = ""
    exit_code: int | None = None  # That of the DujourError with which the step failed.
    deadline: datetime | None = None  # Set while a scheduled run waits for the log of `day`.


class RunStatuses(NamedTuple):
    starts: list[StepStatus]  # At most one for each StartKind.
    steps: list[StepStatus]  # Those of the run that last started a step, in the order of its graph.


def get_step_lock_path(workspace: Workspace, status: StepStatus) -> Path:
    """Return the path whose lock a process holds while it runs the step. A running step without it has been killed."""
    directory = workspace.paths.runs / status.run if status.run else workspace.paths.step_statuses
    return directory / status.step


def _get_status_path(workspace: Workspace, step: str) -> Path:
    return workspace.paths.step_statuses / f"{step}.json"


def _describe_failure(status: StepStatus, error: BaseException) -> StepStatus:
    if not isinstance(error, Exception):  # Ctrl-C, SIGTERM, or a cancellation in Airflow.
        return status.replace(state="killed")
    message = str(error) if isinstance(error, DujourError | OSError) else f"The step raised {type(error).__name__}."
    exit_code = error.exit_code if isinstance(error, DujourError) else None
    return status.replace(state="failed", error=message[:_MAX_ERROR_LENGTH], exit_code=exit_code)


@contextmanager
def record_step_status(workspace: Workspace, status: StepStatus) -> Iterator[None]:
    """Store `status` as running during the block, and then with its outcome. The caller holds the step's lock.

    A step that is repeated after it has completed in the same run keeps the longer of the two durations.
    """
    store = get_store(workspace)
    path = _get_status_path(workspace, status.step)
    started_at = time.monotonic()
    previous_status = store.read_record(path, StepStatus, status)
    is_repeat = status.run and previous_status.run == status.run and previous_status.state == "done"
    previous_seconds = (previous_status.seconds or 0) if is_repeat else 0
    status = status.replace(state="running", started=datetime.now(UTC))
    store.write_record(path, status)
    try:
        yield
    except BaseException as error:
        with suppress(DujourError, OSError):  # A failed write must not mask `error`.
            store.write_record(path, _describe_failure(status.replace(seconds=time.monotonic() - started_at), error))
        raise
    store.write_record(path, status.replace(state="done", seconds=max(previous_seconds, time.monotonic() - started_at)))


@contextmanager
def record_start_status(workspace: Workspace, kind: StartKind) -> Iterator[None]:
    """Lock and record an ingest of `kind`, with the rest of the work that precedes a run's first step."""
    status = StepStatus(step=kind)
    with (
        get_store(workspace).acquire_lock(get_step_lock_path(workspace, status)),
        record_step_status(workspace, status),
    ):
        yield


def record_log_wait(workspace: Workspace, day: date, deadline: datetime) -> None:
    """Record that the scheduled run waits for the log of `day`, and times out at `deadline`."""
    status = StepStatus(step=StartKind.SCHEDULE, day=day, started=datetime.now(UTC), deadline=deadline)
    get_store(workspace).write_record(_get_status_path(workspace, status.step), status)


def clear_failed_starts(workspace: Workspace, day: date) -> None:
    """Remove the failed starts that a run of `day` supersedes, which are all but a timeout for a later day."""
    for status in read_run_statuses(workspace).starts:
        if status.state in _FAILURE_STATES and (status.day or day) <= day:
            get_store(workspace).remove_path(_get_status_path(workspace, status.step))


def _infer_state(workspace: Workspace, status: StepStatus) -> StepStatus:
    """Return `status` with the outcome that its process could not record."""
    if status.deadline and status.deadline <= datetime.now(UTC):
        return status.replace(state="timed_out")
    store = get_store(workspace)
    if status.state != "running" or store.is_locked(get_step_lock_path(workspace, status)):
        return status
    # The step may have ended normally since `status` was read.
    current_status = store.read_record(_get_status_path(workspace, status.step), StepStatus, status)
    return status.replace(state="killed") if current_status == status else current_status


def _get_start_time(status: StepStatus) -> datetime:
    return status.started or datetime.now(UTC)


def read_run_statuses(workspace: Workspace) -> RunStatuses:
    store = get_store(workspace)
    paths = store.fetch_files(store.list_files(workspace.paths.step_statuses, "*.json"))
    statuses = {}
    for path in paths:
        status = read_record(path, StepStatus, StepStatus(step=path.stem))
        if status.started and path.stem != TUNING_STEP:  # Without `started`, it has just been removed.
            statuses[path.stem] = _infer_state(workspace, status)
    starts = [statuses.pop(kind) for kind in StartKind if kind in statuses]
    if not statuses:
        return RunStatuses(starts, [])
    latest_status = max(statuses.values(), key=_get_start_time)
    run_statuses = {name: status for name, status in statuses.items() if status.run == latest_status.run}
    steps = [
        run_statuses.get(name, StepStatus(step=name, run=latest_status.run, day=latest_status.day))
        for name in latest_status.steps
    ]
    return RunStatuses(starts, steps)


def read_tuning_status(workspace: Workspace) -> StepStatus:
    """Return the status of the latest tuning run. Its state is "waiting" if there has been none."""
    path = _get_status_path(workspace, TUNING_STEP)
    return _infer_state(workspace, get_store(workspace).read_record(path, StepStatus, StepStatus(step=TUNING_STEP)))


def read_latest_steps(workspace: Workspace) -> list[StepStatus]:
    """Return the status of `ingest`, and then that of each step of the run that last started a step.

    `ingest` has the status of the latest start that failed, or else of the latest start.
    """
    starts, steps = read_run_statuses(workspace)
    if not starts:
        return steps
    start = max(starts, key=lambda status: (status.state in _FAILURE_STATES, _get_start_time(status)))
    return [start.replace(step=INGEST_STEP), *steps]
