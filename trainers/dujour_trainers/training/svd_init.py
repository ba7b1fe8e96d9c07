"""Initializes the place embeddings from an SVD of the training data."""

import numpy as np

from dujour.core.array_utils import l2_normalize
from dujour.core.ragged_array import RaggedHistories
from dujour.core.truncated_svd import compute_place_factors

POPULARITY_EXPONENT = 0.5
POWER_ITERATIONS = 6


def compute_svd_embeddings(
    histories: RaggedHistories, catalog_size: int, embedding_dim: int, rng: np.random.Generator
) -> np.ndarray:
    """Return [catalog_size, embedding_dim]: unit rows for the places in `histories`, and zeros for the others."""
    matrix = histories.to_sparse_matrix(catalog_size)
    return l2_normalize(compute_place_factors(matrix, embedding_dim, POPULARITY_EXPONENT, POWER_ITERATIONS, rng))
