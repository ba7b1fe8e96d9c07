"""Tests of training through SageMaker's API, on a local mock that injects each fault that a job can have."""

import itertools
import logging
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial

import pandas as pd
import pytest

from dujour.core.errors import DujourError, UnavailableError, UsageError
from dujour.data.event_log import EventLog
from dujour.deployment.state_store import read_state
from dujour.operations.maintenance import stop_orphaned_jobs
from dujour.pipeline.graph import run_steps
from dujour.pipeline.launchers import sagemaker_client
from dujour.pipeline.launchers.sagemaker import stop_orphans
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps import train
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.releases import ReleaseRegistry
from dujour.snapshot.training_job import TrainingJob
from tests.support.cloud import IMAGE_URI, TRAINING_ROLE_ARN
from tests.support.helpers import RUN_DAY, SampleWorkspace, build_cli_command, get_day, wait_until, write_word_vectors
from tests.support.sagemaker_runner import build_sagemaker_error

pytestmark = pytest.mark.long


@pytest.fixture
def sample_workspace(aws_mock, tmp_path, monkeypatch):
    monkeypatch.setattr(sagemaker_client, "POLL_SECONDS", 0.2)
    sample = SampleWorkspace(tmp_path / "sample")
    sample.initialize_workspace()
    aws_mock.configure_workspace(sample)
    sample.update_settings("training", recipes=[], similar="popular")
    sample.update_settings("sagemaker", image=IMAGE_URI, role=TRAINING_ROLE_ARN, local=[])
    yield sample
    wait_until(lambda: not aws_mock.sagemaker.running_jobs, 10)
    assert aws_mock.sagemaker.overlapping_jobs == []


def run_day(sample):
    """Run the pipeline for `RUN_DAY`, and return the champion's training details."""
    workspace = sample.workspace
    ingest_sources(workspace)
    run_steps(workspace, plan_run(workspace, EventLog.open(workspace), RUN_DAY))
    return ReleaseRegistry(workspace).read_manifest(read_state(workspace).champion.release).training


def list_attempts(aws_mock):
    jobs = aws_mock.sagemaker.jobs.values()
    return [(job.request["ResourceConfig"]["InstanceType"], job.status["SecondaryStatus"]) for job in jobs]


def is_nothing_published(aws_mock):
    return not [
        key
        for key in aws_mock.list_object_keys()
        if "/releases/" in key or "/jobs/" in key or key.endswith("state.json")
    ]


def test_training_tries_next_instance_type_without_quota_or_capacity(aws_mock, sample_workspace):
    instance_types = ["ml.p3.2xlarge", "ml.g5.xlarge", "ml.g6.xlarge", "ml.g5.2xlarge"]
    sample_workspace.update_settings("sagemaker", instances=instance_types, wait_minutes=0.25)
    aws_mock.sagemaker.quotas[instance_types[0]] = 0
    aws_mock.sagemaker.job_faults += ["no capacity", "never starts"]
    training = run_day(sample_workspace)
    assert list_attempts(aws_mock) == list(zip(instance_types[1:], ["Failed", "Stopped", "Completed"], strict=True))
    *_, job = aws_mock.sagemaker.jobs.values()
    assert (training["instance"], training["capacity"], training["sagemaker_job"]) == (
        instance_types[3],
        "spot",
        job.name,
    )
    assert training["billed_seconds"] == job.status["BillableTimeInSeconds"] > 0


def test_second_job_waits_for_quota_that_the_first_occupies(aws_mock, sample_workspace):
    sample_workspace.update_settings("training", recipes=["random"])
    sample_workspace.update_settings("sagemaker", instances=["ml.p3.2xlarge", "ml.g5.xlarge"])
    aws_mock.sagemaker.quotas |= {"ml.p3.2xlarge": 0, "ml.g5.xlarge": 1}
    run_day(sample_workspace)
    assert list_attempts(aws_mock) == [("ml.g5.xlarge", "Completed")] * 2
    assert aws_mock.sagemaker.rejection_count > 2


def test_capacity_error_names_each_instance_type(aws_mock, sample_workspace):
    aws_mock.sagemaker.job_faults += ["no capacity"] * 3
    with pytest.raises(UnavailableError, match=r"g5.xlarge: no capacity; ml.g6.xlarge: no .*spot = false"):
        run_day(sample_workspace)
    assert len(list_attempts(aws_mock)) == 3
    assert is_nothing_published(aws_mock)


