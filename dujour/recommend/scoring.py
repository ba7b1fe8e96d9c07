"""Stage 4, rank: scores the candidates with the model's second stage and by distance, and keeps the best."""

from collections.abc import Sequence

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.ranking.features import compute_features
from dujour.recommend.candidates import Candidates, RequestContext
from dujour.recommend.geo_index import compute_distance_decay
from dujour.recommend.recommender import Recommender
from dujour.registry.artifacts import ScoreType


def compute_candidate_features(recommender: Recommender, candidates: Candidates) -> np.ndarray:
    """Return the ranker's features, of shape [len(candidates.rows), len(model.info.features)]."""
    assert recommender.model
    assert candidates.ranking_query
    info = recommender.model.info
    return compute_features(candidates.ranking_query, candidates.rows, info.features, info.source_names)


def run_second_stage(
    recommender: Recommender,
    requests: Sequence[RequestContext],
    candidates_by_request: Sequence[Candidates],
    output_name: str = "score",
) -> list[np.ndarray]:
    """Return the output `output_name` of the model's signature `score`, for the candidates of each request."""
    assert recommender.model
    features = None
    if recommender.ranking_index:
        features = [compute_candidate_features(recommender, candidates) for candidates in candidates_by_request]
    users = [request.model_inputs for request in requests]
    model_rows = [recommender.model_rows[candidates.rows] for candidates in candidates_by_request]
    return recommender.model.score_second_stage(users, model_rows, output_name, features)


def compute_log_reciprocal_ranks(scores: np.ndarray) -> np.ndarray:
    """Return log(1 / rank) for each of `scores`. Equal scores share the best of their ranks."""
    return np.asarray(-np.log(np.sort(-scores).searchsorted(-scores) + 1))


def scale_scores(scores: np.ndarray, score_type: ScoreType, factors: np.ndarray) -> np.ndarray:
    """Multiply the probability that each score stands for by its positive factor.

    A score that is only an order stands for a probability of 1 / rank (Zipf's law), and becomes a log-probability.
    """
    if score_type == "calibrated":  # Only the places that backfill a list have negative scores.
        return np.asarray(scores * np.where(scores < 0, 1 / factors, factors))
    if score_type == "order":
        scores = compute_log_reciprocal_ranks(scores)
    return np.asarray(scores + np.log(factors))


def apply_distance_prior(scores: np.ndarray, score_type: ScoreType, distances_km: np.ndarray) -> np.ndarray:
    """Scale each score by the decay of its distance.

    A candidate with no position counts as the farthest one. If none has a position, the scores are unchanged.
    """
    if np.isnan(distances_km).all():
        return scores
    decay = compute_distance_decay(np.nan_to_num(distances_km, nan=np.nanmax(distances_km)))
    return scale_scores(scores, score_type, decay)


def rank_candidates(
    recommender: Recommender, requests: Sequence[RequestContext], candidates_by_request: Sequence[Candidates], k: int
) -> list[Candidates]:
    """Return the top `k` candidates of each request, in descending order of score."""
    scores_by_request = [candidates.scores for candidates in candidates_by_request]
    unscored_indices = [
        index
        for index, candidates in enumerate(candidates_by_request)
        if candidates.needs_second_stage and len(candidates.rows)
    ]
    if unscored_indices:
        unscored_requests = [requests[index] for index in unscored_indices]
        unscored_candidates = [candidates_by_request[index] for index in unscored_indices]
        second_stage_scores = run_second_stage(recommender, unscored_requests, unscored_candidates)
        for index, scores in zip(unscored_indices, second_stage_scores, strict=True):
            scores_by_request[index] = scores
    ranked_candidates = []
    for request, candidates, scores in zip(requests, candidates_by_request, scores_by_request, strict=True):
        if request.point:
            distances_km = recommender.catalog.positions.compute_distances_km(candidates.rows, request.point)
            scores = apply_distance_prior(scores, candidates.score_type, distances_km)
        elif candidates.is_filtered and len(scores) <= k:  # The result of one vector search is in order already.
            ranked_candidates.append(candidates)
            continue
        top_indices = top_k_indices(scores, k)
        ranked_candidates.append(candidates._replace(rows=candidates.rows[top_indices], scores=scores[top_indices]))
    return ranked_candidates
