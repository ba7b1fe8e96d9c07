"""Runs a training job on SageMaker. Attempts are numbered, and each starts only after the previous one has ended."""

import itertools
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError, UnavailableError, UsageError
from dujour.core.process import cancellation_event
from dujour.core.workspace import Workspace
from dujour.pipeline.launchers import sagemaker_client
from dujour.pipeline.launchers.sagemaker_client import JobDescription, SageMakerJob, has_ended
from dujour.pipeline.launchers.sagemaker_request import JobRequest
from dujour.snapshot.training_job import TrainingJob
from dujour.storage import aws
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

MIN_ORPHAN_TIMEOUT = timedelta(hours=1)
_WAITING_STATUSES = ("Starting", "Pending", "Interrupted")


class _Heartbeat(FrozenModel):
    """The time at which a task last polled a job."""

    at: datetime


def _get_heartbeat_path(workspace: Workspace, job_name: str) -> Path:
    return workspace.paths.sagemaker_heartbeats / f"{job_name}.json"


def _write_heartbeat(workspace: Workspace, job_name: str) -> None:
    get_store(workspace).write_record(_get_heartbeat_path(workspace, job_name), _Heartbeat(at=datetime.now(UTC)))


def _wait_for_job(workspace: Workspace, remote_job: SageMakerJob) -> tuple[JobDescription, bool]:
    """Poll `remote_job` until it ends. Return its description, and whether it ended for lack of instance capacity."""
    capacity_timeout_seconds = workspace.settings.sagemaker.wait_minutes * 60
    waiting_since = time.monotonic()
    status = ""
    has_timed_out = False
    while True:
        with suppress(UnavailableError):
            _write_heartbeat(workspace, remote_job.name)
        description = remote_job.describe_job()
        if description is None:
            raise DujourError(f"The SageMaker job {remote_job.name} does not exist.", "Run the day again.")
        for line in remote_job.read_new_log_lines():
            logger.info("%s", line)
        if description["SecondaryStatus"] != status:
            status = description["SecondaryStatus"]
            logger.info("%s on %s: %s", remote_job.name, description["ResourceConfig"]["InstanceType"], status)
        if has_ended(description):
            has_capacity_error = description.get("FailureReason", "").startswith("CapacityError")
            return description, status == "MaxWaitTimeExceeded" or has_capacity_error or has_timed_out
        if status not in _WAITING_STATUSES:
            waiting_since = time.monotonic()
        elif time.monotonic() - waiting_since > capacity_timeout_seconds and not has_timed_out:
            remote_job.stop_job()
            has_timed_out = True
        if cancellation_event.wait(sagemaker_client.POLL_SECONDS):
            raise DujourError("The run was cancelled.")


def _build_job_error(recipe_name: str, description: JobDescription) -> DujourError:
    job_label = f"The SageMaker job {description['TrainingJobName']}"
    reason = description.get("FailureReason", "")
    if description["SecondaryStatus"] == "MaxRuntimeExceeded":
        hint = "Increase `sagemaker.max_hours`, or set `training.budget`."
        return UsageError(f"{job_label} reached its time limit, so {recipe_name} has no model.", hint)
    if description["TrainingJobStatus"] == "Stopped":
        return DujourError(f"{job_label} was stopped, so {recipe_name} has no model.", "Run the day again.")
    error_class = UsageError if reason.endswith(f"exit code: {UsageError.exit_code}") else DujourError
    return error_class(f"{job_label} failed: {reason}")


def _start_job(request: JobRequest, remote_job: SageMakerJob, instance_types: list[str], rejections: list[str]) -> None:
    """Create `remote_job` on the first of `instance_types` that has free quota.

    A type with no quota moves to `rejections`. A quota that is in use is retried until its jobs must have ended.
    """
    settings = request.workspace.settings.sagemaker
    deadline = time.monotonic() + settings.max_hours * 3600 + settings.wait_minutes * 60
    request.upload_inputs()
    for round_index in itertools.count():
        _write_heartbeat(request.workspace, remote_job.name)  # This comes first, so that no job goes unrecorded.
        for instance_type in list(instance_types):
            rejection = remote_job.create_job(request.build_parameters(instance_type))
            if rejection is None:
                return
            if not rejection.is_in_use or time.monotonic() > deadline:
                instance_types.remove(instance_type)
                rejections.append(f"{instance_type}: {rejection.message}")
        if not instance_types:
            break
        if round_index == 0:
            logger.info("%s waits for the quota of %s, which is in use.", remote_job.name, ", ".join(instance_types))
        if cancellation_event.wait(sagemaker_client.POLL_SECONDS):
            raise DujourError("The run was cancelled.")
    raise UnavailableError(
        f"No instance is available for {request.job.recipe.name} ({'; '.join(rejections)}).",
        "Add types to `sagemaker.instances`, request a quota increase, or set `sagemaker.spot = false`.",
    )


def _run_attempts(request: JobRequest) -> None:
    """Resume or start attempts until the output of one has been downloaded."""
    instance_types = list(request.workspace.settings.sagemaker.instances)
    billed_seconds = 0
    rejections: list[str] = []
    for attempt in itertools.count(1):
        remote_job = SageMakerJob(request.get_job_name(attempt))
        description = remote_job.describe_job()
        lacks_capacity = False
        ended_in_this_call = False
        if description is None or not has_ended(description):
            try:
                if description is None:
                    _start_job(request, remote_job, instance_types, rejections)
                description, lacks_capacity = _wait_for_job(request.workspace, remote_job)
                ended_in_this_call = True
            except BaseException:
                remote_job.stop_job()
                raise
        billed_seconds += description.get("BillableTimeInSeconds", 0)
        if description["TrainingJobStatus"] == "Completed" and request.download_output(description, billed_seconds):
            return
        if lacks_capacity:
            unavailable_type = description["ResourceConfig"]["InstanceType"]
            rejections.append(f"{unavailable_type}: no capacity")
            instance_types = [instance_type for instance_type in instance_types if instance_type != unavailable_type]
        elif ended_in_this_call:  # An attempt that failed earlier is the reason for this retry, and is skipped.
            raise _build_job_error(request.job.recipe.name, description)


def run_sagemaker_job(workspace: Workspace, job: TrainingJob) -> None:
    """Run `job`, and download its output to `job.out`.

    An error or an interrupt stops the remote job. If this process is killed, the job keeps running.
    """
    request = JobRequest(workspace, job)
    with aws.translate_aws_errors("SageMaker"):
        _run_attempts(request)
    get_store(workspace).remove_path(request.directory / "checkpoints")


def stop_orphans(workspace: Workspace, now: datetime) -> list[str]:
    """Stop this workspace's jobs that no task has polled for longer than a retry takes, and return their names.

    Jobs are found by their heartbeats. ListTrainingJobs filters after paging, so it would read a whole account's jobs.
    """
    store = get_store(workspace)
    stopped_names = []
    timeout = max(MIN_ORPHAN_TIMEOUT, timedelta(seconds=2 * workspace.settings.schedule.retry_seconds))
    with aws.translate_aws_errors("SageMaker"):
        for file in store.list_files(workspace.paths.sagemaker_heartbeats, "*.json"):
            if store.read_record(file.path, _Heartbeat, _Heartbeat(at=now)).at >= now - timeout:
                continue
            remote_job = SageMakerJob(file.path.stem)
            description = remote_job.describe_job()
            if description and description["TrainingJobStatus"] == "InProgress":
                remote_job.stop_job()
                stopped_names.append(remote_job.name)
            store.remove_path(file.path)
    return stopped_names
