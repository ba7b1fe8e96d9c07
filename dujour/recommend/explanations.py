"""The fields that `explain` adds to a place: similar liked places, its candidate sources and its main features."""

from contextlib import suppress
from typing import Any

import numpy as np

from dujour.core.errors import DujourError
from dujour.ranking.explanation import FeatureContribution, find_main_features
from dujour.recommend.candidates import Candidates, RequestContext, merge_source_rows
from dujour.recommend.place_similarity import compute_similarity
from dujour.recommend.recommender import Recommender
from dujour.recommend.scoring import compute_candidate_features

MAX_CITED_LIKES = 2
CITED_HISTORY_LENGTH = 200
_PLACES_PER_MODEL_CALL = 50  # Each place is scored once per feature, and a model server limits the size of a batch.


def _find_similar_likes(recommender: Recommender, request: RequestContext, ranked: Candidates) -> list[list[int]]:
    """Return, per place, the catalog rows of the most similar recent likes, never private or barred ones."""
    liked_ids = request.history.liked[-CITED_HISTORY_LENGTH:] if ranked.from_model else ()
    liked_rows = np.array(recommender.catalog.find_public_rows(liked_ids), np.int64)
    is_other_place = ranked.rows[:, None] != liked_rows
    similarity_matrix = compute_similarity(recommender, ranked.rows.tolist(), liked_rows.tolist()) * is_other_place
    cited_rows = []
    for similarities in similarity_matrix:
        top_indices = np.argsort(-similarities)[:MAX_CITED_LIKES]
        cited_rows.append([int(liked_rows[index]) for index in top_indices if similarities[index] > 0])
    return cited_rows


def _find_source_names(ranked: Candidates) -> list[list[str]]:
    """Return, per place, the names of the sources that proposed it."""
    rows_by_source = {name: set(source.rows.tolist()) for name, source in ranked.sources.items()}
    return [[name for name, rows in rows_by_source.items() if row in rows] for row in ranked.rows.tolist()]


def _attribute_scores(
    recommender: Recommender, request: RequestContext, ranked: Candidates
) -> list[list[FeatureContribution]]:
    """Return, per place, the ranker's features that raise its score most above that of the other candidates."""
    model = recommender.model
    assert model
    all_rows = merge_source_rows(ranked.sources)
    all_rows = all_rows[request.scope.build_mask(all_rows, recommender.catalog.is_eligible)]
    features = compute_candidate_features(recommender, ranked._replace(rows=all_rows))

    def score_variants(variants: np.ndarray, candidate_indices: np.ndarray) -> np.ndarray:
        model_rows = recommender.model_rows[all_rows[candidate_indices]]
        return model.score_second_stage([request.model_inputs], [model_rows], features=[variants])[0]

    indices = all_rows.searchsorted(ranked.rows).tolist()
    main_features = []
    for start in range(0, len(indices), _PLACES_PER_MODEL_CALL):
        batch_indices = indices[start : start + _PLACES_PER_MODEL_CALL]
        main_features += find_main_features(features, model.info.features, batch_indices, score_variants)
    return main_features


def explain_list(recommender: Recommender, request: RequestContext, ranked: Candidates) -> dict[int, dict[str, Any]]:
    """Return the response fields `because`, `sources` and, for a ranker, `features`, by catalog row.

    `features` is omitted if the model server fails, because the list itself is still valid.
    """
    cited_rows = _find_similar_likes(recommender, request, ranked)
    explanations: list[dict[str, Any]] = [
        {"because": recommender.catalog.get_place_summaries(rows), "sources": source_names}
        for rows, source_names in zip(cited_rows, _find_source_names(ranked), strict=True)
    ]
    if ranked.ranking_query:
        with suppress(DujourError, TimeoutError):
            for explanation, features in zip(
                explanations, _attribute_scores(recommender, request, ranked), strict=True
            ):
                explanation["features"] = [feature._asdict() for feature in features]
    return dict(zip(ranked.rows.tolist(), explanations, strict=True))
