"""Tests SQL feature views from the `features` step to Feast, and the team's own objects in the Feast repository."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from feast import FeatureStore

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.settings import AttributeSettings
from dujour.data.deleted_users import add_deleted_users
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.repository import restore_online_store
from dujour.features.sql_views.validation import check_sql_views
from dujour.pipeline.user_deletion import erase_deleted_users
from dujour.snapshot.layout import PROBE_DIRECTORY, list_window_directories, read_snapshot_info
from tests.integration.test_online_store import redis, use_redis_address  # noqa: F401
from tests.support.helpers import RUN_DAY, get_day
from tests.support.sql_views import run_features_step, write_views
from tests.unit.features.test_features import ingest_rows

pytestmark = pytest.mark.slow

LAST_DAY = "timestamp >= :as_of - INTERVAL 1 DAY"
VIEWS = {
    "daily": f"SELECT user_id, count(*) AS visits FROM events WHERE {LAST_DAY} GROUP BY ALL",
    "demand": "SELECT place_id, count(*) AS visits, max(timestamp) AS last_at FROM events GROUP BY ALL",
    "pairs": "SELECT user_id, place_id, count(*) AS visits, avg(rating) AS rating FROM events GROUP BY ALL",
}
TEAM_DEFINITIONS = """
from dujour_definitions import daily, user
from feast import FeatureService, FeatureView, Field, FileSource
from feast.types import Int64

