"""Ranks places by their recent new visitors: those in the last run's features, and those of the events posted since."""

import time
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.core.exact_search import SearchResult
from dujour.core.geography import Point
from dujour.core.time_units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from dujour.data.journal.base import Journal
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.catalog import Catalog
from dujour.recommend.scoring import apply_distance_prior

# With more counters than this, a worker reuses them for CACHE_SECONDS, so that the cost of a request stays bounded.
MAX_UNCACHED_COUNTERS = 5000
CACHE_SECONDS = 3
_POPULARITY_WEIGHT = 1e-9  # Popularity only breaks ties. The stored counts are multiples of this.


class _Counters(NamedTuple):
    rows: np.ndarray
    start_times: np.ndarray  # of each counter's hour, in epoch seconds
    counts: np.ndarray


class PostedVisitorCounter:
    """Reads the hourly visitor counts of `journal`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._cache: tuple[float, Catalog, _Counters] | None = None

    def _read_counters(self, catalog: Catalog) -> _Counters:
        cache = self._cache
        if cache and time.monotonic() < cache[0] and cache[1] is catalog:
            return cache[2]
        records = self._journal.read_visitor_counts()
        known_records = [
            (catalog.rows[place_id], hour * SECONDS_PER_HOUR, count)
            for hour, place_id, count in records
            if place_id in catalog.rows
        ]
        counters = _Counters(*np.array(known_records, np.int64).reshape(-1, 3).T)
        is_large = len(records) > MAX_UNCACHED_COUNTERS
        self._cache = (time.monotonic() + CACHE_SECONDS, catalog, counters) if is_large else None
        return counters

    def count_visitors(self, catalog: Catalog, end_time: float = np.inf) -> np.ndarray:
        """Return each row's posted visitors from the features' day up to the hour of `end_time`, in epoch seconds.

        Raises:
            UnavailableError: If the journal cannot be read.
        """
        counters = self._read_counters(catalog)
        start_time = catalog.cutoff.as_of - SECONDS_PER_DAY if catalog.cutoff else 0
        is_counted = (start_time <= counters.start_times) & (counters.start_times <= end_time)
        return np.bincount(counters.rows[is_counted], counters.counts[is_counted], len(catalog.features))


def rank_trending_places(
    catalog: Catalog, posted_counts: np.ndarray, k: int, scope: CandidateScope, point: Point | None
) -> SearchResult:
    """Return the top `k` eligible rows in `scope` by `first_visits_1d` plus `posted_counts`, decayed with distance."""
    rows = np.flatnonzero(catalog.is_eligible) if scope.allowed_rows is None else scope.allowed_rows.rows
    rows = rows[scope.build_mask(rows, catalog.is_eligible)]
    scores = posted_counts[rows] + _POPULARITY_WEIGHT * catalog.popularity.scores[rows]
    if "first_visits_1d" in catalog.features.column_names:  # The features of release 0.1.0 lack it.
        scores += catalog.features["first_visits_1d"].to_numpy()[rows]
    if point:
        scores = apply_distance_prior(scores, "calibrated", catalog.positions.compute_distances_km(rows, point))
    top_indices = top_k_indices(scores, k)
    return SearchResult(rows[top_indices], scores[top_indices])
