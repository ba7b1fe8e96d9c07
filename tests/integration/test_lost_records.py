"""Tests of recovery after the state, the API keys or the list of deleted users is deleted or truncated."""

import shutil
import subprocess

import httpx
import pytest

from dujour.data.deleted_users import add_deleted_users, read_deleted_users
from dujour.deployment.state_store import read_state
from tests.support.helpers import run_api_server, run_cli, run_cli_json, wait_until

pytestmark = pytest.mark.slow


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


def test_status_recovers_state_without_undoing_rollback(sample_workspace):
    run_cli(sample_workspace.root, "promote", "popular")
    expected_status = run_cli_json(sample_workspace.root, "rollback")
    for damage, problem in ((delete_file, "missing"), (truncate_file, "truncated")):
        damage(sample_workspace.workspace.paths.data / "state.json")
        assert f"state.json was {problem}" in run_cli(sample_workspace.root, "status").stderr
        assert run_cli_json(sample_workspace.root, "status") == expected_status


def test_promote_replaces_state_that_has_no_replica(sample_workspace):
    add_deleted_users(sample_workspace.workspace, ["u1-1"])
    shutil.rmtree(sample_workspace.workspace.paths.data / "replicas", ignore_errors=True)
    delete_file(sample_workspace.workspace.paths.data / "state.json")
    for command in ("status", "rollback"):
        error_text = run_cli(sample_workspace.root, command, exit_code=1).stderr
        assert "state.json is missing" in error_text
        assert "dujour promote RECIPE" in error_text
    status = run_cli_json(sample_workspace.root, "promote", "youtube")
    assert (status["champion"]["recipe"], status["similar"]["recipe"]) == ("youtube", "bert")
    assert read_state(sample_workspace.workspace).deleted_user_count == 1


def test_server_keeps_releases_and_keys_when_their_files_are_lost(sample_workspace, tmp_path):
    api_key = run_cli_json(sample_workspace.root, "keys", "add", "application", "--scope", "serve")["key"]
    data_directory = sample_workspace.workspace.paths.data
    log_path = tmp_path / "server.log"
    with (
        log_path.open("w") as log_file,
        run_api_server(sample_workspace.root, key=api_key, stdout=log_file, stderr=subprocess.STDOUT) as client,
    ):
        expected_releases = client.releases()

        def wait_for_message(text):
            wait_until(lambda: text in log_path.read_text() or client.releases() != expected_releases)
            assert client.releases() == expected_releases

        delete_file(data_directory / "state.json")
        delete_file(data_directory / "keys.json")
        wait_for_message("state.json was missing")
        wait_for_message("keys.json was missing")
        assert httpx.get(f"{client.url}/v1/users/u1-1/recommendations").status_code == 401

        wait_until((data_directory / "state.json").exists)
        delete_file(data_directory / "replicas" / "state.json")
        delete_file(data_directory / "state.json")
        wait_for_message("state.json is missing and has no replica")
        assert client.recommendations("u1-1").source == "model"


@pytest.mark.parametrize("damage", [delete_file, truncate_file])
def test_read_deleted_users_recovers_lost_file(sample_workspace, damage):
    add_deleted_users(sample_workspace.workspace, ["u1-1"])
    damage(sample_workspace.workspace.paths.data / "forgotten.json")
    assert read_deleted_users(sample_workspace.workspace).has_user("u1-1")
