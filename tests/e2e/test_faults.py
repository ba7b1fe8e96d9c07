"""Tests a full disk, a killed run, concurrent runs and degenerate logs."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import pytest

from dujour.deployment.run_status import read_latest_steps
from dujour.features.offline_store import read_offline_table
from dujour.registry.releases import ReleaseRegistry
from tests.support.helpers import RUN_DAY, SampleWorkspace, build_cli_command, run_cli, run_cli_json, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def untrained_sample(tmp_path):
    sample_workspace = SampleWorkspace(tmp_path / "fresh")
    sample_workspace.initialize_workspace()
    sample_workspace.update_settings("training", recipes=[], similar="popular")
    return sample_workspace


def has_same_features(sample_workspace, trained_sample):
    return all(
        read_offline_table(sample_workspace.workspace, table_name, RUN_DAY)
        == read_offline_table(trained_sample.workspace, table_name, RUN_DAY)
        for table_name in ("users", "places")
    )


def test_run_reports_write_failure_and_rerun_recovers(untrained_sample, trained_sample):
    for max_file_size, step in ((5000, "ingest"), (300_000, "validate")):
        result = subprocess.run(
            build_cli_command(untrained_sample.root, "run", "--day", RUN_DAY),
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Under the limit, Python would cache truncated files.
            preexec_fn=lambda max_file_size=max_file_size: resource.setrlimit(
                resource.RLIMIT_FSIZE, (max_file_size, max_file_size)
            ),
        )
        assert result.returncode == 1, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        assert "disk" in result.stderr, result.stderr
        statuses = read_latest_steps(untrained_sample.workspace)
        assert [status.step for status in statuses if status.state == "failed"] == [step]
    run_cli(untrained_sample.root, "run", "--day", RUN_DAY)
    assert has_same_features(untrained_sample, trained_sample)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no /dev/full.")
def test_full_disk_gives_plain_error_message(untrained_sample):
    """Every write to /dev/full fails with ENOSPC, like a write to a full disk."""
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(
            build_cli_command(untrained_sample.root, "status"), stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode
    assert result.stderr.startswith("Error: No space is left on the disk")


@pytest.mark.long
def test_trainer_exits_with_killed_run_and_concurrent_reruns_publish_once(untrained_sample, trained_sample):
    untrained_sample.update_settings("training", recipes=["bert"])
    untrained_sample.write_recipe("bert", steps=10**6)
    with subprocess.Popen(build_cli_command(untrained_sample.root, "run", "--day", RUN_DAY)) as run:
        wait_until(lambda: list(untrained_sample.workspace.paths.data.glob("tensorboard/*/bert*/*")))
        trainers = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    wait_until(
        lambda: not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in trainers), 10
    )
    untrained_sample.update_settings("training", recipes=[])
    runs = [subprocess.Popen(build_cli_command(untrained_sample.root, "run", "--day", RUN_DAY)) for _ in range(2)]
    assert [process.wait() for process in runs] == [0, 0]
    assert trainers
    assert len(ReleaseRegistry(untrained_sample.workspace).list_manifests()) == 1
    assert has_same_features(untrained_sample, trained_sample)


@pytest.mark.parametrize(("user_count", "place_count", "event_count"), [(10, 1, 10), (1, 5000, 100_000)])
def test_run_succeeds_with_single_place_or_single_user(tmp_path, user_count, place_count, event_count):
    rows = [
        (f"u{index % user_count}", f"p{index % place_count}", 1773964800 + index * 0.5) for index in range(event_count)
    ]
    pd.DataFrame(rows, columns=["user_id", "place_id", "timestamp"]).to_csv(tmp_path / "e.csv", index=False)
    run_cli(tmp_path, "init", ".", "--events", tmp_path / "e.csv")
    assert run_cli_json(tmp_path, "run", "--budget", 1)["champion"]["recipe"] == "popular"
    response = run_cli_json(tmp_path, "recommend", "stranger")
    assert [place["place_id"] for place in response["places"]] == (["p0"] if user_count > 1 else [])


@pytest.mark.parametrize(("name", "arguments"), [("state.json", ["run"]), ("releases/1/manifest.json", ["releases"])])
def test_newer_format_is_rejected_and_left_unchanged(sample_workspace, name, arguments):
    path = sample_workspace.workspace.paths.data / name
    newer_text = json.dumps(json.loads(path.read_text()) | {"format": 9, "novelty": 1})
    path.write_text(newer_text)
    assert "has a format from a newer dujour" in run_cli(sample_workspace.root, *arguments, exit_code=1).stderr
    assert path.read_text() == newer_text
