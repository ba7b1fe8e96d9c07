"""Tests of the API, against a real server on loopback."""

import itertools
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from dujour.core.answers import Event
from dujour.deployment.state_store import read_state
from dujour.operations import manual_actions
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.releases import ReleaseRegistry
from tests.support.helpers import (
    GROUP_COUNT,
    get_day,
    get_group_index,
    query_event_log,
    run_api_server,
    run_cli,
    run_cli_json,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(trained_sample, tmp_path_factory):
    sample = trained_sample.copy(tmp_path_factory.mktemp("api"))
    # A ranker never falls back for a new user. `test_request_options.py` serves one.
    run_cli(sample.root, "promote", "bert")
    run_cli(sample.root, "experiment", "start", "youtube", "--share", 0.5)
    with run_api_server(sample.root) as client:
        client.sample = sample
        yield client


def test_recommendations_keep_each_user_in_one_arm_and_log_impressions(api):
    users = [f"u{user % GROUP_COUNT}-{user}" for user in range(100)]
    with ThreadPoolExecutor(4) as pool:
        first_responses, second_responses = (list(pool.map(api.recommendations, users)) for _ in range(2))
    arms = read_state(api.sample.workspace).arms
    assert {(response.arm, response.release) for response in first_responses} == {
        (arm, arms[arm].release) for arm in ("champion", "challenger")
    }
    assert [(response.arm, response.places) for response in first_responses] == [
        (response.arm, response.places) for response in second_responses
    ]
    response = first_responses[7]
    impression_query = f"""SELECT user_id, place_id, position, arm, release FROM stored_events
        WHERE request_id = '{response.request_id}' ORDER BY seq"""
    wait_until(lambda: ingest_sources(api.sample.workspace) and query_event_log(api.sample.workspace, impression_query))
    assert query_event_log(api.sample.workspace, impression_query) == [
        (users[7], place.place_id, position, response.arm, response.release)
        for position, place in enumerate(response.places, 1)
    ]


def test_recommend_command_matches_api_response(api):
    output = run_cli_json(api.sample.root, "recommend", "u2-2")
    assert output | {"request_id": ""} == api.recommendations("u2-2").model_dump() | {"request_id": ""}


@pytest.mark.parametrize("user", ["stranger", "a/b c?'--", "..", "김"])
def test_recommendations_fall_back_to_popular_places_for_unknown_user(api, user):
    response = api.recommendations(user, 3)
    assert (response.source, len(response.places)) == ("fallback", 3)
    assert api.similar_users(user).users == []


def test_similar_users_match_group_and_exclude_opted_out_users(api):
    user_ids = [other.user_id for other in api.similar_users("u0-12", 1000).users]
    assert {get_group_index(user) for user in user_ids[:20]} == {0}
    assert "u0-18" in user_ids
    assert not {"u0-12", "u0-6"} & set(user_ids)


def test_similar_places_match_group_and_exclude_closed_and_private_places(api):
    place_ids = [place.place_id for place in api.similar_places("p0-1", 1000).places]
    assert {get_group_index(place) for place in place_ids[:20]} == {0}
    assert not {"p0-0", "p0-1", "p0-home"} & set(place_ids)


def get_place_ids(response):
    return [place.place_id for place in response.places]


def test_posted_event_changes_next_response_for_user_or_session(api):
    for subject in ({"user_id": "first-timer"}, {"session_id": "first-timer"}):
        assert api.recommendations(**subject).source == "fallback"
        api.send([Event(**subject, place_id="p3-1")])
        response = api.recommendations(**subject, k=5)
        assert response.source == "model"
        assert {*map(get_group_index, get_place_ids(response))} == {3}
        assert "p3-1" not in get_place_ids(response)
    assert {get_group_index(other.user_id) for other in api.similar_users("first-timer", 5).users} == {3}
    assert {*map(get_group_index, get_place_ids(api.recommendations(history=["p4-1", "p4-2", "unknown"], k=5)))} == {4}


def test_include_visited_restores_visited_but_not_disliked_places(api):
    visited_id, disliked_id, *_ = get_place_ids(api.recommendations("u5-5"))
    api.send([Event(user_id="u5-5", place_id=visited_id), Event(user_id="u5-5", place_id=disliked_id, event="dislike")])
    default_ids, all_ids = (
        get_place_ids(api.recommendations("u5-5", 1000, include_visited=flag)) for flag in (False, True)
    )
    assert visited_id in {*all_ids} - {*default_ids}
    assert disliked_id not in all_ids
    assert len(all_ids) == GROUP_COUNT * 30 - 1


def test_recommendations_fill_list_under_narrow_filters(api):
    query = "category=kind 2&category=kind 3&region=south&deny=p2-1&k=29"
    places = httpx.get(f"{api.url}/v1/users/u1-1/recommendations?{query}").json()["places"]
    assert {(get_group_index(place["place_id"]), place["region"]) for place in places} == {(2, "south"), (3, "south")}
    assert len(places) == 29
    assert "p2-1" not in {place["place_id"] for place in places}
    assert {*get_place_ids(api.recommendations("u1-1", allow=["p0-0", "p0-home", "p4-4", "nowhere"]))} == {"p4-4"}
    assert {*map(get_group_index, get_place_ids(api.similar_places("p1-1", category=["kind 2"])))} == {2}
    assert (
        get_place_ids(api.recommendations("u1-1", allow=[]))
        == get_place_ids(api.similar_places("p1-1", allow=[]))
        == []
    )


def test_pagination_repeats_no_place_when_history_changes(api):
    recommended_ids = []
    cursor = None
    for page in itertools.count():
        response = api.recommendations("u4-4", 25, cursor=cursor, include_visited=True, diversity=page % 2 / 2)
        recommended_ids += get_place_ids(response)
        api.send([Event(user_id="u4-4", place_id=recommended_ids[-1])])
        cursor = response.next
        if not cursor:
            break
    assert len(recommended_ids) == len({*recommended_ids}) == GROUP_COUNT * 30


def test_diversity_adds_groups_and_explain_cites_public_history(api):
    history = ["p1-1", "p1-2", "p1-3", "p0-home"]
    plain, diverse = (api.recommendations(history=history, diversity=diversity, explain=True) for diversity in (0, 0.9))
    assert get_place_ids(plain)[0] == get_place_ids(diverse)[0]
    assert len({*map(get_group_index, get_place_ids(diverse))}) > len({*map(get_group_index, get_place_ids(plain))})
    assert all(
        place.because and {cited.place_id for cited in place.because} <= {*history[:3]} for place in plain.places
    )


def test_explain_cites_nothing_for_fallback_list(api):
    assert [place.because for place in api.recommendations("stranger", 2, explain=True).places] == [[], []]
    assert api.recommendations("stranger", allow=[], explain=True).places == []


def test_rank_orders_all_candidates_by_score(api):
    response = api.rank(["unknown", "p3-1", "p0-home", "p1-7", "p3-1"], "u1-1")
    assert get_place_ids(response) == ["p1-7", "p3-1", "unknown", "p0-home"]
    assert [place.score for place in response.places] == sorted(
        (place.score for place in response.places), reverse=True
    )


def test_post_events_rejects_batch_with_invalid_event_and_deduplicates_retry(api):
    valid_event = {"user_id": 7, "place_id": "p1-1", "event": "like", "event_id": "e1"}
    response = httpx.post(
        f"{api.url}/v1/events", json={"events": [valid_event | {"event_id": "e0"}, valid_event | {"rating": 11}]}
    )
    assert response.status_code == 422
    assert "events.1: rating" in response.json()["error"]
    assert [api.send([Event(**valid_event)]).accepted for _ in range(2)] == [1, 1]
    ingest_sources(api.sample.workspace)
    assert query_event_log(
        api.sample.workspace, "SELECT user_id, event_id FROM stored_events WHERE event = 'like'"
    ) == [("7", "e1")]


JSON_HEADERS = {"content-type": "application/json"}


@pytest.mark.parametrize(
    ("path", "request_options", "status"),
    [
        ("/v1/users/u/recommendations?k=0", {}, 422),
        ("/v1/users/u/similar?k=100000", {}, 422),
        (f"/v1/users/{'u' * 300}/recommendations", {}, 422),
        ("/v1/places/nowhere/similar", {}, 404),
        ("/v1/places/p0-home/similar", {}, 404),
        ("/v1/users/u/recommendations?categroy=food", {}, 422),
        ("/v1/users/u/recommendations?radius_km=5", {}, 422),
        ("/v1/users/u/recommendations?lat=nan&lon=0", {}, 422),
        ("/v1/users/u/recommendations?cursor=AAA", {}, 422),
        ("/v1/rank", {"json": {"place_ids": ["p"] * 1001}}, 422),
        ("/v1/features", {"json": {"entities": {}}}, 401),
        ("/v1/features%0A", {"json": {"entities": {}}}, 401),
        ("/v1/users/u/similar?explain=true", {}, 401),
        ("/docs", {}, 404),
        ("/v1/events", {"content": "{", "headers": JSON_HEADERS}, 422),
        (
            "/v1/events",
            {"content": '{"events": [{"user_id": "\\ud800", "rating": NaN}]}', "headers": JSON_HEADERS},
            422,
        ),
        ("/v1/events", {"json": {"events": [{"user_id": "u", "place_id": "p", "arm": "champion"}]}}, 422),
        ("/v1/events", {"content": '{"events": []}', "headers": {"content-type": "text/plain"}}, 422),
        ("/v1/events", {"content": " " * (9 << 20), "headers": JSON_HEADERS}, 413),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_invalid_request_returns_status_and_error_message(api, path, request_options, status):
    response = httpx.request("POST" if request_options else "GET", api.url + path, **request_options)
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_server_listens_on_loopback_and_validates_host_header(api):
    assert {connection.laddr.ip for connection in psutil.Process(api.process.pid).net_connections()} == {"127.0.0.1"}
    for host in ("elsewhere.example", "localhost.example", "[", "192.0.2.1"):
        response = httpx.get(f"{api.url}/health/live", headers={"host": host})
        assert response.status_code == 400
        assert "serving.hosts" in response.json()["error"]


def test_server_applies_promotion_rollback_and_closures_without_restart(sample_workspace):
    initial_champion = read_state(sample_workspace.workspace).champion

    with run_api_server(sample_workspace.root) as api:
        run_cli(sample_workspace.root, "promote", "popular")
        wait_until(lambda: api.recommendations("u1-1").recipe == "popular")
        run_cli(sample_workspace.root, "rollback")
        wait_until(lambda: api.recommendations("u1-1").release == initial_champion.release)

        top_place_id = api.recommendations("u1-1").places[0].place_id
        (sample_workspace.root / "places.csv").write_text(f"place_id,closed_at\n{top_place_id},{get_day(5)}\n")
        run_cli(sample_workspace.root, "ingest")
        wait_until(lambda: top_place_id not in {place.place_id for place in api.recommendations("u1-1", 1000).places})

        api.send([Event(user_id="u", place_id="p", event="conversion")])
    ingest_sources(sample_workspace.workspace)  # after kill -9
    assert query_event_log(
        sample_workspace.workspace, "SELECT count(*) FROM stored_events WHERE event = 'conversion'"
    ) == [(1,)]


def test_server_responds_with_corrupt_release_state_and_journal(sample_workspace):
    manual_actions.promote_recipe(sample_workspace.workspace, "popular")
    release_directory = ReleaseRegistry(sample_workspace.workspace).get_path(
        read_state(sample_workspace.workspace).champion.release
    )
    (release_directory / "saved_model.pb").write_text("")
    with run_api_server(sample_workspace.root) as api:
        wait_until(lambda: api.recommendations("u1-1").source == "model")
        assert "does not load" in read_state(sample_workspace.workspace).changes[-1].text
        api.send([Event(user_id="u", place_id="p")])
        (sample_workspace.workspace.paths.data / "state.json").write_text("{")
        with closing(sqlite3.connect(sample_workspace.workspace.paths.data / "journal.db")) as db:
            db.execute("DROP TABLE entries")
        time.sleep(1)
        assert api.recommendations("u1-1").source == "model"
        assert (
            httpx.post(f"{api.url}/v1/events", json={"events": [{"user_id": "u", "place_id": "p"}]}).status_code == 503
        )
        assert api.recommendations("u1-1").warnings is None
        with closing(sqlite3.connect(sample_workspace.workspace.paths.data / "journal.db")) as db:
            db.execute("DROP TABLE recent")
        response = api.recommendations("u1-1")
        assert (response.source, response.warnings) == ("model", ["journal_unavailable"])
