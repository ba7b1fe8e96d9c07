"""Categorical features of places: categories, region and nearby geographic anchors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

ANCHORS_PER_PLACE = 3
MAX_ANCHOR_COUNT = 4096
PLACE_BATCH_SIZE = 1 << 15


def map_in_batches(
    function: Callable[[np.ndarray], Any], items: np.ndarray, batch_size: int = PLACE_BATCH_SIZE
) -> np.ndarray:
    """Compute `function(items)`, passing at most `batch_size` rows to each call."""
    first_result = np.asarray(function(items[:batch_size]))
    results = np.empty((len(items), *first_result.shape[1:]), first_result.dtype)
    for start in range(0, len(items), batch_size):
        batch = slice(start, start + batch_size)
        results[batch] = function(items[batch]) if start else first_result
    return results


@dataclass(frozen=True)
class CategoricalFeature:
    """A weighted, multi-valued feature of each place. Both arrays are [places + 1, slots].

    An empty slot has weight 0.
    """

    indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_indices(cls, indices: np.ndarray) -> "CategoricalFeature":
        """Give each place's values equal weights. Values in `indices` start at 1, and 0 is an empty slot."""
        used_slots = indices[:, indices.any(0)]
        is_filled = used_slots > 0
        weights = is_filled / np.maximum(is_filled.sum(1, keepdims=True), 1)
        return cls(used_slots.astype(np.int32), weights.astype(np.float32))

    @classmethod
    def concatenate_features(cls, features: Sequence["CategoricalFeature"], row_count: int) -> "CategoricalFeature":
        """Concatenate the slots of `features`, offsetting each one's indices past those of the previous one."""
        features = [cls.from_indices(np.zeros((row_count, 0))), *features]
        offsets = np.cumsum([0, *(feature.cardinality for feature in features)], dtype=np.int32)
        indices = [feature.indices + offset for feature, offset in zip(features, offsets, strict=False)]
        return cls(np.hstack(indices), np.hstack([feature.weights for feature in features]))

    @property
    def cardinality(self) -> int:
        return int(self.indices.max(initial=0)) + 1

    def to_matrix(self) -> sp.csr_array:
        """Return the weights as a sparse [places + 1, cardinality] matrix."""
        rows, slots = np.nonzero(self.weights)
        shape = (len(self.indices), self.cardinality)
        return sp.csr_array((self.weights[rows, slots], (rows, self.indices[rows, slots])), shape=shape)


def build_anchor_feature(
    coordinates: np.ndarray, places_per_anchor: float, rng: np.random.Generator
) -> CategoricalFeature:
    """Sample places as geographic anchors, and weight each place's nearest anchors by distance.

    Nearby places therefore get similar embeddings, at a resolution that is finer where places are denser.

    Args:
        coordinates: [places + 1, 2], the latitude and longitude in degrees, or NaN.
        places_per_anchor: The ratio of places with coordinates to anchors.
        rng: Samples the anchors.
    """
    row_count = len(coordinates)
    located_places = np.flatnonzero(np.isfinite(coordinates).all(1))
    anchor_count = min(MAX_ANCHOR_COUNT, int(len(located_places) / places_per_anchor))
    if anchor_count <= ANCHORS_PER_PLACE:
        return CategoricalFeature.from_indices(np.zeros((row_count, 0)))
    lat, lon = np.radians(coordinates[located_places]).T
    points = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    anchors = rng.choice(points, anchor_count, replace=False)
    distances, nearest_anchors = KDTree(anchors).query(points, ANCHORS_PER_PLACE + 1)
    # An anchor's weight reaches zero at the distance where the next nearest anchor replaces it.
    proximities = distances[:, -1:] - distances[:, :-1] + 1e-12
    indices = np.zeros((row_count, ANCHORS_PER_PLACE), np.int32)
    weights = np.zeros((row_count, ANCHORS_PER_PLACE), np.float32)
    indices[located_places] = nearest_anchors[:, :-1]
    weights[located_places] = proximities / proximities.sum(1, keepdims=True)
    return CategoricalFeature(indices, weights)


def impute_cold_embeddings(
    table: np.ndarray, is_trained: np.ndarray, features: Sequence[CategoricalFeature]
) -> np.ndarray:
    """Set each row of `table` where `is_trained` is false to the mean row plus the effects of its `features`.

    Each feature is fitted to the residuals of the previous ones. Row 0 is padding, and is not changed. `table` is
    large, so it is modified in place and returned.
    """
    cold_places = np.flatnonzero(~is_trained[1:]) + 1
    if not (len(cold_places) and is_trained.any()):
        return table
    fitted_terms: list[tuple[sp.csr_array, np.ndarray]] = []  # (design matrix, effect of each column)
    intercept = sp.csr_array(np.ones((len(table), 1), np.float32))
    for design_matrix in (intercept, *(feature.to_matrix() for feature in features)):
        membership = design_matrix.T @ sp.diags_array(is_trained.astype(np.float32))
        explained_sums = sum((membership @ matrix) @ effects for matrix, effects in fitted_terms)
        residual_sums = membership @ table - explained_sums
        pseudo_count = bool(fitted_terms)  # Every effect except the intercept is shrunk towards zero.
        fitted_terms.append((design_matrix, residual_sums / (membership.sum(1)[:, None] + pseudo_count)))
    batch_count = -(-len(cold_places) // PLACE_BATCH_SIZE)
    for batch in np.array_split(cold_places, batch_count):
        table[batch] = sum(matrix[batch] @ effects for matrix, effects in fitted_terms)
    return table
