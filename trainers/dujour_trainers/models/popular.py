"""The popularity baseline: ranks places by their recent likes, with a boost for those in or near the user's region."""

import itertools

import keras
import numpy as np
import scipy.sparse as sp
from keras import ops

from dujour.core.array_utils import l2_normalize
from dujour.core.time_units import SECONDS_PER_DAY
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.config import PopularSettings
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.checkpoint import Checkpoint

REGION_EMBEDDING_DIM = 64
MAX_VALIDATION_REGIONS = 100
DCG_CUTOFF = 100
MIN_REMAINING_SECONDS = 0.5  # The grid search stops when less of the time budget remains.


def compute_dcg(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the sum of the gains of the indices `targets` up to rank DCG_CUTOFF by `scores`. A target loses ties."""
    last_index = min(DCG_CUTOFF, len(scores) - 1)  # One score beyond the cutoff tells rank DCG_CUTOFF from the rest.
    negated_top_scores = np.sort(np.partition(-scores, last_index)[: last_index + 1])
    ranks = np.searchsorted(negated_top_scores, -scores[targets], side="right")
    return float(np.sum(1 / np.log2(1 + ranks[ranks <= DCG_CUTOFF])))


class RegionEncoder(keras.layers.Layer):
    """Looks up the query of a region in a fixed table. An unknown region gets row 0."""

    def __init__(self, queries: np.ndarray) -> None:
        super().__init__()
        self.queries = self.add_weight(shape=queries.shape, initializer="zeros", trainable=False)
        self.queries.assign(queries)

    def call(self, history: Tensor, region: Tensor) -> dict[str, Tensor]:
        in_vocabulary = ops.logical_and(region > 0, region < self.queries.shape[0])
        query = ops.take(self.queries, ops.where(in_vocabulary, region, 0), axis=0)
        return {"query": query, "taste": query[:, :-1]}


class PopularTrainer(Trainer):
    settings: PopularSettings

    def _compute_region_embeddings(self, likes: LikeDataset) -> np.ndarray:
        """Return a unit vector per region, similar to those of the regions that its residents visit. Row 0 is zero."""
        region_count = len(self.catalog.region_names) + 1
        home_regions = likes.home_regions[likes.histories.user_indices]
        visited_regions = self.catalog.regions[likes.histories.places]
        visit_counts = sp.csr_array(
            (np.ones(len(home_regions)) * (visited_regions > 0), (home_regions, visited_regions)),
            shape=(region_count, region_count),
        )
        visit_fractions = sp.diags_array(1 / np.maximum(visit_counts.sum(1), 1)) @ visit_counts
        affinities = visit_fractions + sp.eye_array(region_count) / 2
        random_matrix = self.rng.standard_normal((region_count, min(region_count, REGION_EMBEDDING_DIM)))
        embeddings = l2_normalize(affinities @ np.linalg.qr(random_matrix)[0])
        embeddings[0] = 0
        return embeddings.astype(np.float32)

    def _compute_log_popularity(self, places: np.ndarray, timestamps: np.ndarray, window_days: int) -> np.ndarray:
        """Return log1p of each place's like count in the last `window_days` (0 for all). Total counts break ties."""
        window_start = timestamps.max(initial=0) - window_days * SECONDS_PER_DAY
        recent_places = places[timestamps > window_start] if window_days else places
        total_counts = np.bincount(places, minlength=self.catalog.size)
        recent_counts = np.bincount(recent_places, minlength=self.catalog.size)
        return np.log1p(recent_counts + total_counts / (total_counts.max() + 1))

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Select the window and the region weight by grid search, on the DCG of the newest likes."""
        self.region_embeddings = self._compute_region_embeddings(likes)
        older_entries, newer_entries = likes.split_by_time()
        users = likes.histories.user_indices
        places = likes.histories.places
        place_regions = self.catalog.regions
        # A validation user's region is that of their last older like, because the home region leaks the newer likes.
        user_regions = np.zeros(len(likes.home_regions), np.int32)
        user_regions[users[older_entries]] = place_regions[places[older_entries]]
        newer_entries = newer_entries[np.isin(users[newer_entries], users[older_entries])]
        query_regions = user_regions[users[newer_entries]]
        targets = places[newer_entries]
        largest_regions = np.argsort(-np.bincount(query_regions))[:MAX_VALIDATION_REGIONS]
        validation_regions = [region for region in largest_regions if region in query_regions]
        dcg = {}
        for window_days, weight in itertools.product(self.settings.window_days, self.settings.region_weights):
            popularity = self._compute_log_popularity(
                places[older_entries], likes.timestamps[older_entries], window_days
            )
            dcg[window_days, weight] = 0.0
            for region in validation_regions:
                similarities = self.region_embeddings @ self.region_embeddings[region]
                scores = popularity + weight * similarities[place_regions]
                dcg[window_days, weight] += compute_dcg(scores, targets[query_regions == region])
            if budget.remaining_seconds < MIN_REMAINING_SECONDS:
                break
        # Ties go to the whole log, then to the longer window, then to the larger weight.
        self.window_days, self.region_weight = max(dcg, key=lambda params: (dcg[params], params[0] == 0, params))
        self.details |= {"window_days": self.window_days, "region_weight": self.region_weight}
        self.fine_tune(likes, 0, budget)
        self.report_metrics(0, {"window_days": self.window_days, "region_weight": self.region_weight})

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        self.log_popularity = self._compute_log_popularity(likes.histories.places, likes.timestamps, self.window_days)

    def build_servable(self) -> ServableModel:
        embeddings = self.region_embeddings
        queries = np.column_stack([self.region_weight * embeddings, np.ones(len(embeddings))])
        place_vectors = np.column_stack([embeddings[self.catalog.regions], self.log_popularity])
        return ServableModel(RegionEncoder(queries), place_vectors[1:], max_history=1)
