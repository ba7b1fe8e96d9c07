"""Tests of isolation between callers, id validation and impression logging, against a real server."""

import base64
import json
import sqlite3
import zlib
from array import array
from contextlib import closing

import httpx
import pandas as pd
import pytest

from dujour.core.answers import Event
from dujour.core.errors import DujourError
from dujour.deployment.api_keys import add_key
from dujour.operations import manual_actions
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.helpers import RUN_DAY, query_event_log, run_api_server, run_cli, wait_until

pytestmark = pytest.mark.slow

ALL_PLACES = 1000


@pytest.fixture(scope="module")
def api(trained_sample, tmp_path_factory):
    """Yield a client of a server with one worker, on loopback, whose only key is an admin key."""
    sample = trained_sample.copy(tmp_path_factory.mktemp("isolation"))
    manual_actions.promote_recipe(sample.workspace, "bert")  # A ranker never falls back for a new user.
    sample.update_settings("serving", barred_categories=["kind 2"])
    admin_key = add_key(sample.workspace, "admin", "admin")
    with run_api_server(sample.root) as client:
        client.sample = sample
        client.admin_key = admin_key
        yield client


def get_excluded_ids(api, **caller):
    """Return the places that the caller's history removes from a complete list."""
    all_places = api.recommendations(k=ALL_PLACES).places
    listed_places = api.recommendations(k=ALL_PLACES, **caller).places
    return {place.place_id for place in all_places} - {place.place_id for place in listed_places}


def read_impressions(api, request_id, columns):
    query = f"SELECT {columns} FROM stored_events WHERE request_id = '{request_id}' ORDER BY seq"
    wait_until(lambda: ingest_sources(api.sample.workspace) and query_event_log(api.sample.workspace, query), 30)
    return query_event_log(api.sample.workspace, query)


def test_session_hides_a_users_events_from_other_callers(api):
    api.send([Event(user_id="alice", session_id="1", place_id="p3-1", event="like")])
    assert get_excluded_ids(api, user_id="bob", session_id="1") == set()
    assert get_excluded_ids(api, session_id="1") == set()
    assert get_excluded_ids(api, user_id="alice", session_id="1") == {"p3-1"}


@pytest.mark.parametrize("login_route", ["events", "recommendations"])
def test_session_gives_anonymous_events_to_the_first_user_only(api, login_route):
    session_id = f"session-{login_route}"
    owner = {"user_id": f"owner-{login_route}", "session_id": session_id}
    api.send([Event(session_id=session_id, place_id="p3-2")])
    assert get_excluded_ids(api, session_id=session_id) == {"p3-2"}
    if login_route == "events":
        api.send([Event(**owner, place_id="unlisted")])
    else:
        api.recommendations(**owner)
    assert get_excluded_ids(api, user_id="bob", session_id=session_id) == set()
    assert get_excluded_ids(api, session_id=session_id) == set()
    assert get_excluded_ids(api, **owner) == {"p3-2"}

    api.send([Event(session_id=session_id, place_id="p3-3")])
    assert get_excluded_ids(api, session_id=session_id) == {"p3-3"}
    assert get_excluded_ids(api, user_id="bob", session_id=session_id) == set()


def test_session_ignores_journal_rows_that_mix_users(api):
    api.send([Event(user_id="carol", place_id="p4-1")])
    with closing(sqlite3.connect(api.sample.workspace.paths.data / "journal.db")) as db, db:
        db.execute("CREATE TEMP TABLE copied AS SELECT * FROM recent WHERE asker = 'user carol'")
        assert db.execute("UPDATE copied SET asker = 'session mixed'").rowcount == 1
        db.execute("INSERT INTO recent SELECT * FROM copied")
    assert get_excluded_ids(api, user_id="bob", session_id="mixed") == set()
    assert get_excluded_ids(api, session_id="mixed") == set()


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via", "CF-Connecting-IP"]
)
def test_forwarded_request_needs_a_key_on_loopback(api, header):
    routes = [("GET", "/v1/users/u1-1/recommendations"), ("POST", "/v1/events"), ("GET", "/metrics"), ("GET", "/")]
    forwarded = {header: "127.0.0.1"}
    authorized = forwarded | {"Authorization": f"Bearer {api.admin_key}"}
    with httpx.Client(base_url=api.url, timeout=60) as http:
        for method, path in routes:
            responses = [
                http.request(method, path, headers=headers, json={"events": []})
                for headers in ({}, forwarded, authorized)
            ]
            assert [response.status_code for response in responses] == [200, 401, 200], path
        assert http.get("/health/live", headers=forwarded).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/users/%23N%2FA/recommendations", None),
        ("/v1/users/%20/recommendations", None),
        ("/v1/users/1.2E+18/similar", None),
        ("/v1/places/%23REF!/similar", None),
        ("/v1/users/u1-1/recommendations?deny=%23N/A", None),
        ("/v1/recommendations", {"user_id": " #N/A"}),
        ("/v1/recommendations", {"session_id": "1.2E+18"}),
        ("/v1/recommendations", {"history": ["#N/A"]}),
        ("/v1/rank", {"user_id": "#NAME?", "place_ids": ["p1-1"]}),
        ("/v1/rank", {"place_ids": ["#N/A"]}),
        ("/v1/features", {"entities": {"user_id": ["#N/A"]}}),
    ],
)
def test_route_rejects_an_id_that_ingest_would_quarantine(api, path, body):
    headers = {"Authorization": f"Bearer {api.admin_key}"}
    response = httpx.request("POST" if body else "GET", api.url + path, json=body, headers=headers)
    assert response.status_code == 422


