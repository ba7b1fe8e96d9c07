"""Embeds the time gaps of a history, including the one from its last like to the request."""

import keras
import numpy as np
from keras import ops

from dujour.core.like_gaps import GAP_BOUNDS, UNKNOWN_GAP
from dujour_trainers.networks.layers import Tensor

MIN_BUCKET_FRACTION = 0.002  # of the training gaps
MIN_BUCKET_COUNT = 50


def create_unknown_gaps(history: Tensor) -> Tensor:
    return ops.full_like(history, UNKNOWN_GAP)


def _fit_bucket_rows(gaps: np.ndarray) -> np.ndarray | None:
    """Return the embedding row of UNKNOWN_GAP and of each bucket, or None if the training `gaps` do not vary.

    A rare bucket shares the row of the nearest common one, so a log of dates can serve a request that comes seconds
    after a like. An unknown gap has the row of the most common bucket.
    """
    counts = np.bincount(np.searchsorted(GAP_BOUNDS, gaps, "right"), minlength=len(GAP_BOUNDS) + 1)[1:]
    common_buckets = np.flatnonzero(counts >= max(MIN_BUCKET_COUNT, MIN_BUCKET_FRACTION * counts.sum()))
    if len(common_buckets) < 2:
        return None
    buckets = np.append(counts.argmax(), np.arange(len(GAP_BOUNDS)))
    return np.abs(buckets[:, None] - common_buckets).argmin(1).astype(np.int32)


class GapEmbeddings(keras.layers.Layer):
    """Adds to each position the embedding of the gap that precedes the position's target."""

    def __init__(self, bucket_rows: np.ndarray, embedding_dim: int, predicts_own_position: bool) -> None:
        """`predicts_own_position` is true for a masked objective, and false for next-place prediction."""
        super().__init__()
        self._bucket_rows = bucket_rows
        self._predicts_own_position = predicts_own_position
        self.table = self.add_weight(shape=(int(bucket_rows.max()) + 1, embedding_dim), initializer="zeros")

    @classmethod
    def from_gaps(cls, gaps: np.ndarray, embedding_dim: int, predicts_own_position: bool) -> "GapEmbeddings | None":
        """Return embeddings for the training `gaps`, or None if they do not vary."""
        bucket_rows = _fit_bucket_rows(gaps)
        return None if bucket_rows is None else cls(bucket_rows, embedding_dim, predicts_own_position)

    def call(self, inputs: Tensor, gaps: Tensor) -> Tensor:
        """Add to `inputs` [rows, length, embedding_dim], whose `gaps` [rows, length] are in seconds."""
        if self._predicts_own_position:
            gaps = ops.pad(gaps[:, :-1], ((0, 0), (1, 0)), constant_values=UNKNOWN_GAP)
        buckets = ops.sum(ops.cast(gaps[:, :, None] >= np.array(GAP_BOUNDS, np.int32), "int32"), 2)
        return inputs + ops.take(self.table, ops.take(self._bucket_rows, buckets), axis=0)

    def add_to_history(self, inputs: Tensor, history_mask: Tensor, gaps: Tensor) -> Tensor:
        """Add to the `inputs` of `SequenceNetwork.encode`. `gaps` has the shape of `history_mask`."""
        gaps = ops.pad(ops.where(history_mask, gaps, UNKNOWN_GAP), ((0, 0), (0, 1)), constant_values=UNKNOWN_GAP)
        return self.call(inputs, gaps)
