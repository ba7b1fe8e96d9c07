"""Tests one workspace on hosts with no shared disk, with moto's S3, a real Redis and Airflow's real scheduler."""

import json
import os
import shutil
from itertools import count

import httpx
import pytest
from feast import FeatureStore

from dujour.core.answers import Event
from dujour.core.errors import UnavailableError
from dujour.core.workspace import get_resource_path
from dujour.deployment.state_store import read_state
from dujour.local import airflow_instance
from dujour.local.stack import run_local_stack
from dujour.operations import manual_actions
from dujour.recommend.context_loader import ContextLoader
from dujour.registry.releases import ReleaseRegistry
from dujour_serving.watchdog import Watchdog
from tests.e2e.test_airflow import get_task_states, wait_for_dag_run
from tests.support.cloud import BUCKET, IMAGE_URI, TRAINING_ROLE_ARN, build_s3_error
from tests.support.helpers import (
    RUN_DAY,
    SampleWorkspace,
    corrupt_release,
    get_day,
    query_event_log,
    republish_release,
    run_api_server,
    run_cli,
    run_cli_json,
    wait_until,
)

pytestmark = pytest.mark.long

# Airflow parses the DAG file again for each task, so each task gets an empty cache directory.
NEW_HOST_DAG_TEMPLATE = """
import os, tempfile  # for airflow
os.environ["DUJOUR__STORAGE__CACHE"] = tempfile.mkdtemp(dir={hosts!r})
exec(open({dag!r}).read())
"""


def build_api_environment(cache_directory):
    return os.environ | {"DUJOUR__STORAGE__CACHE": cache_directory, "AWS_ACCESS_KEY_ID": "ApiRole"}


def test_dags_run_without_shared_disk_and_cancelled_task_stops_job(aws_mock, tmp_path, monkeypatch):
    sample_workspace = SampleWorkspace(tmp_path / "sample")
    sample_workspace.initialize_workspace()
    for path in (
        sample_workspace.root / "places.csv",
        sample_workspace.root / "users.csv",
        *sample_workspace.root.glob("logs/*"),
    ):
        aws_mock.create_client("s3").upload_file(str(path), BUCKET, f"input/{path.relative_to(sample_workspace.root)}")
        path.unlink()
    inputs = {"events": "logs", "places": "places.csv", "users": "users.csv"}
    sample_workspace.update_settings(
        "logs", **{name: f"s3://{BUCKET}/input/{source}" for name, source in inputs.items()}
    )
    aws_mock.configure_workspace(sample_workspace)
    sample_workspace.update_settings("storage", lease_seconds=30)
    sample_workspace.update_settings("training", recipes=["bert"], budget=6)
    sample_workspace.update_settings("sagemaker", image=IMAGE_URI, role=TRAINING_ROLE_ARN)
    sample_workspace.update_settings("schedule", cron="", maintenance="", tuning="", retries=0)
    sample_workspace.update_settings("improvement", tuning_budget=1)
    for directory in ("dags", "hosts"):
        (tmp_path / directory).mkdir()
    for dag in get_resource_path("dags").glob("*.py"):
        (tmp_path / "dags" / dag.name).write_text(
            NEW_HOST_DAG_TEMPLATE.format(hosts=str(tmp_path / "hosts"), dag=str(dag))
        )
    monkeypatch.setattr(airflow_instance, "get_resource_path", lambda name: tmp_path / name)

    with run_local_stack(sample_workspace.workspace, 0, 0) as stack:
        aws_mock.sagemaker.job_faults.append("never starts")
        run_id = stack.airflow.trigger_run(RUN_DAY)
        stack.processes.wait_until(lambda: aws_mock.sagemaker.running_jobs, "the job")
        stack.airflow.call_api("PATCH", f"/dagRuns/{run_id}/taskInstances/train_bert", {"new_state": "failed"})
        wait_until(lambda: not aws_mock.sagemaker.running_jobs)
        assert wait_for_dag_run(stack, run_id) == "failed"

        run_id = stack.airflow.trigger_run(RUN_DAY)
        assert wait_for_dag_run(stack, run_id) == "success"
        assert "bert: step" in json.dumps(
            stack.airflow.call_api("GET", f"/dagRuns/{run_id}/taskInstances/train_bert/logs/1")
        )
        assert len(list(tmp_path.glob("hosts/*/store/runs"))) >= 5
        assert len(get_task_states(stack, run_id)) == 10
        champion = read_state(sample_workspace.workspace).champion
        manifest = ReleaseRegistry(sample_workspace.workspace).read_manifest(champion.release)
        assert manifest.training["instance"] == "ml.g5.xlarge"
        recommendations_url = f"{stack.api_url}/v1/users/u1-1/recommendations"
        wait_until(lambda: httpx.get(recommendations_url).json().get("release") == champion.release)
        assert httpx.get(recommendations_url).json()["source"] == "model"

        monkeypatch.setattr(airflow_instance, "DAG_ID", "dujour_maintenance")
        run_id = stack.airflow.trigger_run()
        assert wait_for_dag_run(stack, run_id) == "success"
        assert len(get_task_states(stack, run_id)) == 4

        monkeypatch.setattr(airflow_instance, "DAG_ID", "dujour_tuning")
        job_count = len(aws_mock.sagemaker.jobs)
        assert wait_for_dag_run(stack, stack.airflow.trigger_run()) == "success"
        assert len(aws_mock.sagemaker.jobs) == job_count + 2  # the untuned recipe, and one trial
        assert read_state(sample_workspace.workspace).changes[-1].text.startswith("Tuning proposes")


