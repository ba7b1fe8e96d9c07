"""Reads the values by which an experiment's users are broken down: their history, attributes and first context."""

from collections.abc import Sequence
from datetime import date

import duckdb

from dujour.core.columns import AttributeType
from dujour.core.likes import INTERACTION_CONDITION
from dujour.core.schema import Schema
from dujour.core.settings.metrics import MAX_BREAKDOWNS, OWN_USER_TYPES, REGION_DIMENSION, USER_TYPE_DIMENSION
from dujour.data.attribution import SUBJECT_SQL
from dujour.data.event_log import EventLog
from dujour.experiments.breakdowns import Segmentation, build_segmentation
from dujour.experiments.metrics import USER_INDICES_QUERY, ListScope

HISTORY_DAYS = 90  # A returning user has an event in this many days before the experiment.

_DEFAULT_TYPES = (AttributeType.CATEGORY, AttributeType.BOOLEAN, AttributeType.NUMBER)
_VALUE_SQL_BY_TYPE = {
    AttributeType.NUMBER: "{}",
    AttributeType.TIMESTAMP: "local_day({})::TIMESTAMP",
    AttributeType.CATEGORIES: "unnest(list_distinct(string_split({}, '|')))",
}

_USER_TYPE_QUERY = f"""
    SELECT user_index, CASE WHEN subject IN (SELECT {SUBJECT_SQL} FROM stored_events) THEN 'returning' ELSE 'new' END
    FROM first_impressions"""
_REGION_QUERY = f"""
    WITH observed_regions AS (SELECT place_id, arg_max(region, timestamp) AS region FROM stored_sightings GROUP BY ALL),
    interactions AS (SELECT {SUBJECT_SQL} AS subject, place_id FROM stored_events WHERE {INTERACTION_CONDITION}),
    region_counts AS (
        SELECT subject, coalesce(p.region, o.region) AS place_region, count(*) AS event_count
        FROM interactions e SEMI JOIN first_impressions USING (subject)
        LEFT JOIN stored_places p ON p.place_id = e.place_id LEFT JOIN observed_regions o ON o.place_id = e.place_id
        WHERE coalesce(p.region, o.region) IS NOT NULL GROUP BY ALL),
    usual_regions AS (
        SELECT subject, first(place_region ORDER BY event_count DESC, place_region) AS place_region
        FROM region_counts GROUP BY subject)
    SELECT f.user_index, coalesce(u.region, r.place_region) FROM first_impressions f
    LEFT JOIN stored_users u ON u.user_id = f.user_id LEFT JOIN usual_regions r ON r.subject = f.subject"""


def _create_first_impressions(db: duckdb.DuckDBPyConnection, scope: ListScope, context_names: Sequence[str]) -> None:
    """Create `first_impressions`, with each user's first impression in `scope`. Its context precedes any treatment."""
    context_columns = "".join(f', e."{name}" AS "context.{name}"' for name in context_names)
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE first_impressions AS
        WITH firsts AS (
            SELECT {SUBJECT_SQL} AS subject, arg_min(seq, (timestamp, seq)) AS seq
            FROM stored_events WHERE {scope.format_condition(scope.experiment_column)} GROUP BY 1)
        SELECT i.user_index, i.subject, e.user_id {context_columns}
        FROM firsts JOIN ({USER_INDICES_QUERY}) i USING (subject) JOIN stored_events e ON e.seq = firsts.seq""")


def _build_queries(schema: Schema, dimensions: Sequence[str]) -> dict[str, str]:
    """Return the query of (user index, value) for each of `dimensions` in `schema`, or for each default dimension."""
    context_types = {column.name: column.attribute_type for column in schema.events.declared_columns}
    user_types = {column.name: column.attribute_type for column in schema.users.declared_columns} | OWN_USER_TYPES
    sources = [
        *((f"context.{name}", f'f."context.{name}"', value_type) for name, value_type in context_types.items()),
        *((f"user.{name}", f'u."{name}"', value_type) for name, value_type in user_types.items()),
    ]
    queries = {USER_TYPE_DIMENSION: _USER_TYPE_QUERY, REGION_DIMENSION: _REGION_QUERY}
    for dimension, column, value_type in sources:
        if value_type and (dimensions or value_type in _DEFAULT_TYPES):
            value = _VALUE_SQL_BY_TYPE.get(value_type, "{}::VARCHAR").format(column)
            queries[dimension] = f"""
                SELECT f.user_index, {value} FROM first_impressions f
                LEFT JOIN stored_users u ON u.user_id = f.user_id"""
    return {dimension: queries[dimension] for dimension in dimensions or queries if dimension in queries}


def query_segmentations(
    db: duckdb.DuckDBPyConnection,
    log: EventLog,
    scope: ListScope,
    earlier_days: Sequence[date],
    dimensions: Sequence[str],
    user_count: int,
) -> dict[str, Segmentation]:
    """Return the segments of each dimension for which some user has a value, for at most MAX_BREAKDOWNS dimensions.

    `db` must have the experiment's days as `stored_events`, which this replaces, and its `attributed_totals`.

    Args:
        db: The connection.
        log: The event log.
        scope: The experiment's lists.
        earlier_days: The days of `log` before the experiment.
        dimensions: The value of `experiment.breakdowns`.
        user_count: The number of user indices to group.
    """
    _create_first_impressions(db, scope, log.schema.events.declared_columns.names)
    log.register_in_duckdb(db, earlier_days[-HISTORY_DAYS:])
    segmentations = {}
    for dimension, query in _build_queries(log.schema, dimensions).items():
        rows = db.sql(f"""
            FROM ({query}) AS user_values(user_index, user_value)
            WHERE user_value IS NOT NULL AND user_index < {user_count} ORDER BY ALL""").to_arrow_table()
        if rows.num_rows:
            user_indices, values = (column.to_numpy() for column in rows.columns)
            segmentations[dimension] = build_segmentation(user_indices, values, user_count)
        if len(segmentations) == MAX_BREAKDOWNS:
            break
    return segmentations
