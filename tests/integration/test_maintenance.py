"""Tests of the maintenance tasks and of `dujour doctor`."""

import json
import os
import shutil
import socket
import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.errors import DujourError, UsageError
from dujour.core.redis_connection import connect_redis
from dujour.data.compaction import merge_batches
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.stored_tables import DEFAULT_TABLES
from dujour.deployment.state_store import read_state
from dujour.operations import maintenance, manual_actions
from dujour.operations.diagnostics import run_diagnostics
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import write_text
from tests.support.cloud import BUCKET, IMAGE_URI, TRAINING_ROLE_ARN
from tests.support.helpers import (
    SampleWorkspace,
    create_workspace,
    get_day,
    query_event_log,
    republish_release,
    run_cli,
    run_cli_json,
)

MONDAY = datetime(2026, 3, 23, 9, tzinfo=UTC)


def set_clock(workspace, day_offset):
    write_text(workspace.clock.override_path, (MONDAY + timedelta(days=day_offset)).isoformat())
    return workspace


def read_log_contents(workspace):
    log = EventLog.open(workspace)
    tables = [query_event_log(workspace, f"FROM stored_{table} ORDER BY ALL") for table in DEFAULT_TABLES]
    return tables, log.days, log.files, log.number, log.journal_cursor


def ingest_new_file(workspace, file_index, day):
    rows = f"u{file_index},p{file_index % 2},2026-03-0{day}T23:30,bar\nu,,2026-03-0{day},\n"
    (workspace.root / "logs" / f"{file_index}.csv").write_text(f"user_id,place_id,timestamp,category\n{rows}")
    (workspace.root / "places.csv").write_text(f"place_id,name\np{file_index % 3},Place {file_index}\n")
    ingest_batch(workspace)


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3)), min_size=2, max_size=5))
def test_merge_batches_preserves_log_contents(tmp_path_factory, arrivals):
    workspace = create_workspace(tmp_path_factory.mktemp("merge"), places="places.csv", timezone="America/Lima")
    day_offset = 0
    for number, (elapsed_days, day) in enumerate(arrivals):
        day_offset = day_offset + elapsed_days
        ingest_new_file(set_clock(workspace, day_offset), number, day)
    expected_contents = read_log_contents(workspace)
    weeks = {batch.created.isocalendar()[:2] for batch in EventLog.open(workspace).batches}
    for elapsed_days in (0, 10, 3):
        day_offset = day_offset + elapsed_days
        merge_batches(set_clock(workspace, day_offset))
        assert read_log_contents(workspace) == expected_contents
    assert len(list(workspace.paths.data.glob("logs/[0-9]*"))) == len(weeks)
    assert ingest_batch(workspace, events=[str(workspace.root / "logs")]).accepted == 0


@pytest.mark.parametrize("is_shared", [False, True])
def test_merge_batches_keeps_files_for_open_readers_and_detects_lost_files(tmp_path, request, is_shared):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    if is_shared:
        request.getfixturevalue("aws_mock").configure_workspace(sample)
    for number in range(3):
        workspace = set_clock(sample.workspace, number)
        ingest_new_file(workspace, number, 1)
    reader = EventLog.open(workspace)
    expected_contents = read_log_contents(workspace)
    assert [merge_batches(set_clock(workspace, days)) for days in (8, 9, 10)] == [0, 3, 0]
    assert EventLog.open(workspace, 2).number == 2
    assert reader.fetch_table_files("events", reader.days)
    merge_batches(set_clock(workspace, 12))
    assert read_log_contents(workspace) == expected_contents
    assert len(EventLog.open(workspace).batches) == 1
    with pytest.raises(UsageError, match="merged with later batches"):
        EventLog.open(workspace, 2)
    ingest_new_file(workspace, 3, 1)
    log = EventLog.open(workspace)
    log.store.remove_path(log.get_batch_path(log.batches[1]) / "events")
    with pytest.raises(DujourError, match="is missing from the log"):
        read_log_contents(workspace)
    log.store.remove_path(log.get_batch_path(log.batches[0]))
    with pytest.raises(DujourError, match="Batch 1 of the log is missing"):
        read_log_contents(workspace)


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_maintenance_removes_old_releases_unless_deployed_or_rollback_targets(
    sample_workspace, request, is_shared, monkeypatch
):
    if is_shared:
        request.getfixturevalue("aws_mock").configure_workspace(sample_workspace)
        run_cli(sample_workspace.root, "upload")
    workspace = sample_workspace.workspace
    releases = ReleaseRegistry(sample_workspace.workspace)
    for name in ("popular", "bert"):
        manual_actions.promote_recipe(workspace, name)
    manual_actions.start_experiment(workspace, ["youtube"], workspace.settings.experiment)
    initial_numbers = [manifest.number for manifest in releases.list_manifests()]
    _, *newest_numbers = (republish_release(workspace, name).number for name in ("bert", "bert", "popular", "youtube"))
    staging_path = workspace.paths.data / "releases" / ".draft-1"
    staging_path.mkdir()
    assert run_cli_json(sample_workspace.root, "maintain")["remove_releases"] == "Removed 0 releases."
    assert staging_path.exists()

    future_time = time.time() + 15 * 86_400
    monkeypatch.setattr(maintenance, "time", type("Later", (), {"time": lambda: future_time}))
    maintenance.run_maintenance(workspace)
    assert [manifest.number for manifest in releases.list_manifests()] == [*initial_numbers, *newest_numbers]
    assert not staging_path.exists()
    assert not list(workspace.paths.data.glob("runs/*"))
    assert list(workspace.paths.feature_repo.glob("offline/users/*"))
    manual_actions.roll_back(workspace)
    assert read_state(workspace).champion.recipe.name == "popular"
    assert republish_release(workspace, "bert").number == newest_numbers[-1] + 1


