"""A holdout from the training data, for early stopping and other model selection."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.dataset import LikeDataset

MAX_USERS = 3000
MAX_CANDIDATES = 20_000  # Bounds the cost of a validation, whatever the size of the catalog.


@dataclass(frozen=True)
class ValidationSet:
    """The last like of each sampled user, to be ranked among the candidates that the user has not liked."""

    histories: RaggedHistories
    gaps: np.ndarray  # aligned with `histories.places`. A history's last gap ends at its target.
    targets: np.ndarray
    candidates: np.ndarray
    excluded_pairs: tuple[np.ndarray, np.ndarray]  # user indices and candidate indices
    places_per_candidate: float  # the inverse of the candidates' sampling rate

    @classmethod
    def split_likes(
        cls, likes: LikeDataset, catalog_size: int, rng: np.random.Generator
    ) -> tuple["ValidationSet", LikeDataset]:
        """Return the validation set, and `likes` without its targets."""
        histories = likes.histories
        eligible_users = np.flatnonzero(histories.lengths >= 2)
        users = np.sort(rng.permutation(eligible_users)[: min(MAX_USERS, len(eligible_users) // 2)])
        last_entries = histories.starts[users + 1] - 1
        train_likes = likes.delete_entries(last_entries)
        liked_places = np.flatnonzero(np.bincount(histories.places))
        candidates = rng.permutation(liked_places)[:MAX_CANDIDATES]
        validation_set = cls(
            histories=train_likes.histories.select_users(users),
            gaps=train_likes.histories.select_values(users, np.delete(likes.compute_gaps(), last_entries)),
            targets=histories.places[last_entries],
            candidates=candidates,
            excluded_pairs=histories.select_users(users).to_sparse_matrix(catalog_size)[:, candidates].nonzero(),
            places_per_candidate=len(liked_places) / max(1, len(candidates)),
        )
        return validation_set, train_likes

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([self.targets, self.candidates])

    def encode_users(self, encode_fn: Callable[[np.ndarray, np.ndarray], np.ndarray], max_history: int) -> np.ndarray:
        """Return each user's query from `encode_fn`, which receives padded batches of histories and of their gaps."""
        places, gaps = (np.pad(values, (1, 0)) for values in (self.histories.places, self.gaps))
        entries = RaggedHistories(np.arange(1, len(places)), self.histories.starts)
        return entries.encode_in_batches(lambda batch: encode_fn(places[batch], gaps[batch]), max_history)

    def compute_margins(self, queries: np.ndarray, place_vectors: np.ndarray) -> np.ndarray:
        """Return [users, candidates]: each candidate's score minus that of the user's target.

        `queries` has a row per user, and `place_vectors` a row for each of `self.places`.
        """
        target_vectors, candidate_vectors = np.split(place_vectors, [len(queries)])
        margins = queries @ candidate_vectors.T
        margins -= np.einsum("ij,ij->i", queries, target_vectors)[:, None]
        margins[self.excluded_pairs] = 0
        return margins

    def compute_ndcg(self, margins: np.ndarray) -> float:
        """Return NDCG with no cutoff, minus its minimum. Every user contributes, so it is less noisy than NDCG@10."""
        ranks = np.count_nonzero(margins > 0, axis=1)
        min_ndcg = 1 / np.log2(2 + len(self.candidates) * self.places_per_candidate)
        return float(np.mean(1 / np.log2(2 + ranks * self.places_per_candidate)) - min_ndcg)
