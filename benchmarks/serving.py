"""Measure the API at Naver Place's scale, and compare it with `feast serve`."""

import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import psutil

from benchmarks.load_generator import RequestFactory, run_load_test
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.scale import NAVER_SIZE, get_city_root, profile_daily_run
from benchmarks.servers import wait_until_ready
from benchmarks.training import LAST_DAY
from dujour.core.answers import RecommendationQuery
from dujour.core.process import build_module_command
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import add_key, remove_key
from dujour.deployment.state_store import read_state
from dujour.features.offline_store import read_offline_table
from dujour.local.process_supervisor import find_free_port
from dujour.local.simulator import CUISINES
from dujour.local.stack import build_api_command
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.request_path import iter_lists
from dujour.recommend.user_context import build_request_context, build_request_contexts
from dujour.registry.releases import ReleaseRegistry

USER_COUNT, PLACE_COUNT, _ = NAVER_SIZE
LOAD_TEST_SECONDS = 10


def run_cli(workspace: Workspace, *arguments: object) -> None:
    subprocess.run(build_module_command("dujour", "-C", workspace.root, *arguments), check=True, stdout=sys.stderr)


def prepare_city_workspace(runner: BenchmarkRunner, champion: str = "ranker") -> Workspace:
    """Return the workspace of the scale benchmark's larger city, after the recipe `champion` is promoted."""
    runner.run_measurements({"city": partial(profile_daily_run, *NAVER_SIZE)}, cores_per_process=2)
    workspace = Workspace.open(get_city_root(runner, USER_COUNT))
    run_cli(workspace, "promote", champion)
    return workspace


@contextmanager
def _run_server(command: list[str], readiness_url: str, directory: Path) -> Iterator[psutil.Process]:
    with subprocess.Popen(command, cwd=directory, stdout=sys.stderr) as process:
        try:
            wait_until_ready(process, readiness_url)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def run_api_server(workspace: Workspace) -> Iterator[tuple[int, psutil.Process]]:
    port = find_free_port(0, 0, "")
    with _run_server(
        build_api_command(workspace, port), f"http://127.0.0.1:{port}/health/ready", workspace.root
    ) as process:
        yield port, process


def _sample_user_id(rng: Random) -> str:
    return f"u{rng.randint(1, USER_COUNT)}"


def _sample_place_id(rng: Random) -> str:
    return f"p{rng.randint(1, PLACE_COUNT)}"


def _sample_position(rng: Random) -> dict[str, float]:
    return {"lat": rng.uniform(37.35, 37.8), "lon": rng.uniform(126.75, 127.3)}


def _build_list_factory(query: str = "") -> RequestFactory:
    return lambda rng: (f"/v1/users/{_sample_user_id(rng)}/recommendations{query}", None)


FILTERS = {
    "a category": lambda rng: {"category": [rng.choice(CUISINES)]},
    "a region": lambda rng: {"region": [f"District {rng.randint(1, 6000)}"]},
    "a kind (half of the places)": lambda rng: {"kind": ["venue"]},
    "2 km and a category": lambda rng: _sample_position(rng) | {"radius_km": 2, "category": [rng.choice(CUISINES)]},
}