@pytest.mark.slow
def test_remove_old_files_deletes_features_only_with_retention_setting(sample_workspace):
    directory = sample_workspace.workspace.paths.feature_repo / "offline"
    for days_ago in (1, 2):
        shutil.copy(
            directory / "users" / f"{get_day(0)}.parquet", directory / "users" / f"{get_day(-days_ago)}.parquet"
        )
    os.rename(*(directory / "user_vectors" / f"{day}.parquet" for day in (get_day(0), get_day(-9))))  # noqa: PTH104
    for days, expected_count in ((0, 3), (2, 2)):
        sample_workspace.update_settings("retention", feature_days=days)
        maintenance.remove_old_files(sample_workspace.workspace)
        assert len(list(directory.glob("users/*"))) == expected_count
        assert list(directory.glob("user_vectors/*"))


def get_failed_checks(sample):
    return {
        diagnostic.check: f"{diagnostic.found} {diagnostic.remedy}"
        for diagnostic in run_diagnostics(sample.workspace)
        if not diagnostic.ok
    }


@pytest.mark.slow
def test_doctor_reports_local_problems(sample_workspace):
    assert all(diagnostic["ok"] for diagnostic in run_cli_json(sample_workspace.root, "doctor"))
    sample_workspace.update_settings("logs", events="gone")
    sample_workspace.update_settings("features", redis="127.0.0.1:1")
    sample_workspace.update_settings("serving", model_server="127.0.0.1:1")
    sample_workspace.update_settings("training", recipes=["brt"])
    (
        ReleaseRegistry(sample_workspace.workspace).get_path(read_state(sample_workspace.workspace).champion.release)
        / "model.json"
    ).unlink()
    diagnostics = json.loads(run_cli(sample_workspace.root, "doctor", "--json", exit_code=1).stdout)
    failed_checks = {diagnostic["check"] for diagnostic in diagnostics if diagnostic["remedy"] and not diagnostic["ok"]}
    assert failed_checks == {"recipes", "logs", "releases", "Redis", "model server"}


def test_doctor_names_the_path_and_the_restart_for_an_unreachable_model_server(sample_workspace):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        sample_workspace.update_settings("serving", model_server=address, model_server_path="/wrong/releases")
        diagnostics = {diagnostic.check: diagnostic for diagnostic in run_diagnostics(sample_workspace.workspace)}
    assert "/wrong/releases" in diagnostics["model server"].remedy
    assert "restart" in diagnostics["model server"].remedy


def test_doctor_reports_aws_problems_until_fixed(aws_mock, tmp_path):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    aws_mock.configure_workspace(sample)
    sample.update_settings("sagemaker", image=IMAGE_URI, role=TRAINING_ROLE_ARN, instances="ml.g5.huge")
    assert "appendonly" in get_failed_checks(sample)["Redis"]
    assert "ml.g5.huge" in get_failed_checks(sample)["SageMaker"]
    redis = connect_redis(aws_mock.redis_address, 5)
    redis.config_set("appendonly", "yes")
    sample.update_settings("sagemaker", instances="ml.g5.xlarge")
    assert "`sagemaker.image`" in get_failed_checks(sample)["SageMaker"]
    aws_mock.create_client("ecr").create_repository(repositoryName="dujour")
    manifest = {"mediaType": "application/vnd.oci.image.manifest.v1+json", "layers": []}
    aws_mock.create_client("ecr").put_image(repositoryName="dujour", imageTag="1", imageManifest=json.dumps(manifest))
    assert "`sagemaker.role`" in get_failed_checks(sample)["SageMaker"]
    trust_policy = {"Statement": [{"Principal": {"Service": "sagemaker.amazonaws.com"}}]}
    aws_mock.create_client("iam").create_role(RoleName="training", AssumeRolePolicyDocument=json.dumps(trust_policy))
    assert get_failed_checks(sample) == {}
    assert aws_mock.list_object_keys() == []

    def ignore_if_match(request, forward_request):
        request.environ.pop("HTTP_IF_MATCH", None)
        return forward_request()

    aws_mock.fault_injector = ignore_if_match
    assert f"s3://{BUCKET}/workspace ignores conditional writes" in get_failed_checks(sample)["S3"]
    redis.config_set("appendonly", "no")
