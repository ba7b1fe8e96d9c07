"""Exact maximum inner product search for batches of queries."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import top_k_indices

QUERIES_PER_BATCH = 256
MAX_SCORES_PER_SHARD = 1 << 22
# The most extra rows that a search fetches to make up for excluded ones. If too few remain, it scans all rows.
MAX_OVERFETCH_COUNT = 1000

ExcludedRows = Sequence[int] | np.ndarray


class SearchResult(NamedTuple):
    """Row indices and their scores, in descending order of score."""

    rows: np.ndarray
    scores: np.ndarray


def get_fetch_count(k: int, excluded_rows: ExcludedRows) -> int:
    """Return the number of rows to fetch for the top `k` that are not in `excluded_rows`."""
    return k + min(len(excluded_rows), MAX_OVERFETCH_COUNT)


def find_retained_indices(rows: np.ndarray, excluded_rows: ExcludedRows) -> np.ndarray:
    """Return the ascending indices of the `rows` that are neither negative nor in `excluded_rows`."""
    if len(excluded_rows) > MAX_OVERFETCH_COUNT:
        return np.flatnonzero((rows >= 0) & np.isin(rows, excluded_rows, invert=True, kind="table"))
    skipped_rows = set(np.asarray(excluded_rows).tolist())  # For few rows, a set is faster than NumPy's setup.
    return np.array(
        [index for index, row in enumerate(rows.tolist()) if row >= 0 and row not in skipped_rows], np.int64
    )


def _select_top(rows: np.ndarray, scores: np.ndarray, k: int) -> SearchResult:
    top_indices = top_k_indices(scores, k)
    return SearchResult(rows[top_indices], scores[top_indices])


class ExactSearch:
    """Searches the rows of `vectors` for which `allowed_mask` is true.

    A large batch scans the rows in interleaved shards. The first shard gives each query a lower bound on its k-th
    score, and only the few scores above that bound are kept from the others.
    """

    def __init__(self, vectors: np.ndarray, allowed_mask: np.ndarray) -> None:
        self.vectors = vectors
        self.allowed_mask = allowed_mask.astype(bool)
        self._additive_mask = np.where(allowed_mask, 0, -np.inf).astype(np.float32)

    def _search_first_shard(
        self, queries: np.ndarray, k: int, excluded_rows: Sequence[ExcludedRows], shard_count: int
    ) -> Iterator[SearchResult]:
        shard_scores = queries @ self.vectors[::shard_count].T
        shard_scores += self._additive_mask[::shard_count]
        for scores, query_excluded_rows in zip(shard_scores, excluded_rows, strict=False):
            rows = np.asarray(query_excluded_rows, np.int64)
            scores[rows if shard_count == 1 else rows[rows % shard_count == 0] // shard_count] = -np.inf
            top_indices = top_k_indices(scores, k)
            yield SearchResult(top_indices * shard_count, scores[top_indices])

    def _find_scores_above(
        self, queries: np.ndarray, bounds: np.ndarray, shard_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each query's rows outside the first shard that score above its entry in `bounds`, and their scores."""
        matches = []
        for shard in range(1, shard_count):
            scores = queries @ self.vectors[shard::shard_count].T
            is_match = scores > bounds[:, None]
            is_match &= self.allowed_mask[shard::shard_count].copy()
            query_indices, columns = np.divmod(np.flatnonzero(is_match), scores.shape[1])
            matches.append((query_indices, columns * shard_count + shard, scores[query_indices, columns]))
        query_indices, rows, scores = map(np.concatenate, zip(*matches, strict=True))
        order = query_indices.argsort(kind="stable")
        for indices in np.split(order, np.bincount(query_indices, minlength=len(queries)).cumsum()[:-1]):
            yield rows[indices], scores[indices]

    def _search_batch(
        self, queries: np.ndarray, k: int, excluded_rows: Sequence[ExcludedRows]
    ) -> Iterator[SearchResult]:
        shard_count = max(1, math.ceil(len(queries) * len(self.vectors) / MAX_SCORES_PER_SHARD))
        first_results = list(self._search_first_shard(queries, k, excluded_rows, shard_count))
        if shard_count == 1:
            yield from first_results
            return
        bounds = np.array([scores[-1] if len(scores) == k else -np.inf for _, scores in first_results], np.float32)
        matches = self._find_scores_above(queries, bounds, shard_count)
        for first, (rows, scores), query_excluded_rows in zip(first_results, matches, excluded_rows, strict=False):
            scores[np.isin(rows, query_excluded_rows)] = -np.inf
            yield _select_top(np.append(first.rows, rows), np.append(first.scores, scores), k)

    def search_top_k(
        self, queries: np.ndarray, k: int, excluded_rows: Sequence[ExcludedRows]
    ) -> Iterator[SearchResult]:
        """Yield the top `k` rows for each of `queries` [queries, embedding_dim], without its `excluded_rows`."""
        for start in range(0, len(queries), QUERIES_PER_BATCH):
            batch = slice(start, start + QUERIES_PER_BATCH)
            yield from self._search_batch(queries[batch], k, excluded_rows[batch])
