"""Ranks places by popularity, which needs no model. It is the fallback, the backfill and a candidate source."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from dujour.core.array_utils import EMPTY_INDICES, top_k_indices
from dujour.core.exact_search import SearchResult, find_retained_indices, get_fetch_count
from dujour.core.geography import Point
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.geo_index import GeoIndex, compute_distance_decay
from dujour.recommend.row_sets import RowOrder, RowSet, find_members, unite_rows

MAX_POPULARITY_SCORE = 2
NEARBY_RADII_KM = (2, 10, 50, 250)
MAX_SCANNED_SCOPE_ROWS = 4000  # A larger scope is searched from the nearest places outward.
_POPULAR_SUBSET_SIZE = 2000
_MIN_NEARBY_POPULARITY = 0.01  # added to every score, so that places with no visitor are still ordered by distance


def _is_small_scope(scope: CandidateScope) -> bool:
    return scope.allowed_rows is not None and len(scope.allowed_rows) <= MAX_SCANNED_SCOPE_ROWS


def _select_first_rows(order: RowOrder, start: int, stop: int, scope: CandidateScope, count: int) -> np.ndarray:
    """Return at least the first `count` rows in `scope` among the ranks from `start` to before `stop` of `order`."""
    excluded_rows = scope.excluded_rows
    fetch_count = get_fetch_count(count, excluded_rows)
    rows = order.select_first_rows(start, stop, scope.allowed_rows, fetch_count)
    retained_rows = rows[~find_members(rows, excluded_rows)]
    if len(retained_rows) >= count or len(rows) < fetch_count:
        return np.asarray(retained_rows)
    rows = order.select_first_rows(start, stop, scope.allowed_rows, count + len(excluded_rows))
    return np.asarray(rows[find_retained_indices(rows, excluded_rows)[:count]])


def compute_popularity(places: pa.Table) -> np.ndarray:
    """Return a score in [0, 1) per row, from the visitors in the last 28 days. All-time visitors break ties."""
    recent_visitors = places["visitors_28d"].to_numpy()
    total_visitors = places["visitors"].to_numpy()
    popularity = recent_visitors + total_visitors / (total_visitors.max(initial=0) + 1)
    return np.asarray(popularity / (popularity.max(initial=0) + 1))


class PopularityRanking:
    """The eligible rows by their popularity `scores`: overall, in a region, and near a position.

    `rows_by_region` maps a case-folded region to its rows in ascending order.
    """

    def __init__(
        self, scores: np.ndarray, is_eligible: np.ndarray, rows_by_region: Mapping[str, np.ndarray], geo_index: GeoIndex
    ) -> None:
        self.scores = scores
        self._is_eligible = is_eligible
        self._rows_by_region = rows_by_region
        self._geo_index = geo_index
        self._overall_order = RowOrder(self._sort_eligible_rows(np.arange(len(scores))), len(scores))
        # The regions follow each other in one order, and each has a range of its ranks.
        top_region_rows = [self._sort_eligible_rows(rows) for rows in rows_by_region.values()]
        self._regional_order = RowOrder(np.concatenate([EMPTY_INDICES, *top_region_rows]), len(scores))
        rank_ranges = pairwise(accumulate(map(len, top_region_rows), initial=0))
        self._rank_range_by_region = dict(zip(rows_by_region, rank_ranges, strict=True))

    def _sort_eligible_rows(self, rows: np.ndarray) -> np.ndarray:
        rows = rows[self._is_eligible[rows]]
        return rows[np.argsort(-self.scores[rows], kind="stable")]

    def _select_popular_subset(self, allowed_rows: RowSet) -> RowSet:
        place_count = len(self.scores)
        rows = self._overall_order.select_first_rows(0, place_count, allowed_rows, _POPULAR_SUBSET_SIZE)
        return RowSet(np.sort(rows), place_count)

    def _find_nearby_rows(self, point: Point, min_count: int, scope: CandidateScope) -> np.ndarray:
        """Return the rows in `scope` within the first of NEARBY_RADII_KM that has `min_count`, or within the last.

        If the matches of a filter are all far from `point`, a wide radius has most of them at once. Beyond the first
        radius, its most popular matches are therefore tried first.
        """

        def find_rows(radius_km: float, allowed_rows: RowSet | None) -> np.ndarray:
            rows = self._geo_index.find_rows_within_radius(point, radius_km, allowed_rows)
            return np.asarray(rows[scope.build_mask(rows, self._is_eligible)])

        allowed_rows = scope.allowed_rows
        rows = EMPTY_INDICES
        for radius_km in NEARBY_RADII_KM:
            if radius_km > NEARBY_RADII_KM[0] and allowed_rows is not None and not _is_small_scope(scope):
                popular_rows = find_rows(radius_km, allowed_rows.get_derived(self, self._select_popular_subset))
                if len(popular_rows) >= min_count:
                    return unite_rows([rows, popular_rows])
            rows = find_rows(radius_km, allowed_rows)
            if len(rows) >= min_count:
                break
        return rows

    def _find_top_rows(self, count: int, scope: CandidateScope, region: str) -> np.ndarray:
        """Return rows in `scope` that include its `count` most popular ones, both overall and in `region`."""
        row_arrays = [_select_first_rows(self._overall_order, 0, len(self.scores), scope, count)]
        if region in self._rank_range_by_region:
            start, stop = self._rank_range_by_region[region]
            row_arrays.append(_select_first_rows(self._regional_order, start, stop, scope, count))
        return unite_rows(row_arrays)

    def _score_by_distance(self, rows: np.ndarray, point: Point) -> np.ndarray:
        """Return the popularity of `rows`, decayed with the distance from `point`, or NaN without a position."""
        decay = compute_distance_decay(self._geo_index.compute_distances_km(rows, point))
        return np.asarray((self.scores[rows] + _MIN_NEARBY_POPULARITY) * decay)

    def rank_nearby_places(self, k: int, scope: CandidateScope, point: Point) -> SearchResult:
        """Return the top `k` rows in `scope` that are near `point`, by popularity decayed with distance."""
        rows = self._find_nearby_rows(point, k, scope)
        return _select_top_rows(rows, self._score_by_distance(rows, point), k)

    def rank_places(
        self, k: int, scope: CandidateScope, region: str | None = None, point: Point | None = None
    ) -> SearchResult:
        """Return the top `k` eligible rows in `scope`, with scores from 0 to MAX_POPULARITY_SCORE.

        Args:
            k: The maximum number of rows.
            scope: The rows to choose from.
            region: The region whose places rank first, unless they are ranked by distance from `point`.
            point: The user's position. Popularity decays with the distance from it, and places with none come last.
        """
        region = (region or "").casefold()
        if point and self._geo_index.has_positions:
            if _is_small_scope(scope):
                rows = self._find_top_rows(MAX_SCANNED_SCOPE_ROWS, scope, region="")
            else:
                rows = self._find_nearby_rows(point, k, scope)
                if len(rows) < k:
                    rows = unite_rows([rows, self._find_top_rows(k, scope, region)])
            scores = self._score_by_distance(rows, point)
            if not np.isnan(scores).all():
                return _select_top_rows(rows, np.nan_to_num(scores), k)
        rows = self._find_top_rows(k, scope, region)
        is_in_region = find_members(rows, self._rows_by_region.get(region, EMPTY_INDICES))
        return _select_top_rows(rows, self.scores[rows] + is_in_region, k)


def _select_top_rows(rows: np.ndarray, scores: np.ndarray, k: int) -> SearchResult:
    top_indices = top_k_indices(scores, k)
    return SearchResult(rows[top_indices], scores[top_indices])
