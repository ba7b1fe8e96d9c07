"""Tests that concurrent requests to a ranker are batched, and get the lists that each would get alone."""

import asyncio
import math

import httpx
import pytest

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.circuit_breaker import CircuitBreaker
from dujour.recommend import list_requests
from dujour_serving.app import create_app
from dujour_serving.request_batcher import MAX_BATCH_SIZE, RequestBatcher

USER_IDS = ["u1-1", "u0-0", "u0-102", "stranger"]
QUERY_STRINGS = ["", "k=3", "include_visited=true"]


@pytest.fixture(scope="module")
def app(located_sample, tmp_path_factory):
    app = create_app(located_sample.copy(tmp_path_factory.mktemp("batching")).workspace, "127.0.0.1")
    app.state.loader.refresh_context()
    assert app.state.loader.context.has_ranker
    return app


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the size of each batch, and fail every batch that has the user `u2-2` on the model."""
    sizes = []
    build_lists = list_requests.build_lists

    def record_batch(recommender, requests, rules):
        sizes.append(len(requests))
        if recommender.model and any(request.user_id == "u2-2" for request in requests):
            raise ValueError("planted failure")
        return build_lists(recommender, requests, rules)

    monkeypatch.setattr(list_requests, "build_lists", record_batch)
    # After a dependency has failed in this process, as in an earlier test, requests run on threads and are not batched.
    monkeypatch.setattr(CircuitBreaker, "last_failure", -math.inf)
    return sizes


def fetch_concurrently(app, paths):
    async def fetch_all():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return await asyncio.gather(*map(client.get, paths))

    return [response.raise_for_status().json() for response in asyncio.run(fetch_all())]


@pytest.mark.slow
@pytest.mark.parametrize("bypass_cache", [False, True])
def test_batched_lists_equal_single_lists(app, batch_sizes, monkeypatch, bypass_cache):
    monkeypatch.setattr(app.state.loader.context.roles["champion"].recommender, "bypass_cache", bypass_cache)
    paths = [
        f"/v1/users/{user_id}/recommendations?time=2026-03-21T12:00:00Z&{query_string}"
        for user_id in USER_IDS
        for query_string in QUERY_STRINGS
    ]

    responses = fetch_concurrently(app, paths)

    assert sorted(batch_sizes) == [len(USER_IDS), 2 * len(USER_IDS)]
    for path, response in zip(paths, responses, strict=True):
        [expected] = fetch_concurrently(app, [path])
        assert (response["recipe"], response["source"]) == ("ranker", "model")
        assert response["places"] == expected["places"]


@pytest.mark.slow
def test_failing_request_does_not_affect_its_batch(app, batch_sizes):
    responses = fetch_concurrently(app, [f"/v1/users/{user_id}/recommendations" for user_id in ("u1-1", "u2-2")])

    assert batch_sizes[0] == 2
    assert [response["reason_code"] for response in responses] == [None, "model_failed"]


@pytest.mark.slow
def test_batch_records_a_replayable_call_per_request(app):
    context = app.state.loader.context
    champion = context.roles["champion"]
    champion.calls.clear()
    requests = [
        list_requests.prepare_request(context, RequestSubject(user_id=user_id), RecommendationQuery())
        for user_id in USER_IDS
    ]

    lists = list_requests.build_batched_lists(requests)

    assert [call.subject for call in champion.calls] == USER_IDS
    for call, candidates in zip(champion.calls, lists, strict=True):
        assert call.duration_seconds > 0
        assert call.operation(champion)[0].rows.tolist() == candidates.rows.tolist()


def test_batcher_limits_the_batch_size_and_skips_cancelled_requests():
    batches = []

    def negate_all(numbers):
        batches.append(numbers)
        return [-number for number in numbers]

    async def submit_all():
        batcher = RequestBatcher(negate_all)
        cancelled, *futures = map(batcher.submit_request, range(MAX_BATCH_SIZE + 2))
        cancelled.cancel()
        return await asyncio.gather(*futures)

    assert asyncio.run(submit_all()) == [-number for number in range(1, MAX_BATCH_SIZE + 2)]
    assert list(map(len, batches)) == [MAX_BATCH_SIZE - 1, 2]
