"""Measure the wall-clock time of each command and each route, on a small and a large workspace."""

import logging
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path

import boto3
import httpx
import numpy as np
import pandas as pd
import tomlkit
from moto.server import ThreadedMotoServer

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.servers import run_redis_server, wait_until_ready
from benchmarks.training import LAST_DAY, write_simulated_logs
from dujour.core.experiment_results import ArmStatistics, InterimAnalysis
from dujour.core.paths import WorkspacePaths
from dujour.core.process import LOOPBACK, build_module_command
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import add_key
from dujour.deployment.experiment import AwaitingApproval
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import update_state
from dujour.local.process_supervisor import find_free_port

Timing = float | list[float]  # seconds, which are two figures for a route
Timings = Iterator[tuple[str, Timing]]

SIZES = (2000, 2000, 40_000), (69_620, 80_209, 1_400_000)
COMMANDS = (
    "--help",
    "init . --events EVENTS --places PLACES",
    "ingest",
    "run --budget 5",
    "run --budget 5 --json",
    "status",
    "releases",
    "quarantine",
    "retracted",
    "metrics",
    "accept DAY",
    "backfill DAY DAY",
    "recommend u1",
    "similar-users u1",
    "similar-places p1",
    "export recommendations out.parquet",
    "export similar-users out.parquet",
    "export vectors out.parquet",
    "promote youtube",
    "promote popular",
    "rollback",
    "experiment start bert",
    "experiment show",
    "experiment stop",
    "experiment plan --users 10000",
    "experiment analyze test.csv",
    "keys add app --scope admin",
    "keys list",
    "keys remove app",
    "evaluate EVENTS --model popular",
    "tune als --budget 20",
    "propose --budget 20",
    "ablate bert --budget 20",
    "dags",
    "doctor",
    "maintain",
    "forget u2",
)
PAGE_NAMES = ("monitoring", "experiments", "scenarios", "models", "models/1", "data", "data?rows=true")
EXPLORER_QUERIES = ("", "?user=u1", "?place=curry+house")
# The method and the path of a request -> its JSON body.
REQUESTS = {
    "GET /health/live": None,
    "GET /health/ready": None,
    "GET /v1/users/u1/recommendations": None,
    "POST /v1/recommendations": {"history": ["p1", "p2", "p3"]},
    "POST /v1/rank": {"user_id": "u1", "place_ids": [f"p{index}" for index in range(1, 101)]},
    "GET /v1/users/u1/similar": None,
    "GET /v1/places/p1/similar": None,
    "GET /v1/places/trending": None,
    "GET /v1/places?q=curry": None,
    "PUT /v1/places/new": {"name": "New Curry"},
    "PUT /v1/users/new": {"age": 30},
    "POST /v1/events": {"events": [{"user_id": "u1", "place_id": "p1"}]},
    "POST /v1/features": {"feature_service": "user_profile", "entities": {"user_id": ["u1"]}},
    "GET /v1/status": None,
    "GET /metrics": None,
    "GET /openapi.json": None,
    "GET /": None,
    **{f"GET /dashboard/{name}": None for name in PAGE_NAMES},
    **{f"GET /dashboard/explorer{query}": None for query in EXPLORER_QUERIES},
}
REPEAT_COUNT = 9  # of each request, after its first


