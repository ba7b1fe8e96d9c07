"""Keeps the events that the API acknowledged in users' served features when their day fails validation.

The log cannot distinguish them from a file's rows, so each run archives them from the journal, in one file per day.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import closing
from datetime import date, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.likes import INTERACTION_CONDITION
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import exclude_rows, read_deleted_users
from dujour.data.journal.factory import open_journal
from dujour.features.compute import (
    USERS_PER_CHUNK,
    FeatureSource,
    FeatureTables,
    convert_timestamps_to_utc,
    convert_to_micros,
)
from dujour.features.queries import USER_TABLES, build_events_query, build_feature_queries
from dujour.features.sql_views.columns import add_view_columns, remove_view_columns
from dujour.storage.factory import get_store

_SCHEMA = pa.schema(
    {
        "user_id": "string",
        "place_id": "string",
        "event": "string",
        "rating": "double",
        "moment": "int64",  # The event's time in epoch microseconds.
        "seq": "int64",
    }
)


def archive_posted_events(workspace: Workspace) -> None:
    """Merge the users' recent events in the journal into the archive. Repeating the call adds nothing."""
    store = get_store(workspace)
    directory = workspace.paths.posted_events
    with store.acquire_lock(directory):
        rows_by_day: dict[date, list[dict[str, Any]]] = defaultdict(list)
        with closing(open_journal(workspace)) as journal:
            for sequence_number, (user_id, interaction) in enumerate(journal.list_user_interactions()):
                day = datetime.fromtimestamp(interaction.timestamp, workspace.clock.zone).date()
                row = interaction._asdict() | {"moment": round(interaction.timestamp * 1e6)}
                rows_by_day[day].append(row | {"user_id": user_id, "seq": sequence_number})
        deleted_users = read_deleted_users(workspace)
        for day, rows in rows_by_day.items():
            path = store.pull_path(directory / f"{day}.parquet")
            archived = pq.read_table(path) if path.exists() else _SCHEMA.empty_table()
            events = pa.concat_tables([archived, deleted_users.remove_rows(pa.Table.from_pylist(rows, _SCHEMA))])
            distinct_events = events.group_by(_SCHEMA.names[:-1]).aggregate([("seq", "max")])
            with store.write_atomically(path) as staging_path:
                pq.write_table(distinct_events.rename_columns({"seq_max": "seq"}), staging_path, compression="zstd")


def read_posted_events(workspace: Workspace, days: Collection[date]) -> pa.Table:
    """Return the archived events of `days`."""
    store = get_store(workspace)
    files = [
        file for file in store.list_files(workspace.paths.posted_events) if date.fromisoformat(file.path.stem) in days
    ]
    return pa.concat_tables([_SCHEMA.empty_table(), *map(pq.read_table, store.fetch_files(files))])


def add_posted_events(
    source: FeatureSource, features: FeatureTables, posted_events: pa.Table, end: datetime
) -> pa.Table:
    """Return `features.users`, with the users in `posted_events` recomputed from those and their admitted events.

    The engine must still hold the input tables that `source.compute_features(end)` defined.
    """
    if not len(posted_events):
        return features.users
    engine = source.engine
    end_micros = convert_to_micros(end)
    engine.register_table("posted_events", posted_events)
    engine.register_table("computed_places", features.places.select(["place_id", "category", "region"]))
    is_affected = "user_id IN (SELECT user_id FROM posted_events)"
    admitted_events = build_events_query(end_micros, is_affected)
    input_queries = {
        "events": f"""SELECT user_id, place_id, event, rating, event_micros, seq FROM ({admitted_events}) admitted
            UNION ALL SELECT user_id, place_id, event, rating, moment AS event_micros, seq FROM posted_events
            WHERE {INTERACTION_CONDITION}""",
        "place_features": "SELECT * FROM computed_places",
    }
    feature_queries = build_feature_queries(source.settings, end_micros)
    queries = input_queries | {name: feature_queries[name] for name in USER_TABLES}
    for name, query in queries.items():
        engine.define_table(name, query)
    engine.collect_table("_affected_users", f"SELECT * FROM user_features WHERE {is_affected}")
    admitted_users = remove_view_columns(features.users)
    affected_users = engine.db.table("_affected_users").to_arrow_table().cast(admitted_users.schema)
    for name in queries:
        engine.drop_table(name)
    other_users = exclude_rows(admitted_users, "user_id", affected_users["user_id"].to_pylist())
    users = pa.concat_tables([other_users, affected_users])
    # `take` concatenates a column's chunks, which can overflow 32-bit offsets, so DuckDB sorts instead.
    engine.db.register("_unsorted_users", users)
    sorted_users = engine.db.sql("FROM _unsorted_users ORDER BY user_id").to_arrow_table(USERS_PER_CHUNK)
    return add_view_columns(engine.db, convert_timestamps_to_utc(sorted_users), features.view_tables)