def test_training_resumes_from_checkpoint_after_spot_interruption(aws_mock, sample_workspace, monkeypatch, caplog):
    monkeypatch.setattr(train, "TrainingJob", partial(TrainingJob, checkpoint_seconds=1))
    monkeypatch.setattr(logging.getLogger("dujour"), "propagate", True)
    write_word_vectors(sample_workspace.root / "words.txt", ["place"])
    impression_day = get_day(-12)  # Only training on impressions writes checkpoints.
    impressions = sample_workspace.generate_visits(impression_day, 400).assign(event="impression")
    events = pd.concat([impressions, impressions[::3].assign(event="click")])
    events.to_csv(sample_workspace.root / "logs" / "impressions.csv", index=False)
    sample_workspace.write_recipe("ranker", model="clicks", sources=["popular"], steps=1000, words="words.txt")
    sample_workspace.update_settings("training", recipes=["ranker"])
    sample_workspace.update_settings("sagemaker", local=["popular"])
    aws_mock.sagemaker.job_faults.append("interrupted")
    with caplog.at_level(logging.INFO, "dujour"):
        run_day(sample_workspace)
    [training] = [
        manifest.training
        for manifest in ReleaseRegistry(sample_workspace.workspace).list_manifests()
        if manifest.recipe.name == "ranker"
    ]
    assert 0 < training["resumed_at"] < training["steps"] == 1000
    assert len(list_attempts(aws_mock)) == 1
    assert caplog.text.count("ranker: step 1000,") == 1
    assert aws_mock.list_object_keys("workspace/store/tensorboard/")


def test_throttling_and_lost_response_start_one_job(aws_mock, sample_workspace):
    request_counter = itertools.count()

    def throttle_and_drop_response(request, forward_request):
        operation = request.headers.get("X-Amz-Target", "")
        if operation.startswith("SageMaker") and next(request_counter) % 5 < 3:
            return build_sagemaker_error("ThrottlingException")
        is_first = operation.endswith("CreateTrainingJob") and not aws_mock.sagemaker.jobs
        response = forward_request()
        return build_sagemaker_error("InternalFailure", 500) if is_first else response

    aws_mock.fault_injector = throttle_and_drop_response
    assert run_day(sample_workspace)["instance"] == "ml.g5.xlarge"
    assert list_attempts(aws_mock) == [("ml.g5.xlarge", "Completed")]


def start_run(aws_mock, sample):
    process = subprocess.Popen(build_cli_command(sample.root, "run", "--day", RUN_DAY))
    wait_until(lambda: aws_mock.sagemaker.jobs)
    return process


def test_killed_task_reattaches_to_job_from_another_host(aws_mock, sample_workspace, monkeypatch):
    with start_run(aws_mock, sample_workspace) as process:
        process.kill()
    monkeypatch.setenv("DUJOUR__STORAGE__CACHE", "elsewhere")
    [job] = aws_mock.sagemaker.running_jobs
    assert run_day(sample_workspace)["sagemaker_job"] == job.name
    assert len(list_attempts(aws_mock)) == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_cancelled_run_stops_its_jobs(aws_mock, sample_workspace, stop_signal):
    sample_workspace.update_settings("training", recipes=["als"])
    aws_mock.sagemaker.job_faults += ["never starts"] * 2
    with start_run(aws_mock, sample_workspace) as process:
        wait_until(lambda: len(aws_mock.sagemaker.jobs) == 2)
        process.send_signal(stop_signal)
        try:
            process.wait(60)
        finally:
            process.kill()
    assert process.returncode
    assert is_nothing_published(aws_mock)


def test_stopped_job_fails_despite_uploaded_model(aws_mock, sample_workspace):
    aws_mock.sagemaker.job_faults.append("stopped")
    with pytest.raises(DujourError, match="was stopped, so popular has no model"):
        run_day(sample_workspace)
    assert any(key.endswith("model.tar.gz") for key in aws_mock.list_object_keys())
    assert is_nothing_published(aws_mock)
    training = run_day(sample_workspace)
    assert [status for _, status in list_attempts(aws_mock)] == ["Stopped", "Completed"]
    assert training["billed_seconds"] == sum(
        job.status["BillableTimeInSeconds"] for job in aws_mock.sagemaker.jobs.values()
    )


def test_time_limit_and_invalid_setting_raise_usage_error(aws_mock, sample_workspace):
    sample_workspace.update_settings("sagemaker", max_hours=0.0003, spot=False)
    with pytest.raises(UsageError, match="time limit"):
        run_day(sample_workspace)
    sample_workspace.update_settings("sagemaker", max_hours=1)
    sample_workspace.write_recipe("popular", colour="red")
    with pytest.raises(UsageError, match="colour: unknown key"):
        run_day(sample_workspace)
    assert is_nothing_published(aws_mock)


def test_stop_orphans_stops_only_jobs_unpolled_for_an_hour(aws_mock, sample_workspace):
    aws_mock.sagemaker.job_faults += ["never starts"] * 2
    with start_run(aws_mock, sample_workspace) as process:
        wait_until(lambda: aws_mock.list_object_keys("workspace/store/sagemaker/watched/"))
        process.kill()
    [orphaned_job] = aws_mock.sagemaker.running_jobs
    aws_mock.sagemaker.CreateTrainingJob(
        **orphaned_job.request | {"TrainingJobName": "dujour-other", "CheckpointConfig": {}}
    )
    assert stop_orphaned_jobs(sample_workspace.workspace) == "Stopped no job."
    assert stop_orphans(sample_workspace.workspace, datetime.now(UTC) + timedelta(minutes=61)) == [orphaned_job.name]
    orphaned_job.join()
    assert [job.name for job in aws_mock.sagemaker.running_jobs] == ["dujour-other"]
    assert aws_mock.list_object_keys("workspace/store/sagemaker/watched/") == []
    aws_mock.sagemaker.close()
