"""Measures how well a model predicts a user's next visit, by replaying held-out events through the request path."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.answers import RecommendationQuery
from dujour.core.schema import MAX_VISITS
from dujour.core.settings import Settings
from dujour.data.journal.interactions import Interaction
from dujour.evaluation.ranking_metrics import TOP_K
from dujour.ranking.history import list_history_columns
from dujour.recommend.candidates import RequestContext
from dujour.recommend.catalog import Catalog
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import iter_lists
from dujour.recommend.user_context import build_history, build_request_context

GATE_EVENT_COUNT = 500  # The offline gate scores every recipe every day, so its sample is small.
EVALUATE_EVENT_COUNT = 10_000
_NEXT_VISIT_QUERY = RecommendationQuery(include_visited=True)
_INTERACTION_COLUMNS = ("place_id", "event", "rating", "occurred_at")


def _find_user_start_rows(user_ids: pa.ChunkedArray) -> np.ndarray:
    """Return the first row with the same id, for each row of the sorted `user_ids`."""
    user_codes = user_ids.combine_chunks().dictionary_encode().indices.to_numpy()
    return np.searchsorted(user_codes, user_codes)


@dataclass(frozen=True)
class NextVisitSample:
    """Held-out visits, each with the request that its user could have made just before it."""

    requests: list[RequestContext]
    target_ids: list[str]

    @classmethod
    def from_events(
        cls, events: pa.Table, users: pa.Table, catalog: Catalog, settings: Settings, max_count: int
    ) -> "NextVisitSample":
        """Draw a seeded sample of at most `max_count` targets.

        A target is an organic visit, to a new or a known place, by a user with an earlier event. Only a user's first
        MAX_VISITS held-out events can be targets, which bounds the cost of a replay.

        Args:
            events: The held-out events, in the format of `snapshot.layout.EVENTS_FILE`.
            users: The user features before those events: `user_id` and the result of `list_history_columns`.
            catalog: The places before those events.
            settings: The seed, the time zone and the settings of a history.
            max_count: The maximum number of targets.
        """
        start_rows = _find_user_start_rows(events["user_id"])
        earlier_counts = np.arange(len(events)) - start_rows
        active_user_ids = users["user_id"].filter(pc.greater(pc.list_value_length(users["seen"]), 0))
        has_history = pc.is_in(events["user_id"], active_user_ids).to_numpy() | (earlier_counts > 0)
        is_organic_visit = pc.and_(events["is_organic"], pc.not_equal(events["event"], "dislike")).to_numpy()
        eligible_rows = np.flatnonzero(is_organic_visit & has_history & (earlier_counts < MAX_VISITS))
        target_rows = np.sort(np.random.default_rng(settings.training.seed).permutation(eligible_rows)[:max_count])
        targets = events.take(target_rows)

        target_users = users.select(["user_id", *list_history_columns(users.column_names)]).filter(
            pc.is_in(users["user_id"], targets["user_id"])
        )
        features_by_user = {row["user_id"]: row for row in target_users.to_pylist()}
        zone = ZoneInfo(settings.logs.timezone)
        requests = []
        for row, target in zip(target_rows, targets.to_pylist(), strict=True):
            earlier_events = events.slice(start_rows[row], earlier_counts[row])
            interactions = map(Interaction, *(earlier_events[name].to_pylist() for name in _INTERACTION_COLUMNS))
            history = build_history(catalog, settings, features_by_user.get(target["user_id"], {}), interactions)
            request = build_request_context(catalog, history, target["user_id"], _NEXT_VISIT_QUERY)
            local_time = datetime.fromtimestamp(target["occurred_at"], zone)
            context = {name: target[name] for name in settings.attributes.context_types if target.get(name) is not None}
            requests.append(request._replace(time=target["occurred_at"], hour=local_time.hour, context=context))
        return cls(requests, targets["place_id"].to_pylist())

    def compute_metrics(self, recommender: Recommender) -> dict[str, float]:
        """Return the fractions of the targets that are ranked first and in the top TOP_K, and their count.

        A target that cannot be recommended is a miss.
        """
        if not self.requests:
            return {"next_visit_events": 0}
        place_ids = recommender.catalog.ids
        first_hit_count = 0
        hit_count = 0
        for target_id, place_list in zip(self.target_ids, iter_lists(recommender, self.requests, TOP_K), strict=True):
            recommended_ids = [place_ids[row] for row in place_list.rows]
            first_hit_count += target_id in recommended_ids[:1]
            hit_count += target_id in recommended_ids
        target_count = len(self.target_ids)
        return {
            "next_visit_acc@1": first_hit_count / target_count,
            f"next_visit_acc@{TOP_K}": hit_count / target_count,
            "next_visit_events": target_count,
        }