source = FileSource(name="crm", path="crm.parquet", timestamp_field="updated_at")
loyalty = FeatureView(name="loyalty", entities=[user], schema=[Field(name="points", dtype=Int64)], source=source)
totals = FeatureView(name="totals", entities=[], schema=[Field(name="points", dtype=Int64)], source=source)
marketing = FeatureService(name="marketing", features=[loyalty, daily])
"""


@pytest.fixture(params=["SQLite", "Redis"])
def workspace(request, tmp_path):
    visits = [("ann", "a", -2, 4), ("ann", "a", -1, 5), ("ann", "b", -1, ""), ("bob", "a", -2, ""), ("bob", "b", 0, "")]
    rows = [f"{user},{place},{get_day(day)}T12:00,visit,{rating}" for user, place, day, rating in visits]
    workspace = ingest_rows(tmp_path, rows, "place_id\na\nb")
    write_views(workspace, **VIEWS)
    return use_redis_address(request.getfixturevalue("redis")[0] if request.param == "Redis" else "", workspace)


def read_online(workspace, reference, **ids):
    store = FeatureStore(str(workspace.paths.feature_repo))
    return store.get_online_features([reference], [ids]).to_dict()[reference.partition(":")[2]][0]


def read_history(workspace, reference, day_offsets, **ids):
    entities = pd.DataFrame(ids | {"event_timestamp": [workspace.clock.get_day_end(get_day(n)) for n in day_offsets]})
    joined = FeatureStore(str(workspace.paths.feature_repo)).get_historical_features(entities, [reference]).to_arrow()
    return joined.sort_by("event_timestamp")[reference.partition(":")[2]].to_pylist()


def run_feast(workspace, *arguments):
    executable = shutil.which("feast", path=Path(sys.executable).parent)
    return subprocess.check_output([executable, *arguments], cwd=workspace.paths.feature_repo, text=True)


def test_views_are_readable_online_and_point_in_time(workspace):
    run_features_step(workspace, get_day(0))
    for offset in (-2, -1):
        run_features_step(workspace, get_day(offset), backfill=True)
    reader = OnlineFeatureReader(workspace)

    assert read_online(workspace, "demand:visits", place_id="a") == 3
    assert read_online(workspace, "pairs:rating", user_id="ann", place_id="a") == 4.5
    assert read_online(workspace, "daily:visits", user_id="ann") is None
    assert read_history(workspace, "daily:visits", [-2, -1, 0], user_id="ann") == [1, 2, None]
    assert read_history(workspace, "daily:visits", [-2, -1, 0], user_id="bob") == [1, None, 1]
    assert read_history(workspace, "pairs:visits", [-2, 0], user_id="ann", place_id="a") == [1, 2]
    entities = {"user_id": ["ann"], "place_id": ["b", "a", "unknown"]}
    assert reader.lookup_features(["pairs:visits"], None, entities) == {"pairs:visits": [1, 2, None]}
    with pytest.raises(DataValidationError, match="lengths differ"):
        reader.lookup_features(["pairs:visits"], None, entities | {"user_id": ["ann", "bob"]})
    expected_row = {"seen": ["a", "b"], "pairs:place_id": ["a", "b"], "pairs:rating": [4.5, None]}
    assert reader.read_user("ann", [*expected_row, "daily:visits", "absent:x"]) == (expected_row, True)


def test_edited_and_removed_views_replace_the_earlier_ones(workspace):
    run_ids = {run_features_step(workspace, get_day(-1)).id}
    write_views(
        workspace,
        daily="SELECT user_id, max(place_id) AS visits, 1 AS added FROM events GROUP BY ALL",
        demand="SELECT user_id, count(*) AS visits FROM events GROUP BY ALL",
    )
    run = run_features_step(workspace, get_day(0))

    assert run_features_step(workspace, get_day(0)).id == run.id
    assert read_history(workspace, "daily:visits", [-1, 0], user_id="ann") == [None, "b"]
    assert read_history(workspace, "demand:visits", [0], user_id="ann") == [3]
    assert read_history(workspace, "users:event_count", [-1, 0], user_id="bob") == [1, 2]
    reader = OnlineFeatureReader(workspace)
    assert reader.read_user("ann", ["daily:added", "pairs:visits"]) == ({"daily:added": 1}, True)
    with pytest.raises(DataValidationError, match="Unknown feature 'pairs:visits'"):
        reader.lookup_features(["pairs:visits"], None, {"user_id": ["ann"], "place_id": ["a"]})

    for views in (VIEWS, {}, VIEWS):  # A return to earlier views is a new run too.
        write_views(workspace, **views)
        run_ids.add(run_features_step(workspace, get_day(0)).id)
    assert len(run_ids) == 4
    assert read_history(workspace, "places:visit_count", [-1, 0], place_id="b") == [1, 2]
    assert read_online(workspace, "pairs:visits", user_id="ann", place_id="a") == 2


def test_earlier_days_are_joined_after_an_attribute_is_removed(tmp_path):
    workspace = ingest_rows(tmp_path, [f"ann,a,{get_day(offset)},visit," for offset in (-1, 0)])
    attributes = AttributeSettings(users={"joined_at": "timestamp"})
    run_features_step(replace(workspace, settings=workspace.settings.replace(attributes=attributes)), get_day(-1))

    run_features_step(workspace, get_day(0))

    assert read_history(workspace, "users:event_count", [-1, 0], user_id="ann") == [1, 2]


def test_forget_erases_rows_and_a_lost_store_is_reloaded(workspace):
    run_features_step(workspace, get_day(-1))
    write_views(workspace, pairs=VIEWS["pairs"])
    run_features_step(workspace, get_day(0))

    erase_deleted_users(workspace, add_deleted_users(workspace, ["ann"]), ["ann"])

    assert read_online(workspace, "pairs:visits", user_id="ann", place_id="a") is None
    for path in workspace.paths.offline_features.rglob("*.parquet"):
        assert "ann" not in pq.read_table(path).to_pydict().get("user_id", [])
    if workspace.settings.features.redis:
        from dujour.core.redis_connection import connect_redis

        client = connect_redis(workspace.settings.features.redis, 5, decode_responses=False)
        assert client.keys("*bob*")
        assert not client.keys("*ann*")
        client.flushall()
    else:
        assert b"ann" not in workspace.paths.online_database.read_bytes()
        workspace.paths.online_database.unlink()
    restore_online_store(workspace, get_day(0))
    assert read_online(workspace, "pairs:visits", user_id="bob", place_id="a") == 1


@pytest.mark.long
def test_team_objects_survive_runs_and_feast_plans_no_change(workspace):
    run_features_step(workspace, get_day(-1))
    repository = workspace.paths.feature_repo
    updated_at = pd.Timestamp(get_day(-1), tz="UTC")
    loyalty_rows = pd.DataFrame({"user_id": ["ann", "bob"], "points": [7, 8], "updated_at": updated_at})
    loyalty_rows.to_parquet(repository / "crm.parquet")
    (repository / "crm.py").write_text(TEAM_DEFINITIONS)
    with workspace.paths.feast_config.open("a") as config_file:
        config_file.write("project_description: ours\n")

    apply_output = run_feast(workspace, "apply")
    FeatureStore(str(repository)).write_to_online_store("loyalty", loyalty_rows[:1])
    write_views(workspace, daily=VIEWS["daily"], added=VIEWS["pairs"])
    attributes = AttributeSettings(users={"joined_at": "timestamp"})
    workspace = replace(workspace, settings=workspace.settings.replace(attributes=attributes))
    run_features_step(workspace, get_day(0))

    assert "loyalty" in apply_output
    assert not re.search("Deleted|Removing|Updated (?!project)|Created.*pairs", apply_output)
    assert "No changes to registry\nNo changes to infrastructure" in run_feast(workspace, "plan")
    assert "project_description: ours" in workspace.paths.feast_config.read_text()
    assert OnlineFeatureReader(workspace).lookup_features([], "marketing", {"user_id": ["ann", "bob"]}) == {
        "loyalty:points": [7, None],
        "daily:visits": [None, 1],
    }
    FeatureStore(str(repository)).materialize(updated_at, updated_at + pd.Timedelta(days=1), ["loyalty", "daily"])
    assert read_online(workspace, "loyalty:points", user_id="bob") == 8
    assert read_online(workspace, "daily:visits", user_id="bob") == 1
    write_views(workspace, loyalty=VIEWS["daily"])
    with pytest.raises(UsageError, match=r"features/loyalty\.sql has the name of one of your own views"):
        check_sql_views(workspace)


def test_snapshot_has_each_cutoffs_values(sample_workspace):
    sample_workspace.update_settings("training", recipes=["ranker"])
    workspace = sample_workspace.workspace
    write_views(workspace, **VIEWS)

    snapshot = run_features_step(workspace, RUN_DAY).get_snapshot_directory(workspace)

    directories = [snapshot, snapshot / PROBE_DIRECTORY, *list_window_directories(snapshot)]
    assert len(directories) > 2
    for directory in directories:
        info = read_snapshot_info(directory)
        places, users = (pq.read_table(directory / f"{name}.parquet").to_pandas() for name in ("places", "users"))
        assert [feature.name for feature in info.sql_features][:2] == ["daily:visits", "demand:visits"]
        assert places["demand:last_at"].max() < info.as_of
        assert places["demand:visits"].fillna(0).tolist() == places["visit_count"].tolist()
        active_users = users[users["event_count"] > 0]
        assert active_users["pairs:visits"].map(sum).tolist() == active_users["event_count"].tolist()
