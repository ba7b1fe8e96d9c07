"""AdamW optimizers. Keras's Adam is not used, because it rewrites a whole embedding table on every step."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.backend import TrainingBackend

_BETA1 = 0.9
_BETA2 = 0.98
_EPSILON = 1e-9


def _create_state_variable(*shape: int) -> keras.Variable:
    return keras.Variable("zeros", shape, "float32", trainable=False)


def _compute_adam_update(
    first_moment: Tensor, second_moment: Tensor, gradient: Tensor, step_count: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new first and second moments, and the update to subtract at a learning rate of 1."""
    first_moment = _BETA1 * first_moment + (1 - _BETA1) * gradient
    second_moment = _BETA2 * second_moment + (1 - _BETA2) * ops.square(gradient)
    bias_correction = ops.sqrt(1 - _BETA2**step_count) / (1 - _BETA1**step_count)
    return first_moment, second_moment, bias_correction * first_moment * ops.rsqrt(second_moment + _EPSILON**2)


class SparseAdamW:
    """Applies AdamW to only the rows of a table that a step uses, so the cost is independent of the table's size."""

    def __init__(self, table: keras.Variable, weight_decay: float, backend: TrainingBackend) -> None:
        self._table = table
        self._weight_decay = weight_decay
        self._backend = backend
        first_moment = _create_state_variable(*table.shape)
        second_moment = _create_state_variable(*table.shape)
        step_counts = _create_state_variable(table.shape[0], 1)
        self.state = [first_moment, second_moment, step_counts]

    def apply_gradients(self, indices: Tensor, rows: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        """Update the table at the distinct `indices`, whose current values are `rows`."""
        first_moment, second_moment, step_counts = (
            self._backend.gather_rows(variable, indices) for variable in self.state
        )
        step_counts = step_counts + 1
        first_moment, second_moment, update = _compute_adam_update(first_moment, second_moment, gradient, step_counts)
        rows = rows * (1 - learning_rate * self._weight_decay) - learning_rate * update
        new_values = (first_moment, second_moment, step_counts, rows)
        for variable, values in zip((*self.state, self._table), new_values, strict=True):
            self._backend.scatter_rows(variable, indices, values)


class DenseAdamW:
    """Applies AdamW to `weights` as one flat vector, which takes a few operations instead of a dozen per weight."""

    def __init__(self, weights: Sequence[keras.Variable], weight_decay: float) -> None:
        self._weights = weights
        self._weight_decay = weight_decay
        *self._split_indices, total_size = np.cumsum([np.prod(weight.shape) for weight in weights]).tolist()
        first_moment = _create_state_variable(total_size)
        second_moment = _create_state_variable(total_size)
        step_count = _create_state_variable()
        self.state = [first_moment, second_moment, step_count]

    def apply_gradients(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        """Update the weights. Weight decay applies only to those with more than one dimension."""
        flat_gradient = ops.concatenate([ops.reshape(gradient, [-1]) for gradient in gradients])
        first_moment, second_moment, step_count = self.state
        step_count = step_count + 1
        first_moment, second_moment, flat_update = _compute_adam_update(
            first_moment, second_moment, flat_gradient, step_count
        )
        for variable, values in zip(self.state, (first_moment, second_moment, step_count), strict=True):
            variable.assign(values)
        updates = ops.split(learning_rate * flat_update, self._split_indices)
        for weight, update in zip(self._weights, updates, strict=True):
            decay_factor = 1 - learning_rate * self._weight_decay if weight.ndim > 1 else 1.0
            weight.assign(weight * decay_factor - ops.reshape(update, weight.shape))
