"""Evaluates similar users by how often a user's neighbors already like the places that the user likes later."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from dujour.core.ragged_array import RaggedHistories
from dujour.core.settings import ServingSettings
from dujour.evaluation.ranking_metrics import TOP_K
from dujour.inference.loaded_model import LoadedModel
from dujour.ranking.model_inputs import build_user_contexts
from dujour.recommend.user_embeddings import UserEmbeddingIndex

MAX_QUERY_USER_COUNT = 5000
MAX_POOL_SIZE = 50_000
HISTORY_LENGTH_BOUNDS = (1, 5, 10, 20, 50)  # the lower bound of each history-length bucket
ACTIVITY_BANDS_PER_OCTAVE = 4  # Users whose like counts fall in one logarithmic band count as equally active.


@dataclass(frozen=True)
class NeighborLift:
    """Observed and expected hit counts, one value per query user.

    A hit is a pair of a neighbor and a new held-out like of the query user that the neighbor already has.
    """

    hits: np.ndarray
    expected_hits: np.ndarray  # for random users who are as active as the neighbors
    lengths: np.ndarray  # of the query users' histories

    @classmethod
    def from_neighbors(cls, pool: pa.Table, query_users: pa.Table, neighbor_rows: list[np.ndarray]) -> "NeighborLift":
        """Count the hits of `neighbor_rows`, which has an array of row indices into `pool` per query user."""
        place_ids = pc.unique(pc.list_flatten(pool["liked"]))
        column_count = len(place_ids) + 1
        pool_likes = RaggedHistories.from_ids(pool["liked"], place_ids)
        query_likes = RaggedHistories.from_ids(query_users["liked"], place_ids)
        targets = RaggedHistories.from_ids(query_users["targets"], place_ids)
        neighbors = RaggedHistories(
            np.concatenate([np.empty(0, int), *neighbor_rows]), np.cumsum([0, *map(len, neighbor_rows)])
        )
        bands = np.floor(ACTIVITY_BANDS_PER_OCTAVE * np.log2(pool_likes.lengths)).astype(int)
        band_count = bands.max(initial=0) + 1

        band_matrix = RaggedHistories(bands, np.arange(len(bands) + 1)).to_sparse_matrix(band_count)  # [pool, band]
        like_matrix = pool_likes.to_sparse_matrix(column_count)  # [pool, place]
        neighbor_matrix = neighbors.to_sparse_matrix(len(pool))  # [query, pool]
        target_matrix = targets.to_sparse_matrix(column_count)  # [query, place]
        # Drop targets that the user liked before: sharing such a place would trivially predict a repeat visit.
        target_matrix -= target_matrix * (query_likes.to_sparse_matrix(column_count) > 0)

        band_like_rates = sp.diags_array(1 / np.maximum(band_matrix.sum(0), 1)) @ band_matrix.T @ like_matrix
        expected_hits = ((target_matrix @ band_like_rates.T) * (neighbor_matrix @ band_matrix)).sum(1)
        hits = ((neighbor_matrix @ like_matrix) * target_matrix).sum(1)
        return cls(hits, expected_hits, query_likes.lengths)

    @property
    def by_user(self) -> np.ndarray:
        """Per-user values whose mean is the lift. The array is empty if no hit is expected."""
        return self.hits / self.expected_hits.mean() if self.expected_hits.any() else np.empty(0)

    def summarize_metrics(self) -> dict[str, float]:
        """Return the lift over all users, and over each history-length bucket that has expected hits."""
        bucket_masks = {"lift": self.lengths > 0}
        for lower, upper in pairwise((*HISTORY_LENGTH_BOUNDS, np.inf)):
            name = f"lift {lower}-{upper - 1}" if upper < np.inf else f"lift {lower}+"
            bucket_masks[name] = (lower <= self.lengths) & (self.lengths < upper)
        lifts = {}
        for name, mask in bucket_masks.items():
            expected_hit_count = self.expected_hits[mask].sum()
            if expected_hit_count:
                lifts[name] = float(self.hits[mask].sum() / expected_hit_count)
        return lifts


def _sample_users(users: pa.Table, max_count: int, seed: int) -> pa.Table:
    rows = np.random.default_rng(seed).permutation(len(users))[:max_count]
    return users.take(np.sort(rows))


def sample_pool_and_query_users(
    users: pa.Table,
    held_out: pa.Table,
    settings: ServingSettings,
    seed: int,
    max_query_count: int = MAX_QUERY_USER_COUNT,
) -> tuple[pa.Table, ...]:
    """Return a sample of the `users` who are eligible as neighbors, and one of the `held_out` users with a like."""
    query_users = held_out.filter(pc.greater(pc.list_value_length(held_out["liked"]), 0))
    pool = users.filter(pc.greater_equal(users["like_count"], settings.min_neighbour_likes))
    return _sample_users(pool, MAX_POOL_SIZE, seed), _sample_users(query_users, max_query_count, seed)


def find_neighbor_rows(model: LoadedModel, pool: pa.Table, query_users: pa.Table) -> list[np.ndarray]:
    """Return the rows of `pool` that the API would return as the TOP_K neighbors of each query user."""
    if not len(pool) or not len(query_users):
        return [np.empty(0, int)] * len(query_users)
    user_index = UserEmbeddingIndex.from_users(model, pool)
    results = user_index.find_nearest(query_users["user_id"].to_pylist(), build_user_contexts(query_users), TOP_K)
    return [np.empty(0, int) if result is None else result.rows for result in results]


def evaluate_similar_users(model: LoadedModel, pool: pa.Table, query_users: pa.Table) -> NeighborLift:
    """Return the lift of the neighbors that `model` finds in `pool` for `query_users`."""
    return NeighborLift.from_neighbors(pool, query_users, find_neighbor_rows(model, pool, query_users))
