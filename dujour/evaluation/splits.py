"""Splits events into a training set and a holdout set."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.clock import Clock
from dujour.core.likes import INTERACTION_CONDITION
from dujour.core.workspace import Workspace
from dujour.data.event_log import count_user_events
from dujour.evaluation.attributed_events import collect_attributed_events
from dujour.evaluation.past_features import compute_past_features
from dujour.features.compute import FeatureSource, FeatureTables
from dujour.features.queries import MAX_HELD_OUT_DAYS
from dujour.snapshot.layout import HELD_OUT_FILE

TARGET_USER_COUNT = 1000
MAX_HELD_OUT_USER_COUNT = 10_000


@dataclass(frozen=True)
class HoldoutSplit:
    """Features computed without the held-out events, and the users to evaluate on those events."""

    train_features: FeatureTables
    held_out: pa.Table  # the users to score: their columns from `train_features`, `targets` and `request_time`
    last_day: date  # the last day included in `train_features`
    train_filter: str = "true"  # a SQL condition that excludes the held-out events up to `last_day`
    held_out_days: int | None = None  # the number of days after `last_day` that are held out, in a split by time
    held_out_events: pa.Table | None = None  # in the format of `snapshot.layout.EVENTS_FILE`, if they have been read

    def write_tables(self, output_directory: Path) -> None:
        self.train_features.write_tables(output_directory)
        pq.write_table(self.held_out, output_directory / HELD_OUT_FILE)


def _query_held_out_users(db: duckdb.DuckDBPyConnection, train_features: FeatureTables, targets_query: str) -> pa.Table:
    """Join the `user_id`, `targets` and `request_time` of `targets_query` to each user's training features."""
    db.register("_train_users", train_features.users)
    feature_columns = ", ".join(
        f'coalesce("{field.name}", []) AS "{field.name}"' if pa.types.is_list(field.type) else f'"{field.name}"'
        for field in train_features.users.schema
    )
    held_out = db.sql(f"""
        SELECT {feature_columns}, targets, request_time
        FROM ({targets_query}) LEFT JOIN _train_users USING (user_id) ORDER BY user_id""").to_arrow_table()
    db.unregister("_train_users")  # The connection would keep the table in memory.
    return held_out


def split_leave_last_out(feature_source: FeatureSource, workspace: Workspace) -> HoldoutSplit:
    """Hold out each user's last event, even if the user has no other event or the target place is not eligible.

    The list is requested at the time of that event.
    """
    db = feature_source.engine.db
    feature_source.log.register_in_duckdb(db, feature_source.days)
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE _last AS
        SELECT user_id, unnest(max(struct_pack(timestamp, seq, place_id))) FROM stored_events
        WHERE user_id IS NOT NULL AND {INTERACTION_CONDITION} GROUP BY user_id""")
    [(latest_timestamp,)] = db.sql("SELECT coalesce(max(epoch(timestamp)), 0) FROM stored_events").fetchall()
    end_time = datetime.fromtimestamp(latest_timestamp + 1, UTC)
    train_filter = "seq NOT IN (SELECT seq FROM _last)"
    train_features = feature_source.compute_features(end_time, train_filter)
    targets_query = "SELECT user_id, [place_id] AS targets, floor(epoch(timestamp)) AS request_time FROM _last"
    held_out = _query_held_out_users(db, train_features, targets_query)
    return HoldoutSplit(train_features, held_out, end_time.astimezone(workspace.clock.zone).date(), train_filter)


def _choose_cutoff_date(feature_source: FeatureSource, clock: Clock, day: date, like_count: int) -> date | None:
    """Widen the window that ends on `day` until it has TARGET_USER_COUNT scorable users.

    It never widens beyond half of `like_count`, or half of the events. It widens only to include organic likes. If
    there are none it stays narrow, and holds out only impressions.
    """
    db = feature_source.engine.db
    event_counts = {
        log_day: count_user_events(feature_source.log.days[log_day])
        for log_day in feature_source.days
        if log_day <= day
    }
    max_held_out_event_count = sum(event_counts.values()) / 2
    cutoff_date = None
    previous_organic_count = 0
    for day_count in range(1, MAX_HELD_OUT_DAYS + 1):
        candidate_date = day - timedelta(days=day_count)
        [(held_out_count, has_returning_user, organic_count, scorable_count)] = db.execute(
            """SELECT count(*), bool_or(user_first_seen_at < epoch_us($1)), count(*) FILTER (is_organic),
                count(DISTINCT user_id) FILTER (is_organic AND user_first_seen_at < epoch_us($1))
            FROM _likes WHERE first_seen_at >= epoch_us($1)""",
            [clock.get_day_end(candidate_date)],
        ).fetchall()
        held_out_event_count = sum(count for log_day, count in event_counts.items() if log_day > candidate_date)
        if cutoff_date and (held_out_count > like_count / 2 or held_out_event_count > max_held_out_event_count):
            break
        adds_targets = scorable_count > 0 and organic_count > previous_organic_count
        if adds_targets or (cutoff_date is None and has_returning_user):
            cutoff_date = candidate_date
        if scorable_count >= TARGET_USER_COUNT:
            break
        previous_organic_count = organic_count
    return cutoff_date


def split_by_time(
    feature_source: FeatureSource, workspace: Workspace, day: date, current_features: FeatureTables
) -> HoldoutSplit | None:
    """Hold out the last days up to `day`. `current_features` are the features at the end of `day`.

    A target is an organic like: the user's first event at the place is after the cutoff, and is not attributed to a
    served list. A user is scorable with a target and an earlier like; `held_out` may have no such user. Returns None
    if no user has likes on both sides of any cutoff.
    """
    clock = workspace.clock
    db = feature_source.engine.db
    collect_attributed_events(feature_source, day, "_attributed")
    db.register("_first_likes", current_features.first_likes)
    db.execute("""
        CREATE OR REPLACE TEMP TABLE _likes AS
        SELECT f.*, a.user_id IS NULL AS is_organic
        FROM _first_likes f LEFT JOIN (SELECT DISTINCT * FROM _attributed) a
            ON a.user_id = f.user_id AND a.place_id = f.place_id AND a.occurred_at = f.first_seen_at""")
    like_count = pc.sum(pc.list_value_length(current_features.users["liked"])).as_py() or 0
    cutoff_date = _choose_cutoff_date(feature_source, clock, day, like_count)
    if cutoff_date is None:
        return None
    cutoff_time = clock.get_day_end(cutoff_date)
    train_features = compute_past_features(feature_source, cutoff_time)
    cutoff_micros = train_features.end_micros
    targets_query = f"""
        SELECT user_id, list(place_id ORDER BY place_id) AS targets, NULL::DOUBLE AS request_time FROM _likes
        WHERE is_organic AND first_seen_at >= {cutoff_micros} AND user_first_seen_at < {cutoff_micros} GROUP BY ALL"""
    held_out = _query_held_out_users(db, train_features, targets_query)
    db.execute("DROP TABLE _likes")
    rng = np.random.default_rng(workspace.settings.training.seed)
    sampled_rows = np.sort(rng.permutation(len(held_out))[:MAX_HELD_OUT_USER_COUNT])
    return HoldoutSplit(
        train_features, held_out.take(sampled_rows), cutoff_date, held_out_days=(day - cutoff_date).days
    )
