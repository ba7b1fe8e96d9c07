"""Adds the catalog's new rows, which are in no index of a release, to the candidates of a request."""

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.inference.vector_index import VectorSearch
from dujour.recommend.candidates import CandidateScope, RequestContext, SourceResult
from dujour.recommend.catalog import Catalog
from dujour.recommend.recommender import Recommender
from dujour.recommend.row_sets import RowSet

NEW_PLACES_SOURCE = "new"
MAX_NEW_CANDIDATES = 30


def _select_new_rows(catalog: Catalog, scope: CandidateScope) -> np.ndarray:
    return np.asarray(catalog.new_rows[scope.build_mask(catalog.new_rows, catalog.is_eligible)])


def merge_new_places(
    recommender: Recommender,
    search: VectorSearch,
    query: np.ndarray,
    scope: CandidateScope,
    result: SourceResult,
    k: int,
) -> SourceResult:
    """Return the top `k` of the `result` of `search` and of the new places in `scope`, with their proxies' scores."""
    assert result.scores is not None
    rows = _select_new_rows(recommender.catalog, scope)
    rows = rows[recommender.model_rows[rows] >= 0]
    if not len(rows):
        return result
    scores = np.concatenate([result.scores, search.vectors.take(recommender.model_rows[rows], 0) @ query])
    top_indices = top_k_indices(scores, k)
    return SourceResult(np.concatenate([result.rows, rows])[top_indices], scores[top_indices])


def find_new_place_source(catalog: Catalog, request: RequestContext) -> SourceResult:
    """Return up to MAX_NEW_CANDIDATES new places in the scope of `request`, by their proxies' popularity near it."""
    rows = _select_new_rows(catalog, request.scope)
    if len(rows) <= MAX_NEW_CANDIDATES:
        return SourceResult(rows)
    scope = CandidateScope(RowSet(rows, len(catalog.features)))
    return SourceResult(
        *catalog.popularity.rank_places(MAX_NEW_CANDIDATES, scope, request.history.home_region, request.point)
    )
