"""The candidate sources that need no network: co-visitation, popularity, proximity and the user's own places."""

from collections.abc import Callable, Collection

import numpy as np

from dujour.core.array_utils import EMPTY_INDICES
from dujour.ranking.kernels import Int64Vector, define_kernel
from dujour.ranking.query import RankingQuery

MAX_ANCHORS = 4  # the number of the user's most visited places around which popular ones are found
COLD_START_SOURCE = "cold_start"


@define_kernel
def _interleave_lists(first: Int64Vector, second: Int64Vector) -> np.ndarray:
    """Alternate between two lists, and end with the rest of the longer one."""
    rows = np.empty(len(first) + len(second), np.int64)
    for index, row in enumerate(first):
        rows[index + min(index, len(second))] = row
    for index, row in enumerate(second):
        rows[index + min(index + 1, len(first))] = row
    return rows


def _find_covisited(query: RankingQuery, count: int) -> np.ndarray:
    covisits = query.covisits
    return covisits.keys[covisits.get_top_columns(query.relative_covisits.sum(0), count + len(query.frequent_rows))]


def _find_successors(query: RankingQuery, count: int) -> np.ndarray:
    transitions = query.transitions
    return transitions.keys[transitions.get_top_columns(transitions.sums[0], count)]


def _find_trending(query: RankingQuery, count: int) -> np.ndarray:
    return query.index.places.trending_rows


def _find_popular(query: RankingQuery, count: int) -> np.ndarray:
    places = query.index.places
    return places.popular_rows_by_hour[query.hour] if query.has_time else places.popular_rows


def _find_regional(query: RankingQuery, count: int) -> np.ndarray:
    """Return the popular places of the user's home region and of the region of their last visit."""
    places = query.index.places
    home_region = places.region_indices.get(query.history.home_region, 0)
    last_region = places.regions[query.visits.rows[-1]] if len(query.visits.rows) else 0
    home_rows = places.get_region_rows(home_region) if home_region else EMPTY_INDICES
    if last_region in (0, home_region):
        return home_rows
    return _interleave_lists(home_rows, places.get_region_rows(last_region))


def _find_nearby(query: RankingQuery, count: int) -> np.ndarray:
    """Return the places near the request's position, or else near the last visit and the most visited places."""
    places = query.index.places
    if query.position is not None:
        positions = query.position[None]
    else:
        anchor_rows = np.concatenate([query.visits.rows[-1:], query.frequent_rows[:MAX_ANCHORS]])
        positions = places.positions.take(anchor_rows[places.has_position[anchor_rows]], 0)
        if not len(positions):
            return EMPTY_INDICES
    popular_rows = places.find_nearest_rows(positions, count // len(positions) + 1, popular_only=True)
    return _interleave_lists(popular_rows, places.find_nearest_rows(positions[:1], count // 2 + 1, popular_only=False))


def _find_visited(query: RankingQuery, count: int) -> np.ndarray:
    return query.frequent_rows


def _find_cold_start(query: RankingQuery, count: int) -> np.ndarray:
    attributes = query.index.attributes
    return attributes.find_cold_start_rows(query.attribute_request) if attributes else EMPTY_INDICES


# Source name -> a function that returns rows in descending order of promise, and its multiple of `candidate_count`.
CANDIDATE_SOURCES: dict[str, tuple[Callable[[RankingQuery, int], np.ndarray], float]] = {
    "visited": (_find_visited, 2),
    "covisitation": (_find_covisited, 2),
    "successors": (_find_successors, 0.5),
    "trending": (_find_trending, 1),
    "popular": (_find_popular, 0.5),
    "regional": (_find_regional, 1.5),
    "nearby": (_find_nearby, 1.5),
    COLD_START_SOURCE: (_find_cold_start, 0.5),
}


def find_candidates(
    query: RankingQuery,
    candidate_count: int,
    source_names: Collection[str],
    is_allowed: Callable[[np.ndarray], np.ndarray],
) -> dict[str, np.ndarray]:
    """Return the rows that each source proposes, best first. A list may repeat a row.

    Args:
        query: The request.
        candidate_count: The number of candidates from each retriever, to which each source's count is proportional.
        source_names: The keys of CANDIDATE_SOURCES to use.
        is_allowed: Returns whether each of an array of rows passes the request's filters and exclusions.
    """
    counts = {name: max(1, round(CANDIDATE_SOURCES[name][1] * candidate_count)) for name in source_names}
    row_lists = [CANDIDATE_SOURCES[name][0](query, count) for name, count in counts.items()]
    rows = np.concatenate([EMPTY_INDICES, *row_lists])
    is_kept = (rows >= 0) & query.index.places.is_eligible[rows] & is_allowed(rows)
    candidates = {}
    start = 0
    for (name, count), source_rows in zip(counts.items(), row_lists, strict=True):
        candidates[name] = source_rows[is_kept[start : start + len(source_rows)]][:count]
        start += len(source_rows)
    return candidates
