"""Tests of a server with API keys, blocked categories and two workers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from dujour.client import Client
from dujour.client.http_client import ApiError
from dujour.core.answers import Event
from dujour.deployment.api_keys import add_key, remove_key
from dujour.pipeline.steps.ingest import ingest_sources
from dujour_serving.auth import AccessControl
from tests.support.helpers import (
    create_workspace,
    get_group_index,
    query_event_log,
    run_api_server,
    run_cli,
    run_cli_json,
    wait_until,
)
from tests.support.metrics import assert_alert_series_exist

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def api(trained_sample, tmp_path_factory):
    sample = trained_sample.copy(tmp_path_factory.mktemp("access"))
    sample.update_settings("serving", barred_categories=["Kind 2"])
    keys = {
        scope: run_cli_json(sample.root, "keys", "add", scope, "--scope", scope)["key"]
        for scope in ("serve", "ingest", "admin")
    }
    with (
        (sample.root / "log").open("w") as log_file,
        run_api_server(sample.root, "--workers", 2, key=keys["admin"], stderr=log_file) as client,
    ):
        client.sample = sample
        client.keys = keys
        yield client


def get_status_code(api, key, method, path, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, api.url + path, headers=headers, json=body or None).status_code


@pytest.mark.parametrize(
    ("method", "path", "body", "scope"),
    [
        ("GET", "/v1/users/u1-1/recommendations", {}, "serve"),
        ("GET", "/metrics", {}, "serve"),
        ("POST", "/v1/events", {"events": []}, "ingest"),
        ("POST", "/v1/features", {"entities": {}}, "admin"),
        ("GET", "/v1/users/u1-1/similar?explain=true", {}, "admin"),
        ("GET", "/v1/status", {}, "admin"),
    ],
)
def test_route_requires_its_scope(api, method, path, body, scope):
    status_codes = {
        name: get_status_code(api, key, method, path, **body)
        for name, key in (api.keys | {"none": None, "wrong": "x"}).items()
    }
    assert status_codes == {"serve": 403, "ingest": 403, scope: 200, "admin": 200, "none": 401, "wrong": 401}


def test_explain_and_only_visited_require_history_scope(api):
    requests = [
        ("GET", "/v1/users/u1-1/recommendations?explain=true", {}),
        ("POST", "/v1/recommendations", {"user_id": "u1-1", "explain": True}),
        ("POST", "/v1/recommendations", {"session_id": "s", "explain": True}),
        ("GET", "/v1/users/u1-1/recommendations?only_visited=true", {}),
        ("POST", "/v1/recommendations", {"session_id": "s", "only_visited": True}),
        ("POST", "/v1/rank", {"place_ids": ["p1-1"], "user_id": "u1-1", "only_visited": True}),
        ("POST", "/v1/rank", {"place_ids": ["p1-1"], "user_id": "u1-1", "explain": True}),
    ]
    for method, path, body in requests:
        assert get_status_code(api, api.keys["serve"], method, path, **body) == 403
    assert get_status_code(api, api.keys["serve"], "POST", "/v1/recommendations", history=["p1-1"], explain=True) == 200

    history_key = run_cli_json(api.sample.root, "keys", "add", "history", "--scope", "history")["key"]
    requests.append(("GET", "/v1/users/u1-1/recommendations", {}))
    for method, path, body in requests:
        wait_until(
            lambda request=(method, path), body=body: get_status_code(api, history_key, *request, **body) == 200, 10
        )
    wait_until(lambda: get_status_code(api, history_key, "POST", "/v1/events", events=[]) == 403, 10)
    wait_until(lambda: get_status_code(api, history_key, "GET", "/v1/users/u1-1/similar?explain=true") == 403, 10)


def test_metrics_have_every_alert_series_with_two_workers(api):
    api.recommendations("stranger")
    response = httpx.get(f"{api.url}/metrics", headers={"Authorization": f"Bearer {api.keys['serve']}"})
    assert_alert_series_exist(response.text)


def test_api_key_is_stored_hashed_and_rejected_after_removal(api):
    key = add_key(api.sample.workspace, "brief", "serve")
    assert (
        key
        not in (api.sample.workspace.paths.data / "keys.json").read_text()
        + run_cli(api.sample.root, "keys", "list").stdout
    )
    wait_until(lambda: get_status_code(api, key, "GET", "/metrics") == 200, 10)
    run_cli(api.sample.root, "keys", "remove", "brief")
    wait_until(lambda: get_status_code(api, key, "GET", "/metrics") == 401, 10)


def test_non_loopback_address_requires_api_keys(tmp_path):
    (tmp_path / "dujour.toml").write_text("")
    assert "dujour keys add" in run_cli(tmp_path, "serve", "--host", "192.0.2.1", exit_code=2).stderr
    workspace = create_workspace(tmp_path)
    add_key(workspace, "operator", "admin")
    AccessControl(workspace, "127.0.0.1").check_key(Headers(), "serve")
    exposed = AccessControl(workspace, "192.0.2.1")
    remove_key(workspace, "operator")
    exposed.reload_keys()
    with pytest.raises(HTTPException, match="401"):
        exposed.check_key(Headers(), "serve")


def test_blocked_category_appears_in_no_response(api):
    responses = [
        api.recommendations("u2-2", 1000, include_visited=True, explain=True),
        api.recommendations("stranger", 1000),
        api.recommendations("u2-2", category=["kind 2"]),
        api.similar_places("p1-1", 1000),
        api.rank(["p2-1", "p1-1"], "u2-2"),
        api.similar_users("u2-2", explain=True),
    ]
    assert [len(response.places) for response in responses[:5]] == [150, 150, 0, 149, 1]
    assert not any("p2-" in response.model_dump_json() for response in responses)
    with pytest.raises(ApiError, match="404"):
        api.similar_places("p2-1")


def test_admin_reads_shared_likes_and_features_of_similar_users(api):
    neighbors = api.similar_users("u1-1", 20, explain=True).users
    features = api.features(
        ["users:liked", "user_vectors:release"],
        {"user_id": ["u1-1", *(neighbor.user_id for neighbor in neighbors), "?"]},
    )
    user_likes, *neighbor_likes, unknown_user_likes = features["users:liked"]
    assert [{place.place_id for place in neighbor.shared} for neighbor in neighbors] == [
        {*user_likes} & {*liked} for liked in neighbor_likes
    ]
    assert any(neighbor.shared for neighbor in neighbors)
    assert unknown_user_likes is None
    assert features["user_vectors:release"][0] == api.releases()["similar"]
    with pytest.raises(ApiError, match="users:seen"):
        api.features(["users:secret"], {"user_id": ["u1-1"]})


def test_duplicate_events_during_ingest_count_once_and_reach_both_workers(api):
    def send_event(index):
        with Client(api.url, key=api.keys["admin"]) as client:  # a new connection, for either worker
            client.send([Event(user_id=f"busy-{index % 40}", place_id="p3-3", event="like", event_id=index % 40)])
            return get_group_index(client.recommendations(f"busy-{index % 40}", 1).places[0].place_id)

    with ThreadPoolExecutor(6) as pool:
        group_indices = pool.map(send_event, range(80))
        for _ in range(3):
            ingest_sources(api.sample.workspace)
        assert set(group_indices) == {3}
    ingest_sources(api.sample.workspace)
    assert query_event_log(api.sample.workspace, "SELECT count(*) FROM stored_events WHERE event = 'like'") == [(40,)]
    metrics = httpx.get(f"{api.url}/metrics", headers={"Authorization": f"Bearer {api.keys['serve']}"}).text
    samples = {
        sample.name: sample.value for family in text_string_to_metric_families(metrics) for sample in family.samples
    }
    assert samples["dujour_events_total"] == 80
    assert samples["dujour_features_age_seconds"] > 0
    assert not any(name in metrics + (api.sample.root / "log").read_text() for name in ("busy-", "u1-1", "u2-2"))


def test_schemathesis_finds_no_server_error(api, tmp_path):
    options = [
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--seed",
        "0",
        "--phases",
        "coverage,fuzzing",
    ]
    example_options = [
        "--max-examples",
        os.environ.get("FUZZ_EXAMPLES", "15"),
        "-H",
        f"Authorization: Bearer {api.keys['admin']}",
    ]
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{api.url}/openapi.json",
        *options,
        *example_options,
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-1500:])
    assert result.returncode == 0, result.stdout[-6000:]
