"""Compare the API with another checkout's: posted events, very long histories, and the cores that one worker uses.

Usage: python -m benchmarks.serving_costs OTHER_CHECKOUT DIRECTORY [--places COUNT]

The other checkout trains `bert` in DIRECTORY, unless it has done so before. Each server gets a copy of that workspace.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import httpx
import numpy as np
import pandas as pd
import psutil
import tomlkit

from benchmarks.load_generator import run_load_test
from benchmarks.servers import wait_until_ready
from dujour.core.answers import MAX_EVENTS
from dujour.core.process import build_module_command
from dujour.local.process_supervisor import find_free_port

HISTORY_FRACTION = 0.8  # of the places
USER_COUNT = 2000
EVENTS_PER_USER = 20
DAY_COUNT = 14
LAST_DAY = "2026-03-20"
ROUND_COUNT = 5
LOAD_SECONDS = 2


class Server(NamedTuple):
    port: int
    process: psutil.Process
    client: httpx.Client


def _build_environment(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(checkout / name) for name in ("", "trainers", "serving"))}


def _sample_history(place_count: int, seed: int) -> list[str]:
    rows = np.random.default_rng(seed).permutation(place_count)
    return [f"p{row}" for row in rows[: round(HISTORY_FRACTION * place_count)]]


def _create_workspace(checkout: Path, root: Path, place_count: int) -> None:
    """Train on a log in which the user `stored` has visited HISTORY_FRACTION of the places."""
    history = _sample_history(place_count, 0)
    rng = np.random.default_rng(0)
    users = np.arange(USER_COUNT).repeat(EVENTS_PER_USER)
    places = users % 50 * 100 + rng.integers(100, size=len(users))
    events = pd.DataFrame(
        {
            "user_id": [f"u{user}" for user in users] + ["stored"] * len(history),
            "place_id": [f"p{place}" for place in places] + history,
        }
    )
    ages = pd.to_timedelta(rng.uniform(1e-3, DAY_COUNT, len(events)), "D")
    events["timestamp"] = (pd.Timestamp(LAST_DAY) + pd.Timedelta(days=1) - ages).floor("s")
    root.mkdir(parents=True)
    events.to_csv(root / "events.csv", index=False)
    pd.DataFrame({"place_id": [f"p{row}" for row in range(place_count)]}).to_csv(root / "places.csv", index=False)

    def run_cli(*arguments: object) -> None:
        subprocess.run(
            build_module_command("dujour", *arguments), cwd=root, env=_build_environment(checkout), check=True
        )

    run_cli("init", ".", "--events", "events.csv", "--places", "places.csv")
    settings = tomlkit.parse((root / "dujour.toml").read_text())
    settings["training"]["recipes"] = ["bert"]
    (root / "dujour.toml").write_text(tomlkit.dumps(settings))
    run_cli("run", "--day", LAST_DAY, "--budget", 10)
    run_cli("promote", "bert")


@contextmanager
def _run_server(checkout: Path, root: Path) -> Iterator[Server]:
    port = find_free_port(0, 0, "")
    url = f"http://127.0.0.1:{port}"
    command = build_module_command("dujour", "-C", root, "serve", "--port", port)
    with subprocess.Popen(command, env=_build_environment(checkout)) as process:
        try:
            wait_until_ready(process, f"{url}/health/ready")
            with httpx.Client(base_url=url, timeout=60) as client:
                yield Server(port, psutil.Process(process.pid), client)
        finally:
            process.terminate()


def _create_event_request(place_count: int, rng: Random) -> tuple[str, Any]:
    event = {"user_id": f"u{rng.randrange(USER_COUNT)}", "place_id": f"p{rng.randrange(place_count)}"}
    return "/v1/events", {"events": [event]}


def _post_visits(server: Server, user_id: str, place_ids: list[str]) -> None:
    for start in range(0, len(place_ids), MAX_EVENTS):
        events = [{"user_id": user_id, "place_id": place_id} for place_id in place_ids[start : start + MAX_EVENTS]]
        server.client.post("/v1/events", json={"events": events}).raise_for_status()


def _measure_event_rate(place_count: int, connection_count: int, server: Server) -> float:
    result = run_load_test(server.port, partial(_create_event_request, place_count), LOAD_SECONDS, connection_count)
    assert not result.failure_count
    return result.summarize_metrics()["rate"]


def _measure_list_milliseconds(user_id: str, visited_ids: set[str], server: Server) -> float:
    """Time one list, and check it. The user then visits its first place, so that no list repeats another."""
    start_time = time.perf_counter()
    response = server.client.get(f"/v1/users/{user_id}/recommendations").json()
    duration_seconds = time.perf_counter() - start_time
    place_ids = [place["place_id"] for place in response["places"]]
    assert (response["source"], len(place_ids)) == ("model", 10)
    assert visited_ids.isdisjoint(place_ids)
    _post_visits(server, user_id, place_ids[:1])
    return 1000 * duration_seconds


def _measure_core_count(place_count: int, server: Server) -> float:
    """Return the server's CPU seconds per second, while one connection alternates events and lists."""
    is_event = itertools.cycle([True, False])

    def create_request(rng: Random) -> tuple[str, Any]:
        if next(is_event):
            return _create_event_request(place_count, rng)
        return f"/v1/users/u{rng.randrange(USER_COUNT)}/recommendations", None

    start_cpu_seconds = sum(server.process.cpu_times()[:2])
    result = run_load_test(server.port, create_request, LOAD_SECONDS, 1)
    return (sum(server.process.cpu_times()[:2]) - start_cpu_seconds) / result.duration


def _print_row(name: str, servers: list[Server], measure: Callable[[Server], float], round_count: int) -> None:
    rounds = [[measure(server) for server in servers] for _ in range(round_count)]
    other_value, value = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {name} | {other_value:.2f} | {value:.2f} | {value / other_value:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving_costs", description=__doc__)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--places", type=int, default=250_000, dest="place_count", help="at least 5,000")
    options = parser.parse_args()
    checkouts = {"other": options.other_checkout.resolve(), "this": Path(__file__).resolve().parents[1]}
    trained_root = options.directory.resolve() / f"trained-{options.place_count}"
    if not trained_root.exists():
        _create_workspace(checkouts["other"], trained_root, options.place_count)
    with ExitStack() as stack:
        servers = []
        for name, checkout in checkouts.items():
            root = shutil.copytree(trained_root, trained_root.with_name(name))
            stack.callback(shutil.rmtree, root)
            servers.append(stack.enter_context(_run_server(checkout, root)))
        print("| Median | Other checkout | This one | Ratio |\n|---|---|---|---|")
        _print_row("Cores on one connection", servers, partial(_measure_core_count, options.place_count), 3)
        for connection_count in (1, 8):
            measure_rate = partial(_measure_event_rate, options.place_count, connection_count)
            _print_row(f"Events a second, {connection_count} connections", servers, measure_rate, ROUND_COUNT)
        for server in servers:
            _post_visits(server, "posted", _sample_history(options.place_count, 1))
        for seed, user_id in enumerate(("stored", "posted")):
            measure_list = partial(_measure_list_milliseconds, user_id, set(_sample_history(options.place_count, seed)))
            _print_row(f"First list for a {user_id} history, ms", servers, measure_list, 1)
            _print_row(f"Later lists for a {user_id} history, ms", servers, measure_list, 2 * ROUND_COUNT - 1)


if __name__ == "__main__":
    main()
