"""Contract tests of the Feast adapter against the plain SDK, on SQLite and on Redis."""

from contextlib import closing

import pandas as pd
import pyarrow.parquet as pq
import pytest
from feast import FeatureStore

from dujour.features.feast.adapter.encoding import encode_entity_key
from dujour.features.feast.adapter.factory import open_online_store
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.registration import apply_definitions
from dujour.features.feast.repository import materialize_views
from dujour.features.offline_store import get_offline_path, read_offline_table, read_online_state
from dujour.storage.factory import get_store
from tests.integration.test_online_store import publish_features, redis, workspace  # noqa: F401
from tests.support.helpers import get_day
from tests.unit.features.test_features import small_workspace  # noqa: F401

TIMEOUT_SECONDS = 30
PLACE_ROW = {"category": "café", "lat": 37.5, "visitors": 2**40, "open": False, "hourly_visits": [1, 0, 2]}


@pytest.fixture
def feast_store(workspace):  # noqa: F811
    apply_definitions(workspace)
    return FeatureStore(str(workspace.paths.feature_repo))


def read_with_sdk(feast_store, user_id, feature):
    return feast_store.get_online_features([f"users:{feature}"], [{"user_id": user_id}]).to_dict()[feature][0]


def test_adapter_reads_and_erases_a_row_that_the_sdk_wrote(workspace, feast_store):  # noqa: F811
    null_row = dict.fromkeys(field.name for field in feast_store.get_feature_view("places").features)
    timestamp = workspace.clock.get_day_end(get_day(0))
    row = null_row | PLACE_ROW | {"place_id": "é 1", "event_timestamp": timestamp}
    feast_store.write_to_online_store("places", pd.DataFrame([row]))

    assert OnlineFeatureReader(workspace).read_features("places", ["é 1", "unknown"], list(null_row)) == [PLACE_ROW, {}]
    with closing(open_online_store(workspace, TIMEOUT_SECONDS)) as online_store:
        online_store.erase_entities({"places": [encode_entity_key({"place_id": "é 1"})]})
    assert feast_store.get_online_features(["places:lat"], [{"place_id": "é 1"}]).to_dict()["lat"] == [None]


def test_sdk_reads_the_timestamp_that_the_adapter_wrote(workspace, feast_store):  # noqa: F811
    publish_features(workspace, get_day(0))
    expected_timestamp = workspace.clock.get_day_end(get_day(0)).timestamp()

    response = feast_store.get_online_features(["users:seen"], [{"user_id": "v"}])
    assert response.to_dict(include_event_timestamps=True)["seen__ts"] == [expected_timestamp]
    with closing(open_online_store(workspace, TIMEOUT_SECONDS)) as online_store:
        assert online_store.read_timestamp("users") == expected_timestamp


@pytest.mark.slow
def test_day_stored_without_a_feature_is_served_and_then_migrated(workspace, feast_store):  # noqa: F811
    publish_features(workspace, get_day(0))
    path = get_offline_path(workspace, "users", get_day(0))
    pq.write_table(pq.read_table(path).drop_columns(["visited", "visited_at"]), path)
    with closing(open_online_store(workspace, TIMEOUT_SECONDS)) as online_store:
        online_store.erase_entities({"users": [encode_entity_key({"user_id": "v"})]})
    get_store(workspace).write_record(
        workspace.paths.online_state, read_online_state(workspace).replace(version="earlier")
    )
    assert OnlineFeatureReader(workspace).read_user("v", ["seen", "visited"]) == ({"seen": ["a"]}, False)
    materialize_views(workspace, ["users"], get_day(0))
    assert OnlineFeatureReader(workspace).read_user("v", ["seen", "visited"]) == ({"seen": ["a"]}, True)

    publish_features(workspace, get_day(1))

    old_table, new_table = (read_offline_table(workspace, "users", get_day(offset)) for offset in (0, 1))
    assert old_table.schema == new_table.schema
    assert read_with_sdk(feast_store, "v", "visited") == ["a", "b"]
    day_ends = [workspace.clock.get_day_end(get_day(offset)) for offset in (0, 1)]
    entities = pd.DataFrame({"user_id": "v", "event_timestamp": day_ends})
    joined = feast_store.get_historical_features(entities, ["users:seen", "users:visited"]).to_arrow()
    assert joined.sort_by("event_timestamp")["visited"].to_pylist() == [None, ["a", "b"]]
