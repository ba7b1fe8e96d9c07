"""Tests of stalled clients, oversized requests and metrics, on a server with one worker and few file descriptors."""

import json
import resource
import socket
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support.helpers import run_api_server, wait_until
from tests.support.metrics import assert_alert_series_exist

pytestmark = pytest.mark.slow

FILE_DESCRIPTOR_LIMIT = 256
TIMEOUT_SECONDS = 40
PARTIAL_HEADERS = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n"
PARTIAL_BODY = (
    b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 999\r\n\r\n{"
)


def limit_file_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_DESCRIPTOR_LIMIT, FILE_DESCRIPTOR_LIMIT))


@pytest.fixture(scope="module")
def api(trained_sample, tmp_path_factory):
    sample = trained_sample.copy(tmp_path_factory.mktemp("limits"))
    with run_api_server(sample.root, preexec_fn=limit_file_descriptors) as client:
        yield client


def open_connection(api, request_bytes):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), TIMEOUT_SECONDS)
    with suppress(ConnectionError):
        connection.sendall(request_bytes)
    return connection


def read_until_closed(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def test_metrics_have_every_alert_series_with_one_worker(api):
    api.recommendations("stranger")
    assert_alert_series_exist(httpx.get(f"{api.url}/metrics").text)


def build_unknown_keys(key_count):
    return {f"k{index}": 0 for index in range(key_count)}


@pytest.mark.parametrize(
    ("path", "build_body", "expected_status", "expected_text"),
    [
        ("/v1/recommendations", lambda: build_unknown_keys(600_000), 413, "250,000 JSON values"),
        ("/v1/recommendations", lambda: build_unknown_keys(200_000), 422, "200,000 keys"),
        ("/v1/events", lambda: {"events": [build_unknown_keys(200_000)]}, 422, "200,000 keys"),
    ],
)
def test_body_with_many_keys_is_rejected_as_a_whole(api, path, build_body, expected_status, expected_text):
    content = json.dumps(build_body(), separators=(",", ":"))
    headers = {"Content-Type": "application/json"}
    response = httpx.post(api.url + path, content=content, headers=headers, timeout=120)
    assert response.status_code == expected_status
    assert expected_text in response.json()["error"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/events", {"events": [{"unknown": 0}] * 1000}),
        ("/v1/recommendations", {"history": [None] * 1000}),
        ("/v1/rank", {"place_ids": ["p"], "bids": {str(index): -1 for index in range(1000)}}),
    ],
)
def test_validation_stops_at_the_first_invalid_item(api, path, body):
    response = httpx.post(api.url + path, json=body)
    assert response.status_code == 422
    assert ";" not in response.json()["error"]


def test_query_with_many_names_is_rejected_as_a_whole(api):
    response = httpx.get(f"{api.url}/v1/places/p1-1/similar", params=build_unknown_keys(1000))
    assert "over 250 parameter names" in response.json()["error"]
    assert httpx.get(f"{api.url}/v1/places/p1-1/similar", params={"deny": ["p1-2"] * 1000}).status_code == 200


def test_largest_valid_body_is_accepted(api):
    ids = dict.fromkeys(("user_id", "place_id", "session_id", "request_id", "event_id", "target_user_id"), "a,b")
    event = ids | {"timestamp": "2026-03-20T10:00", "event": "click", "rating": 4, "dwell_seconds": 1, "position": 1}
    response = httpx.post(f"{api.url}/v1/events", json={"events": [event] * 10_000}, timeout=120)
    assert response.json() == {"accepted": 10_000}


def test_server_responds_with_more_stalled_connections_than_file_descriptors(api):
    with ExitStack() as stack:
        for index in range(FILE_DESCRIPTOR_LIMIT + 50):
            stack.enter_context(open_connection(api, PARTIAL_BODY if index % 2 else PARTIAL_HEADERS))
        response = httpx.get(f"{api.url}/v1/users/u1-1/recommendations", timeout=TIMEOUT_SECONDS)
    assert response.json()["source"] == "model"


def test_server_closes_stalled_connections(api):
    with ExitStack() as stack:
        stalled_connections = [
            stack.enter_context(open_connection(api, request_bytes))
            for request_bytes in (b"", PARTIAL_HEADERS, PARTIAL_BODY)
        ]
        reused_connection = stack.enter_context(open_connection(api, PARTIAL_HEADERS + b"\r\n"))
        assert reused_connection.recv(12) == b"HTTP/1.1 200"
        reused_connection.sendall(b"\r\n")  # cancels uvicorn's keep-alive timeout without starting a request
        for connection in stalled_connections:
            assert read_until_closed(connection).startswith(b"HTTP/1.1 408")
        assert read_until_closed(reused_connection).endswith(b'{"status":"ok"}')


def test_server_closes_a_connection_that_trickles_bytes(api):
    with open_connection(api, PARTIAL_BODY) as connection, pytest.raises(ConnectionError):
        for _ in range(2 * TIMEOUT_SECONDS):
            connection.sendall(b" ")
            time.sleep(0.5)


def test_sigterm_stops_the_server_despite_a_stalled_request(tmp_path):
    (tmp_path / "dujour.toml").write_text("")
    log_path = tmp_path / "server.log"
    with log_path.open("w") as log_file, run_api_server(tmp_path, stderr=log_file) as api:
        with open_connection(api, PARTIAL_BODY) as connection:
            httpx.get(f"{api.url}/health/live")  # the server has then read the stalled request's headers
            api.process.terminate()
            assert read_until_closed(connection).startswith(b"HTTP/1.1 503")
        process = psutil.Process(api.process.pid)
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE, TIMEOUT_SECONDS)
    assert "Traceback" not in log_path.read_text()
