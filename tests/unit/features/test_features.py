"""Tests the user and place features that are computed from the event log."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.settings import FeatureSettings, Settings
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.journal.interactions import Interaction
from dujour.features.compute import FeatureSource
from dujour.recommend.catalog import Catalog
from dujour.recommend.user_context import build_history
from tests.support.helpers import create_workspace, get_day


def ingest_rows(root, rows, places="", columns="user_id,place_id,timestamp,event,rating"):
    workspace = create_workspace(root, places="places.csv" if places else "")
    (root / "places.csv").write_text(places)
    (root / "logs" / "a.csv").write_text("\n".join([columns, *rows]))
    assert ingest_batch(workspace).quarantined == 0
    return workspace


def compute_features_at(workspace, day, settings=None):
    log = EventLog.open(workspace)
    settings = settings or workspace.settings
    with open_engine(settings) as engine:
        source = FeatureSource(engine, log, list(log.days), settings)
        return source.compute_features(workspace.clock.get_day_end(day))


def index_rows_by_id(table):
    return {row[table.column_names[0]]: row for row in table.to_pylist()}


@pytest.mark.parametrize(
    ("events", "expected_likes"),
    [
        ("a:visit: b:click: c:conversion: d:like: e:impression: f:dislike:", "abcd"),
        ("a::5 b::4 c::3", "ab"),  # at or above the user's mean rating
        ("a::2 b::1", ""),  # never below the midpoint of the rating scale
        ("a::3.3 b::3.3 c::3.3", "abc"),
        ("a::5 b::4 a::1", "b"),  # the latest rating counts
        ("a:like: a:dislike: b:dislike: b:like:", "b"),
        ("a:dislike: a:visit: b::1 b:click:", ""),  # a visit does not override explicit feedback
        ("a:dislike:5", ""),
        ("c:: a:: b:: a::", "cba"),  # equal timestamps keep the file order
    ],
)
def test_liked_feature_follows_event_types_and_ratings(tmp_path, events, expected_likes):
    rows = [
        f"u,{place},{get_day(0)},{event_type},{rating},{index}"
        for index, (place, event_type, rating) in enumerate(event.split(":") for event in events.split())
    ]
    workspace = ingest_rows(tmp_path, rows, columns="user_id,place_id,timestamp,event,rating,event_id")
    assert "".join(index_rows_by_id(compute_features_at(workspace, get_day(0)).users)["u"]["liked"]) == expected_likes


@pytest.fixture
def small_workspace(tmp_path):
    rows = [
        f"u,a,{get_day(-40)},,5",
        f"u,b,{get_day(-10)},,4",
        f"u,c,{get_day(-1)},,3",
        f"u,home,{get_day(-1)} 10:00,,",
        f"u,home,{get_day(0)},,",
        f"v,a,{get_day(0)},,2",
        f"v,home,{get_day(0)},impression,",
        f"v,b,{get_day(1)},,",
    ]
    places = f"""place_id,category,region,opened_at,closed_at
        a,cafe | bar,north,,
        b,bar,south,,{get_day(0)}
        c,,,,{get_day(1)}
        d,,,{get_day(1)},"""
    return ingest_rows(tmp_path, rows, places)


def test_user_features_match_expected_values(small_workspace):
    user = index_rows_by_id(compute_features_at(small_workspace, get_day(0)).users)["u"]
    assert user | {"liked_at": None, "visited_at": None} == {
        "user_id": "u",
        "liked": ["a", "b", "home"],
        "liked_at": None,
        "visited": ["a", "b", "c", "home", "home"],
        "visited_at": None,
        "disliked": [],
        "age": None,
        "gender": None,
        "seen": ["a", "b", "c", "home"],
        "mean_rating": 4,
        "event_count": 5,
        "like_count": 3,
        "rating_count": 3,
        "favourite_categories": ["bar", "cafe"],
        "favourite_regions": ["south", "north"],
        "home_region": "south",
    }
    assert user["liked_at"][-1] == small_workspace.clock.get_day_end(get_day(-1)).timestamp()
    truncating_settings = Settings(features=FeatureSettings(max_likes=2))
    truncated_user = index_rows_by_id(compute_features_at(small_workspace, get_day(0), truncating_settings).users)["u"]
    assert (truncated_user["liked"], truncated_user["like_count"], len(truncated_user["seen"])) == (["b", "home"], 3, 4)


def test_place_features_match_expected_values(small_workspace):
    names = ("visitors", "visitors_28d", "visitors_7d", "rating", "open", "private")
    assert {
        place: tuple(row[name] for name in names)
        for place, row in index_rows_by_id(compute_features_at(small_workspace, get_day(0)).places).items()
    } == {
        "a": (2, 1, 1, 3.5, True, False),
        "b": (1, 1, 0, 4, False, False),
        "c": (1, 1, 1, 3, True, False),
        "d": (0, 0, 0, None, False, False),
        "home": (1, 1, 1, None, True, True),
    }


def test_missing_region_falls_back_to_grid_cell(tmp_path):
    places = """place_id,region,lat,lon
        a,,60.004,10.02
        800 m east,,60.004,10.035
        1 km north,,60.013,10.02
        named,Oslo,60.004,10.02
        nowhere,,,"""
    workspace = ingest_rows(tmp_path, [f"u,a,{get_day(0)},,"], places)
    rows_by_id = index_rows_by_id(compute_features_at(workspace, get_day(0)).places)
    regions = {place: row["region"] for place, row in rows_by_id.items()}
    assert regions["a"] == regions["800 m east"] == "square 6672 557" != regions["1 km north"]
    assert (regions["named"], regions["nowhere"]) == ("Oslo", None)


EVENT_STRATEGY = st.tuples(
    st.sampled_from("uvw"),
    st.sampled_from("abc"),
    st.integers(0, 3).map(lambda days: str(get_day(days))),
    st.sampled_from(["visit", "like", "dislike", "impression"]),
    st.sampled_from(["", "1", "4", "5"]),
    st.sampled_from(["", "cafe", "bar"]),
)


@given(st.lists(EVENT_STRATEGY, min_size=1, max_size=20), st.integers(0, 2))
def test_features_ignore_events_after_cutoff(tmp_path_factory, events, offset_days):
    columns = "user_id,place_id,timestamp,event,rating,category"
    day = get_day(offset_days)
    full_workspace = ingest_rows(tmp_path_factory.mktemp("whole"), map(",".join, events), columns=columns)
    truncated_workspace = ingest_rows(
        tmp_path_factory.mktemp("past"), (",".join(row) for row in events if row[2] <= str(day)), columns=columns
    )
    assert compute_features_at(full_workspace, day) == compute_features_at(truncated_workspace, day)


@settings(max_examples=25)
@given(st.lists(EVENT_STRATEGY, max_size=8), st.lists(EVENT_STRATEGY, min_size=1, max_size=8))
def test_user_history_with_posted_events_matches_next_run_features(tmp_path_factory, logged_events, posted_events):
    def build_rows(events, day):
        # All ratings are equal, so a later rating cannot shift the mean that an earlier one was compared with.
        return [
            ("u", place, str(get_day(day)), event_type, rating and "4") for _, place, _, event_type, rating, _ in events
        ]

    columns = "user_id,place_id,timestamp,event,rating,event_id"
    lines = [
        ",".join((*row, str(index)))
        for index, row in enumerate(
            [("u", "z", str(get_day(0)), "visit", ""), *build_rows(logged_events, 0), *build_rows(posted_events, 1)]
        )
    ]
    workspace = ingest_rows(tmp_path_factory.mktemp("live"), lines, columns=columns)
    features_before, features_after = (compute_features_at(workspace, get_day(day)) for day in (0, 1))
    interactions = [
        Interaction(place, event_type, 4 if rating else None)
        for _, place, _, event_type, rating in build_rows(posted_events, 1)
        if event_type != "impression"
    ]
    expected = index_rows_by_id(features_after.users)["u"]
    for features in (features_before, features_after):  # the journal and the features may overlap
        user_features = {
            name: value for name, value in index_rows_by_id(features.users)["u"].items() if value is not None
        }
        history = build_history(Catalog.from_table(features.places), workspace.settings, user_features, interactions)
        assert (history.liked, {*history.seen}, {*history.disliked}) == (
            expected["liked"],
            {*expected["seen"]},
            {*expected["disliked"]},
        )
