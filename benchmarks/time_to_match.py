"""Tune RecTools' transformers, and measure how much sooner dujour reaches their best score."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.model_tables import Rows, format_ndcg_cell
from benchmarks.runner import BenchmarkRunner
from benchmarks.training import train_and_evaluate
from dujour.storage.atomic_files import create_file_lock

REQUIREMENTS = ("torch==2.13.0", "rectools[torch]==0.19.0")
SEARCH_SECONDS = 80
PEER_SECONDS = 600
PEER_POINT_COUNT = 10
# dujour's recipes and budgets in seconds, quickest first. `youtube` is the network with the fastest steps.
ATTEMPTS = (("als", 20), *(("youtube", budget) for budget in (20, 40, 80, 160, 320, 600)))
# glibc otherwise returns each large tensor's memory to the kernel, and RecTools spends much of its time in page faults.
_PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(8 << 30)}
# The sequence length and the batch size follow the length of each data set's histories.
SHAPES_BY_DATASET = {
    "ml-1m": {"session_max_len": 100, "batch_size": 32},
    "beauty": {"session_max_len": 15, "batch_size": 256},
    "yelp": {"session_max_len": 15, "batch_size": 256},
}
_DEFAULT_SETTINGS = {
    "n_factors": 64,
    "n_blocks": 2,
    "n_heads": 2,
    "loss": "sampled_softmax",
    "n_negatives": 128,
    "lr": 0.003,
    "dropout_rate": 0.2,
}
PEER_CANDIDATES: list[tuple[str, dict[str, Any]]] = [
    ("SASRec", {}),
    ("SASRec", {"n_blocks": 1, "n_factors": 128, "n_negatives": 64, "dropout_rate": 0.4}),
    ("SASRec", {"n_blocks": 1, "loss": "softmax", "lr": 0.01}),
    ("eSASRec", {"lr": 0.006}),
    ("HSTU", {}),
    ("HSTU", {"n_blocks": 1, "lr": 0.01, "dropout_rate": 0.4}),
]


def measure_rectools_curve(
    dataset: str, model: str, overrides: dict[str, Any], validation: bool, *, runner: BenchmarkRunner
) -> list[dict[str, float]]:
    """Return the learning curve of a RecTools model: a short one on the `validation` events, or a long one.

    RecTools needs an older numpy, so it is installed in a virtual environment in the results directory.
    """
    python = runner.results_directory / "rectools" / "bin" / "python"
    with create_file_lock(python.parent.parent):
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-q", "-p", python, *REQUIREMENTS], check=True)
    settings = _DEFAULT_SETTINGS | SHAPES_BY_DATASET[dataset] | overrides
    options = [SEARCH_SECONDS, "--validation"] if validation else [PEER_SECONDS, "--points", PEER_POINT_COUNT]
    script = Path(__file__).with_name("rectools_curve.py")
    command = [python, "-P", script, runner.data_directory / dataset, model, json.dumps(settings), *map(str, options)]
    result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | _PEER_ENVIRONMENT, check=True)
    return json.loads(result.stdout)


def find_best_peer(runner: BenchmarkRunner, dataset: str) -> tuple[str, dict[str, float]]:
    """Select a candidate on the validation events, and return its model and the best point of its long curve."""
    search_curves = runner.run_measurements(
        {
            index: partial(measure_rectools_curve, dataset, *candidate, True)
            for index, candidate in enumerate(PEER_CANDIDATES)
        }
    )
    model, overrides = PEER_CANDIDATES[max(search_curves, key=lambda index: search_curves[index][-1]["ndcg"])]
    [curve] = runner.run_measurements({0: partial(measure_rectools_curve, dataset, model, overrides, False)}).values()
    return model, max(curve, key=lambda point: point["ndcg"])


def _find_matching_run(runner: BenchmarkRunner, dataset: str, target_ndcg: float) -> tuple[str, dict[str, Any]]:
    """Return the recipe and the run of the first of ATTEMPTS that reaches `target_ndcg`, or of the last one."""
    for recipe, budget in ATTEMPTS:
        [run] = runner.run_measurements(
            {0: partial(train_and_evaluate, dataset, recipe, budget, from_file=True)}
        ).values()
        if run["ndcg"] >= target_ndcg:
            break
    return recipe, run


def build_speed_table(runner: BenchmarkRunner) -> Rows:
    rows = [["Dataset", "RecTools' model", "Its best", "dujour's recipe", "Its score", "Time ratio"]]
    for dataset in SHAPES_BY_DATASET:
        model, best_point = find_best_peer(runner, dataset)
        recipe, run = _find_matching_run(runner, dataset, best_point["ndcg"])
        ratio = f"{best_point['seconds'] / run['seconds']:.0f}" if run["ndcg"] >= best_point["ndcg"] else "not reached"
        cells = [model, format_ndcg_cell([best_point]), f"`{recipe}`", format_ndcg_cell([run]), ratio]
        rows.append([f"`{dataset}`", *cells])
    return rows
