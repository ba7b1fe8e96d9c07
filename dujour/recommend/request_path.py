"""Chains the stages that build a list. The API, the commands, the exports and the offline gate all call these.

    stage                   function                              module
    1 load user context     load_user_context                     user_context.py
    2 retrieve candidates   retrieve_candidates                   retrieval.py
    3 filter                filter_candidates                     filtering.py
    4 rank                  rank_candidates                       scoring.py
    5 apply rules           apply_rules                           reranking.py
    6 paginate              paginate_list                         pagination.py
    7 log impressions       build_impression_rows                 impressions.py

Stages 2 to 5 depend on the model, so they run once for each arm. `service.py` runs the others around them, and the
part of stage 5 that follows interleaving, which is in slots.py.
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.recommend.candidates import Candidates, RequestContext
from dujour.recommend.filtering import filter_candidates
from dujour.recommend.recommender import Recommender
from dujour.recommend.reranking import ListRules, apply_rules, get_pool_size
from dujour.recommend.retrieval import (
    build_ranking_query,
    get_query_embeddings,
    retrieve_candidates,
    retrieve_similar_places,
)
from dujour.recommend.scoring import compute_log_reciprocal_ranks, rank_candidates, run_second_stage

# The requests in memory at a time. A ranker holds the features of every candidate of each.
_BATCH_SIZE = 5000
_RANKER_BATCH_SIZE = 128


def _finish_lists(
    recommender: Recommender, requests: Sequence[RequestContext], retrieved: Sequence[Candidates], rules: ListRules
) -> list[Candidates]:
    """Run stages 3 to 5 on the candidates that were `retrieved` for each of `requests`."""
    filtered = [
        filter_candidates(recommender.catalog, request, candidates)
        for request, candidates in zip(requests, retrieved, strict=True)
    ]
    # A boost may raise any candidate, so none is dropped before it applies.
    ranked_count = sys.maxsize if rules.rescoring_pool_size else rules.pool_size
    ranked = rank_candidates(recommender, requests, filtered, ranked_count)
    return [
        apply_rules(recommender, request, candidates, rules)
        for request, candidates in zip(requests, ranked, strict=True)
    ]


def build_lists(recommender: Recommender, requests: Sequence[RequestContext], rules: ListRules) -> list[Candidates]:
    """Run stages 2 to 5 on one batch of `requests`, and return each one's list."""
    # The sources of a ranker together propose enough candidates to rescore.
    count = rules.pool_size if recommender.ranking_index else rules.candidate_count
    return _finish_lists(recommender, requests, retrieve_candidates(recommender, requests, count), rules)


def _split_batches(recommender: Recommender, count: int) -> Iterator[slice]:
    batch_size = _RANKER_BATCH_SIZE if recommender.ranking_index else _BATCH_SIZE
    return (slice(start, start + batch_size) for start in range(0, count, batch_size))


def iter_ruled_lists(
    recommender: Recommender, requests: Sequence[RequestContext], rules: ListRules
) -> Iterator[Candidates]:
    """Yield the list for each of any number of `requests`, building them in batches."""
    for batch in _split_batches(recommender, len(requests)):
        yield from build_lists(recommender, requests[batch], rules)


def iter_lists(recommender: Recommender, requests: Sequence[RequestContext], k: int) -> Iterator[Candidates]:
    """Yield the top `k` places for each of any number of `requests`, with no other rule."""
    return iter_ruled_lists(recommender, requests, ListRules(k))


def _personalize_similar_places(recommender: Recommender, request: RequestContext, similar: Candidates) -> Candidates:
    """Order `similar` by the geometric mean of two reciprocal ranks: by similarity, and by the user's scores."""
    [user_scores] = score_places(recommender, [request], [similar.rows])
    scores = (compute_log_reciprocal_ranks(similar.scores) + compute_log_reciprocal_ranks(user_scores)) / 2
    return similar._replace(scores=scores, score_type="relative").select_rows(top_k_indices(scores, len(scores)))


def build_similar_list(
    recommender: Recommender, request: RequestContext, place_id: str, rules: ListRules
) -> Candidates:
    """Run stages 2 to 5 for the places most similar to `place_id`, personalized if the model knows a liked place."""
    model = recommender.model
    is_personalized = model and any(liked_id in model.row_by_place_id for liked_id in request.history.liked)
    count = max(rules.candidate_count, get_pool_size(rules.k) if is_personalized else 0)
    candidates = retrieve_similar_places(recommender, request, place_id, count)
    if is_personalized and len(candidates.rows):
        candidates = _personalize_similar_places(recommender, request, candidates)
    [similar_places] = _finish_lists(recommender, [request], [candidates], rules)
    return similar_places


def score_places(
    recommender: Recommender, requests: Sequence[RequestContext], rows_by_request: Sequence[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the model's score of each request's catalog rows, in their order and with no filter.

    A calibrated model gives click probabilities. A place that the model cannot score gets NaN.
    """
    model = recommender.model
    assert model
    for batch in _split_batches(recommender, len(requests)):
        batch_requests = requests[batch]
        batch_rows = rows_by_request[batch]
        if model.info.candidates:
            candidates = [Candidates(rows, np.zeros(len(rows)), {}, from_model=True) for rows in batch_rows]
            if recommender.ranking_index:
                queries = get_query_embeddings(recommender, model, batch_requests)
                for index, (request, query) in enumerate(zip(batch_requests, queries, strict=True)):
                    ranking_query = build_ranking_query(recommender, request, query)
                    candidates[index] = candidates[index]._replace(ranking_query=ranking_query)
            output_name = "chance" if model.info.meaning == "calibrated" else "score"
            batch_scores = run_second_stage(recommender, batch_requests, candidates, output_name)
        else:
            encoded = model.encode([request.model_inputs for request in batch_requests])
            batch_scores = [
                model.place_vectors[recommender.model_rows[rows]] @ query
                for rows, query in zip(batch_rows, encoded.queries, strict=True)
            ]
        for rows, scores in zip(batch_rows, batch_scores, strict=True):
            yield scores if recommender.ranking_index else np.where(recommender.model_rows[rows] >= 0, scores, np.nan)