def _build_route_factories(posted_user_ids: list[str]) -> dict[str, RequestFactory]:
    def create_event_request(rng: Random) -> tuple[str, Any]:
        user = _sample_user_id(rng)
        posted_user_ids.append(user)
        return "/v1/events", {"events": [{"user_id": user, "place_id": _sample_place_id(rng)}]}

    def build_filtered_factory(name: str) -> RequestFactory:
        return lambda rng: ("/v1/recommendations", {"user_id": _sample_user_id(rng), **FILTERS[name](rng)})

    return {
        "Recommendations": _build_list_factory(),
        "One event": create_event_request,
        "Recommendations, after a fresh event": lambda rng: (
            f"/v1/users/{rng.choice(posted_user_ids)}/recommendations",
            None,
        ),
        **{f"Recommendations in {name}": build_filtered_factory(name) for name in FILTERS},
        "With only_visited": _build_list_factory("?only_visited=true"),
        "With lat and lon": lambda rng: (
            "/v1/recommendations",
            {"user_id": _sample_user_id(rng), **_sample_position(rng)},
        ),
        "With diversity": _build_list_factory("?diversity=0.5"),
        "With explain": _build_list_factory("?explain=true"),
        "100 places": _build_list_factory("?k=100"),
        "For a history of five": lambda rng: (
            "/v1/recommendations",
            {"history": [_sample_place_id(rng) for _ in range(5)]},
        ),
        "For a new user, near a location": lambda rng: (
            "/v1/recommendations",
            {"user_id": "new", **_sample_position(rng)},
        ),
        "Rank 100": lambda rng: (
            "/v1/rank",
            {"user_id": _sample_user_id(rng), "place_ids": [_sample_place_id(rng) for _ in range(100)]},
        ),
        "Similar users": lambda rng: (f"/v1/users/{_sample_user_id(rng)}/similar", None),
        "Similar places": lambda rng: (f"/v1/places/{_sample_place_id(rng)}/similar", None),
        "Features": lambda rng: (
            "/v1/features",
            {"feature_service": "user_profile", "entities": {"user_id": [_sample_user_id(rng)]}},
        ),
    }


@pin_saved_names("throughput")
def measure_throughput(*, runner: BenchmarkRunner) -> dict[str, dict[str, float]]:
    workspace = prepare_city_workspace(runner)
    feast_port = find_free_port(0, 0, "")
    feast_command = [str(Path(sys.executable).with_name("feast")), "serve", "-h", "127.0.0.1", "-p", str(feast_port)]

    def create_feast_request(rng: Random) -> tuple[str, Any]:
        features = ["users:liked", "users:seen", "users:home_region"]
        return "/get-online-features", {"features": features, "entities": {"user_id": [_sample_user_id(rng)]}}

    name = f"benchmark {time.time()}"
    key = add_key(workspace, name, "admin")
    feast_health_url = f"http://127.0.0.1:{feast_port}/health"
    with (
        _run_server(
            [*feast_command, "--max-requests", "0", "--no-access-log"], feast_health_url, workspace.paths.feature_repo
        ),
        run_api_server(workspace) as (port, _),
    ):
        targets = {"feast": (feast_port, create_feast_request), "dujour": (port, _build_list_factory())}
        with workspace.paths.online_database.open("rb") as store:  # warms the page cache, as in steady state
            hashlib.file_digest(store, "md5")
        for target in targets.values():
            run_load_test(*target, 3)
        # The servers alternate, because the machine's speed drifts. Each is reported at its best connection count.
        runs = [
            {
                (server, connection_count): run_load_test(
                    *targets[server], LOAD_TEST_SECONDS / 3, connection_count
                ).summarize_metrics()
                for server in targets
                for connection_count in (1, 8)
            }
            for _ in range(5)
        ]
        median_runs = {case: sorted((run[case] for run in runs), key=itemgetter("rate"))[2] for case in runs[0]}
        feast_result, full_load_result = (
            max(median_runs[server, 1], median_runs[server, 8], key=itemgetter("rate")) for server in targets
        )
        half_load_result = run_load_test(
            port, _build_list_factory(), 2 * LOAD_TEST_SECONDS, rate=full_load_result["rate"] / 2
        ).summarize_metrics()
        routes = {
            name: run_load_test(port, create_request, 3, 1, key=key).summarize_metrics()
            for name, create_request in _build_route_factories([]).items()
        }
    remove_key(workspace, name)
    with run_api_server(prepare_city_workspace(runner, "bert")) as (port, _):
        run_load_test(port, _build_list_factory(), 3)
        single_stage_results = {
            "`bert` alone, maximum throughput": run_load_test(
                port, _build_list_factory(), LOAD_TEST_SECONDS
            ).summarize_metrics(),
            "`bert` alone": run_load_test(port, _build_list_factory(), 3, 1).summarize_metrics(),
        }
    return {
        "`feast serve`, maximum throughput": feast_result,
        "Recommendations, maximum throughput": full_load_result,
        "At half that load": half_load_result,
        **routes,
        **single_stage_results,
    }


