"""Builds a workspace with the released code from git history, then serves it, runs it and rolls it back with this code.

This file uses only the command line, HTTP and files, so that it holds through any reorganization of the packages.
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.long

RELEASED_COMMIT = "a20ba71"
FIRST_RUN_DAY = date(2026, 3, 20)
NEXT_RUN_DAY = date(2026, 3, 21)
TIMEOUT_SECONDS = 900

# With fewer than 50 users the offline gate passes every release, so no assertion depends on the quality of a model.
USER_IDS = [f"user-{index}" for index in range(30)]
PLACE_IDS = [f"place-{index}" for index in range(120)]
FORGOTTEN_USER_ID = "forgotten-user"
LIST_LENGTH = 5

SETTINGS = """
format = 1
[logs]
events = "logs"
places = "places.csv"
[training]
recipes = ["clicks", "als"]
similar = "als"
[experiment]
ramp = []
"""
RECIPES = {"clicks": 'sources = ["als"]\nsteps = 100\ntext = false\n', "als": "width = 8\n"}


class Installation:
    """Runs one version of dujour on a workspace. Without `source_directory`, that is the code under test."""

    def __init__(self, workspace, source_directory=None):
        self.workspace = workspace
        self.environment = dict(os.environ)
        if source_directory:
            import_paths = [source_directory, source_directory / "trainers", source_directory / "serving"]
            self.environment["PYTHONPATH"] = os.pathsep.join(map(str, import_paths))

    def build_command(self, *arguments):
        return [sys.executable, "-P", "-m", "dujour", "-C", str(self.workspace), *map(str, arguments)]

    def run_command(self, *arguments):
        """Return the JSON output of a command, which must succeed."""
        command = self.build_command(*arguments, "--json")
        process = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    @contextmanager
    def run_server(self, api_key):
        """Yield an HTTP client of `dujour serve`. SIGTERM ends the server, so that it flushes its impressions."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        headers = {"Authorization": f"Bearer {api_key}"}
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False)
        with client, subprocess.Popen(self.build_command("serve", "--port", port), env=self.environment) as server:
            try:
                wait_until(lambda: server.poll() is not None or get_loaded_releases(client))
                assert server.poll() is None
                yield client
            finally:
                server.terminate()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def get_loaded_releases(client):
    """Return the release of each role, or an empty dict while the server is not ready."""
    with suppress(httpx.HTTPError):
        return client.get("/health/ready").raise_for_status().json()
    return {}


def post_json(client, path, **body):
    response = client.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def request_lists(client):
    """Return each user's recommendation response."""
    return {user_id: post_json(client, "/v1/recommendations", user_id=user_id, k=LIST_LENGTH) for user_id in USER_IDS}


def summarize_lists(responses):
    """Return what must be equal between two servers: all but the request ids and the scores."""
    return {
        user_id: [response["arm"], response["release"], response["source"]]
        + [place["place_id"] for place in response["places"]]
        for user_id, response in responses.items()
    }


def request_champion_release(client):
    """Return the release that answers an anonymous request, which always gets the champion."""
    response = post_json(client, "/v1/recommendations", history=PLACE_IDS[:3])
    assert response["source"] == "model"
    return response["release"]


def request_similar_users(client, user_id):
    response = client.get(f"/v1/users/{user_id}/similar", params={"k": 100}).raise_for_status()
    return [user["user_id"] for user in response.json()["users"]]


def post_clicks(client, responses, position):
    events = [
        {
            "user_id": user_id,
            "place_id": response["places"][position]["place_id"],
            "event": "click",
            "request_id": response["request_id"],
        }
        for user_id, response in responses.items()
    ]
    post_json(client, "/v1/events", events=events)


def set_clock(workspace, day, hour):
    (workspace / "simulated-time").write_text(f"{day}T{hour:02}:00:00+00:00")


def write_log(workspace, day):
    """Write one visit for each user. No user visits a place twice."""
    rows = ["user_id,place_id,timestamp"]
    for user_id in [*USER_IDS, FORGOTTEN_USER_ID]:
        place_id = random.Random(user_id).sample(PLACE_IDS[:60], 31)[day.day - 1]
        rows.append(f"{user_id},{place_id},{day} 09:00:00")
    (workspace / "logs" / f"{day}.csv").write_text("\n".join(rows) + "\n")


def write_inputs(workspace):
    (workspace / "logs").mkdir(parents=True)
    (workspace / "recipes").mkdir()
    (workspace / "dujour.toml").write_text(SETTINGS)
    for name, text in RECIPES.items():
        (workspace / "recipes" / f"{name}.toml").write_text(text)
    place_rows = [f"{place_id},category-{index % 4}\n" for index, place_id in enumerate(PLACE_IDS)]
    (workspace / "places.csv").write_text("place_id,category\n" + "".join(place_rows))
    for days_ago in range(10):
        write_log(workspace, FIRST_RUN_DAY - timedelta(days=days_ago))
    with (workspace / "logs" / f"{FIRST_RUN_DAY}.csv").open("a") as log_file:
        log_file.write("user-0,place-0,not a time\n")


def extract_released_source(source_directory):
    git_command = ["git", "-C", Path(__file__).parent, "rev-parse", "--show-toplevel"]
    repository_root = subprocess.check_output(git_command, text=True).strip()
    archive = subprocess.run(["git", "-C", repository_root, "archive", RELEASED_COMMIT], capture_output=True)
    assert archive.returncode == 0, f"Commit {RELEASED_COMMIT} is not in this clone. Run `git fetch --unshallow`."
    source_directory.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source_directory], input=archive.stdout, check=True)


