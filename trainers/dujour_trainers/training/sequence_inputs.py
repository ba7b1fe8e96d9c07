"""Copies a sequence network's training data to the device, and builds each step's inputs there."""

from typing import NamedTuple

import keras
import numpy as np

from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.packed_log import NegativeDistribution, PackedLog
from dujour_trainers.data.sequence_batches import BatchSampler
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.networks.place_embeddings import PlaceAttributes
from dujour_trainers.training.backend import TrainingBackend
from dujour_trainers.training.train_step import DeviceDataset, StepInputs


class _SequenceArrays(NamedTuple):
    log: PackedLog
    negative_distribution: NegativeDistribution
    place_attributes: PlaceAttributes


class SequenceInputPipeline:
    """Creates the dataset of each training phase. All of them share one compiled training loop."""

    def __init__(
        self,
        sampler: BatchSampler,
        place_attributes: PlaceAttributes,
        negative_power: float,
        max_like_count: int,
        backend: TrainingBackend,
    ) -> None:
        """With XLA, logs are padded to `max_like_count` entries, and only a longer one is compiled separately."""
        self._sampler = sampler
        self._place_attributes = place_attributes
        self._negative_power = negative_power
        self._min_capacity = max_like_count if backend.xla else 0
        self._backend = backend

        def build_inputs(arrays: _SequenceArrays, step: Tensor) -> StepInputs:
            batch = sampler.sample_batch(arrays.log, arrays.negative_distribution, step)
            shared_inputs = (batch._replace(shards=()), arrays.place_attributes.select_places(batch.rows))
            return StepInputs(batch.rows, shared_inputs, batch.shards)

        self._build_inputs = backend.compile_function(build_inputs)

    def create_dataset(self, likes: LikeDataset, like_counts: np.ndarray, seed: int) -> DeviceDataset:
        """Return a dataset of `likes`, whose negatives follow `like_counts` [places + 1]."""
        sampler = self._sampler
        log = PackedLog.from_likes(likes, sampler.batch_shape, seed, self._min_capacity)
        distribution = NegativeDistribution.from_counts(like_counts, sampler.negative_count, self._negative_power)
        log, distribution = keras.tree.map_structure(self._backend.copy_to_device, (log, distribution))
        return DeviceDataset(self._build_inputs, _SequenceArrays(log, distribution, self._place_attributes))
