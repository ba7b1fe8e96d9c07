"""Stage 1, load user context: reads the user's history, and turns the request's options into a RequestContext."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.context_values import parse_context
from dujour.core.errors import UnavailableError
from dujour.core.settings import Settings
from dujour.data.journal.base import Journal, RecentInteractions
from dujour.data.journal.interactions import Interaction, get_session_key, get_user_key
from dujour.data.journal.sessions import create_claim, is_claim, select_readable_interactions
from dujour.ranking.history import HISTORY_FEATURES, UserHistory, build_user_history, list_history_columns
from dujour.recommend.candidates import RequestContext
from dujour.recommend.catalog import Catalog
from dujour.recommend.filtering import build_user_scope
from dujour.recommend.history_index import (
    INDEXED_FEATURES,
    MIN_INDEXED_SIZE,
    HistoryIndex,
    ProjectedHistory,
    compute_history_size,
)

if TYPE_CHECKING:  # That module imports Feast, which offline callers do not need.
    from dujour.recommend.serving_context import ServingContext

_VISIT_FEATURES = ("visited", "visited_at")
_FEATURES_WITHOUT_VISITS = tuple(name for name in HISTORY_FEATURES if name not in _VISIT_FEATURES)
DEFAULT_QUERY = RecommendationQuery()


class LoadedUserContext(NamedTuple):
    """A request's context, and whether the two stores of its history responded."""

    request: RequestContext
    features_available: bool
    journal_available: bool


class _HistoryInputs(NamedTuple):
    """What the journal and the online store hold for one subject. A store that fails contributes nothing."""

    recent: RecentInteractions  # of the user
    session_interactions: list[Interaction]
    features: dict[str, Any]
    features_available: bool
    journal_available: bool


def get_history_features(context: "ServingContext", *, with_visits: bool) -> Sequence[str]:
    """Return the user features to read. The visits are the largest, and only a ranker or a past `time` needs them."""
    return (HISTORY_FEATURES if with_visits else _FEATURES_WITHOUT_VISITS) + context.user_columns


def sanitize_subject(context: "ServingContext", subject: RequestSubject) -> RequestSubject:
    """Clear null markers, and make a deleted user anonymous, so that none of their data is read or logged."""
    subject = subject.clear_null_markers()
    if context.user_exclusions.deleted_users.has_user(subject.user_id):
        return RequestSubject(history=subject.history)
    return subject


def _read_session_interactions(journal: Journal, user_id: str | None, session_id: str) -> list[Interaction]:
    """Return the posted events of the session that the user may read, oldest first.

    The first user to read a session's anonymous events claims them, so that no other user gets them.
    """
    session_records = journal.read_recent([get_session_key(session_id)])
    session_interactions = select_readable_interactions(session_records, user_id, session_id)
    if user_id and session_interactions and not is_claim(session_records[-1]):
        with suppress(UnavailableError):
            journal.append([], [create_claim(user_id, session_id, session_records[-1].timestamp)])
    return session_interactions


def _read_inputs(
    context: "ServingContext", subject: RequestSubject, feature_names: Sequence[str], cursor: int = 0
) -> _HistoryInputs:
    """Read the journal after `cursor`, and then the features: it prunes an event once they include it."""
    user_id = subject.user_id
    recent = RecentInteractions([], cursor)
    session_interactions = []
    journal_available = True
    try:
        if user_id:
            recent = context.journal.read_recent_after(get_user_key(user_id), cursor)
        if subject.session_id:
            session_interactions = _read_session_interactions(context.journal, user_id, subject.session_id)
    except UnavailableError:
        journal_available = False
    features: dict[str, Any] = {}
    features_available = True
    if user_id:
        features, features_available = context.features.read_user(user_id, feature_names)
        features = context.posted_rows.update_user_features(user_id, features, context.settings)
    return _HistoryInputs(recent, session_interactions, features, features_available, journal_available)


