"""Tests that a request for an indexed history equals one that reads the whole history."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from random import Random

import numpy as np
import pytest

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import Interaction, get_session_key, get_user_key
from dujour.recommend import filtering, history_index, service, user_context
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.history_index import HistoryIndexCache
from dujour.recommend.user_context import load_user_context
from tests.support.helpers import RUN_DAY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workspace(trained_sample, tmp_path_factory):
    return trained_sample.copy(tmp_path_factory.mktemp("histories")).workspace


@pytest.fixture(scope="module")
def context(workspace):
    loader = ContextLoader(workspace, lambda state: ["champion"])
    loader.refresh_context()
    return loader.context


def load_request(monkeypatch, context, min_indexed_size, *arguments):
    monkeypatch.setattr(user_context, "MIN_INDEXED_SIZE", min_indexed_size)
    return load_user_context(context, *arguments).request


def summarize_request(request):
    allowed_rows = request.scope.allowed_rows
    history = request.history._replace(seen=(), disliked=())
    return history, request.scope.excluded_rows.tolist(), allowed_rows and allowed_rows.rows.tolist()


@pytest.mark.parametrize("user_id", ["u1-1", "u2-2", "u3-3", "stranger", "newcomer"])
def test_indexed_history_equals_whole_history(monkeypatch, workspace, context, user_id):
    monkeypatch.setattr(history_index, "MAX_NEW_INTERACTIONS", 20)
    monkeypatch.setattr("dujour.ranking.history.MAX_VISITS", 8)
    monkeypatch.setattr(history_index, "MAX_VISITS", 8)
    settings = context.settings.replace(features=context.settings.features.replace(max_likes=5))
    indexed_context = replace(context, settings=settings, history_indexes=HistoryIndexCache())
    plain_context = replace(context, settings=settings, history_indexes=HistoryIndexCache())
    rng = Random(user_id)
    end_time = workspace.clock.get_day_end(RUN_DAY).timestamp()
    posted = []

    def create_interaction():
        if posted and rng.random() < 0.1:
            return rng.choice(posted)
        event, rating = rng.choice([("visit", None)] * 3 + [("like", None), ("dislike", None), ("visit", 1.0)])
        posted.append(Interaction(rng.choice(context.catalog.ids), event, rating, end_time + rng.uniform(-1e6, 1e6)))
        return posted[-1]

    projected_count = 0
    with closing(open_journal(workspace, durable=False)) as journal:
        journal.append([], [(get_session_key(user_id), create_interaction()) for _ in range(3)])
        for count in (0, 0, 150, *rng.choices([0, 1, 5], k=40)):
            journal.append([], [(get_user_key(user_id), create_interaction()) for _ in range(count)])
            history = rng.sample(context.catalog.ids, rng.choice([0, 2]))
            subject = RequestSubject(user_id=user_id, session_id=rng.choice([None, user_id]), history=history)
            options = rng.choice([{}, {"include_visited": True}, {"only_visited": True}])
            request_time = datetime.fromtimestamp(end_time + rng.choice([-5e5, 2e6, 2e6]), UTC)
            query = RecommendationQuery(time=request_time, deny=["p1-1"], **options)

            actual = load_request(monkeypatch, indexed_context, 1, subject, query)
            expected = load_request(monkeypatch, plain_context, np.inf, subject, query)

            assert summarize_request(actual) == summarize_request(expected)
            projected_count += len(actual.history.seen) < len(expected.history.seen)
    assert projected_count > 10


def test_index_is_rebuilt_when_stored_features_change(monkeypatch, context):
    subject = RequestSubject(user_id="u4-4")
    load_request(monkeypatch, context, 1, subject)
    read_user = context.features.read_user

    def read_next_day(user_id, names):
        features, is_available = read_user(user_id, names)
        next_features = features | {"event_count": features["event_count"] + 1, "seen": ["p0-1"]}
        return {name: next_features[name] for name in features}, is_available

    monkeypatch.setattr(context.features, "read_user", read_next_day)

    assert load_request(monkeypatch, context, 1, subject).scope.excluded_rows.tolist() == [context.catalog.rows["p0-1"]]


def test_only_visited_fills_list_from_more_places_than_ranker_scores(monkeypatch, context):
    monkeypatch.setattr(filtering, "MAX_LIST_LENGTH", 10)
    history = [f"p{group}-{number}" for group in (1, 2) for number in range(20)]

    result = service.recommend_places(context, RequestSubject(history=history), RecommendationQuery(only_visited=True))

    assert len({place.place_id for place in result.response.places}.intersection(history)) == 10
