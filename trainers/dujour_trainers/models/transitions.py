"""An item-to-item model of the places that users like in succession, as a component of `blend`.

It remembers pairs that are too rare for a network to learn. A random projection turns its sparse matrix into vectors,
so it is served by the same inner-product search as every other model.
"""

import numpy as np
import scipy.sparse as sp

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.models.base import ServableModel
from dujour_trainers.networks.transition_sketch import MAX_HISTORY, SketchEncoder

MAX_DISTANCE = 8  # in likes. A pair's weight is the inverse of its distance.
COUNT_SMOOTHING = 20  # Added to each place's like count, so that a single pair of rare places has a limited score.


def count_transitions(histories: RaggedHistories, catalog_size: int) -> sp.csr_array:
    """Return [earlier place, later place]: the pairs' weights over the geometric mean of their smoothed like counts."""
    places = histories.places
    user_indices = histories.user_indices
    counts = sp.csr_array((catalog_size, catalog_size), dtype=np.float32)
    for distance in range(1, MAX_DISTANCE + 1):
        is_same_user = user_indices[distance:] == user_indices[:-distance]
        pairs = (places[:-distance][is_same_user], places[distance:][is_same_user])
        counts += sp.csr_array((np.full(len(pairs[0]), 1 / distance, np.float32), pairs), shape=counts.shape)
    scales = sp.diags_array((np.bincount(places, minlength=catalog_size) + COUNT_SMOOTHING) ** -0.5, dtype=np.float32)
    return scales @ counts @ scales


def build_transition_model(histories: RaggedHistories, catalog_size: int, width: int, seed: int) -> ServableModel:
    """Return a model whose scores estimate those of `count_transitions`, with an error of order `width ** -0.5`."""
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.int8), (catalog_size, width))
    place_codes = signs * np.float32(width**-0.5)
    place_vectors = count_transitions(histories, catalog_size).T @ place_codes
    return ServableModel(SketchEncoder(place_codes), np.pad(place_vectors[1:], ((0, 0), (0, 1))), MAX_HISTORY)
