"""Write the inputs of `benchmarks.gpu`: snapshots, and TensorFlow's loss and scores after a few training steps."""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.trained_network import (
    COMPARISON_DATASET,
    COMPARISON_SETTINGS,
    COMPARISON_USER_COUNT,
    HELD_OUT_FILE,
    TrainedNetwork,
)
from benchmarks.training import prepare_logs
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace
from dujour.pipeline.evaluate import SNAPSHOT_DIRECTORY, prepare_snapshot
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend


class InitialWeightsCheckpoint(Checkpoint):
    """A checkpoint that keeps only the weights from before the first step."""

    def save_variables(self, variables: Sequence, progress: str, seconds: float) -> None:
        if not self.path.exists():
            super().save_variables(variables, progress, seconds)


def save_snapshot(source: Path, output_directory: Path, validation: bool = False) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        split, _ = prepare_snapshot(
            Workspace(directory, Settings(logs=prepare_logs(source, directory, validation))), "last"
        )
        shutil.copytree(directory / SNAPSHOT_DIRECTORY, output_directory)
    pq.write_table(split.held_out.select(["liked", "seen", "targets"]), output_directory / HELD_OUT_FILE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_inputs", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds the data sets")
    parser.add_argument("out", type=Path, help="a new directory")
    options = parser.parse_args()
    for name in (COMPARISON_DATASET, "beauty"):
        save_snapshot(options.data.resolve() / name, options.out / name)
    for model, overrides in COMPARISON_SETTINGS.items():
        checkpoint = InitialWeightsCheckpoint(options.out / f"{model}.checkpoint", 0)
        network = TrainedNetwork.train_recipe(
            options.out / COMPARISON_DATASET, model, overrides, TensorFlowBackend.from_settings, checkpoint
        )
        np.savez(
            options.out / model, loss=network.curve[-1]["loss"], scores=network.compute_scores(COMPARISON_USER_COUNT)
        )