def build_released_workspace(directory):
    """Build `directory/workspace` with the released code, and return what that code answered."""
    workspace = directory / "workspace"
    extract_released_source(directory / "source")
    released = Installation(workspace, directory / "source")
    write_inputs(workspace)
    set_clock(workspace, NEXT_RUN_DAY, hour=2)
    released.run_command("run")
    released.run_command("promote", "clicks")
    released.run_command("experiment", "start", "als")
    released.run_command("experiment", "stop")
    released.run_command("experiment", "start", "popular")
    released.run_command("forget", FORGOTTEN_USER_ID)
    api_key = released.run_command("keys", "add", "operator", "--scope", "admin")["key"]
    released.run_command("keys", "add", "application", "--scope", "serve")
    set_clock(workspace, NEXT_RUN_DAY, hour=12)
    with released.run_server(api_key) as client:
        first_responses = request_lists(client)
        post_clicks(client, first_responses, position=0)
        post_json(client, "/v1/events", events=[{"user_id": "user-0", "place_id": "place-100", "event": "like"}])
        released.run_command("ingest")
        post_clicks(client, first_responses, position=1)
        post_json(client, "/v1/events", events=[{"user_id": "user-0", "place_id": "place-101", "event": "like"}])
        return {
            "api_key": api_key,
            "lists": summarize_lists(request_lists(client)),
            "similar_users": request_similar_users(client, "user-1"),
            "status": released.run_command("status"),
            "experiment": released.run_command("experiment", "show")["experiment"],
            "quarantine": released.run_command("quarantine"),
        }


def assert_user_is_forgotten(client):
    assert request_similar_users(client, FORGOTTEN_USER_ID) == []
    similar_user_ids = request_similar_users(client, "user-1")
    assert similar_user_ids
    assert FORGOTTEN_USER_ID not in similar_user_ids


def assert_state_is_unchanged(current, expected):
    status = current.run_command("status")
    for field in ("day", "champion", "challengers", "similar", "barred"):
        assert status[field] == expected["status"][field]
    assert status["champion"]["recipe"] == "clicks"
    assert [key.split("-")[0] for key in status["barred"]] == ["als"]


def assert_server_is_unchanged(client, expected):
    assert summarize_lists(request_lists(client)) == expected["lists"]
    assert {(arm, source) for arm, _, source, *_ in expected["lists"].values()} == {
        ("champion", "model"),
        ("challenger", "model"),
    }
    assert request_similar_users(client, "user-1") == expected["similar_users"]
    assert_user_is_forgotten(client)
    assert client.get("/v1/users/user-0/recommendations", headers={"Authorization": ""}).status_code == 401


def assert_experiment_continues(current, expected):
    """Each user got three lists and clicked twice: once before the released code's last ingest, and once after."""
    experiment = current.run_command("experiment", "show")["experiment"]
    assert (experiment["id"], experiment["outcome"]) == (expected["experiment"]["id"], None)
    assert expected["experiment"]["policy"].items() <= experiment["policy"].items()
    [look] = experiment["looks"]
    for arm, user_count in Counter(arm for arm, *_ in expected["lists"].values()).items():
        counts = (look[arm]["users"], look[arm]["shown"], look[arm]["responses"])
        assert counts == (user_count, 3 * LIST_LENGTH * user_count, 2 * user_count)


def assert_each_event_counts_once(client):
    """Each user has 11 daily visits and two clicks, and user-0 has posted two likes as well."""
    entities = {"user_id": ["user-0", "user-1", FORGOTTEN_USER_ID]}
    names = ["users:event_count", "users:liked"]
    features = post_json(client, "/v1/features", features=names, entities=entities)["features"]
    assert [event_count or 0 for event_count in features["users:event_count"]] == [15, 13, 0]
    assert {"place-100", "place-101"} <= set(features["users:liked"][0])


def assert_quarantine_is_unchanged(current, expected):
    [expected_row] = expected["quarantine"]
    [row] = current.run_command("quarantine")
    for field in ("file", "row", "text"):
        assert row[field] == expected_row[field]


def test_released_workspace_serves_runs_next_day_and_rolls_back(tmp_path):
    expected = build_released_workspace(tmp_path)
    workspace = tmp_path / "workspace"
    current = Installation(workspace)
    released_champion = expected["status"]["champion"]

    assert_state_is_unchanged(current, expected)
    with current.run_server(expected["api_key"]) as client:
        assert_server_is_unchanged(client, expected)
        assert request_champion_release(client) == released_champion["release"]

    # The new log file names the forgotten user again.
    write_log(workspace, NEXT_RUN_DAY)
    set_clock(workspace, NEXT_RUN_DAY + timedelta(days=1), hour=2)
    status = current.run_command("run")
    assert (status["champion"]["recipe"], status["champion"]["day"]) == ("clicks", str(NEXT_RUN_DAY))
    assert [(arm["recipe"], arm["day"]) for arm in status["challengers"]] == [("popular", str(NEXT_RUN_DAY))]
    assert status["barred"] == expected["status"]["barred"]
    assert_experiment_continues(current, expected)
    assert_quarantine_is_unchanged(current, expected)
    assert current.run_command("ingest", workspace / "logs")["accepted"] == 0

    with current.run_server(expected["api_key"]) as client:
        assert request_champion_release(client) == status["champion"]["release"]
        assert_each_event_counts_once(client)
        assert_user_is_forgotten(client)

        assert current.run_command("rollback")["champion"] == released_champion
        wait_until(lambda: get_loaded_releases(client).get("champion") == released_champion["release"])
        assert request_champion_release(client) == released_champion["release"]
        assert_user_is_forgotten(client)

    # Starting a test lifts a bar only if the stored bar identifies the recipe as this code loads it.
    assert current.run_command("experiment", "start", "als")["barred"] == {}
