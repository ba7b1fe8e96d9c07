"""Tests in which the online store is stopped, loses its data, or is the target of the `feast` command."""

import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from feast import FeatureStore

from dujour.core.redis_connection import connect_redis
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.repository import lock_online_store
from dujour.features.offline_store import read_offline_table
from dujour.storage.factory import get_store
from tests.integration.test_online_store import publish_features, read_seen_places, redis, use_redis_address, workspace  # noqa: F401
from tests.support.helpers import RUN_DAY, get_day, run_api_server, run_cli, run_cli_json, wait_until
from tests.unit.features.test_features import index_rows_by_id, small_workspace  # noqa: F401

USER_ID = "u0-12"
STORE_FAILURE = "the feature store cannot be read"

pytestmark = pytest.mark.slow


def assert_fallback_excludes_seen_places(api, sample):
    seen = index_rows_by_id(read_offline_table(sample.workspace, "users", RUN_DAY))[USER_ID]["seen"]
    response = api.recommendations(USER_ID, k=200)
    assert response.places
    assert not set(seen) & {place.place_id for place in response.places}
    assert response.reason == STORE_FAILURE


def assert_failure_is_reported(api, sample, expected_status, readiness_code):
    assert httpx.get(f"{api.url}/health/ready", timeout=30).status_code == readiness_code
    alerts = run_cli_json(sample.root, "status")["alerts"]
    assert f"online_store_{expected_status}" in [alert["code"] for alert in alerts]
    assert "The online feature store" in run_cli(sample.root, "doctor", exit_code=1).stdout


def test_serve_keeps_exclusions_without_redis_and_reloads_an_empty_one(sample_workspace, redis):  # noqa: F811
    address, process = redis
    sample_workspace.update_settings("features", redis=address)
    with lock_online_store(sample_workspace.workspace):
        pass
    with run_api_server(sample_workspace.root) as api, closing(connect_redis(address, 30)) as client:
        wait_until(lambda: api.recommendations(USER_ID).source == "model")
        # The reload waits for this lock.
        with get_store(sample_workspace.workspace).acquire_lock(sample_workspace.workspace.paths.online_state):
            client.flushall()
            assert_fallback_excludes_seen_places(api, sample_workspace)
            assert_failure_is_reported(api, sample_workspace, "empty", 503)
        wait_until(lambda: httpx.get(f"{api.url}/health/ready", timeout=30).is_success)
        wait_until(lambda: api.recommendations(USER_ID).source == "model")
        assert OnlineFeatureReader(sample_workspace.workspace).read_features("user_vectors", [USER_ID], ["vector"]) != [
            {}
        ]

        process.send_signal(signal.SIGKILL)
        process.wait()
        assert_fallback_excludes_seen_places(api, sample_workspace)
        assert_failure_is_reported(api, sample_workspace, "unreachable", 200)


def test_serve_rebuilds_a_deleted_sqlite_store(sample_workspace):
    with run_api_server(sample_workspace.root) as api:
        sample_workspace.workspace.paths.online_database.unlink()
        wait_until(lambda: httpx.get(f"{api.url}/health/ready", timeout=30).is_success)
        assert sample_workspace.workspace.paths.online_database.exists()
        assert read_seen_places(USER_ID, sample_workspace.workspace)
        wait_until(lambda: api.recommendations(USER_ID).source == "model")


def test_backfill_reloads_an_empty_redis(small_workspace, redis):  # noqa: F811
    redis_workspace = use_redis_address(redis[0], small_workspace)
    publish_features(redis_workspace, get_day(1))
    with closing(connect_redis(redis[0], 30)) as client:
        client.flushall()
    publish_features(redis_workspace, get_day(0))
    assert read_seen_places("v", redis_workspace) == ["a", "b"]


def test_read_user_finds_each_user_in_the_offline_file(small_workspace, monkeypatch):  # noqa: F811
    monkeypatch.setattr("dujour.features.offline_store.ROW_GROUP_SIZE", 1)
    publish_features(small_workspace, get_day(1))
    small_workspace.paths.online_database.unlink()
    features = OnlineFeatureReader(small_workspace)
    assert features.read_user("v", ["seen", "age"]) == ({"seen": ["a", "b"]}, False)
    assert features.read_user("u", ["like_count"]) == ({"like_count": 3}, False)
    assert [features.read_user(user_id, ["seen"]) for user_id in ("a", "uu", "z")] == [({}, True)] * 3


@pytest.mark.long
@pytest.mark.parametrize("commands", ["apply", "materialize"])
def test_feast_command_changes_no_online_feature(workspace, commands):  # noqa: F811
    for day in (get_day(0), get_day(1)):
        publish_features(workspace, day)
    end = workspace.clock.get_day_end(get_day(0)).replace(hour=1).isoformat()
    materializations = [
        ["materialize", "--views", "users", f"{get_day(-9)}T00:00:00", end],
        ["materialize-incremental", end],
    ]
    for arguments in [["apply"]] if commands == "apply" else [*materializations, ["apply"]]:
        executable = shutil.which("feast", path=Path(sys.executable).parent)
        subprocess.run([executable, *arguments], cwd=workspace.paths.feature_repo, check=True)
        store = FeatureStore(str(workspace.paths.feature_repo))
        assert store.get_online_features(["users:seen"], [{"user_id": "v"}]).to_dict()["seen"] == [["a", "b"]]
    publish_features(workspace, get_day(1), batch=2, excluded_users=["u"])
    assert (read_seen_places("u", workspace), read_seen_places("v", workspace)) == (None, ["a", "b"])
