"""Train and score a network in this process, on any Keras backend, from the output of `benchmarks.gpu_inputs`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow.parquet as pq

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import ServableModel, TimeBudget
from dujour_trainers.models.registry import get_settings_class, get_trainer_class
from dujour_trainers.training.backend import BackendFactory
from dujour_trainers.training.checkpoint import Checkpoint

HELD_OUT_FILE = "held_out.parquet"
COMPARISON_DATASET = "ml-1m"
COMPARISON_USER_COUNT = 100
ENCODE_BATCH_SIZE = 1024
# Each backend draws its own random numbers, so these settings disable all sampling inside a training step.
COMPARISON_SETTINGS = {
    model: {"steps": 100, "dropout": 0} | model_settings
    for model, model_settings in {
        "bert": {},
        "sasrec": {},
        "youtube": {},
        "gru": {},
        "neumf": {"halves": "factors"},
        "latent": {"text": False, "id_dropout": 0, "content_dropout": 0},
    }.items()
}


@dataclass(frozen=True)
class TrainedNetwork:
    catalog: TrainingCatalog
    servable: ServableModel
    curve: list[dict[str, float]]

    @classmethod
    def train_recipe(
        cls,
        snapshot: Path,
        model: str,
        overrides: dict[str, Any],
        create_backend: BackendFactory,
        checkpoint: Checkpoint | None = None,
    ) -> "TrainedNetwork":
        keras.utils.set_random_seed(0)
        trainer_class = get_trainer_class(model)
        curve = []
        budget = TimeBudget(math.inf)
        catalog = TrainingCatalog.from_snapshot(snapshot)
        trainer = trainer_class(
            get_settings_class(model)(**overrides),
            catalog,
            0,
            lambda step, metrics: curve.append({"step": step} | metrics),
            create_backend,
        )
        trainer.fit(trainer.read_likes(snapshot), budget, checkpoint or Checkpoint(snapshot / "none", math.inf))
        return cls(catalog, trainer.build_servable(), curve)

    def _read_held_out(self, column: str) -> RaggedHistories:
        return RaggedHistories.from_ids(
            pq.read_table(self.catalog.directory / HELD_OUT_FILE)[column], self.catalog.place_ids
        )

    def compute_scores(self, user_count: int | None = None) -> np.ndarray:
        """Return scores of shape [users, places] for the first `user_count` held-out users, or for all of them."""
        histories = self._read_held_out("liked").to_padded_array(self.servable.max_history)[:user_count]
        batches = np.split(histories, range(ENCODE_BATCH_SIZE, len(histories), ENCODE_BATCH_SIZE))
        queries = np.concatenate([self.servable.encoder.call(batch, None)["query"] for batch in batches])
        return queries @ self.servable.place_vectors.T

    def compute_ndcg(self) -> float:
        """Return NDCG@10 over the places that each user has not seen."""
        scores = self.compute_scores()
        targets = self._read_held_out("targets").places - 1
        scores[self._read_held_out("seen").to_sparse_matrix(self.catalog.size)[:, 1:].nonzero()] = -np.inf
        ranks = np.count_nonzero(scores >= scores[np.arange(len(targets)), targets][:, None], axis=1)
        return float(np.mean((ranks <= 10) / np.log2(1 + ranks)))

    def compute_step_seconds(self) -> float:
        """Return the mean seconds per step, including batch construction.

        It is measured during learning-rate decay, which has no validation and no compilation.
        """
        first, *_, last = (point for point in self.curve if "validation" not in point)
        return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
