"""Applies the privacy rule again to stored place features, for changes that cannot wait for the next run."""

from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.privacy import build_private_condition
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import exclude_rows
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.features.offline_store import OnlineStoreState, open_offline_day, read_offline_table

_USERS_PER_BATCH = 100_000


def _count_seen_places(workspace: Workspace, day: date, excluded_user_ids: list[str]) -> pa.Table:
    """Return `place_id` and `user_count` for each batch of the users of `day`, so a place can have several rows."""
    tables = [pa.schema({"place_id": pa.string(), "user_count": pa.int64()}).empty_table()]
    for users in open_offline_day(workspace, "users", day).iter_batches(["user_id", "seen"], _USERS_PER_BATCH):
        seen = exclude_rows(pa.table(users), "user_id", excluded_user_ids)["seen"]
        tables.append(pa.table(pc.value_counts(pc.list_flatten(seen)).flatten(), schema=tables[0].schema))
    return pa.concat_tables(tables)


def count_place_users(
    workspace: Workspace, day: date, places: pa.Table, log: EventLog, excluded_user_ids: list[str]
) -> pa.Table:
    """Return `user_count` and `private` for each row of `places`, from the stored user features of `day`."""
    indexed_places = places.select(["place_id", "lat"]).append_column("row_index", pa.arange(0, len(places)))
    with open_duckdb(limit_memory=True) as db:
        log.register_in_duckdb(db, [])
        db.register("places", indexed_places)
        db.register("seen_counts", _count_seen_places(workspace, day, excluded_user_ids))
        return db.sql(
            f"""SELECT user_count, {build_private_condition(workspace.settings.features.min_unlisted_users)} AS private
            FROM (
                SELECT row_index, coalesce(user_count, 0) AS user_count, 0 AS session_count, true AS log_has_users,
                    lat IS NOT NULL AS has_position, place_id IN (SELECT place_id FROM stored_places) AS is_listed
                FROM places LEFT JOIN (
                    SELECT place_id, CAST(sum(user_count) AS BIGINT) AS user_count FROM seen_counts GROUP BY place_id
                ) USING (place_id))
            ORDER BY row_index"""
        ).to_arrow_table()


def replace_private_column(places: pa.Table, is_private: pa.ChunkedArray) -> pa.Table:
    """Return `places` with `is_private` as its `private` column."""
    return places.set_column(places.schema.get_field_index("private"), "private", is_private)


def read_served_places(workspace: Workspace, online_state: OnlineStoreState, day: date, log: EventLog) -> pa.Table:
    """Return the place features of `day` without `description`, as the API serves them.

    If they were computed with another `features.min_unlisted_users`, a place that is private under the current value
    is private here too.
    """
    places = read_offline_table(workspace, "places", day, excluded_columns=["description"])
    if online_state.min_unlisted_users == workspace.settings.features.min_unlisted_users:
        return places
    counts = count_place_users(workspace, day, places, log, [])
    return replace_private_column(places, pc.or_(places["private"], counts["private"]))
