"""Kill `dujour run` at seeded random times while the API serves requests, and compare it with an uninterrupted run."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.servers import wait_until_ready
from benchmarks.training import LAST_DAY
from dujour.client import Client
from dujour.core.answers import Event
from dujour.core.errors import DujourError
from dujour.core.process import build_module_command
from dujour.core.settings import LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.deployment.run_status import read_latest_steps
from dujour.deployment.state_store import read_state
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.offline_store import read_offline_table
from dujour.local.process_supervisor import find_free_port
from dujour.local.simulator import CitySimulator
from dujour.storage.atomic_files import write_text

KILLS_PER_DAY = 25
DISCARD_OUTPUT: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def _build_run_command(workspace: Workspace, day: date) -> list[str]:
    return build_module_command("dujour", "-C", workspace.root, "run", "--day", day)


def _list_running_steps(workspace: Workspace, start_time: datetime) -> list[str]:
    return [
        status.step
        for status in read_latest_steps(workspace)
        if status.state in ("running", "killed") and status.started and status.started > start_time
    ]


def _kill_run(
    workspace: Workspace, day: date, step: str, delay_seconds: float, with_children: bool
) -> list[str] | None:
    """Start a run, and kill it `delay_seconds` after `step` starts.

    Returns the steps that were running, or None if the run finished first.
    """
    start_time = datetime.now(UTC)
    with subprocess.Popen(_build_run_command(workspace, day), start_new_session=True, **DISCARD_OUTPUT) as process:
        while process.poll() is None and not any(
            status.step == step and status.started and status.started > start_time
            for status in read_latest_steps(workspace)
        ):
            time.sleep(0.01)
        time.sleep(delay_seconds)
        if process.poll() is not None:
            assert process.returncode == 0, f"`dujour run` exited with code {process.returncode} before it was killed."
            return None
        (os.killpg if with_children else os.kill)(process.pid, signal.SIGKILL)
    return _list_running_steps(workspace, start_time)


@contextmanager
def _serve_under_load(workspace: Workspace, place_id: str, source_counts: Counter[str]) -> Iterator[Client]:
    port = find_free_port(0, 0, "")
    url = f"http://127.0.0.1:{port}"
    stop_event = threading.Event()

    def send_requests() -> None:
        while not stop_event.wait(0.1):
            try:
                source_counts[client.recommendations(history=[place_id]).source] += 1
            except DujourError:
                source_counts["failed"] += 1

    serve_command = build_module_command("dujour", "-C", workspace.root, "serve", "--port", port)
    with subprocess.Popen(serve_command, **DISCARD_OUTPUT) as server, Client(url) as client, ExitStack() as cleanup:
        cleanup.callback(server.terminate)
        wait_until_ready(server, f"{url}/health/ready")
        request_thread = threading.Thread(target=send_requests)
        request_thread.start()
        cleanup.callback(request_thread.join)
        cleanup.callback(stop_event.set)
        yield client


def _count_events(workspace: Workspace) -> Counter[tuple[Any, ...]]:
    with open_duckdb() as db:
        log = EventLog.open(workspace)
        log.register_in_duckdb(db, log.days)
        return Counter(db.sql("SELECT user_id, place_id, epoch_us(timestamp), event FROM stored_events").fetchall())


def _read_features(workspace: Workspace, day: date, user_ids: list[str]) -> list[Any]:
    online = OnlineFeatureReader(workspace).read_features("users", user_ids, ["liked", "seen", "event_count"])
    return [
        read_offline_table(workspace, "users", day),
        read_offline_table(workspace, "places", day),
        online,
        read_state(workspace).day,
    ]


@pin_saved_names("killed_runs")
def run_with_kills(kill_count: int, seed: int, *, runner: BenchmarkRunner) -> dict[str, Any]:
    city = CitySimulator()
    rng = Random(seed)
    kill_counts = Counter[str]()
    source_counts = Counter[str]()
    differing_day_count = 0
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        user_ids = list(city.user_ids)
        place_ids = list(city.place_ids)
        settings = Settings(
            logs=LogSettings(events=f"{directory}/*.csv"), training=TrainingSettings(recipes=["bert"], budget=3)
        )
        clean_workspace, killed_workspace = (
            Workspace.create(directory / name, settings) for name in ("clean", "killed")
        )
        for day in (LAST_DAY - timedelta(days=days_ago) for days_ago in range(14)):
            write_text(directory / f"{day}.csv", city.generate_visits(day).to_csv(index=False))
        for workspace in (clean_workspace, killed_workspace):
            subprocess.run(_build_run_command(workspace, LAST_DAY), check=True, **DISCARD_OUTPUT)
        popular_place_id = max(
            read_offline_table(clean_workspace, "places", LAST_DAY).to_pylist(), key=lambda place: place["visitors"]
        )["place_id"]
        with _serve_under_load(killed_workspace, popular_place_id, source_counts) as client:
            for day in (LAST_DAY + timedelta(days=day_offset) for day_offset in count(1)):
                write_text(directory / f"{day}.csv", city.generate_visits(day).to_csv(index=False))
                events = [
                    Event(user_id=user_id, place_id=rng.choice(place_ids), timestamp=str(day))
                    for user_id in rng.sample(user_ids, 50)
                ]
                client.send(events)
                with (
                    PostedEventValidator(clean_workspace) as validator,
                    closing(open_journal(clean_workspace)) as journal,
                ):
                    journal.append(*validator.validate_events(events, DeletedUsers()))
                subprocess.run(_build_run_command(clean_workspace, day), check=True, **DISCARD_OUTPUT)
                steps = read_latest_steps(clean_workspace)
                # A step starts by importing libraries, so the kill times are skewed towards its end.
                kill_points = sorted((rng.randrange(len(steps)), rng.random() ** 0.5) for _ in range(KILLS_PER_DAY))
                for step_index, fraction in kill_points[: kill_count - kill_counts["all"]]:
                    running_steps = _kill_run(
                        killed_workspace,
                        day,
                        steps[step_index].step,
                        fraction * (steps[step_index].seconds or 0),
                        rng.random() < 0.5,
                    )
                    if running_steps is None:
                        break
                    kill_counts.update(["all", *running_steps])
                subprocess.run(_build_run_command(killed_workspace, day), check=True, **DISCARD_OUTPUT)
                expected_features = _read_features(clean_workspace, day, user_ids)
                differing_day_count += expected_features != _read_features(killed_workspace, day, user_ids)
                if kill_counts["all"] >= kill_count:
                    break
        actual_events = _count_events(killed_workspace)
        expected_events = _count_events(clean_workspace)
    lost_count = (expected_events - actual_events).total()
    extra_count = (actual_events - expected_events).total()
    return {
        "hit": kill_counts,
        "days": (day - LAST_DAY).days,
        "events": expected_events.total(),
        "lost": lost_count,
        "extra": extra_count,
        "differing": differing_day_count,
        "lists": source_counts,
    }


def build_kills_table(runner: BenchmarkRunner) -> Rows:
    [run] = runner.run_measurements({0: partial(run_with_kills, 100, 0)}, cores_per_process=2).values()
    kill_counts = run["hit"]
    source_counts = Counter(run["lists"])
    return [
        ["Measure", "Result"],
        ["Kills", f"{kill_counts.pop('all')}, over {run['days']} days"],
        ["Steps that were running", ", ".join(f"{step} {kill_count}" for step, kill_count in kill_counts.items())],
        ["Events lost, or counted twice", f"{run['lost']} and {run['extra']}, of {run['events']:,}"],
        ["Days whose features differ, offline or online", str(run["differing"])],
        [
            "Lists that failed, or fell back",
            f"{source_counts['failed']} and {source_counts['fallback']}, of {source_counts.total():,}",
        ],
    ]
