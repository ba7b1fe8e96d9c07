"""Stage 5, apply rules: backfills a short list, then applies boosts, fatigue, diversity and caps, or an auction."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.core.schema import MAX_K
from dujour.recommend.auction import Auction
from dujour.recommend.candidates import Candidates, RequestContext, SourceName, SourceResult, add_source
from dujour.recommend.category_cap import CategoryCap
from dujour.recommend.place_similarity import compute_similarity
from dujour.recommend.popularity import MAX_POPULARITY_SCORE
from dujour.recommend.recommender import Recommender
from dujour.recommend.retrieval import find_boosted_source
from dujour.recommend.scoring import run_second_stage, scale_scores
from dujour.registry.artifacts import ScoreType

MIN_POOL_SIZE = 100
POOL_SIZE_FACTOR = 5


class AuctionTerms(NamedTuple):
    catalog_bids: np.ndarray  # one per catalog row, or NaN
    request_bids: Mapping[str, float]  # by place id; they override `catalog_bids`
    reserve: float


class ListRules(NamedTuple):
    """How a list is built from the ranked candidates."""

    k: int
    diversity: float = 0  # the weight of the penalty for similarity to higher-ranked places, from 0 to 1
    auction_terms: AuctionTerms | None = None
    max_per_category: int = 0
    rescoring_pool_size: int = 0  # the minimum number of candidates to apply boosts and fatigue to; 0 if there are none

    @property
    def pool_size(self) -> int:
        """The number of places, after any rescoring, from which the `k` places are chosen."""
        return get_pool_size(self.k) if self.diversity or self.max_per_category else self.k

    @property
    def candidate_count(self) -> int:
        """The minimum number of ranked candidates that `apply_rules` works on."""
        return max(self.pool_size, self.rescoring_pool_size)


def get_pool_size(k: int) -> int:
    """Return the number of candidates for a rule that chooses `k` places by more than their scores."""
    return min(max(MIN_POOL_SIZE, POOL_SIZE_FACTOR * k), MAX_K)


def _backfill_with_popular(
    recommender: Recommender, request: RequestContext, candidates: Candidates, count: int
) -> Candidates:
    """Extend `candidates` to `count` with popular places in the request's scope, scored below the model's."""
    model_count = len(candidates.rows)
    scope = request.scope.exclude_rows(candidates.rows) if model_count else request.scope
    popular = recommender.catalog.popularity.rank_places(
        count - model_count, scope, request.history.home_region, request.point
    )
    if not len(popular.rows):
        return candidates
    score_offset = float(candidates.scores[-1]) - MAX_POPULARITY_SCORE if model_count else 0
    sources = dict(candidates.sources)
    add_source(sources, SourceName.POPULAR, SourceResult(popular.rows, popular.scores))
    return candidates._replace(
        rows=np.concatenate([candidates.rows, popular.rows]),
        scores=np.concatenate([candidates.scores, popular.scores + score_offset]),
        sources=sources,
        from_model=bool(model_count),
    )


def _add_boosted_to_fallback(recommender: Recommender, request: RequestContext, popular: Candidates) -> Candidates:
    """Return the list `popular` with the boosted places that it lacks, whose scores are on the same scale."""
    boosted = find_boosted_source(recommender, request._replace(scope=request.scope.exclude_rows(popular.rows)))
    assert boosted.scores is not None
    return popular._replace(
        rows=np.concatenate([popular.rows, boosted.rows]),
        scores=np.concatenate([popular.scores, boosted.scores]),
        sources={**popular.sources, SourceName.BOOSTED: boosted},
    )


def _rescore_candidates(
    recommender: Recommender, request: RequestContext, candidates: Candidates, count: int
) -> Candidates:
    """Apply the boosts and the fatigue of `request`, and return the top `count` of `candidates`."""
    if request.adjustments.boosted_rows and not candidates.from_model:
        candidates = _add_boosted_to_fallback(recommender, request, candidates)
    score_type = candidates.score_type if candidates.from_model else "order"
    scores = scale_scores(candidates.scores, score_type, request.adjustments.compute_factors(candidates.rows))
    return candidates._replace(scores=scores).select_rows(top_k_indices(scores, count))


def _diversify_list(
    recommender: Recommender, pool: Candidates, k: int, diversity: float, cap: CategoryCap | None = None
) -> Candidates:
    """Select `k` of `pool` by maximal marginal relevance (Carbonell and Goldstein 1998). The best place stays first."""
    if not len(pool.rows):
        return pool
    scores = pool.scores.astype(np.float64)
    rows = pool.rows.tolist()
    similarity = compute_similarity(recommender, rows, rows)
    relevance = (1 - diversity) * (scores - scores.min()) / (np.ptp(scores) or 1)
    selected_indices: list[int] = []
    max_similarity = np.zeros(len(scores))  # to any selected place
    for _ in rows:
        best_index = int(np.argmax(relevance - diversity * max_similarity))
        relevance[best_index] = -np.inf
        if cap and not cap.try_add(rows[best_index]):
            continue
        selected_indices.append(best_index)
        if len(selected_indices) == k:
            break
        max_similarity = np.maximum(max_similarity, similarity[best_index])
    return pool.select_rows(np.array(selected_indices, np.int64))


def _cap_categories(
    recommender: Recommender, request: RequestContext, pool: Candidates, rules: ListRules
) -> Candidates:
    """Select `rules.k` of `pool` within the cap. If too few fit, up to MAX_K popular places are tried next."""
    cap = CategoryCap(recommender.catalog, rules.max_per_category, request.adjustments.pinned_rows)
    if rules.diversity:
        selected = _diversify_list(recommender, pool, rules.k, rules.diversity, cap)
    else:
        selected = pool.select_rows(np.array(cap.select_indices(pool.rows.tolist(), rules.k), np.int64))
    missing_count = rules.k - len(selected.rows)
    pool_size = len(pool.rows)
    if not missing_count or pool_size < rules.pool_size:  # A short pool has every place in scope.
        return selected
    extended = _backfill_with_popular(recommender, request, pool, pool_size + MAX_K)
    extra_indices = np.array(cap.select_indices(extended.rows[pool_size:].tolist(), missing_count), np.int64)
    extra = extended.select_rows(extra_indices + pool_size)
    return selected._replace(
        rows=np.concatenate([selected.rows, extra.rows]),
        scores=np.concatenate([selected.scores, extra.scores]),
        sources=extended.sources,
    )


def _predict_click_probabilities(
    recommender: Recommender, request: RequestContext, candidates: Candidates
) -> tuple[ScoreType, np.ndarray]:
    """Return the score type, and the probability that the user clicks each of `candidates`.

    A calibrated model gives absolute probabilities. Otherwise they sum to 1: a softmax of the scores, or uniform if
    the scores are only an order. A place that the model cannot score gets the median.
    """
    candidate_count = len(candidates.rows)
    probabilities = np.ones(candidate_count)
    if not (candidates.from_model and candidate_count) or candidates.score_type == "order":
        return "order", probabilities / max(1, candidate_count)
    is_scored = (recommender.model_rows[candidates.rows] >= 0) | (recommender.ranking_index is not None)
    is_calibrated = candidates.score_type == "calibrated"
    if is_calibrated:
        [predictions] = run_second_stage(recommender, [request], [candidates.select_rows(is_scored)], "chance")
    else:
        scores = candidates.scores[is_scored].astype(np.float64)
        predictions = np.exp(scores - scores.max())
    probabilities[is_scored] = predictions
    probabilities[~is_scored] = np.median(predictions)
    return candidates.score_type, probabilities if is_calibrated else probabilities / probabilities.sum()


def _run_auction(
    recommender: Recommender, request: RequestContext, candidates: Candidates, terms: AuctionTerms
) -> Candidates:
    """Order `candidates` by expected value, which becomes their score."""
    place_ids = recommender.catalog.ids
    bids = [terms.request_bids.get(place_ids[row], terms.catalog_bids[row]) for row in candidates.rows.tolist()]
    score_type, probabilities = _predict_click_probabilities(recommender, request, candidates)
    auction = Auction.run(np.array(bids, np.float64), probabilities, score_type, terms.reserve)
    return candidates._replace(rows=candidates.rows[auction.order], scores=auction.expected_values, auction=auction)


def apply_rules(
    recommender: Recommender, request: RequestContext, candidates: Candidates, rules: ListRules
) -> Candidates:
    """Return the final list of up to `rules.k` places, from the ranked `candidates`."""
    if len(candidates.rows) < rules.candidate_count:
        candidates = _backfill_with_popular(recommender, request, candidates, rules.candidate_count)
    if rules.rescoring_pool_size:
        candidates = _rescore_candidates(recommender, request, candidates, rules.pool_size)
    if rules.max_per_category:
        return _cap_categories(recommender, request, candidates, rules)
    if rules.auction_terms:
        return _run_auction(recommender, request, candidates, rules.auction_terms)
    if rules.diversity:
        return _diversify_list(recommender, candidates, rules.k, rules.diversity)
    return candidates