def _time_command(root: Path, *arguments: object) -> float:
    start_time = time.monotonic()
    subprocess.run(build_module_command("dujour", *arguments), cwd=root, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start_time


def _write_experiment_log(path: Path, user_count: int) -> None:
    """Write a 14-day experiment log with two arms of equal click rate."""
    days, user_ids = np.divmod(np.arange(14 * user_count), user_count)
    arms = np.where(user_ids % 2, "challenger", "champion")
    clicks = np.random.default_rng(0).binomial(10, 0.05, len(user_ids))
    pd.DataFrame({"day": days + 1, "user_id": user_ids, "arm": arms, "impressions": 10, "clicks": clicks}).to_csv(
        path, index=False
    )


def _set_winner(state: DeploymentState) -> DeploymentState:
    """Mark the only challenger as the winner, because no feedback is simulated."""
    experiment = state.experiment
    [arm] = experiment.challengers
    results = {"champion": ArmStatistics(), "challenger": ArmStatistics(), "promote_above": 0, "reject_below": 0}
    analysis = InterimAnalysis(arm=arm, day=1, decision="promote", reason="", **results)
    phase = AwaitingApproval(pre_period_end=experiment.pre_period_end, winner=arm)
    return state.replace(experiment=experiment.replace(phase=phase, interim_analyses=[analysis]))


def _time_approval(root: Path) -> Timings:
    _time_command(root, "experiment", "start", "bert")
    update_state(Workspace.open(root), _set_winner)
    yield "experiment approve", _time_command(root, "experiment", "approve")


def _time_dismissal(root: Path) -> Timings:
    """Time `dismiss` on the alert of a run that fails, because its day has no events."""
    empty_day = LAST_DAY + timedelta(days=1)
    subprocess.run(build_module_command("dujour", "run", "--day", empty_day), cwd=root, capture_output=True)
    yield "dismiss day_rejected", _time_command(root, "dismiss", "day_rejected")


def _time_requests(url: str, key: str) -> Timings:
    """Yield the seconds of each route's first request, and the median seconds of its later ones."""
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        for name, body in REQUESTS.items():
            method, path = name.split()
            is_page = path == "/" or path.startswith("/dashboard")
            credentials = {"auth": ("", key)} if is_page else {"headers": {"Authorization": f"Bearer {key}"}}
            first_seconds, *later_seconds = (
                client.request(method, path, json=body, **credentials).raise_for_status().elapsed.total_seconds()
                for _ in range(1 + REPEAT_COUNT)
            )
            yield name, [first_seconds, statistics.median(later_seconds)]


def _time_servers(root: Path) -> Timings:
    key = add_key(Workspace.open(root), "pages", "admin")
    port = find_free_port(0, 0, "")
    start_time = time.monotonic()
    url = f"http://{LOOPBACK}:{port}"
    with subprocess.Popen(build_module_command("dujour", "serve", "--port", port), cwd=root) as server:
        try:
            wait_until_ready(server, f"{url}/health/ready")
            yield "serve", time.monotonic() - start_time
            yield from _time_requests(url, key)
        finally:
            server.terminate()
    start_time = time.monotonic()
    with subprocess.Popen(build_module_command("dujour", "up", "--json"), cwd=root, stdout=subprocess.PIPE) as stack:
        if not stack.stdout.readline():
            raise RuntimeError("`dujour up` printed no addresses.")
        yield "up", time.monotonic() - start_time
        stack.terminate()


def _time_transfers(root: Path) -> Timings:
    """Time `upload` and `download` against moto's server. `download` runs on a host that has only the settings."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    server.start()
    os.environ |= {f"AWS_{name}": "none" for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")} | {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{server.get_host_and_port()[1]}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    boto3.client("s3").create_bucket(Bucket="city")
    with run_redis_server() as (redis_address, _), tempfile.TemporaryDirectory() as other_root:
        path = WorkspacePaths(root).settings
        settings = tomlkit.parse(path.read_text())
        settings["storage"]["url"] = "s3://city/workspace"
        settings["features"]["redis"] = redis_address
        path.write_text(tomlkit.dumps(settings))
        yield "upload", _time_command(root, "upload")
        shutil.copy(path, other_root)
        yield "download", _time_command(Path(other_root), "download")
    server.stop()


@pin_saved_names("timed")
def time_commands(*size: int, runner: BenchmarkRunner) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        logs = write_simulated_logs(root, *size)
        _write_experiment_log(root / "test.csv", size[0])
        placeholders = {"EVENTS": logs.events, "PLACES": logs.places, "DAY": LAST_DAY}
        seconds = {
            command: _time_command(root, *(placeholders.get(argument, argument) for argument in command.split()))
            for command in COMMANDS
        }
        for time_group in (_time_approval, _time_dismissal, _time_servers, _time_transfers):
            seconds.update(time_group(root))
        return seconds


def _format_timing(timing: Timing) -> str:
    if isinstance(timing, list):
        return ", then ".join(f"{1000 * seconds:,.0f} ms" for seconds in timing)
    return f"{timing:.1f} s"


def build_commands_table(runner: BenchmarkRunner) -> Rows:
    results = runner.run_measurements({size: partial(time_commands, *size) for size in SIZES}, cores_per_process=2)
    return [
        ["Command or route", *(f"{event_count:,} events" for *_, event_count in SIZES)],
        *([f"`{name}`", *(_format_timing(results[size][name]) for size in SIZES)] for name in results[SIZES[0]]),
    ]
