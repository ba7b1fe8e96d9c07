"""Layers and tensor functions that the networks share."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any

MASKED_LOGIT = -1e9
# Scales the effective learning rate: attention logits must change by whole units, much more than other weights.
_ATTENTION_BIAS_SCALE = 10.0
_DROPOUT_POOL_SIZE = 1 << 21  # elements
_MIXED_PRECISION = ContextVar("mixed_precision", default=False)


@contextmanager
def use_precision(*, mixed: bool) -> Iterator[None]:
    """If `mixed`, each `matmul` and `Linear` traced in this context uses bfloat16. Weights and exports stay float32."""
    token = _MIXED_PRECISION.set(mixed)
    try:
        yield
    finally:
        _MIXED_PRECISION.reset(token)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return the float32 matrix product, computed in the precision that `use_precision` selects."""
    if not _MIXED_PRECISION.get():
        return ops.matmul(left, right)
    return ops.cast(ops.matmul(ops.cast(left, "bfloat16"), ops.cast(right, "bfloat16")), "float32")


def _generate_dropout_masks(rate: float, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    return (rng.random(shape, np.float32) >= rate).astype(np.float32) / (1 - rate)


class PooledDropout(keras.layers.Layer):
    """Dropout that samples its masks from a precomputed pool. Keras's makes a CPU step of `bert` 4-5% slower."""

    def __init__(self, rate: float, feature_dim: int, rng: np.random.Generator) -> None:
        super().__init__()
        self._mask_pool = keras.Variable(
            _generate_dropout_masks(rate, (_DROPOUT_POOL_SIZE // feature_dim, feature_dim), rng), trainable=False
        )
        self._seed = int(rng.integers(2**31))
        self.seed_generator = keras.random.SeedGenerator(self._seed)

    def set_rate(self, rate: float) -> None:
        """Replace the pool. A function that XLA has already compiled may keep the previous one."""
        self._mask_pool.assign(_generate_dropout_masks(rate, self._mask_pool.shape, np.random.default_rng(self._seed)))

    def call(self, values: Tensor) -> Tensor:
        indices = keras.random.randint(ops.shape(values)[:-1], 0, self._mask_pool.shape[0], seed=self.seed_generator)
        return values * ops.take(self._mask_pool, indices, axis=0)


def identity(values: Tensor) -> Tensor:
    """Return `values` unchanged. This is the dropout function at inference."""
    return values


def create_rms_norm(feature_dim: int) -> keras.layers.RMSNormalization:
    """Return a built layer. The optimizers need every weight before the first call."""
    layer = keras.layers.RMSNormalization()
    layer.build((None, feature_dim))
    return layer


class Linear(keras.layers.Dense):
    """A built dense layer that follows `use_precision`. Its kernel's deviation is `init_scale / sqrt(input_dim)`."""

    def __init__(self, input_dim: int, output_dim: int, init_scale: float = 1.0, use_bias: bool = False) -> None:
        initializer = keras.initializers.RandomNormal(stddev=init_scale * input_dim**-0.5)
        super().__init__(output_dim, use_bias=use_bias, kernel_initializer=initializer)
        self.build((None, input_dim))

    def __call__(self, values: Tensor) -> Tensor:
        self.dtype_policy = "mixed_bfloat16" if _MIXED_PRECISION.get() else "float32"
        return ops.cast(super().__call__(values), "float32")


class MLP(keras.layers.Layer):
    """A multilayer perceptron with ReLU activations and a linear output layer."""

    def __init__(
        self, input_dim: int, hidden_dims: Sequence[int], output_dim: int, output_init_scale: float = 0.5
    ) -> None:
        super().__init__()
        self.hidden_layers = [
            Linear(fan_in, fan_out, use_bias=True) for fan_in, fan_out in itertools.pairwise([input_dim, *hidden_dims])
        ]
        self.output_layer = Linear(hidden_dims[-1], output_dim, output_init_scale)

    def call(self, values: Tensor) -> Tensor:
        for layer in self.hidden_layers:
            values = ops.relu(layer(values))
        return self.output_layer(values)


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average `states` [rows, length, dim] over the positions where `mask` [rows, length] is true."""
    weights = ops.cast(mask, "float32")
    return ops.sum(states * weights[:, :, None], 1) / ops.maximum(ops.sum(weights, 1, keepdims=True), 1.0)


def compute_attended_mean(inputs: Tensor, attention_mask: Tensor, positions: Tensor) -> Tensor:
    """Return [positions, dim]: the mean of the `inputs` that `attention_mask` lets each position attend to."""
    means = matmul(ops.softmax(attention_mask[:, 0]), inputs)
    return ops.take(ops.reshape(means, (-1, inputs.shape[-1])), positions, axis=0)


class RelativePositionBias(keras.layers.Layer):
    """A learned attention bias for each head and bucketed offset. It is initialized to favor near positions."""

    def __init__(self, head_count: int, max_length: int) -> None:
        super().__init__()
        self._max_length = max_length
        offsets = np.arange(-max_length, max_length + 1)
        distances = np.abs(offsets)
        log_buckets = np.round(4 * np.log2(np.maximum(distances, 1)) - 4).clip(4)
        signed_buckets = np.sign(offsets) * np.minimum(distances, log_buckets)
        distinct_buckets, self._offset_buckets = np.unique(signed_buckets, return_inverse=True)
        bucket_distances = distances[np.unique(self._offset_buckets, return_index=True)[1]]
        initial_biases = -np.linspace(1.5, 0.3, head_count)[:, None] * np.log1p(bucket_distances)
        self.table = self.add_weight(shape=(head_count * len(distinct_buckets),), initializer="zeros")
        self.table.assign(initial_biases.ravel() / _ATTENTION_BIAS_SCALE)
        self._head_count = head_count

    def call(self, attention_mask: Tensor) -> Tensor:
        """Add the biases to `attention_mask` [rows, 1, length, length], giving [rows, heads, length, length]."""
        positions = ops.arange(ops.shape(attention_mask)[-1])
        offset_indices = positions[None, :] - positions[:, None] + self._max_length
        buckets = ops.take(self._offset_buckets.astype("int32"), offset_indices)
        biases = ops.reshape(self.table * _ATTENTION_BIAS_SCALE, (self._head_count, -1))
        return attention_mask + ops.take(biases, buckets, axis=1)


def build_attention_mask(segment_ids: Tensor, causal: Tensor) -> Tensor:
    """Return an additive mask [rows, 1, length, length]: 0 within a segment, and MASKED_LOGIT across segments.

    `causal` is one boolean, or one per row. Where it is true, later positions are masked too.
    """
    positions = ops.arange(ops.shape(segment_ids)[1])
    is_future = ops.logical_and(ops.reshape(causal, (-1, 1, 1)), positions[None, :] > positions[:, None])
    is_other_segment = ops.not_equal(segment_ids[:, :, None], segment_ids[:, None, :])
    return ops.where(ops.logical_or(is_other_segment, is_future), MASKED_LOGIT, 0.0)[:, None]
