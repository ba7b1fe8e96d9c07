"""Builds a user's history at one time, from the stored features and the events since they were computed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

from dujour.core.likes import get_rating_threshold, is_liked_after
from dujour.core.schema import MAX_VISITS, SCHEMA
from dujour.data.journal.interactions import Interaction

HISTORY_FEATURES = (
    "liked",
    "liked_at",
    "seen",
    "disliked",
    "visited",
    "visited_at",
    "home_region",
    "mean_rating",
    *SCHEMA.user_attributes.names,
)
_BUILT_IN_COLUMNS = frozenset(SCHEMA.user_features.names)
HOME_REGION_LIKE_COUNT = 20  # the number of recent likes from which a new user's home region is inferred


class UserHistory(NamedTuple):
    """A user's place ids and attributes. `liked` and `visited` are ordered oldest first."""

    liked: Sequence[str] = ()
    seen: Sequence[str] = ()
    disliked: Sequence[str] = ()
    visited: Sequence[str] = ()  # the latest MAX_VISITS, with repeats
    visited_at: Sequence[int] = ()  # epoch seconds, aligned with `visited`
    home_region: str | None = None
    age: float | None = None
    gender: str | None = None
    liked_at: Sequence[int] = ()  # epoch seconds, aligned with `liked`, or empty if they are unknown
    attributes: Mapping[str, Any] = {}  # the declared attributes and the SQL features, by column

    @classmethod
    def from_features(cls, features: Mapping[str, Any]) -> "UserHistory":
        """Convert a row of the users' feature table, in which any value may be absent or None."""
        fields = {name: features[name] for name in _STORED_FIELDS if features.get(name) is not None}
        attributes = {name: value for name, value in features.items() if name not in _BUILT_IN_COLUMNS}
        return cls(**fields, attributes=attributes)


_STORED_FIELDS = tuple(name for name in UserHistory._fields if name in HISTORY_FEATURES)


def list_history_columns(column_names: Iterable[str]) -> list[str]:
    """Return those of `column_names`, the columns of a users' feature table, that `build_user_history` reads."""
    return [name for name in column_names if name in HISTORY_FEATURES or name not in _BUILT_IN_COLUMNS]


def _remove_later_visits(history: UserHistory, end_time: float) -> UserHistory:
    """Remove the visits after `end_time`, and the likes of places that have no earlier visit."""
    visit_count = sum(visited_at <= end_time for visited_at in history.visited_at)
    visited = history.visited[:visit_count]
    later_ids = set(history.visited[visit_count:]).difference(visited)
    is_earlier_like = [place_id not in later_ids for place_id in history.liked]
    return history._replace(
        liked=list(compress(history.liked, is_earlier_like)),
        liked_at=list(compress(history.liked_at, is_earlier_like)),
        seen=[place_id for place_id in history.seen if place_id not in later_ids or place_id in history.disliked],
        visited=visited,
        visited_at=history.visited_at[:visit_count],
    )


def _merge_visits(history: UserHistory, interactions: Sequence[Interaction]) -> UserHistory:
    """Add the visits among `interactions` in time order, except those that `history` already has."""
    visits = list(zip(history.visited, history.visited_at, strict=True))
    stored_visits = set(visits)
    new_visits = ((event.place_id, int(event.timestamp)) for event in interactions if event.is_visit)
    visits += [visit for visit in new_visits if visit not in stored_visits]
    visits = sorted(visits, key=lambda visit: visit[1])[-MAX_VISITS:]
    return history._replace(visited=[visit[0] for visit in visits], visited_at=[visit[1] for visit in visits])


def _apply_feedback(history: UserHistory, interactions: Sequence[Interaction], rating_threshold: float) -> UserHistory:
    liked = dict(zip(history.liked, history.liked_at or repeat(0), strict=False))
    # These dicts are ordered sets of place ids.
    seen = dict.fromkeys(history.seen)
    disliked = dict.fromkeys(history.disliked)
    for interaction in interactions:
        place_id = interaction.place_id
        was_rejected = place_id in seen and place_id not in liked
        is_liked = is_liked_after(interaction.event, interaction.rating, rating_threshold, was_rejected=was_rejected)
        liked.pop(place_id, None)
        seen[place_id] = None
        if is_liked:
            liked[place_id] = int(interaction.timestamp)
        if interaction.event == "dislike":
            disliked[place_id] = None
        elif interaction.is_explicit_feedback:
            disliked.pop(place_id, None)
    return history._replace(liked=list(liked), liked_at=list(liked.values()), seen=list(seen), disliked=list(disliked))


def build_user_history(
    features: Mapping[str, Any],
    interactions: Iterable[Interaction],
    get_regions: Callable[[Sequence[str]], Iterable[str | None]],
    rating_scale: tuple[float, float],
    max_likes: int,
    end_time: float | None = None,
) -> UserHistory:
    """Apply `interactions` to a user's stored features.

    The two may overlap: an event that `features` already includes changes only the order of the likes.

    Args:
        features: The user's HISTORY_FEATURES, declared attributes and SQL features. Any may be absent or None.
        interactions: The user's further events, oldest first.
        get_regions: Returns the regions of place ids, from which a new user's home region is inferred.
        rating_scale: The lowest and the highest rating.
        max_likes: The number of latest likes to keep.
        end_time: Epoch seconds. Stored and further events after it are ignored.
    """
    history = UserHistory.from_features(features)
    if end_time is not None and history.visited_at and history.visited_at[-1] > end_time:
        history = _remove_later_visits(history, end_time)
    events = [event for event in interactions if end_time is None or event.timestamp <= end_time]
    if not events:
        return history
    rating_threshold = get_rating_threshold(rating_scale, features.get("mean_rating"))
    history = _apply_feedback(_merge_visits(history, events), events, rating_threshold)
    if not features.get("liked"):
        regions = [region for region in get_regions(history.liked[: -HOME_REGION_LIKE_COUNT - 1 : -1]) if region]
        history = history._replace(home_region=max(regions, key=regions.count, default=history.home_region))
    return history._replace(liked=history.liked[-max_likes:], liked_at=history.liked_at[-max_likes:])
