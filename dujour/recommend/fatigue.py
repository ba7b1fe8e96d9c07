"""Fatigue: lowers the places that a scenario has shown to a subject, and that the subject has not responded to."""

from collections import Counter
from collections.abc import Iterable

from dujour.core.answers import RequestSubject
from dujour.core.settings.scenarios import ScenarioRules
from dujour.data.journal.interactions import get_session_key, get_user_key
from dujour.data.journal.shown_lists import ShownList
from dujour.ranking.history import UserHistory
from dujour.recommend.catalog import Catalog

_MIN_FACTOR = 1e-300  # A factor of exactly 0 hides a place, so a small one must not underflow.


def count_ignored_impressions(
    shown_lists: Iterable[ShownList], history: UserHistory, start_time: float, end_time: float
) -> Counter[str]:
    """Return, by place id, the impressions from `start_time` to `end_time` that follow the last visit of the place."""
    recent_lists = [shown for shown in shown_lists if start_time <= shown.timestamp <= end_time]
    counts = Counter([place_id for shown in recent_lists for place_id in shown.place_ids])
    visited_ids = counts.keys() & history.visited
    if visited_ids:
        last_visit_times = dict(zip(history.visited, history.visited_at, strict=True))
        for shown in recent_lists:
            # A visit's time is truncated to seconds, so it also answers the lists of its own second.
            counts.subtract(
                place_id
                for place_id in visited_ids.intersection(shown.place_ids)
                if int(shown.timestamp) <= last_visit_times[place_id]
            )
    return counts


def compute_fatigue_factors(catalog: Catalog, ignored_counts: Counter[str], rules: ScenarioRules) -> dict[int, float]:
    """Return, by catalog row, the factor of each place that has at least `rules.fatigue_after` ignored impressions."""
    rows = catalog.rows
    retained_fraction = 1 - rules.fatigue
    min_factor = _MIN_FACTOR if retained_fraction else 0
    free_count = rules.fatigue_after - 1
    factor_by_count = {
        count: max(min_factor, retained_fraction ** (count - free_count))
        for count in set(ignored_counts.values())
        if count > free_count
    }
    return {
        rows[place_id]: factor_by_count[count]
        for place_id, count in ignored_counts.items()
        if count > free_count and place_id in rows
    }


def get_fatigue_key(subject: RequestSubject, rules: ScenarioRules) -> str | None:
    """Return the journal key of the subject's shown lists, or None if it has no id or `rules` have no fatigue."""
    if not rules.fatigue:
        return None
    if subject.user_id:
        return get_user_key(subject.user_id)
    return get_session_key(subject.session_id) if subject.session_id else None