def _read_indexed_inputs(
    context: "ServingContext", subject: RequestSubject, feature_names: Sequence[str], end_time: float
) -> tuple[_HistoryInputs, HistoryIndex | None]:
    """Return the inputs of the history up to `end_time`. A very long one has an index, and they are what it lacks."""
    user_id = subject.user_id
    if not user_id:
        return _read_inputs(context, subject, feature_names), None
    feature_names = (*feature_names, "event_count")
    index = context.history_indexes.get_index(user_id)
    if index and index.last_timestamp <= end_time:
        unindexed_names = [name for name in feature_names if name not in INDEXED_FEATURES]
        inputs = _read_inputs(context, subject, unindexed_names, index.cursor)
        if index.is_current(inputs.features, inputs.recent.interactions):
            return inputs, index
        context.history_indexes.remove_index(user_id)
    inputs = _read_inputs(context, subject, feature_names)
    interactions = inputs.recent.interactions
    is_short = compute_history_size(inputs.features, interactions) < MIN_INDEXED_SIZE
    if is_short or (interactions and interactions[-1].timestamp > end_time):
        return inputs, None
    index = HistoryIndex(inputs.features, inputs.recent, context.settings.logs.rating_scale)
    context.history_indexes.set_index(user_id, index)
    return inputs._replace(recent=RecentInteractions([], index.cursor)), index


def build_history(
    catalog: Catalog,
    settings: Settings,
    features: Mapping[str, Any],
    interactions: Iterable[Interaction],
    end_time: float | None = None,
) -> UserHistory:
    """Apply `interactions` to a user's stored `features`, ignoring the events after `end_time` in epoch seconds."""
    return build_user_history(
        features, interactions, catalog.get_regions, settings.logs.rating_scale, settings.features.max_likes, end_time
    )


def load_user_context(
    context: "ServingContext",
    subject: RequestSubject,
    query: RecommendationQuery = DEFAULT_QUERY,
    previous_hashes: Sequence[int] = (),
    *,
    with_visits: bool = False,
) -> LoadedUserContext:
    """Read the history of `subject`, which must be sanitized, from the journal and the online features.

    Without an explicit `query.time` no event is ignored, so that one from a client whose clock is ahead still counts at
    once. For a very long history, `seen` and `disliked` have only the latest places, and the scope covers them all.

    Args:
        context: The loaded catalog and stores.
        subject: The user, session or explicit history.
        query: The request's options.
        previous_hashes: The id hashes of the places on earlier pages.
        with_visits: Whether to read the stored visits even if no model needs them.

    Raises:
        UsageError: If `query.filter` or `query.context` is invalid.
    """
    zone = context.clock.zone
    context_values = parse_context(query.context, context.settings.attributes, zone)
    request_time = query.time or context.clock.now()
    local_time = request_time.astimezone(zone) if request_time.tzinfo else request_time.replace(tzinfo=zone)
    timestamp = local_time.timestamp()

    feature_names = get_history_features(context, with_visits=with_visits or bool(query.time) or context.has_ranker)
    inputs, index = _read_indexed_inputs(context, subject, feature_names, timestamp if query.time else math.inf)
    explicit_interactions = [Interaction(place_id, timestamp=timestamp) for place_id in subject.history]
    catalog = context.catalog
    if index:
        other_interactions = inputs.session_interactions + explicit_interactions
        features, interactions, omitted_rows = index.project_history(
            catalog,
            inputs.features,
            inputs.recent.interactions,
            other_interactions,
            context.settings.features.max_likes,
        )
    else:
        features, interactions, omitted_rows = ProjectedHistory(inputs.features, inputs.recent.interactions)
    if inputs.session_interactions:
        interactions = sorted(inputs.session_interactions + interactions, key=lambda interaction: interaction.timestamp)

    end_time = timestamp if query.time else None
    history = build_history(catalog, context.settings, features, interactions + explicit_interactions, end_time)
    scope = build_user_scope(catalog, history, query, previous_hashes, omitted_rows)
    request = RequestContext(history, scope, subject.user_id, timestamp, local_time.hour, query.point, context_values)
    return LoadedUserContext(request, inputs.features_available, inputs.journal_available)


def build_request_context(
    catalog: Catalog, history: UserHistory, user_id: str | None = None, query: RecommendationQuery = DEFAULT_QUERY
) -> RequestContext:
    """Return the context of an offline request, for which no store is read. It has no time of day."""
    return RequestContext(history, build_user_scope(catalog, history, query), user_id, point=query.point)


def build_request_contexts(
    catalog: Catalog, users: pa.Table, query: RecommendationQuery = DEFAULT_QUERY
) -> list[RequestContext]:
    """Return one context per row of `users`, which has `user_id` and any other columns of the feature table."""
    columns = list_history_columns(users.column_names)
    return [
        build_request_context(catalog, UserHistory.from_features(features), user_id, query)
        for user_id, features in zip(users["user_id"].to_pylist(), users.select(columns).to_pylist(), strict=True)
    ]