def test_route_trims_ids(api):
    response = httpx.get(f"{api.url}/v1/users/%20u1-1/recommendations?k=1").json()
    assert read_impressions(api, response["request_id"], "user_id") == [("u1-1",)]
    assert api.similar_users("u1-1 ").users == api.similar_users("u1-1").users != []
    assert api.similar_places(" p1-1").places == api.similar_places("p1-1").places


def test_route_treats_null_markers_as_ingest_does(api):
    api.send([Event(user_id="NULL", session_id="guest", place_id="p5-2")])
    response = api.recommendations("NULL", session_id="guest", k=1)
    assert read_impressions(api, response.request_id, "user_id, session_id") == [(None, "guest")]

    unlogged_responses = [api.recommendations("NULL"), api.recommendations(session_id="None")]
    read_impressions(api, api.recommendations("u1-1").request_id, "user_id")  # the journal keeps their order
    for response in unlogged_responses:
        assert (
            query_event_log(api.sample.workspace, f"FROM stored_events WHERE request_id = '{response.request_id}'")
            == []
        )
    assert query_event_log(api.sample.workspace, "SELECT reason FROM stored_quarantine") == []


def test_commands_validate_and_trim_ids(api):
    for command in ("recommend", "similar-users", "similar-places"):
        assert "spreadsheet" in run_cli(api.sample.root, command, "#N/A", exit_code=2).stderr
    assert json.loads(run_cli(api.sample.root, "recommend", " u1-1", "--json").stdout)["source"] == "model"


def test_impression_positions_continue_across_pages(api):
    first_page = api.recommendations("u1-7", 3)
    hashes = array("I", [zlib.crc32(place.place_id.encode()) for place in first_page.places])
    assert first_page.next == base64.urlsafe_b64encode(hashes).decode()  # callers may hold cursors across an upgrade
    second_page = api.recommendations("u1-7", 2, cursor=first_page.next)
    assert read_impressions(api, second_page.request_id, "position") == [(4,), (5,)]


@pytest.mark.parametrize("event_type", [Event, dict])
def test_send_counts_a_retry_once_and_an_equal_event_twice(api, event_type):
    user_id = f"retry-{event_type.__name__}"
    event, equal_event = (event_type(user_id=user_id, place_id="p1-1", event="conversion") for _ in range(2))
    for sent_event in (event, event, equal_event):
        assert api.send([sent_event]).accepted == 1
    ingest_sources(api.sample.workspace)
    api.send([event])
    ingest_sources(api.sample.workspace)
    assert query_event_log(api.sample.workspace, f"SELECT count(*) FROM stored_events WHERE user_id = '{user_id}'") == [
        (2,)
    ]


def test_send_counts_a_rebuilt_event_with_a_timestamp_once(api):
    for _ in range(2):
        api.send([Event(user_id="rebuilt", place_id="p1-1", timestamp=f"{RUN_DAY}T10:00:00")])
    ingest_sources(api.sample.workspace)
    assert query_event_log(api.sample.workspace, "SELECT count(*) FROM stored_events WHERE user_id = 'rebuilt'") == [
        (1,)
    ]


def test_send_names_the_invalid_key_of_a_dict(api):
    with pytest.raises(DujourError, match=r"events\.1\.venue: unknown key"):
        api.send([{"user_id": "u", "place_id": "p"}, {"user_id": "u", "venue": "p"}])


def test_similar_places_returns_same_error_for_hidden_and_unknown_places(api):
    responses = [httpx.get(f"{api.url}/v1/places/{place_id}/similar") for place_id in ("p0-home", "p2-1", "nowhere")]
    [(status, message)] = {(response.status_code, response.json()["error"]) for response in responses}
    assert status == 404
    assert "private" in message
    assert "barred" in message
    assert "next run" not in message


def test_explorer_hides_private_and_blocked_likes(api):
    api.send([Event(user_id="explored", place_id=place_id) for place_id in ("p0-home", "p2-1", "p1-1")])
    page = httpx.get(f"{api.url}/dashboard/explorer?user=explored", auth=("", api.admin_key), timeout=60).text
    assert "p1-1" in page
    assert "p0-home" not in page
    assert "p2-1" not in page


def test_fallback_response_has_a_reason_code(api):
    response = httpx.get(f"{api.url}/v1/users/stranger/recommendations").json()
    assert response["reason"] == "the model knows no place that this user likes"
    assert response["reason_code"] == "no_known_likes"


def test_export_vectors_applies_the_exclusions_of_the_api(sample_workspace):
    sample_workspace.update_settings("serving", barred_categories=["kind 2"])
    (sample_workspace.root / "users.csv").write_text("user_id,discoverable\nu0-6,false\nu0-12,false\n")
    places = sample_workspace.generate_places()
    places.loc[places.place_id == "p1-1", "closed_at"] = str(RUN_DAY)
    places.to_csv(sample_workspace.root / "places.csv", index=False)
    ingest_sources(sample_workspace.workspace)
    run_cli(sample_workspace.root, "export", "vectors", sample_workspace.root / "vectors.parquet")
    exported_ids = set(pd.read_parquet(sample_workspace.root / "vectors.parquet").id)
    assert exported_ids & {"p0-home", "p2-1", "p0-0", "p1-1", "u0-6", "u0-12"} == set()
    assert exported_ids >= {"p1-2", "u0-18"}
