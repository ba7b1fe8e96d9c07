"""Computes a user's ALS factors from their history, with the same least-squares solve as training."""

import keras
import numpy as np
from keras import ops

from dujour_trainers.networks.base import look_up_history
from dujour_trainers.networks.layers import Tensor


class FoldInEncoder(keras.layers.Layer):
    def __init__(self, place_factors: np.ndarray, gram_matrix: np.ndarray, confidence: float, max_history: int) -> None:
        """`gram_matrix` is the Gram matrix of the place factors plus the regularization term."""
        super().__init__()
        self.place_factors = keras.Variable(place_factors, trainable=False)
        self.gram_matrix = keras.Variable(gram_matrix, trainable=False)
        self._confidence = confidence
        self._max_history = max_history

    def call(self, history: Tensor, region: Tensor) -> dict[str, Tensor]:
        inputs, history_mask = look_up_history(self.place_factors, history[:, -self._max_history :])
        liked_factors = inputs[:, :-1] * ops.cast(history_mask, "float32")[:, :, None]
        liked_gram_matrix = ops.matmul(ops.swapaxes(liked_factors, 1, 2), liked_factors)
        coefficients = self.gram_matrix + (self._confidence - 1) * liked_gram_matrix
        user_factors = ops.solve(coefficients, self._confidence * ops.sum(liked_factors, 1)[:, :, None])[:, :, 0]
        return {"query": ops.pad(user_factors, ((0, 0), (0, 1)), constant_values=1), "taste": user_factors}
