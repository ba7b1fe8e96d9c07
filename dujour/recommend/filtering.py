"""Stage 3, filter: removes the candidates that are ineligible, or that the request's options exclude.

The options become a CandidateScope, which retrieval also applies, so that a filter does not shorten a list.
"""

from collections.abc import Sequence

import numpy as np

from dujour.core.answers import MAX_LIST_LENGTH, PlaceFilters, RecommendationQuery
from dujour.ranking.history import UserHistory
from dujour.recommend.candidates import Candidates, CandidateScope, RequestContext, SourceName
from dujour.recommend.catalog import Catalog
from dujour.recommend.history_index import HistoryRows
from dujour.recommend.row_sets import RowSet, insert_rows

_NO_ROWS = HistoryRows()


def _to_sorted_array(rows: Sequence[int]) -> np.ndarray:
    return np.array(sorted(set(rows)), np.int64)


def build_scope(
    catalog: Catalog, filters: PlaceFilters, excluded_rows: Sequence[int] = (), visited_rows: np.ndarray | None = None
) -> CandidateScope:
    """Return the scope of the places that pass `filters`, without `excluded_rows`.

    If `visited_rows`, which are ascending, is not None, only those are in scope.

    Raises:
        UsageError: If `filters.filter` is invalid.
    """
    catalog_size = len(catalog.features)
    allowed_rows = catalog.filter_cache.find_rows(filters)
    if filters.radius_km is not None and filters.point:
        rows = catalog.positions.find_rows_within_radius(filters.point, filters.radius_km, allowed_rows)
        allowed_rows = RowSet(np.sort(rows), catalog_size)
    source_name = None
    requested_rows = None if filters.allow is None else _to_sorted_array(catalog.find_rows(filters.allow))
    for name, rows_in_list in ((SourceName.REQUESTED, requested_rows), (SourceName.VISITED, visited_rows)):
        if rows_in_list is not None:
            rows = rows_in_list if allowed_rows is None else rows_in_list[allowed_rows.contains_rows(rows_in_list)]
            allowed_rows = RowSet(rows, catalog_size)
            # A ranker scores every place of a named source. For a longer list, it retrieves candidates within it.
            source_name = name if len(rows) <= MAX_LIST_LENGTH else None
    if filters.deny:
        excluded_rows = [*excluded_rows, *catalog.find_rows(filters.deny)]
    return CandidateScope(allowed_rows, _to_sorted_array(excluded_rows), source_name)


def build_user_scope(
    catalog: Catalog,
    history: UserHistory,
    query: RecommendationQuery,
    previous_hashes: Sequence[int] = (),
    omitted_rows: HistoryRows = _NO_ROWS,
) -> CandidateScope:
    """Return the scope of `query` for a user with `history`, without the earlier pages of `previous_hashes`.

    `omitted_rows` are the user's places that `history` lacks, if it is a projection.
    """
    allows_visited = query.include_visited or query.only_visited
    excluded_rows = catalog.find_rows(history.disliked if allows_visited else history.seen)
    if previous_hashes:
        excluded_rows += catalog.id_hashes.find_rows(previous_hashes)
    visited_rows = None
    if query.only_visited:
        visited_rows = insert_rows(omitted_rows.seen, _to_sorted_array(catalog.find_rows(history.seen)))
    scope = build_scope(catalog, query, excluded_rows, visited_rows)
    other_excluded_rows = omitted_rows.disliked if allows_visited else omitted_rows.seen
    if not len(other_excluded_rows):
        return scope
    return scope._replace(excluded_rows=insert_rows(other_excluded_rows, scope.excluded_rows))


def filter_candidates(catalog: Catalog, request: RequestContext, candidates: Candidates) -> Candidates:
    """Return the `candidates` that are eligible and in the scope of `request`."""
    if candidates.is_filtered:
        return candidates
    return candidates.select_rows(request.scope.build_mask(candidates.rows, catalog.is_eligible))
