"""A contract suite for Feast's online store on SQLite and on Redis."""

import shutil
import signal
import sqlite3
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime

import pandas as pd
import pytest
from feast import FeatureStore

from benchmarks.servers import run_redis_server
from dujour.core.errors import UnavailableError
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.repository import publish_day
from dujour.features.offline_store import read_offline_table
from tests.support.helpers import get_day
from tests.unit.features.test_features import compute_features_at, index_rows_by_id, small_workspace  # noqa: F401


@pytest.fixture
def redis():
    with ExitStack() as stack:
        yield (
            stack.enter_context(run_redis_server())
            if shutil.which("redis-server")
            else pytest.skip("Redis is not installed.")
        )


def use_redis_address(address, workspace):
    return replace(
        workspace, settings=workspace.settings.replace(features=workspace.settings.features.replace(redis=address))
    )


@pytest.fixture(params=["SQLite", "Redis"])
def workspace(request, small_workspace):  # noqa: F811
    return use_redis_address(request.getfixturevalue("redis")[0] if request.param == "Redis" else "", small_workspace)


def read_seen_places(user, workspace, reader=None):
    return (reader or OnlineFeatureReader(workspace)).read_features("users", [user], ["seen"])[0].get("seen")


def publish_features(workspace, day, batch=1, excluded_users=()):
    features = compute_features_at(workspace, day)
    users = features.users.filter([user not in excluded_users for user in features.users["user_id"].to_pylist()])
    publish_day(workspace, {"users": users, "places": features.places}, day, batch, "run", online=True)


@pytest.mark.parametrize(("view", "key"), [("users", "user_id"), ("places", "place_id")])
def test_online_and_offline_features_match(workspace, view, key):
    for day in (get_day(-1), get_day(0)):
        publish_features(workspace, day)
    store = FeatureStore(str(workspace.paths.feature_repo))
    table = read_offline_table(workspace, view, get_day(0))
    feature_names = [f"{view}:{name}" for name in table.column_names[1:]]
    assert feature_names == [f"{view}:{field.name}" for field in store.get_feature_view(view).features]
    assert store.get_online_features(feature_names, table.select([key]).to_pylist()).to_dict() == table.to_pydict()
    entities = table.select([key]).to_pandas().assign(event_timestamp=workspace.clock.get_day_end(get_day(0)))
    joined = store.get_historical_features(entities, feature_names).to_arrow()
    assert index_rows_by_id(joined.select(table.column_names)) == index_rows_by_id(table)


def test_point_in_time_join_excludes_event_itself(workspace):
    for day in (get_day(0), get_day(1)):
        publish_features(workspace, day)
    visit_time = datetime.combine(get_day(1), datetime.min.time(), UTC)  # user v visits place b at midnight
    entities = pd.DataFrame({"user_id": "v", "event_timestamp": [visit_time, workspace.clock.get_day_end(get_day(1))]})
    joined = FeatureStore(str(workspace.paths.feature_repo)).get_historical_features(entities, ["users:seen"]).to_df()
    assert [list(seen) for seen in joined.sort_values("event_timestamp").seen] == [["a"], ["a", "b"]]


def test_publish_ignores_backfill_applies_correction_and_removes_deleted_user(workspace):
    publish_features(workspace, get_day(1))
    publish_features(workspace, get_day(0), batch=2)
    assert read_seen_places("v", workspace) == ["a", "b"]
    corrected = compute_features_at(workspace, get_day(0))
    publish_day(workspace, {"users": corrected.users}, get_day(1), 2, "run", online=True)
    assert read_seen_places("v", workspace) == ["a"]
    publish_features(workspace, get_day(1), batch=3, excluded_users=["v"])
    publish_features(workspace, get_day(1), batch=1)
    assert read_seen_places("v", workspace) is None
    assert read_seen_places("u", workspace)


def test_sqlite_read_succeeds_during_exclusive_write(small_workspace):  # noqa: F811
    publish_features(small_workspace, get_day(0))
    reader = OnlineFeatureReader(small_workspace)
    writer = sqlite3.connect(small_workspace.paths.feature_repo / "online.db")
    writer.executescript("BEGIN EXCLUSIVE; DELETE FROM dujour_users")
    assert read_seen_places("v", small_workspace, reader) == ["a"]
    writer.close()


def test_load_times_out_on_hung_redis(small_workspace, redis, monkeypatch):  # noqa: F811
    monkeypatch.setattr("dujour.features.feast.repository.WRITE_TIMEOUT_SECONDS", 0.2)
    redis_workspace = use_redis_address(redis[0], small_workspace)
    publish_features(redis_workspace, get_day(0))
    redis[1].send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UnavailableError, match=r"features\.redis"):
            publish_features(redis_workspace, get_day(1))
    finally:
        redis[1].send_signal(signal.SIGCONT)


def test_switch_to_redis_loads_current_day_and_times_out_on_hang(small_workspace, redis):  # noqa: F811
    publish_features(small_workspace, get_day(1))
    redis_workspace = use_redis_address(redis[0], small_workspace)
    publish_features(redis_workspace, get_day(0))
    reader = OnlineFeatureReader(redis_workspace)
    redis[1].send_signal(signal.SIGSTOP)
    with pytest.raises(UnavailableError, match="TimeoutError"):
        read_seen_places("v", redis_workspace, reader)
    redis[1].send_signal(signal.SIGCONT)
    assert read_seen_places("v", redis_workspace, reader) == ["a", "b"]
    redis[1].kill()
    with pytest.raises(UnavailableError, match=r"features\.redis"):
        publish_features(redis_workspace, get_day(2))


def test_failed_switch_to_redis_is_reverted_by_restoring_setting(small_workspace, redis):  # noqa: F811
    publish_features(small_workspace, get_day(0))
    redis[1].kill()
    redis[1].wait()
    with pytest.raises(UnavailableError):
        publish_features(use_redis_address(redis[0], small_workspace), get_day(1))
    publish_features(small_workspace, get_day(1))
    assert read_seen_places("v", small_workspace) == ["a", "b"]
