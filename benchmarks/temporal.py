"""Measure recommendations on real logs cut by time, through the commands and the API, with default settings."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner
from benchmarks.serving import run_api_server
from benchmarks.temporal_datasets import (
    DISCOVERY_DATASETS,
    EVENT_COLUMNS,
    TemporalSplit,
    add_retail_attributes,
    load_discovery_split,
    load_next_visit_split,
)
from dujour.core.process import LOOPBACK, build_module_command
from dujour.core.workspace import Workspace
from dujour.evaluation.ranking_metrics import TOP_K, compute_ndcg

BUDGET_SECONDS = 60
RECIPES = ("popular", "bert", "youtube", "ranker")
ACCURACY_CUTOFFS = (1, 5, 10)
EVENTS_PER_POST = 10_000
RETAIL_ATTRIBUTES = {"Price": "places.price=number", "Country": "users.country=category"}


def _run_command(*arguments: object) -> str:
    return subprocess.run(
        build_module_command("dujour", *arguments), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@contextmanager
def create_workspace(split: TemporalSplit) -> Iterator[tuple[Path, Any]]:
    """Yield the root of a temporary workspace over the training part of `split`, and its last day."""
    with tempfile.TemporaryDirectory() as directory_name:
        events_path, places_path, root = (
            Path(directory_name, name) for name in ("e.parquet", "p.parquet", "workspace")
        )
        split.train_events.to_parquet(events_path, index=False)
        split.places.to_parquet(places_path, index=False)
        options = ["--events", events_path, "--places", places_path, "--timezone", split.timezone]
        if split.users is not None:
            users_path = Path(directory_name, "u.parquet")
            split.users.to_parquet(users_path, index=False)
            options += ["--users", users_path]
        _run_command("init", root, *options, *(f"--attribute={declaration}" for declaration in split.attributes))
        yield root, split.train_events["timestamp"].max().tz_convert(split.timezone).date()


def _run_pipeline(root: Path, day: object) -> str:
    """Run the daily pipeline, and return the recipe that it makes the champion."""
    _run_command("-C", root, "run", "--day", day, "--budget", BUDGET_SECONDS)
    return json.loads(_run_command("-C", root, "status", "--json"))["champion"]["recipe"]


def _score_discovery(split: TemporalSplit) -> dict[str, Any]:
    """Export each recipe's lists at the cutoff, and score them on the new places that users go on to like."""
    targets = split.later_events.query("is_target").groupby("user_id")["place_id"].agg(set)
    with create_workspace(split) as (root, day):
        champion = _run_pipeline(root, day)
        result: dict[str, Any] = {"users": len(targets), "champion": champion}
        for recipe in dict.fromkeys([champion, *RECIPES]):
            if recipe != champion:
                _run_command("-C", root, "promote", recipe)
            export_path = root / f"{recipe}.parquet"
            _run_command("-C", root, "export", "recommendations", export_path, "-k", TOP_K)
            lists = pd.read_parquet(export_path).sort_values("rank").groupby("user_id")["place_id"].agg(list)
            scores = [compute_ndcg(lists.get(user_id, []), place_ids) for user_id, place_ids in targets.items()]
            result[recipe] = [np.mean(scores), np.std(scores) / len(scores) ** 0.5]
    return result


def measure_discovery(dataset: str, validation: bool = False, *, runner: BenchmarkRunner) -> dict[str, Any]:
    return _score_discovery(load_discovery_split(runner.data_directory, dataset, validation))


def measure_retail_attributes(
    attributes: tuple[str, ...], validation: bool = False, *, runner: BenchmarkRunner
) -> dict[str, Any]:
    """Score discovery on `retail` with `attributes` declared."""
    split = load_discovery_split(runner.data_directory, "retail", validation)
    return _score_discovery(replace(add_retail_attributes(split, runner.data_directory), attributes=attributes))


def measure_next_visit(validation: bool = False, *, runner: BenchmarkRunner) -> dict[str, Any]:
    """Post the later check-ins in order, and request a list with visited places just before each target."""
    split = load_next_visit_split(runner.data_directory, validation)
    later_events = split.later_events
    events = later_events[EVENT_COLUMNS].assign(timestamp=later_events["timestamp"].map(pd.Timestamp.isoformat))
    records = events.to_dict("records")
    hits = []
    with create_workspace(split) as (root, day):
        champion = _run_pipeline(root, day)
        with (
            run_api_server(Workspace.open(root)) as (port, _),
            httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=60, trust_env=False) as client,
        ):
            posted_count = 0
            for target_index in np.flatnonzero(later_events["is_target"]):
                while posted_count < target_index:
                    batch = records[posted_count:target_index][:EVENTS_PER_POST]
                    client.post("/v1/events", json={"events": batch}).raise_for_status()
                    posted_count += len(batch)
                target = records[target_index]
                options = {"k": max(ACCURACY_CUTOFFS), "include_visited": True, "time": target["timestamp"]}
                response = client.get(f"/v1/users/{target['user_id']}/recommendations", params=options)
                place_ids = [place["place_id"] for place in response.raise_for_status().json()["places"]]
                hits.append([target["place_id"] in place_ids[:cutoff] for cutoff in ACCURACY_CUTOFFS])
    return {"targets": len(hits), "champion": champion, "accuracies": np.mean(hits, 0).tolist()}


def build_discovery_table(runner: BenchmarkRunner) -> Rows:
    measurements = {dataset: partial(measure_discovery, dataset) for dataset in DISCOVERY_DATASETS}
    results = runner.run_measurements(measurements, cores_per_process=2).values()
    return [
        ["NDCG@10", *(f"`{dataset}`" for dataset in DISCOVERY_DATASETS)],
        ["Users", *(f"{result['users']:,}" for result in results)],
        *([f"`{recipe}`", *(f"{result[recipe][0]:.4f}" for result in results)] for recipe in RECIPES),
        ["Standard error of `ranker`", *(f"{result['ranker'][1]:.4f}" for result in results)],
        ["The run's champion", *(f"`{result['champion']}`" for result in results)],
    ]


def build_retail_attributes_table(runner: BenchmarkRunner) -> Rows:
    measurements = {
        "No attributes": partial(measure_discovery, "retail"),
        **{name: partial(measure_retail_attributes, (declaration,)) for name, declaration in RETAIL_ATTRIBUTES.items()},
        "Both": partial(measure_retail_attributes, tuple(RETAIL_ATTRIBUTES.values())),
    }
    results = runner.run_measurements(measurements, cores_per_process=2)
    return [
        ["NDCG@10", *results],
        *([f"`{recipe}`", *(f"{result[recipe][0]:.4f}" for result in results.values())] for recipe in RECIPES),
        ["Standard error of `ranker`", *(f"{result['ranker'][1]:.4f}" for result in results.values())],
    ]


def build_next_visit_table(runner: BenchmarkRunner) -> Rows:
    [result] = runner.run_measurements({"nyc": partial(measure_next_visit)}, cores_per_process=2).values()
    return [
        ["Model", *(f"Acc@{cutoff}" for cutoff in ACCURACY_CUTOFFS)],
        [f"`{result['champion']}`", *(f"{accuracy:.3f}" for accuracy in result["accuracies"])],
    ]
