"""One request to the ranker, with the per-user statistics that its candidate sources and its features share."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from dujour.core.geography import EARTH_RADIUS_KM, Point, to_unit_vectors
from dujour.core.time_units import HOURS_PER_DAY
from dujour.ranking.attributes.features import AttributeRequests
from dujour.ranking.history import UserHistory
from dujour.ranking.index import RankingIndex
from dujour.ranking.keyed_sums import KeyedSums
from dujour.ranking.local_time import to_local_days
from dujour.ranking.visit_weights import VISIT_WEIGHTINGS, Visits, compute_visit_weights

MAX_COVISIT_SEEDS = 64  # the number of latest likes whose neighbors are summed
COVISIT_WEIGHTINGS = ("covisits", "recent_covisits", "covisits_of_latest")
_SEED_DECAY = np.exp2(np.arange(1 - MAX_COVISIT_SEEDS, 1, dtype=np.float32) / 3)
_MONTHLY_DECAY = VISIT_WEIGHTINGS.index("decayed_30d")


class RankingQuery:
    """A user and the context of their request.

    Args:
        index: The places.
        history: The user's history, which has no event after `time`.
        time: The time of the request in epoch seconds, or None for a list that is not for a particular time.
        point: The user's position, if it is known.
        retriever_queries: Each retriever's query embedding by recipe name, unless it knows none of the user's likes.
        context: The request's values of event attributes.

    Attributes:
        own_places: The sums of the user's visits by row, under each of VISIT_WEIGHTINGS.
        frequent_rows: The visited rows, in descending order of `frequent_weights`: their visits, decayed over a month.
        covisits: The sums of the latest likes' co-visitation edges by row, under each of COVISIT_WEIGHTINGS.
        transitions: The transition edges of the last visited place, by row.
    """

    def __init__(
        self,
        index: RankingIndex,
        history: UserHistory,
        time: float | None = None,
        point: Point | None = None,
        retriever_queries: Mapping[str, np.ndarray] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self._context = context
        self.index = index
        self.history = history
        self.has_time = time is not None
        self.position = EARTH_RADIUS_KM * to_unit_vectors(*point) if point else None
        self.retriever_queries = retriever_queries or {}
        self.time = max([index.as_of, *history.visited_at[-1:]]) if time is None else time
        places = index.places
        liked_rows = places.find_rows(history.liked)
        self.liked_rows = liked_rows[liked_rows >= 0]

        rows = places.find_rows(history.visited)
        known_indices = (rows >= 0).nonzero()[0]
        rows = rows[known_indices]
        times = np.array([*history.visited_at, self.time], np.float64)
        local_days = to_local_days(times, index.timezone)
        self.local_day = local_days[-1]
        self.hour = int(self.local_day % 1 * HOURS_PER_DAY)
        self.visits = Visits(rows, places.main_categories[rows], times[known_indices], local_days[known_indices])
        self.visit_weights = compute_visit_weights(self.visits, time, self.local_day)
        self.own_places = KeyedSums.from_entries(rows, self.visit_weights)
        monthly_visits = self.own_places.sums[_MONTHLY_DECAY]
        frequent_columns = (-monthly_visits[:-1]).argsort()
        self.frequent_rows = self.own_places.keys[frequent_columns]
        self.frequent_weights = monthly_visits[frequent_columns]

        self.covisits = self._sum_covisits()
        self.relative_covisits = self.covisits.sums / (self.covisits.sums.max(1, keepdims=True) + 1e-9)
        targets, weights, _ = index.gather_edges(index.graph.transitions, rows[-1:])
        self.transitions = KeyedSums.from_entries(targets, weights)

    @cached_property
    def attribute_request(self) -> AttributeRequests:
        """This request, as a batch for `index.attributes`."""
        users = [self.history.attributes]
        return AttributeRequests(self.liked_rows[None], np.array([self.time]), users, [self._context or {}])

    def _sum_covisits(self) -> KeyedSums:
        seed_rows = self.liked_rows[-MAX_COVISIT_SEEDS:]
        targets, weights, edge_counts = self.index.gather_edges(self.index.graph.covisits, seed_rows)
        latest_weights = weights[:1] * _SEED_DECAY[MAX_COVISIT_SEEDS - len(seed_rows) :].repeat(edge_counts)
        return KeyedSums.from_entries(targets, np.concatenate([weights, latest_weights]))
