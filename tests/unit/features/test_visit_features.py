"""Tests the features that describe visits: their order, their decay and their local time."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from dujour.core.schema import MAX_VISITS, SCHEMA
from dujour.core.settings import LogSettings, Settings
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.features.compute import FeatureSource, convert_to_micros
from dujour.features.posted_events import add_posted_events, read_posted_events
from tests.support.helpers import get_day
from tests.unit.features.test_features import compute_features_at, index_rows_by_id, ingest_rows


@pytest.fixture(scope="module")
def visit_features(tmp_path_factory):
    rows = [
        f"u,a,{get_day(-3)},visit,,",
        f"u,a,{get_day(0)} 18:00,click,,",
        f"v,a,{get_day(0)},visit,1,",
        f"w,a,{get_day(0)} 20:00,dislike,,",
        f"w,a,{get_day(0)} 21:00,impression,,",
        f"u,a,{get_day(1)},visit,,",
        f"u,b,{get_day(0)},visit,,",
        f",b,{get_day(0)},visit,,s1",
        f",b,{get_day(0)},visit,,s2",
    ]
    columns = "user_id,place_id,timestamp,event,rating,session_id"
    workspace = ingest_rows(tmp_path_factory.mktemp("visits"), rows, "place_id\na\nb\nunvisited", columns)
    return compute_features_at(workspace, get_day(0))


def test_feature_tables_have_the_columns_of_the_schema(visit_features):
    assert tuple(visit_features.users.column_names) == SCHEMA.user_features.names
    assert tuple(visit_features.places.column_names) == SCHEMA.place_features.names


def test_place_aggregates_count_visits_before_the_cutoff(visit_features):
    place = index_rows_by_id(visit_features.places)["a"]
    assert place["first_visits_1d"] == pytest.approx(0.5**4 + 0.5)
    assert place["first_visits_4d"] == pytest.approx(0.5 + 0.5**0.25)
    assert (place["visit_count"], place["repeat_visitors"], place["like_count"]) == (3, 1, 1)
    assert (place["days_since_first_visit"], place["days_since_last_visit"]) == (4, 0.25)
    assert place["hourly_visits"] == [{0: 2, 18: 1}.get(hour, 0) for hour in range(24)]


def test_first_visits_take_the_larger_of_users_and_anonymous_sessions(visit_features):
    place = index_rows_by_id(visit_features.places)["b"]
    assert (place["first_visits_1d"], place["visit_count"]) == (1, 3)


def test_unvisited_place_has_zero_counts_and_no_visit_times(visit_features):
    place = index_rows_by_id(visit_features.places)["unvisited"]
    names = ("first_visits_64d", "visit_count", "weekend_visits", "hourly_visits", "days_since_last_visit")
    assert [place[name] for name in names] == [0, 0, 0, [], None]


def test_visited_keeps_repeats_and_omits_dislikes_and_impressions(visit_features):
    users = index_rows_by_id(visit_features.users)
    assert users["u"]["visited"] == ["a", "b", "a"]
    assert [visit_features.info.as_of - seconds for seconds in users["u"]["visited_at"]] == [345_600, 86_400, 21_600]
    assert (users["w"]["visited"], users["w"]["visited_at"]) == ([], [])


def test_visited_keeps_only_the_latest_visits(tmp_path):
    rows = [f"u,p{index},{get_day(0)},," for index in range(MAX_VISITS + 2)]
    [user] = compute_features_at(ingest_rows(tmp_path, rows), get_day(0)).users.to_pylist()
    assert user["visited"] == [f"p{index}" for index in range(2, MAX_VISITS + 2)]


@pytest.mark.parametrize("timezone", ["America/New_York", "Asia/Kathmandu"])
def test_hourly_and_weekend_visits_use_local_time(tmp_path, timezone):
    # New York's offset changes at 07:00 UTC on Sunday, 10 March 2024.
    instants = [datetime(2024, 3, day, hour, 30, tzinfo=UTC) for day in (8, 9, 10, 11) for hour in (3, 6, 7, 18)]
    workspace = ingest_rows(
        tmp_path, [f"u,p{index:02},{instant.isoformat()},," for index, instant in enumerate(instants)]
    )
    places = compute_features_at(workspace, date(2024, 3, 12), Settings(logs=LogSettings(timezone=timezone))).places
    local_times = [instant.astimezone(ZoneInfo(timezone)) for instant in instants]
    assert [counts.index(1) for counts in places["hourly_visits"].to_pylist()] == [time.hour for time in local_times]
    assert places["weekend_visits"].to_pylist() == [time.weekday() >= 5 for time in local_times]


def test_posted_events_of_a_rejected_day_extend_visited(tmp_path):
    workspace = ingest_rows(tmp_path, [f"u,a,{get_day(0)},,", f"v,a,{get_day(0)},,"])
    end = workspace.clock.get_day_end(get_day(1))
    posted_row = {"user_id": "u", "place_id": "b", "event": "visit", "moment": convert_to_micros(end) - 1, "seq": 0}
    posted_events = pa.Table.from_pylist([posted_row], read_posted_events(workspace, []).schema)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, EventLog.open(workspace), [get_day(0)], workspace.settings)
        features = source.compute_features(end)
        users = add_posted_events(source, features, posted_events, end)
        assert source.compute_features(end) == features
    assert users["visited"].to_pylist() == [["a", "b"], ["a"]]
