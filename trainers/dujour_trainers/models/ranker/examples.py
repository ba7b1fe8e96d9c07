"""Turns a window's events into ranking examples: a request, a sample of its candidates, and those that were visited.

A discovery example is a request at the cutoff with no time of day, labelled with the new places that the user goes on
to like. A next-visit example is a request at the time of an event, labelled with that event's place.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dujour.core.likes import get_rating_threshold
from dujour.ranking.candidates import find_candidates
from dujour.ranking.features import compute_features
from dujour.ranking.history import UserHistory
from dujour_trainers.models.ranker.attributes import ReplayedEvent, drop_out_context
from dujour_trainers.models.ranker.replay import ReplayedRequest, WindowReplay
from dujour_trainers.networks.layers import MASKED_LOGIT

SLATE_SIZE = 48  # the number of candidates in an example
MAX_POSITIVES = 12
REQUESTS_PER_BATCH = 256
NEW_USER_WEIGHT = 0.1  # the relative probability of sampling the request of a user with no history
UNTIMED_FRACTION = 0.05  # of next-visit examples, for exports that include visited places


class Slates(NamedTuple):
    """Examples, each with SLATE_SIZE candidates."""

    features: np.ndarray  # [examples, SLATE_SIZE, features], in bfloat16 to halve the memory
    labels: np.ndarray  # [examples, SLATE_SIZE]. Each row sums to the example's weight, by default 1.
    logit_offsets: np.ndarray  # minus the log of each candidate's sampling probability, or MASKED_LOGIT for padding
    is_discovery: np.ndarray  # [examples]

    def select_examples(self, indices: np.ndarray | slice) -> "Slates":
        return Slates(*(column[indices] for column in self))

    @classmethod
    def from_batches(cls, parts: Sequence["Slates"]) -> "Slates":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _RequestPlan(NamedTuple):
    user_id: str
    event_index: int | None  # the event to predict, or None for a discovery request


class _LabelledRequest(NamedTuple):
    history: UserHistory
    time: float | None
    targets: dict[str, float]  # the weight of each target, by place id
    is_discovery: bool
    context: Mapping[str, Any]


def _weigh_targets(events: Iterable[ReplayedEvent]) -> dict[str, float]:
    """Return the largest weight of each place's `events`, if it is positive."""
    return {event.place_id: event.weight for event in sorted(events, key=lambda event: event.weight) if event.weight}


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds examples with the features `feature_names`, from retrievers and the heuristic `source_names`."""

    feature_names: Sequence[str]
    retriever_names: Sequence[str]
    source_names: Sequence[str]
    candidate_count: int
    rng: np.random.Generator

    def _shuffle_by_weight(self, plans: list[_RequestPlan], weights: list[float]) -> list[_RequestPlan]:
        """Order `plans` so that every prefix is a weighted sample without replacement."""
        return [plans[index] for index in np.argsort(self.rng.exponential(size=len(plans)) / weights)]

    def _plan_requests(
        self, events_by_user: Mapping[str, list[ReplayedEvent]], features_by_user: Mapping[str, Any]
    ) -> list[_RequestPlan]:
        """Return all requests in sampling order, alternating between the two kinds while both last.

        A user's share of the next-visit requests grows with the square root of their event count.
        """
        discovery_plans, discovery_weights, visit_plans, visit_weights = [], [], [], []
        for user_id, events in events_by_user.items():
            user_weight = 1 if features_by_user.get(user_id, {}).get("seen") else NEW_USER_WEIGHT
            if self.rng.random() < user_weight:
                discovery_plans.append(_RequestPlan(user_id, None))
                discovery_weights.append(1.0)
            for index, event in enumerate(events):
                is_first_at_time = index == 0 or event.timestamp > events[index - 1].timestamp
                if is_first_at_time and (index or self.rng.random() < user_weight):
                    visit_plans.append(_RequestPlan(user_id, index))
                    visit_weights.append(len(events) ** -0.5)
        pairs = zip_longest(
            self._shuffle_by_weight(discovery_plans, discovery_weights),
            self._shuffle_by_weight(visit_plans, visit_weights),
        )
        return [plan for pair in pairs for plan in pair if plan]

    def _label_request(
        self, replay: WindowReplay, features: Mapping[str, Any], events: list[ReplayedEvent], event_index: int | None
    ) -> _LabelledRequest:
        if event_index is None:
            history = replay.build_history(features, [])
            new_likes = set(replay.build_history(features, events).liked).difference(history.seen)
            targets = _weigh_targets(event for event in events if event.place_id in new_likes)
            return _LabelledRequest(history, None, targets, is_discovery=True, context={})
        time = events[event_index].timestamp
        start = bisect_left(events, time, key=lambda event: event.timestamp)
        stop = bisect_right(events, time, key=lambda event: event.timestamp)
        rating_threshold = get_rating_threshold(replay.info.rating_scale)
        targets = _weigh_targets(
            event
            for event in events[start:stop]
            if event.event != "dislike" and (event.rating is None or event.rating >= rating_threshold)
        )
        request_time = None if self.rng.random() < UNTIMED_FRACTION else time
        context = drop_out_context(events[event_index].context, self.rng)
        return _LabelledRequest(replay.build_history(features, events[:start]), request_time, targets, False, context)

    def list_candidates(self, request: ReplayedRequest, excluded_ids: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct candidate rows, and each one's best rank in any source."""
        places = request.query.index.places
        is_allowed = np.ones(len(places.is_eligible) + 1, bool)
        is_allowed[places.find_rows(excluded_ids)] = False
        heuristic_rows = find_candidates(request.query, self.candidate_count, self.source_names, is_allowed.take)
        row_lists = [np.empty(0, np.int64), *heuristic_rows.values(), *request.retrieved_rows.values()]
        ranks = np.concatenate([np.arange(len(rows)) for rows in row_lists])
        order = ranks.argsort(kind="stable")
        rows, first_indices = np.unique(np.concatenate(row_lists)[order], return_index=True)
        return rows, ranks[order[first_indices]]

    def _sample_candidates(self, ranks: np.ndarray, is_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a slate, targets first, and their logit offsets.

        Negatives are drawn by priority sampling (Duffield et al. 2007), in favor of those that a source ranks high.
        The offsets make the slate's softmax denominator an unbiased estimate of that of all the candidates.
        """
        positives = self.rng.permutation(is_target.nonzero()[0])[:MAX_POSITIVES]
        negatives = (~is_target).nonzero()[0]
        negative_count = SLATE_SIZE - len(positives)
        offsets = np.zeros(len(negatives))
        if len(negatives) > negative_count:
            weights = 1 / (ranks[negatives] + 4)
            priorities = weights / (1 - self.rng.random(len(negatives)))
            order = (-priorities).argpartition(negative_count)
            sample = order[:negative_count]
            offsets = np.log(np.maximum(1, priorities[order[negative_count]] / weights[sample]))
            negatives = negatives[sample]
        return np.concatenate([positives, negatives]), np.concatenate([np.zeros(len(positives)), offsets])

    def _build_slates(self, replay: WindowReplay, requests: Sequence[_LabelledRequest]) -> Slates:
        """Return an example for each of `requests` whose candidates include a target."""
        shape = (len(requests), SLATE_SIZE)
        slates = Slates(
            features=np.full((*shape, len(self.feature_names)), np.nan, ml_dtypes.bfloat16),
            labels=np.zeros(shape, np.float32),
            logit_offsets=np.full(shape, MASKED_LOGIT, np.float32),
            is_discovery=np.array([request.is_discovery for request in requests]),
        )
        replayed_requests = replay.replay_requests(
            [request.history for request in requests],
            [request.time for request in requests],
            self.candidate_count,
            [request.context for request in requests],
        )
        for index, (request, replayed) in enumerate(zip(requests, replayed_requests, strict=True)):
            history = request.history
            rows, ranks = self.list_candidates(replayed, history.seen if request.is_discovery else history.disliked)
            target_rows = replay.index.places.find_rows(request.targets)
            weights = np.array(list(request.targets.values())) @ (rows == target_rows[:, None])
            is_target = weights > 0
            if is_target.any():
                sample, offsets = self._sample_candidates(ranks, is_target)
                features = compute_features(replayed.query, rows[sample], self.feature_names, self.retriever_names)
                slates.features[index, : len(sample)] = features
                slates.labels[index, : len(sample)] = weights[sample] / is_target[sample].sum()
                slates.logit_offsets[index, : len(sample)] = offsets
        return slates.select_examples(np.flatnonzero(slates.labels.any(1)))

    def iterate_slates(self, replay: WindowReplay, max_request_count: int) -> Iterator[Slates]:
        """Yield the window's examples in batches, in random order, so that the caller can stop at any point."""
        events_by_user = replay.read_events()
        features_by_user = replay.read_user_features(list(events_by_user))
        plans = self._plan_requests(events_by_user, features_by_user)[:max_request_count]
        for start in range(0, len(plans), REQUESTS_PER_BATCH):
            requests = [
                self._label_request(replay, features_by_user.get(user_id, {}), events_by_user[user_id], event_index)
                for user_id, event_index in plans[start : start + REQUESTS_PER_BATCH]
            ]
            labelled_requests = [request for request in requests if request.targets]
            if labelled_requests:
                yield self._build_slates(replay, labelled_requests)
