"""Tests that the SQL form and the per-event form of the rule for liked places agree."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.likes import format_positive_event_condition, get_rating_threshold, is_liked_after
from dujour.core.settings import Settings
from dujour.data.engines.factory import open_engine
from dujour.features.queries import build_feature_queries

SETTINGS = Settings()
RATING_SCALE = SETTINGS.logs.rating_scale
EVENTS_SCHEMA = pa.schema(
    {
        "place_id": "string",
        "event": "string",
        "rating": "double",
        "user_id": "string",
        "event_micros": "int64",
        "seq": "int64",
    }
)
EVENT_STRATEGY = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from(["visit", "click", "conversion", "like", "dislike"]),
    st.sampled_from([None, None, 1.0, 3.0, 3.3, 4.0, 5.0]),
)


@pytest.fixture(scope="module")
def engine():
    with open_engine(SETTINGS) as query_engine:
        yield query_engine


def register_events(engine, events):
    rows = [dict(zip(EVENTS_SCHEMA.names, (*event, "u", 0, seq), strict=True)) for seq, event in enumerate(events)]
    engine.register_table("events", pa.Table.from_pylist(rows, EVENTS_SCHEMA))


@given(st.lists(EVENT_STRATEGY, min_size=1, max_size=12))
def test_likes_query_matches_per_event_rule(engine, events):
    register_events(engine, events)
    queries = build_feature_queries(SETTINGS, 1)
    for name in ("interactions", "user_activity", "likes"):
        engine.define_table(name, queries[name])
    [(mean_rating,)] = engine.fetch_rows("SELECT mean_rating FROM user_activity")

    threshold = get_rating_threshold(RATING_SCALE, mean_rating)
    is_liked = {}
    for place_id, event, rating in events:
        is_liked[place_id] = is_liked_after(event, rating, threshold, was_rejected=is_liked.get(place_id) is False)

    assert set(engine.fetch_rows("SELECT place_id FROM likes")) == {(key,) for key in is_liked if is_liked[key]}


@given(st.lists(EVENT_STRATEGY, max_size=12))
def test_positive_event_condition_matches_rule_for_a_first_event(engine, events):
    register_events(engine, events)
    threshold = get_rating_threshold(RATING_SCALE)
    rows = engine.fetch_rows(f"SELECT {format_positive_event_condition(RATING_SCALE)} FROM events ORDER BY seq")
    assert rows == [(is_liked_after(event, rating, threshold, was_rejected=False),) for _, event, rating in events]
