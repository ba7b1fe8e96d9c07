"""`random`: a control for experiments, and a source of impressions that no model has selected."""

import keras
import numpy as np
from keras import ops

from dujour.core.array_utils import l2_normalize
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.checkpoint import Checkpoint

EMBEDDING_DIM = 32
MAX_HISTORY = 8
QUERY_COUNT = 65_521
HASH_MODULUS = 46_337  # Its square fits in 31 bits.


class HashEncoder(keras.layers.Layer):
    """Selects one of QUERY_COUNT random queries by a hash of the last MAX_HISTORY places."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.queries = keras.Variable(rng.standard_normal((QUERY_COUNT, EMBEDDING_DIM), np.float32), trainable=False)

    def call(self, history: Tensor, region: Tensor) -> dict[str, Tensor]:
        hashes = ops.square(history[:, -MAX_HISTORY:] % HASH_MODULUS) % QUERY_COUNT
        query = ops.take(self.queries, ops.sum(hashes, 1) % QUERY_COUNT, axis=0)
        return {"query": ops.pad(query, ((0, 0), (0, 1))), "taste": query}


class RandomTrainer(Trainer):
    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        self.fine_tune(likes, 0, budget)

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """Reseed with the latest timestamp, so that the lists change daily although the job's seed is fixed."""
        self.rng = np.random.default_rng([self.rng.integers(2**31), likes.timestamps.max(initial=0)])

    def build_servable(self) -> ServableModel:
        place_vectors = l2_normalize(self.rng.standard_normal((self.catalog.size - 1, EMBEDDING_DIM), np.float32))
        return ServableModel(HashEncoder(self.rng), np.pad(place_vectors, ((0, 0), (0, 1))), MAX_HISTORY)
