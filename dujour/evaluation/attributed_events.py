"""Finds the events attributed to served lists. As retrieval targets, they would favor the model that served."""

from datetime import date

from dujour.data.attribution import CLICK_EVENTS, UNLINKED_CLICK_EVENTS, AttributionRule
from dujour.features.compute import FeatureSource
from dujour.features.queries import MAX_HELD_OUT_DAYS

_EVENT_COLUMNS = ("seq", "user_id", "place_id", "timestamp", "event", "request_id", "arm")

# Any event that has a list's `request_id` results from that list, whatever its kind and its delay.
_EXPOSURE_RULE = AttributionRule((*CLICK_EVENTS, "dislike"), UNLINKED_CLICK_EVENTS, links_expire=False)

# Spark SQL. Only events with a `user_id` can be targets, so sessions are not subjects here.
_ATTRIBUTED_EVENTS_QUERY = f"""
    WITH place_events AS (
        SELECT seq, user_id AS subject, user_id, request_id, place_id AS item, event, arm IS NOT NULL AS is_served,
            unix_micros(timestamp) AS occurred_at, unix_micros(timestamp) / 1e6 AS epoch_seconds
        FROM stored_events),
    impressions AS (SELECT * FROM place_events WHERE is_served),
    feedback AS (SELECT * FROM place_events WHERE user_id IS NOT NULL AND NOT is_served),
    {_EXPOSURE_RULE.build_common_tables()}
    SELECT user_id, item AS place_id, occurred_at FROM attributions"""


def collect_attributed_events(feature_source: FeatureSource, last_day: date, table_name: str) -> None:
    """Create `table_name` in the engine's database, for every day that a split ending on `last_day` may hold out.

    It has the `user_id`, `place_id` and `occurred_at` (in microseconds) of each event attributed to a served list.
    """
    days = [day for day in feature_source.days if (last_day - day).days <= MAX_HELD_OUT_DAYS + 1]
    feature_source.log.register_tables(feature_source.engine, days, ("events",), _EVENT_COLUMNS)
    feature_source.engine.collect_table(table_name, _ATTRIBUTED_EVENTS_QUERY)
