"""Integer tensor functions for sampling batches on the training device.

With `static_shapes`, which XLA requires, a result whose size depends on the data is padded to its maximum size.
"""

import numpy as np
from keras import ops

from dujour_trainers.networks.layers import Tensor

RANDOM_INTEGER_LIMIT = 2**31
_GOLDEN_RATIO_INCREMENT = np.uint32(0x9E3779B9)
_MURMUR3_ROUNDS = ((16, np.uint32(0x85EBCA6B)), (13, np.uint32(0xC2B2AE35)))  # a shift and a multiplier each


def _mix_bits(values: Tensor) -> Tensor:
    """Apply MurmurHash3's finalizer to uint32 `values`."""
    for shift, multiplier in _MURMUR3_ROUNDS:
        values = ops.bitwise_xor(values, ops.right_shift(values, shift)) * multiplier
    return ops.bitwise_xor(values, ops.right_shift(values, 16))


def generate_random_integers(seed: Tensor, counter: Tensor, count: int) -> Tensor:
    """Return `count` int32 values that are uniform below RANDOM_INTEGER_LIMIT, as a function of `seed` and `counter`.

    `keras.random` is not used, because its values differ between backends, and with XLA.
    """
    key = _mix_bits(ops.cast(seed, "uint32") + ops.cast(counter, "uint32") * _GOLDEN_RATIO_INCREMENT)
    bits = _mix_bits(key + np.arange(count, dtype=np.uint32) * _GOLDEN_RATIO_INCREMENT)
    return ops.cast(ops.right_shift(bits, 1), "int32")


def take_integers(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of `values` at `indices` as int32. A backend may store `values` in a wider type."""
    return ops.cast(ops.take(values, indices, axis=0), "int32")


def count_less_equal(sorted_values: Tensor, limits: Tensor, static_shapes: bool) -> Tensor:
    """Return, for each of `limits`, the number of `sorted_values` that are less than or equal to it."""
    if not static_shapes:
        return ops.cast(ops.searchsorted(sorted_values, limits, side="right"), "int32")
    # This is an unrolled binary search. Under XLA, TensorFlow's `searchsorted` compares every pair of values.
    size = sorted_values.shape[0]
    counts = ops.zeros_like(limits)
    for bit in reversed(range(size.bit_length())):
        candidate_counts = ops.minimum(counts + (1 << bit), size)
        counts = ops.where(take_integers(sorted_values, candidate_counts - 1) <= limits, candidate_counts, counts)
    return counts


def find_true_indices(mask: Tensor, static_shapes: bool) -> Tensor:
    """Return the indices at which the vector `mask` is true. With `static_shapes`, zeros pad them to its size."""
    if not static_shapes:
        return ops.nonzero(mask)[0]
    size = mask.shape[0]
    flags = ops.cast(mask, "int32")
    output_indices = ops.maximum(ops.cumsum(flags) - 1, 0)
    return ops.segment_sum(flags * ops.arange(size, dtype="int32"), output_indices, size)


def find_distinct_values(values: Tensor, static_shapes: bool) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct values of the vector `values`, and the index of each of `values` among them.

    With `static_shapes`, the largest value pads the first result to the size of `values`.
    """
    size = values.shape[0]
    order = ops.argsort(values)
    sorted_values = ops.take(values, order, axis=0)
    ranks = ops.cumsum(ops.pad(ops.cast(sorted_values[1:] > sorted_values[:-1], "int32"), [(1, 0)]))
    distinct_count = size if static_shapes else ranks[-1] + 1
    distinct_values = ops.segment_max(sorted_values, ranks, distinct_count)
    if static_shapes:
        distinct_values = ops.where(ops.arange(size) <= ranks[-1], distinct_values, sorted_values[-1])
    return distinct_values, ops.segment_sum(ranks, order, size)
