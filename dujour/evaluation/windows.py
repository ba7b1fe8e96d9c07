"""Chooses the earlier cutoffs at which a ranker gets features, and reads the events that label them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import pyarrow as pa

from dujour.core.clock import Clock
from dujour.core.likes import format_positive_event_condition
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.evaluation.attributed_events import collect_attributed_events
from dujour.features.compute import FeatureSource, convert_from_micros, convert_timestamps_to_utc, convert_to_micros
from dujour.features.queries import EVENT_COLUMNS, build_events_query

MAX_WINDOW_COUNT = 8  # Without the overlapping windows.
TARGET_PAIR_COUNT = 20_000  # No window is added once there are this many (user, window) pairs with an earlier like.
MAX_COVERED_FRACTION = 0.6  # Of the events. Only the newest window may exceed it.
QUANTILE_STEP = 0.1  # The fraction of the events in a window whose length is not a number of days.
# Each window's features are computed from the whole log before it. This bounds the events that all windows read.
MAX_TOTAL_INPUT_EVENTS = 4_000_000
MAX_SAMPLED_USER_COUNT = 30_000
MAX_OVERLAP = 4  # The number of windows that may contain one event.
MIN_SHIFT_MICROS = 7 * SECONDS_PER_DAY * 10**6  # Between the starts of two overlapping windows.


class Window(NamedTuple):
    """A time range whose events label the features at its start."""

    start_micros: int
    end_micros: int


def _add_overlapping_windows(windows: Sequence[Window], max_count: int) -> list[Window]:
    """Add copies of the older of the consecutive `windows`, each shifted later, up to `max_count` windows in all.

    All examples of a window share its place features. From few windows, a ranker therefore learns which places were
    popular at those cutoffs, and not how popularity develops.
    """
    shifted_windows = []
    for start, end in windows[1:]:
        stride = max(MIN_SHIFT_MICROS, ceil((end - start) / MAX_OVERLAP))
        shifts = range(stride, end - start - stride // 2, stride)
        shifted_windows += [Window(start + shift, min(end + shift, windows[0].end_micros)) for shift in shifts]
    added_count = min(len(shifted_windows), max_count - len(windows))
    added_windows = [shifted_windows[index * len(shifted_windows) // added_count] for index in range(added_count)]
    return sorted([*windows, *added_windows], reverse=True)


@dataclass(frozen=True)
class UserEventTable:
    """The users' interactions, held by the query engine of `source`. Times are epoch microseconds."""

    source: FeatureSource
    clock: Clock

    @classmethod
    def from_source(
        cls, source: FeatureSource, clock: Clock, end_micros: int, event_filter: str = "true"
    ) -> "UserEventTable":
        """Load the events before `end_micros` that meet the SQL condition `event_filter`, replacing an earlier load."""
        attributes = tuple(source.settings.attributes.events)
        source.log.register_tables(source.engine, source.days, ("events",), EVENT_COLUMNS + attributes)
        events_query = build_events_query(end_micros, event_filter, attributes)
        source.engine.define_table(
            "user_events", f"SELECT * FROM ({events_query}) all_events WHERE user_id IS NOT NULL"
        )
        return cls(source, clock)

    def drop_table(self) -> None:
        """Free the engine's copy of the events."""
        self.source.engine.drop_table("user_events")

    def _fetch_integer(self, query: str) -> int:
        [(value,)] = self.source.engine.fetch_rows(query)
        return int(value)

    def _count_events(self, start_micros: int, end_micros: int) -> int:
        return self._fetch_integer(
            f"SELECT count(*) FROM user_events WHERE event_micros >= {start_micros} AND event_micros < {end_micros}"
        )

    def _count_returning_users(self, start_micros: int, end_micros: int) -> int:
        """Count the users with an event in the time range and a positive event before it."""
        is_positive = format_positive_event_condition(self.source.settings.logs.rating_scale)
        return self._fetch_integer(f"""
            SELECT count(*) FROM (
                SELECT user_id FROM user_events WHERE event_micros < {end_micros} GROUP BY user_id
                HAVING max(event_micros) >= {start_micros}
                    AND min(CASE WHEN {is_positive} THEN event_micros END) < {start_micros}
            ) returning_users""")

    def _find_earliest_cutoff(self) -> int | None:
        """Return the time of the first event that has a positive event strictly before it, if there is one."""
        is_positive = format_positive_event_condition(self.source.settings.logs.rating_scale)
        [(cutoff_micros,)] = self.source.engine.fetch_rows(f"""
            SELECT min(event_micros) FROM user_events
            WHERE event_micros > (SELECT min(event_micros) FROM user_events WHERE {is_positive})""")
        return None if cutoff_micros is None else int(cutoff_micros)

    def _step_back_events(self, end_micros: int, event_count: int) -> int:
        """Return the earliest time among the last `event_count` events before `end_micros`."""
        return self._fetch_integer(f"""
            SELECT min(event_micros) FROM (
                SELECT event_micros FROM user_events WHERE event_micros < {end_micros}
                ORDER BY event_micros DESC LIMIT {event_count}
            ) latest_events""")

    def _step_back_days(self, end_micros: int, day_count: int) -> int:
        """Return the same local time as `end_micros`, `day_count` days earlier."""
        local_end = convert_from_micros(end_micros).astimezone(self.clock.zone)
        return convert_to_micros(local_end - timedelta(days=day_count))

    def _generate_cutoffs(self, end_micros: int, window_days: int | None, event_count: int) -> Iterator[int]:
        """Yield cutoffs, newest first, until the windows would cover over MAX_COVERED_FRACTION of `event_count`."""
        earliest_cutoff = self._find_earliest_cutoff()
        max_covered_count = MAX_COVERED_FRACTION * event_count
        window_end = end_micros
        while earliest_cutoff is not None and earliest_cutoff < window_end:
            is_newest = window_end == end_micros
            cutoff = self._step_back_days(window_end, window_days or 0)
            is_empty = self._count_events(cutoff, window_end) == 0
            is_too_long = is_newest and self._count_events(cutoff, window_end) > max_covered_count
            if is_empty or is_too_long:
                cutoff = self._step_back_events(window_end, ceil(QUANTILE_STEP * event_count))
            cutoff = max(cutoff, earliest_cutoff)
            if not is_newest and self._count_events(cutoff, end_micros) > max_covered_count:
                return
            yield cutoff
            window_end = cutoff

    def choose_windows(self, end_micros: int, window_days: int | None) -> list[Window]:
        """Return windows that cover the time up to `end_micros`, newest first. None starts within the newest.

        A window is `window_days` long. If that is None or the window would be empty, it holds QUANTILE_STEP of the
        events. If the log is too large to compute features for every window, adjacent windows are merged.
        """
        event_count = self._fetch_integer(f"SELECT count(*) FROM user_events WHERE event_micros < {end_micros}")
        cutoffs: list[int] = []
        pair_count = 0
        for cutoff in self._generate_cutoffs(end_micros, window_days, event_count):
            pair_count += self._count_returning_users(cutoff, cutoffs[-1] if cutoffs else end_micros)
            cutoffs.append(cutoff)
            if len(cutoffs) == MAX_WINDOW_COUNT or pair_count >= TARGET_PAIR_COUNT:
                break
        if not cutoffs:
            return []
        affordable_count = max(1, MAX_TOTAL_INPUT_EVENTS // event_count)
        stride = ceil(len(cutoffs) / affordable_count)
        oldest_first = cutoffs[::-stride]
        windows = [Window(start, end) for end, start in pairwise([end_micros, *oldest_first[::-1]])]
        return [window for window in _add_overlapping_windows(windows, affordable_count) if self._count_events(*window)]

    def read_events(self, start_micros: int, end_micros: int, required_user_ids: pa.Table | None = None) -> pa.Table:
        """Return the events in the time range, in the format of `snapshot.layout.EVENTS_FILE`.

        They belong to a seeded sample of MAX_SAMPLED_USER_COUNT users, which includes the `user_id` column of
        `required_user_ids`.
        """
        source = self.source
        engine = source.engine
        first_day = self.clock.get_previous_day(convert_from_micros(start_micros))
        last_day = convert_from_micros(end_micros).astimezone(self.clock.zone).date()
        range_source = replace(source, days=[day for day in source.days if first_day <= day <= last_day])
        collect_attributed_events(range_source, first_day, "_attributed")
        sample_order = f"md5('{source.settings.training.seed} ' || user_id)"
        is_required = "false"
        if required_user_ids:
            engine.register_table("required_users", required_user_ids.select(["user_id"]))
            is_required = "user_id IN (SELECT user_id FROM required_users)"
        engine.collect_table(
            "_sampled_events",
            f"""WITH range_events AS (
                SELECT * FROM user_events WHERE event_micros >= {start_micros} AND event_micros < {end_micros}),
            sampled_users AS (
                SELECT user_id FROM (
                    SELECT user_id, {is_required} AS is_required FROM (SELECT DISTINCT user_id FROM range_events) ids
                ) active_users
                ORDER BY is_required DESC, {sample_order} LIMIT {MAX_SAMPLED_USER_COUNT})
            SELECT e.* FROM range_events e JOIN sampled_users s ON s.user_id = e.user_id""",
        )
        attribute_columns = "".join(f', e."{name}"' for name in source.settings.attributes.events)
        events = engine.db.sql(f"""
            SELECT e.user_id, e.place_id, event, rating, event_micros / 1e6 AS occurred_at,
                a.user_id IS NULL AS is_organic {attribute_columns}
            FROM _sampled_events e LEFT JOIN (SELECT DISTINCT * FROM _attributed) a
                ON a.user_id = e.user_id AND a.place_id = e.place_id AND a.occurred_at = e.event_micros
            ORDER BY e.user_id, event_micros, seq""").to_arrow_table()
        return convert_timestamps_to_utc(events)