@pytest.fixture
def uploaded_sample(aws_mock, sample_workspace):
    manual_actions.promote_recipe(sample_workspace.workspace, "bert")
    aws_mock.configure_workspace(sample_workspace)
    run_cli(sample_workspace.root, "upload")
    return sample_workspace


def test_upload_copies_entire_workspace_for_use_from_empty_directory(aws_mock, sample_workspace, tmp_path):
    def get_cli_outputs(root):
        releases = [release | {"path": None} for release in run_cli_json(root, "releases")]
        return (
            run_cli_json(root, "status"),
            releases,
            run_cli_json(root, "recommend", "u1-1", "--time", "2026-03-21T12:00")["places"],
        )

    expected_outputs = get_cli_outputs(sample_workspace.root)
    events = query_event_log(sample_workspace.workspace, "FROM stored_events ORDER BY seq")
    aws_mock.configure_workspace(sample_workspace)
    assert "dujour upload" in run_cli(sample_workspace.root, "status", exit_code=2).stderr
    aws_mock.fault_injector = lambda request, forward_request: (
        build_s3_error("Out", 400) if "/releases/2/" in request.path else forward_request()
    )
    run_cli(sample_workspace.root, "upload", exit_code=1)
    aws_mock.fault_injector = None
    second_copy = sample_workspace.copy(tmp_path / "rival")
    run_cli(sample_workspace.root, "upload")
    (second_copy.workspace.paths.data / "uploading-to").unlink()
    assert "already contains a workspace" in run_cli(second_copy.root, "upload", exit_code=2).stderr

    empty_host = SampleWorkspace(tmp_path / "other")
    empty_host.root.mkdir()
    shutil.copy(sample_workspace.root / "dujour.toml", empty_host.root)
    assert get_cli_outputs(empty_host.root) == expected_outputs
    assert query_event_log(empty_host.workspace, "FROM stored_events ORDER BY seq") == events
    features = FeatureStore(run_cli_json(empty_host.root, "download", "--features")["features"])
    assert features.get_online_features(["user_vectors:release"], [{"user_id": "u1-1"}]).to_dict()["release"][0]
    assert list(empty_host.root.glob("feature_repo/offline/users/*.parquet"))
    empty_host.update_settings("storage", url="")
    assert "is a cache of" in run_cli(empty_host.root, "status", exit_code=2).stderr


