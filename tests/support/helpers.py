"""Sample data with planted preferences, and helpers that drive dujour through its user-facing interfaces."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import tomlkit

from dujour.client import Client
from dujour.core.process import LOOPBACK, build_module_command
from dujour.core.settings import LogSettings, Settings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.local.process_supervisor import find_free_port, is_healthy
from dujour.registry.releases import ReleaseRegistry
from tests.support.forked_processes import start_module

RUN_DAY = date(2026, 3, 20)
GROUP_COUNT = 6
PLACES_PER_GROUP = 30
USER_COUNT = 420

SECONDS_PER_DAY = 86_400
HISTORY_DAY_COUNT = 14
CLI_TIMEOUT_SECONDS = 600


def get_day(offset_days):
    """Return the date that is `offset_days` after RUN_DAY."""
    return RUN_DAY + timedelta(days=offset_days)


def build_cli_command(root, *arguments):
    return build_module_command("dujour", "-C", root, *arguments)


def run_cli(root, *arguments, exit_code=0):
    """Run `dujour -C root ARGUMENTS` in a fork, assert `exit_code` and no traceback, and return a CompletedProcess."""
    with tempfile.TemporaryDirectory() as directory_name:
        output_paths = [Path(directory_name, name) for name in ("stdout", "stderr")]
        process = start_module("dujour", ["-C", root, *arguments], output_paths=output_paths)
        process.join(CLI_TIMEOUT_SECONDS)
        process.kill()
        result = subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, output_paths))
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_cli_json(root, *arguments):
    return json.loads(run_cli(root, *arguments, "--json").stdout)


def wait_until(condition, timeout=90):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def run_webhook_receiver():
    """Yield an HTTP server on loopback, with its `url`, its accepted `messages` and its response `status`.

    It calls its attribute `on_request` before each response.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.on_request()
            if server.status == 200:
                server.messages.append(message)
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as pool:
        server.url = f"http://127.0.0.1:{server.server_port}/secret"
        server.messages = []
        server.status = 200
        server.on_request = lambda: None
        pool.submit(server.serve_forever, 0.05)
        try:
            yield server
        finally:
            server.shutdown()


def republish_release(workspace, recipe_name, change=lambda staging_path: None):
    """Publish a copy of the first release of `recipe_name`, after calling `change` on its staging directory."""
    registry = ReleaseRegistry(workspace)
    first_manifest = next(manifest for manifest in registry.list_manifests() if manifest.recipe.name == recipe_name)

    def finalize_copy(staging_path):
        (staging_path / "manifest.json").unlink()
        return change(staging_path)

    return registry.publish_release(registry.get_path(first_manifest.number), first_manifest, finalize_copy)


