"""The likes and the negative distribution of a training phase, as arrays that stay on the training device."""

from typing import NamedTuple

import numpy as np
from keras import ops

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.index_ops import RANDOM_INTEGER_LIMIT, count_less_equal
from dujour_trainers.networks.layers import Tensor

DUPLICATE_LOG_PROBABILITY = 1e9  # As a sampling correction, it removes a negative from the loss.


class BatchShape(NamedTuple):
    row_count: int
    sequence_length: int
    shard_count: int

    @classmethod
    def from_event_count(cls, event_count: int, sequence_length: int, shard_count: int) -> "BatchShape":
        """Return the largest shape within `event_count` events that has equal shards of at least one row."""
        rows_per_shard = max(1, event_count // sequence_length // shard_count)
        return cls(rows_per_shard * shard_count, sequence_length, shard_count)

    @property
    def event_count(self) -> int:
        return self.row_count * self.sequence_length

    def compute_steps_per_epoch(self, histories: RaggedHistories) -> float:
        return float(histories.lengths[histories.lengths >= 2].sum() / self.event_count)


class PackedLog(NamedTuple):
    """The histories of at least two likes, concatenated in random order. An entry is an index into `places`.

    The log is circular: entry 0 follows entry `entry_count - 1`. Any elements after those are padding.
    """

    places: Tensor  # [entries]
    history_positions: Tensor  # [entries]: the index of each entry within its history
    gaps: Tensor  # [entries], from `LikeDataset.compute_gaps`
    sample_weights: Tensor  # [entries, 1]: the weights in the loss, or [entries, 0] if they are equal
    row_permutation: Tensor  # a random permutation of the rows of an epoch
    entry_count: Tensor
    row_count: Tensor  # of an epoch; at least that of one batch, so a smaller log is repeated
    epoch_seed: Tensor
    step_seed: Tensor

    @classmethod
    def from_likes(cls, likes: LikeDataset, batch_shape: BatchShape, seed: int, min_capacity: int = 0) -> "PackedLog":
        """Pack `likes` into NumPy arrays. All logs of at most `min_capacity` entries are padded to the same shapes."""
        rng = np.random.default_rng(seed)
        users = rng.permutation(np.flatnonzero(likes.histories.lengths >= 2))
        histories = likes.histories.select_users(users)
        entry_count = len(histories.places)
        history_starts = np.repeat(histories.starts[:-1].astype(np.int32), histories.lengths)
        if likes.sample_weights is None:
            sample_weights = np.empty((entry_count, 0), np.float32)
        else:
            sample_weights = likes.histories.select_values(users, likes.sample_weights).astype(np.float32)[:, None]
        capacity = max(entry_count, min_capacity)
        row_count, row_capacity = (
            max(count // batch_shape.sequence_length, batch_shape.row_count) for count in (entry_count, capacity)
        )
        epoch_seed, step_seed = rng.integers(RANDOM_INTEGER_LIMIT, size=2, dtype=np.int32)
        return cls(
            places=_pad_first_axis(histories.places.astype(np.int32), capacity),
            history_positions=_pad_first_axis(np.arange(entry_count, dtype=np.int32) - history_starts, capacity),
            gaps=_pad_first_axis(likes.histories.select_values(users, likes.compute_gaps()), capacity),
            sample_weights=_pad_first_axis(sample_weights, capacity),
            row_permutation=_pad_first_axis(rng.permutation(row_count).astype(np.int32), row_capacity),
            entry_count=np.int32(entry_count),
            row_count=np.int32(row_count),
            epoch_seed=epoch_seed,
            step_seed=step_seed,
        )


def _pad_first_axis(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, [(0, length - len(values)), *[(0, 0)] * (values.ndim - 1)])


def _get_stratum_size(sample_count: int) -> int:
    return (RANDOM_INTEGER_LIMIT - 1) // sample_count


class NegativeDistribution(NamedTuple):
    """A distribution over the places that occur in training. A cold place is never a negative: it has no evidence."""

    cumulative_weights: Tensor  # [places + 1], as integers, because float32 is too coarse for a large catalog
    log_sampling_probabilities: Tensor  # [places + 1]

    @classmethod
    def from_counts(cls, like_counts: np.ndarray, sample_count: int, power: float) -> "NegativeDistribution":
        """Create the distribution for `sample_count` places per step, with weights `like_counts ** power`."""
        weights = np.where(like_counts > 0, like_counts.astype(np.float64) ** power, 0)
        probabilities = weights / weights.sum()
        cumulative_weights = np.rint(np.cumsum(probabilities) * sample_count * _get_stratum_size(sample_count))
        log_sampling_probabilities = np.log(np.clip(probabilities * sample_count, 1e-9, 1))
        return cls(cumulative_weights.astype(np.int32), log_sampling_probabilities.astype(np.float32))

    def sample_negatives(self, random_integers: Tensor, static_shapes: bool) -> tuple[Tensor, Tensor]:
        """Sample one place from each of `sample_count` strata of equal probability.

        Args:
            random_integers: [sample_count], from `generate_random_integers`.
            static_shapes: Whether the caller is compiled with XLA.

        Returns:
            The sorted places and their log sampling probabilities. A duplicate gets DUPLICATE_LOG_PROBABILITY.
        """
        sample_count = random_integers.shape[0]
        stratum_size = _get_stratum_size(sample_count)
        quantiles = random_integers % stratum_size + np.arange(sample_count, dtype=np.int32) * stratum_size
        places = count_less_equal(self.cumulative_weights, quantiles, static_shapes)
        is_duplicate = ops.pad(ops.equal(places[1:], places[:-1]), [(1, 0)], constant_values=False)
        log_probabilities = ops.take(self.log_sampling_probabilities, places, axis=0)
        return places, ops.where(is_duplicate, DUPLICATE_LOG_PROBABILITY, log_probabilities)
