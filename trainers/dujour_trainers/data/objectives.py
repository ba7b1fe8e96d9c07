"""The objectives of sequence networks, which select the targets in a batch of packed rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from dujour_trainers.networks.layers import Tensor

MASK_INDEX = 0  # Packed rows have no padding, so the padding index serves as the mask token.


class SequenceExamples(NamedTuple):
    inputs: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]: the place to predict at each position
    has_target: Tensor  # [rows, length]: whether the loss includes the position
    is_causal: Tensor  # [rows]: whether attention to later positions is masked


# The arguments are [rows, length] each: the places, whether each is the last of its segment, and uniform random
# numbers between 0 and 1. The last argument is one more such number. A segment is one history's part of a row.
Objective = Callable[[Tensor, Tensor, Tensor, Tensor], SequenceExamples]


def build_next_place_examples(
    places: Tensor, is_segment_end: Tensor, position_noise: Tensor, batch_noise: Tensor
) -> SequenceExamples:
    """Build examples in which each prefix of a history predicts the next place."""
    next_places = ops.pad(places[:, 1:], ((0, 0), (0, 1)))
    return SequenceExamples(places, next_places, ops.logical_not(is_segment_end), ops.ones(places.shape[:1], "bool"))


def create_masked_objective(mask_probability: float, last_mask_probability: float, causal_fraction: float) -> Objective:
    """Return an objective that predicts masked places from the unmasked ones.

    Serving predicts a mask token at the end of the history. To match it, a segment's last place is masked with
    `last_mask_probability` instead of `mask_probability`, and `causal_fraction` of the rows use causal attention.
    """

    def build_masked_examples(
        places: Tensor, is_segment_end: Tensor, position_noise: Tensor, batch_noise: Tensor
    ) -> SequenceExamples:
        is_masked = position_noise < ops.where(is_segment_end, float(last_mask_probability), float(mask_probability))
        row_count = places.shape[0]
        is_causal = batch_noise < (row_count * causal_fraction - np.arange(row_count)).astype(np.float32)
        return SequenceExamples(ops.where(is_masked, MASK_INDEX, places), places, is_masked, is_causal)

    return build_masked_examples