@pin_saved_names("recall")
def measure_recall(*, runner: BenchmarkRunner) -> dict[str, float]:
    """Return recall@10 of `bert`'s lists for 300 users against exact search, and each release's stored recall."""
    workspace = prepare_city_workspace(runner, "bert")
    loader = ContextLoader(workspace)
    loader.refresh_context()
    context = loader.context
    rng = Random(1)
    results = {}
    catalog = context.catalog
    recommender = context.roles["champion"].recommender
    model = recommender.model
    users = read_offline_table(workspace, "users", context.day)
    requests = build_request_contexts(catalog, users.take(rng.sample(range(len(users)), 300)))
    requests = [request for request in requests if request.history.liked]
    histories = [request.history for request in requests]
    queries = model.encode([request.model_inputs for request in requests]).queries
    vectors = model.place_vectors[np.argsort(recommender.catalog_rows)]
    for name, filters in ({"no filter": lambda rng: {}} | FILTERS).items():
        hits = []
        for history, query in zip(histories, queries, strict=True):
            request = build_request_context(catalog, history, query=RecommendationQuery(**filters(rng)))
            scores = vectors @ query
            scores[catalog.find_rows(history.seen)] = -np.inf
            [candidates] = iter_lists(recommender, [request], 10)
            allowed_rows = request.scope.allowed_rows
            eligible_scores = scores if allowed_rows is None else scores[allowed_rows.rows]
            tenth_best_score = np.partition(eligible_scores, -10)[-10]
            hits.extend(scores[candidates.rows] >= tenth_best_score)
        results[f"Lists with {name}"] = float(np.mean(hits))
    manifests = ReleaseRegistry(workspace).list_manifests()
    return results | {
        f"`{manifest.recipe.name}`'s index of {name.replace('_', ' ')}": value
        for manifest in manifests
        for name, value in manifest.recall.items()
    }


@pin_saved_names("switching")
def measure_release_switching(*, runner: BenchmarkRunner) -> dict[str, Any]:
    """Switch the champion 20 times under load. Three recipes alternate, so each round loads and unloads a release."""
    workspace = prepare_city_workspace(runner)
    rss_gb = []
    results = []
    commands = [("promote", "youtube"), ("promote", "popular"), ("rollback",), ("rollback",)] * 5
    # A ranker's scores depend on the time, so it is fixed in order to compare lists.
    request_time = workspace.clock.get_day_end(LAST_DAY).strftime("%Y-%m-%dT%H:%M:%SZ")
    recipe_names = {manifest.number: manifest.recipe.name for manifest in ReleaseRegistry(workspace).list_manifests()}

    def create_request(rng: Random) -> tuple[str, None]:
        return f"/v1/users/u{rng.randint(1, 5)}/recommendations?time={request_time}", None

    with run_api_server(workspace) as (port, process), ThreadPoolExecutor(1) as pool:
        for command in commands:
            command_future = pool.submit(run_cli, workspace, *command)
            while not (
                command_future.done()
                and json.loads((last_result := run_load_test(port, create_request, 1, 4)).bodies[-1])["release"]
                == read_state(workspace).champion.release
            ):
                results.append(run_load_test(port, create_request, 1, 4))
            results.append(last_result)
            command_future.result()
            rss_gb.append(process.memory_info().rss / 1e9)
    lists = {
        (body["release"], body["recipe"], body["source"], str(body["places"]))
        for run in results
        for body in map(json.loads, run.bodies)
    }
    # Five users and three releases have 15 distinct lists. Any other list mixes two releases.
    extra_list_count = len(lists) - 5 * 3
    mislabeled_count = sum(
        recipe_names.get(release) != recipe or source != "model" for release, recipe, source, _ in lists
    )
    return {
        "requests": sum(len(result.latencies) for result in results),
        "failures": sum(result.failure_count for result in results),
        "slowest": max(max(result.latencies) for result in results),
        "mixed": extra_list_count + mislabeled_count,
        "gb": rss_gb[3::4],
    }