@contextmanager
def _run_serve_command(root, port, arguments, popen_options):
    command = build_cli_command(root, "serve", "--port", port, *arguments)
    with subprocess.Popen(command, start_new_session=True, **popen_options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _run_forked_server(root, port):
    process = start_module("dujour_serving", [Path(root).resolve(), LOOPBACK, port, 1])
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def run_api_server(root, *arguments, key=None, **popen_options):
    """Run the API, and yield a client that has the server's `url` and `process`.

    With `arguments` or `popen_options`, `dujour serve` runs in a new interpreter. Otherwise one worker is forked from
    the fork server. On exit, the server and all its workers are killed with SIGKILL.
    """
    port = find_free_port(0, 0, "")
    url = f"http://{LOOPBACK}:{port}"
    if arguments or popen_options:
        server = _run_serve_command(root, port, arguments, popen_options)
    else:
        server = _run_forked_server(root, port)
    with server as process, Client(url, key=key) as client:
        wait_until(lambda: is_healthy(f"{url}/health/live"))
        client.url = url
        client.process = process
        yield client


@contextmanager
def run_stack_command(root, *arguments):
    """Run a long-lived command, and yield the connection details that it prints.

    Asserts that its processes listen on loopback only, and that one SIGINT terminates all of them.
    """
    with subprocess.Popen(build_cli_command(root, *arguments, "--json"), stdout=subprocess.PIPE) as process:
        try:
            connection_info = json.loads(process.stdout.readline())
            children = psutil.Process(process.pid).children(recursive=True)
            child_pids = {child.pid for child in children}
            connections = [connection for connection in psutil.net_connections() if connection.pid in child_pids]
            assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
            yield connection_info
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []


def corrupt_release(release_directory, transform):
    """Apply `transform` to a release's place vectors, and update the checksum so that verification passes."""
    path = release_directory / "place_vectors.npy"
    manifest = json.loads((release_directory / "manifest.json").read_text())
    np.save(path, transform(np.load(path)))
    manifest["checksums"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (release_directory / "manifest.json").write_text(json.dumps(manifest))


def write_word_vectors(path, words, embedding_dim=16):
    """Write a random vector for each of `words` to `path` in GloVe format, and return `path` as a string."""
    rng = np.random.default_rng(0)
    path.write_text("".join(f"{word} {' '.join(map(str, rng.standard_normal(embedding_dim)))}\n" for word in words))
    return str(path)


def create_workspace(root, **log_settings):
    """Return a workspace whose event source is the initially empty directory `root/logs`."""
    (root / "logs").mkdir(parents=True, exist_ok=True)
    return Workspace(root, Settings(logs=LogSettings(events="logs", **log_settings)))


def query_event_log(workspace, query):
    """Run the SQL `query` on all days of the event log, and return the rows."""
    log = EventLog.open(workspace)
    with open_duckdb() as db:
        log.register_in_duckdb(db, log.days)
        return db.sql(query).fetchall()


def get_group_index(identifier):
    """Return the group of a user or place id. For example, user `u2-17` likes the places `p2-...` of group 2."""
    return int(identifier[1])


class SampleWorkspace:
    """A workspace with six user groups, each of which visits one category. Regions are independent of preference."""

    def __init__(self, root):
        self.root = root

    @property
    def workspace(self):
        return Workspace.open(self.root)

    @staticmethod
    def generate_visits(day, event_count=250):
        rng = np.random.default_rng(day.toordinal())
        users = rng.integers(USER_COUNT, size=event_count)
        user_ids = [f"u{user % GROUP_COUNT}-{user}" for user in users]
        place_ids = [f"p{user % GROUP_COUNT}-{rng.integers(PLACES_PER_GROUP)}" for user in users]
        seconds = np.sort(rng.integers(SECONDS_PER_DAY, size=event_count))
        timestamps = pd.Timestamp(day) + pd.to_timedelta(seconds, "s")
        return pd.DataFrame({"user_id": user_ids, "place_id": place_ids, "timestamp": timestamps})

    @staticmethod
    def generate_places():
        """Return the places table, in which `p0-0` is closed and `p0-new` has no visits."""
        ids = [f"p{group}-{number}" for group in range(GROUP_COUNT) for number in range(PLACES_PER_GROUP)] + ["p0-new"]
        return pd.DataFrame(
            {
                "place_id": ids,
                "name": [f"Place {place}" for place in ids],
                "category": [f"food|kind {get_group_index(place)}" for place in ids],
                "region": [("north", "south")[row % 2] for row in range(len(ids))],
                "closed_at": [str(get_day(-2)) if place == "p0-0" else "" for place in ids],
            }
        )

    def write_log(self, day, event_count=250):
        self.generate_visits(day, event_count).to_csv(self.root / "logs" / f"{day}.csv", index=False)

    def initialize_workspace(self):
        """Write the event, place and user files, and run `dujour init` on them."""
        (self.root / "logs").mkdir(parents=True)
        for days_ago in range(HISTORY_DAY_COUNT):
            self.write_log(get_day(-days_ago))
        (self.root / "logs" / "home.csv").write_text(f"user_id,place_id,timestamp\nu0-0,p0-home,{get_day(-3)}\n")
        self.generate_places().to_csv(self.root / "places.csv", index=False)
        (self.root / "users.csv").write_text("user_id,region,discoverable\nu0-6,,false\nnewcomer,south,\n")
        source_options = (
            "--events",
            self.root / "logs",
            "--places",
            self.root / "places.csv",
            "--users",
            self.root / "users.csv",
        )
        run_cli(self.root, "init", ".", *source_options)

    def copy(self, parent):
        return SampleWorkspace(shutil.copytree(self.root, parent / "sample"))

    def write_recipe(self, name, **values):
        (self.root / "recipes").mkdir(exist_ok=True)
        (self.root / "recipes" / f"{name}.toml").write_text(tomlkit.dumps(values))

    def update_settings(self, section, **values):
        path = self.root / "dujour.toml"
        document = tomlkit.parse(path.read_text())
        document[section].update(values)
        path.write_text(tomlkit.dumps(document))


def build_trained_sample(root):
    """Return a workspace after one run of the default recipes."""
    sample = SampleWorkspace(root)
    sample.initialize_workspace()
    run_cli(root, "run", "--day", RUN_DAY, "--budget", 8)
    return sample
