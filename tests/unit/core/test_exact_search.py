"""Tests the sharded exact search against a full sort."""

import numpy as np
import pytest

from dujour.core import exact_search
from dujour.core.exact_search import ExactSearch


@pytest.mark.parametrize("scores_per_shard", [100, 1000, 10**6])
@pytest.mark.parametrize("allowed_fraction", [0, 0.02, 0.9])
def test_search_top_k_matches_a_full_sort(monkeypatch, scores_per_shard, allowed_fraction):
    monkeypatch.setattr(exact_search, "MAX_SCORES_PER_SHARD", scores_per_shard)
    monkeypatch.setattr(exact_search, "QUERIES_PER_BATCH", 8)
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((503, 6), np.float32)
    queries = rng.standard_normal((19, 6), np.float32)
    allowed_mask = rng.random(len(vectors)) < allowed_fraction
    excluded_rows = [rng.choice(len(vectors), 20 * index).tolist() for index in range(len(queries))]

    results = list(ExactSearch(vectors, allowed_mask).search_top_k(queries, 10, excluded_rows))

    for query, query_excluded_rows, result in zip(queries, excluded_rows, results, strict=True):
        scores = vectors @ query
        expected_rows = [row for row in np.argsort(-scores) if allowed_mask[row] and row not in query_excluded_rows]
        assert result.rows.tolist() == expected_rows[:10]
        np.testing.assert_allclose(result.scores, scores[expected_rows[:10]], atol=1e-5)
