"""Tests delta files through Feast, user deletion, maintenance and S3, against a workspace that has only full files."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from feast import FeatureStore

from dujour.core.settings import FeatureSettings, Settings, StorageSettings
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import add_deleted_users
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.repository import publish_day, restore_online_store
from dujour.features.offline_store import get_offline_path, list_offline_days, read_offline_table
from dujour.features.offline_writer import remove_days_before, write_offline_table
from dujour.features.user_deletion import erase_from_feast
from dujour.operations.maintenance import remove_old_files
from tests.support.cloud import BUCKET
from tests.support.helpers import get_day
from tests.unit.features.test_features import compute_features_at, ingest_rows

pytestmark = pytest.mark.slow

DAYS = [get_day(offset) for offset in range(4)]
IDLE_USER_IDS = [f"idle{index}" for index in range(6)]
# Only ann visits `home`. Until day 3, only ann visits `shed`. Day 1 has no event.
VISITS = [
    *((user_id, "a", 0) for user_id in IDLE_USER_IDS),
    ("ann", "home", 0),
    ("ann", "shed", 0),
    ("bob", "a", 2),
    ("bob", "shed", 3),
]


def create_published_workspace(root):
    """Publish DAYS out of order. The view `sizes` has rows that never change."""
    root.mkdir()
    rows = [f"{user_id},{place_id},{get_day(offset)}T12:00,visit," for user_id, place_id, offset in VISITS]
    workspace = ingest_rows(root, rows, "\n".join(["place_id", *"abcdefgh"]))
    sizes = pa.table({"place_id": ["a", "home", "shed"], "size": [1, 2, 3]})
    for day in (DAYS[0], DAYS[3], DAYS[1], DAYS[2]):
        features = compute_features_at(workspace, day)
        publish_day(workspace, {"places": features.places, "users": features.users}, day, 1, "run", online=True)
        write_offline_table(workspace, "sizes", day, sizes)
    return workspace


def read_days(workspace, days=DAYS):
    views = ("users", "places", "sizes")
    return {(view, day): read_offline_table(workspace, view, day).to_pylist() for view in views for day in days}


def join_users(workspace, days=DAYS):
    entities = pd.DataFrame(
        {"user_id": user_id, "event_timestamp": workspace.clock.get_day_end(day)}
        for user_id in ("ann", "bob", "idle0")
        for day in days
    )
    store = FeatureStore(str(workspace.paths.feature_repo))
    joined = store.get_historical_features(entities, ["users:seen", "users:event_count"]).to_arrow()
    joined = joined.select([*entities.columns, "seen", "event_count"])
    return joined.sort_by([("user_id", "ascending"), ("event_timestamp", "ascending")]).to_pylist()


def test_delta_files_read_as_full_files_after_backfill_deletion_and_retention(tmp_path, monkeypatch):
    workspace = create_published_workspace(tmp_path / "deltas")
    with monkeypatch.context() as patch:
        patch.setattr("dujour.features.offline_writer.MAX_CHAIN_FILE_COUNT", 1)
        reference = create_published_workspace(tmp_path / "full")

    assert [pq.read_metadata(get_offline_path(workspace, "users", day)).num_rows for day in DAYS] == [7, 0, 1, 1]
    assert read_days(workspace) == read_days(reference)
    assert join_users(workspace) == join_users(reference)

    workspace.paths.online_database.unlink()
    assert OnlineFeatureReader(workspace).read_user("idle0", ["seen"]) == ({"seen": ["a"]}, False)
    restore_online_store(workspace, DAYS[3])
    online_rows = OnlineFeatureReader(workspace).read_features("users", ["idle0", "bob"], ["seen"])
    assert online_rows == [{"seen": ["a"]}, {"seen": ["a", "shed"]}]

    for erased_workspace in (workspace, reference):
        erase_from_feast(erased_workspace, add_deleted_users(erased_workspace, ["ann"]), ["ann"])
    rows = read_days(workspace)
    assert rows == read_days(reference)
    assert [[row["place_id"] for row in rows["sizes", day]] for day in DAYS] == [["a"], ["a"], ["a"], ["a", "shed"]]
    for path in workspace.paths.offline_features.rglob("*.parquet"):
        columns = pq.read_table(path).to_pydict()
        assert not {"ann", "home"} & {*columns.get("user_id", ()), *columns.get("place_id", ())}

    retention = workspace.settings.retention.replace(feature_days=2)
    remove_old_files(replace(workspace, settings=workspace.settings.replace(retention=retention)))
    assert list(list_offline_days(workspace, "users")) == DAYS[2:]
    assert read_days(workspace, DAYS[2:]) == read_days(reference, DAYS[2:])
    assert join_users(workspace, DAYS[2:]) == join_users(reference, DAYS[2:])


def test_host_with_a_stale_cache_reads_days_that_another_host_rewrote(aws_mock, tmp_path):
    storage = StorageSettings(url=f"s3://{BUCKET}/workspace/")
    settings = Settings(storage=storage, features=FeatureSettings(redis=aws_mock.redis_address))
    writer, reader = (Workspace(tmp_path / name, settings) for name in ("writer", "reader"))
    counts_by_day = ([0, 0, 0, 0], [0, 2, 0, 0], [1, 0, 0, 0])
    tables = [pa.table({"user_id": list("abcd"), "count": counts}) for counts in counts_by_day]
    for index in (0, 2):
        write_offline_table(writer, "users", DAYS[index], tables[index])
    assert read_offline_table(reader, "users", DAYS[2]) == tables[2]

    write_offline_table(writer, "users", DAYS[1], tables[1])
    remove_days_before(writer, "users", DAYS[1])

    assert [read_offline_table(reader, "users", day) for day in DAYS[1:3]] == tables[1:]
    assert pq.read_metadata(get_offline_path(reader, "users", DAYS[2])).num_rows == 2