def test_two_api_hosts_share_events_keys_and_rollbacks_and_survive_outage(aws_mock, uploaded_sample):
    old_release = read_state(uploaded_sample.workspace).champion.release
    key = run_cli_json(uploaded_sample.root, "keys", "add", "app", "--scope", "admin")["key"]
    with (
        run_api_server(uploaded_sample.root, key=key, env=build_api_environment("a")) as first_client,
        run_api_server(uploaded_sample.root, key=key, env=build_api_environment("b")) as second_client,
    ):
        first_place_id = first_client.recommendations("u1-1").places[0].place_id
        assert second_client.features(["users:like_count"], {"user_id": ["u1-1"]})["users:like_count"][0] > 0
        first_client.send([Event(user_id="u1-1", place_id=first_place_id, timestamp=str(get_day(1)))])
        assert first_place_id not in [place.place_id for place in second_client.recommendations("u1-1").places]
        wait_until(
            lambda: (
                run_cli_json(uploaded_sample.root, "ingest")
                and len(query_event_log(uploaded_sample.workspace, NEW_EVENTS_QUERY)) == 21
            )
        )

        failed_paths = []

        def fail_request(request, forward_request):
            failed_paths.append(request.path)
            return build_s3_error("Out", 400)

        aws_mock.fault_injector = fail_request
        wait_until(lambda: len(failed_paths) >= 4)
        assert {client.recommendations("u1-1").source for client in (first_client, second_client)} == {"model"}
        aws_mock.fault_injector = None

        corrupt_release_number = republish_release(uploaded_sample.workspace, "bert").number
        directory = ReleaseRegistry(uploaded_sample.workspace).get_path(corrupt_release_number)
        corrupt_release(directory, lambda vectors: vectors[:, :3])
        for name in ("place_vectors.npy", "manifest.json"):
            aws_mock.create_client("s3").upload_file(
                str(directory / name), BUCKET, f"workspace/store/releases/{corrupt_release_number}/{name}"
            )
        manual_actions.promote_recipe(uploaded_sample.workspace, "bert")
        responses = (
            first_client.recommendations(history=[f"p1-{number % 30}"], session_id=str(number)) for number in count()
        )
        wait_until(
            lambda: next(responses) and "is rolled back" in read_state(uploaded_sample.workspace).changes[-1].text
        )
        wait_until(
            lambda: (
                {client.recommendations("u1-1").release for client in (first_client, second_client)} == {old_release}
            )
        )
    assert not list(uploaded_sample.root.glob("[ab]/store/logs/*/events"))


NEW_EVENTS_QUERY = f"FROM stored_events WHERE timestamp >= '{get_day(1)}'"


def test_release_is_verified_per_host_and_not_removed_for_host_failure(aws_mock, uploaded_sample, monkeypatch):
    monkeypatch.setenv("DUJOUR__STORAGE__CACHE", "a")
    registry = ReleaseRegistry(uploaded_sample.workspace)
    loader = ContextLoader(uploaded_sample.workspace)
    old_champion = read_state(uploaded_sample.workspace).champion
    cached_path = registry.fetch_verified(old_champion.release) / "place_vectors.npy"
    original_bytes = cached_path.read_bytes()
    stat = cached_path.stat()
    cached_path.write_bytes(original_bytes[::-1])
    os.utime(cached_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert loader.refresh_context()
    assert cached_path.read_bytes() == original_bytes

    new_release = republish_release(uploaded_sample.workspace, "bert").number
    manual_actions.promote_recipe(uploaded_sample.workspace, "bert")
    shutil.rmtree(registry.get_path(new_release))
    (registry.get_path(new_release) / "place_vectors.npy").mkdir(parents=True)  # so that it cannot be written
    with pytest.raises(UnavailableError, match="Cannot write the local copies"):
        loader.refresh_context()
    Watchdog(uploaded_sample.workspace).remove_failing_releases(loader.context)
    assert loader.context.roles["champion"].release == old_champion.release
    assert read_state(uploaded_sample.workspace).champion.release == new_release

    aws_mock.create_client("s3").put_object(
        Bucket=BUCKET, Key=f"workspace/store/releases/{old_champion.release}/model.json", Body=b"{}"
    )
    assert "is damaged: model.json" in run_cli(uploaded_sample.root, "rollback", exit_code=1).stderr
