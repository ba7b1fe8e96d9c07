"""Validate and time the networks on Keras's JAX backend. This needs neither TensorFlow nor DuckDB."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.jax_backend import JaxBackend

# isort: split
from benchmarks.trained_network import COMPARISON_DATASET, COMPARISON_SETTINGS, COMPARISON_USER_COUNT, TrainedNetwork
from dujour_trainers.training.checkpoint import Checkpoint

RECIPES = {
    "`bert`": ("bert", {}),
    "`bert` in float32": ("bert", {"mixed_precision": False}),
    "`bert`, `tiny`": ("bert", {"size": "tiny"}),
    "`bert`, `mini_small`": ("bert", {"size": "mini_small"}),
    "`youtube`": ("youtube", {}),
}


def build_agreement_table(input_directory: Path) -> Iterator[list[str]]:
    yield [
        "Model",
        "TensorFlow loss",
        *(f"{measure}, {dtype}" for measure in ("JAX loss", "Score difference") for dtype in ("float32", "bfloat16")),
    ]
    for model, overrides in COMPARISON_SETTINGS.items():
        reference = np.load(input_directory / f"{model}.npz")
        checkpoint = Checkpoint(input_directory / f"{model}.checkpoint", math.inf)
        networks = [
            TrainedNetwork.train_recipe(
                input_directory / COMPARISON_DATASET,
                model,
                overrides | {"mixed_precision": mixed_precision},
                JaxBackend.from_settings,
                checkpoint,
            )
            for mixed_precision in (False, True)
        ]
        losses = [reference["loss"], *(network.curve[-1]["loss"] for network in networks)]
        relative_errors = [
            np.std(network.compute_scores(COMPARISON_USER_COUNT) - reference["scores"]) / np.std(reference["scores"])
            for network in networks
        ]
        yield [f"`{model}`", *(f"{loss:.4f}" for loss in losses), *(f"{error:.1%}" for error in relative_errors)]


def build_training_table(input_directory: Path) -> Iterator[list[str]]:
    yield ["Dataset", "Recipe", "NDCG@10", "Steps", "Time per step"]
    for name in (COMPARISON_DATASET, "beauty"):
        for label, (model, overrides) in RECIPES.items():
            network = TrainedNetwork.train_recipe(input_directory / name, model, overrides, JaxBackend.from_settings)
            last_point = network.curve[-1]
            ndcg_cell = f"{network.compute_ndcg():.4f} in {last_point['seconds']:.0f} s"
            yield [name, label, ndcg_cell, f"{last_point['step']:,}", f"{1000 * network.compute_step_seconds():.1f} ms"]


if __name__ == "__main__":
    tables = {"agreement": build_agreement_table, "training": build_training_table}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("inputs", type=Path, help="the directory that benchmarks.gpu_inputs wrote")
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables), help="the tables to print")
    options = parser.parse_args()
    for name in options.only:
        for row in tables[name](options.inputs):
            print(f"| {' | '.join(row)} |", flush=True)
