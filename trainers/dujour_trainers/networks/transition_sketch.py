"""Encodes a history as the recency-weighted sum of its places' random codes."""

import keras
import numpy as np
from keras import ops

from dujour_trainers.networks.base import look_up_history
from dujour_trainers.networks.layers import Tensor

MAX_HISTORY = 32
RECENCY_EXPONENT = 1.0  # The n-th latest like has the weight n to the power of minus this.


class SketchEncoder(keras.layers.Layer):
    """Returns only a `query`. The codes are random, so their sum is no user embedding."""

    def __init__(self, place_codes: np.ndarray) -> None:
        super().__init__()
        self.place_codes = keras.Variable(place_codes, trainable=False)

    def call(self, history: Tensor, region: Tensor) -> dict[str, Tensor]:
        inputs, history_mask = look_up_history(self.place_codes, history[:, -MAX_HISTORY:])
        is_liked = ops.cast(history_mask, "float32")
        recency_ranks = ops.maximum(1.0, ops.flip(ops.cumsum(ops.flip(is_liked, 1), 1), 1))
        weights = ops.normalize(is_liked * recency_ranks**-RECENCY_EXPONENT)
        query = ops.sum(inputs[:, :-1] * weights[:, :, None], 1)
        return {"query": ops.pad(query, ((0, 0), (0, 1)), constant_values=1)}
