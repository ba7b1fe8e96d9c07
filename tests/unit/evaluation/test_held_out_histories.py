"""Tests that held-out impressions are scored with the history that each user had at the time."""

from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa

from dujour.core.settings import LogSettings, Settings
from dujour.evaluation.held_out_impressions import HeldOutImpressions
from dujour.ranking.history import HISTORY_FEATURES, UserHistory
from dujour.recommend.candidates import RequestContext
from tests.unit.recommend.test_filtering import CATALOG


def get_timestamp(utc_hour):
    return datetime(2026, 3, 20, utc_hour, tzinfo=UTC).timestamp()


def test_replay_histories_applies_only_events_before_the_local_hour():
    stored_features = {"user_id": "u", "liked": ["1"], "seen": ["1"], "visited": ["1"], "visited_at": [0]}
    users = pa.Table.from_pylist([dict.fromkeys(HISTORY_FEATURES) | stored_features])
    events = pa.Table.from_pylist(
        [
            {"user_id": "u", "place_id": place_id, "event": "visit", "rating": None, "occurred_at": get_timestamp(hour)}
            for place_id, hour in (("2", 1), ("3", 3))
        ]
    )
    requests = [RequestContext(user_id="u", hour=12), RequestContext(UserHistory(liked=["9"]), hour=12)]
    held_out = HeldOutImpressions(CATALOG, requests, ["2026-03-20"] * 2, pd.DataFrame())
    settings = Settings(logs=LogSettings(events="logs", timezone="Asia/Seoul"))

    user_request, session_request = held_out.replay_histories(users, events, settings).requests

    assert (user_request.time, user_request.history.visited) == (get_timestamp(3), ["1", "2"])
    assert (session_request.time, session_request.history.liked) == (get_timestamp(3), ["9"])
