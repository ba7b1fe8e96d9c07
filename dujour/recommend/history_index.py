"""Indexes a very long history, so that a request rebuilds only the part of it that models read.

A place's state depends only on its own stored state and interactions. `build_user_history` therefore gives the same
likes and visits from a projection of its inputs onto the latest places. The other places matter only as exclusions,
and their catalog rows are computed once.
"""

import math
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.schema import MAX_VISITS
from dujour.data.journal.base import RecentInteractions
from dujour.data.journal.interactions import Interaction
from dujour.ranking.history import HOME_REGION_LIKE_COUNT, build_user_history
from dujour.recommend.catalog import Catalog
from dujour.recommend.row_sets import subtract_rows, unite_rows

MIN_INDEXED_SIZE = 5000  # stored places plus posted interactions
MAX_NEW_INTERACTIONS = 2000  # An index is rebuilt once more than this many have been posted since it was built.
MAX_CACHED_SIZE = 1_000_000  # the total of the indexes in one process

INDEXED_FEATURES = ("seen", "disliked")  # the features of unbounded length, which an indexed user's request skips
# A run that changes a user's INDEXED_FEATURES changes one of these too.
_VERSION_FEATURES = ("event_count", "liked", "mean_rating")


class HistoryRows(NamedTuple):
    """The ascending catalog rows of a user's seen and disliked places."""

    seen: np.ndarray = EMPTY_INDICES
    disliked: np.ndarray = EMPTY_INDICES


class ProjectedHistory(NamedTuple):
    """The inputs of `build_user_history` for some of a user's places, and the rows of all the others."""

    features: Mapping[str, Any]
    interactions: list[Interaction]
    omitted_rows: HistoryRows = HistoryRows()


def compute_history_size(features: Mapping[str, Any], interactions: Sequence[Interaction]) -> int:
    return len(features.get("seen", ())) + len(interactions)


def _find_sorted_rows(catalog: Catalog, place_ids: Iterable[str]) -> np.ndarray:
    return unite_rows([np.array(catalog.find_rows(place_ids), np.int64)])


def _get_visit_key(interaction: Interaction) -> tuple[str, str, float]:
    return interaction.place_id, interaction.event, interaction.timestamp


class HistoryIndex:
    """One user's stored `features`, and their `recent` interactions up to the journal's entry `cursor`."""

    def __init__(
        self, features: Mapping[str, Any], recent: RecentInteractions, rating_scale: tuple[float, float]
    ) -> None:
        interactions = recent.interactions
        self.cursor = recent.cursor
        self.size = compute_history_size(features, interactions)
        self.last_timestamp = interactions[-1].timestamp if interactions else -math.inf
        self._version = [features.get(name) for name in _VERSION_FEATURES]
        self._stored_ids = {name: frozenset(features.get(name, ())) for name in INDEXED_FEATURES}
        self._interactions = interactions
        self._indices_by_place: dict[str, list[int]] = defaultdict(list)
        for index, interaction in enumerate(interactions):
            self._indices_by_place[interaction.place_id].append(index)
        visits = [interaction for interaction in interactions if interaction.is_visit]
        self._last_visited_ids = [visit.place_id for visit in visits[-MAX_VISITS:]]
        self._history = build_user_history(features, interactions, lambda place_ids: (), rating_scale, sys.maxsize)
        self._catalog_rows: tuple[weakref.ref[Catalog], HistoryRows] | None = None

    def is_current(self, features: Mapping[str, Any], new_interactions: Sequence[Interaction]) -> bool:
        """Return whether `project_history` may be called with the stored `features` and `new_interactions`."""
        version = [features.get(name) for name in _VERSION_FEATURES]
        return version == self._version and len(new_interactions) <= MAX_NEW_INTERACTIONS

    def _get_rows(self, catalog: Catalog) -> HistoryRows:
        catalog_rows = self._catalog_rows
        if catalog_rows is None or catalog_rows[0]() is not catalog:
            history = self._history
            rows = HistoryRows(_find_sorted_rows(catalog, history.seen), _find_sorted_rows(catalog, history.disliked))
            catalog_rows = self._catalog_rows = (weakref.ref(catalog), rows)
        return catalog_rows[1]

    def _merge_interactions(
        self, place_ids: Collection[str], new_interactions: Sequence[Interaction]
    ) -> list[Interaction]:
        """Return the indexed interactions at `place_ids` and `new_interactions`, which replace their earlier copies."""
        indices = sorted(index for place_id in place_ids for index in self._indices_by_place.get(place_id, ()))
        interactions = [self._interactions[index] for index in indices]
        if not new_interactions:
            return interactions
        new_keys = set(map(_get_visit_key, new_interactions))
        interactions = [interaction for interaction in interactions if _get_visit_key(interaction) not in new_keys]
        return sorted([*interactions, *new_interactions], key=lambda interaction: interaction.timestamp)

    def project_history(
        self,
        catalog: Catalog,
        features: Mapping[str, Any],
        new_interactions: Sequence[Interaction],
        other_interactions: Sequence[Interaction],
        max_likes: int,
    ) -> ProjectedHistory:
        """Project the history onto the places that can be among its latest likes and visits.

        Args:
            catalog: The catalog of the rows in the result.
            features: The user's stored features, which may lack INDEXED_FEATURES.
            new_interactions: The user's interactions after `cursor`. They are in the result.
            other_interactions: Those that the caller will add, such as a session's. They are not in the result.
            max_likes: The number of latest likes that must be exact.
        """
        place_ids = {interaction.place_id for interaction in (*new_interactions, *other_interactions)}
        place_ids.update(features.get("visited", ()))  # A request's `time` may remove these.
        # Each of those places may leave the latest likes, and an older like then enters them.
        like_count = max(max_likes, HOME_REGION_LIKE_COUNT) + len(place_ids)
        place_ids.update(self._history.liked[-like_count:], features.get("liked", ()), self._last_visited_ids)
        projected_features = {name: list(place_ids & stored_ids) for name, stored_ids in self._stored_ids.items()}
        projected_rows = _find_sorted_rows(catalog, place_ids)
        omitted_rows = HistoryRows(*(subtract_rows(rows, projected_rows) for rows in self._get_rows(catalog)))
        interactions = self._merge_interactions(place_ids, new_interactions)
        return ProjectedHistory({**features, **projected_features}, interactions, omitted_rows)


class HistoryIndexCache:
    """A thread-safe LRU cache of indexes by user id. An index larger than MAX_CACHED_SIZE evicts all others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._indexes = LRUCache[str, HistoryIndex](MAX_CACHED_SIZE, lambda index: min(index.size, MAX_CACHED_SIZE))

    def get_index(self, user_id: str) -> HistoryIndex | None:
        with self._lock:
            return self._indexes.get(user_id)

    def set_index(self, user_id: str, index: HistoryIndex) -> None:
        with self._lock:
            self._indexes[user_id] = index

    def remove_index(self, user_id: str) -> None:
        with self._lock:
            self._indexes.pop(user_id, None)
