"""Attributes feedback to served impressions, in the event log that is registered in a DuckDB connection."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import duckdb

from dujour.core.columns import AttributeType, Column, DataType
from dujour.core.schema import MAX_DWELL_SECONDS
from dujour.core.settings import ExperimentSettings, Metric, MetricSettings
from dujour.core.settings.metrics import OWN_VALUE_COLUMNS
from dujour.data.attribution import CLICK_EVENTS, LINK_CONDITION_SQL, SUBJECT_SQL, AttributionRule
from dujour.data.event_log import EventLog
from dujour.data.readers.value_macros import quote_literal
from dujour.experiments.observations import Observations

MAX_CLOCK_SKEW_SECONDS = 300  # An event that is this much earlier than a user's first list may have followed it.

USER_INDICES_QUERY = """
    SELECT subject, row_number() OVER (ORDER BY subject) - 1 AS user_index FROM attributed_totals GROUP BY subject"""

_CONVERSION_EVENTS = ("visit", "conversion")
_RULES_BY_METRIC = {
    "clicks": AttributionRule(CLICK_EVENTS, unlinked_events=()),
    "time": AttributionRule((*CLICK_EVENTS, "impression"), unlinked_events=()),
    "conversions": AttributionRule(_CONVERSION_EVENTS, unlinked_events=_CONVERSION_EVENTS),
    "follows": AttributionRule(("follow",), unlinked_events=("follow",)),
}


class ListScope(NamedTuple):
    """The served lists of one experiment, or all of them if `experiment_id` is None."""

    experiment_id: str | None = None
    tests_variants: bool = False  # A test of a scenario's variants is logged in its own columns.

    @property
    def experiment_column(self) -> str:
        return "variant_experiment" if self.tests_variants else "experiment"

    @property
    def arm_column(self) -> str:
        return "variant_arm" if self.tests_variants else "arm"

    def format_condition(self, column: str) -> str:
        """Return the SQL condition that `column`, an experiment id, is in this scope."""
        return f"{column} = {quote_literal(self.experiment_id)}" if self.experiment_id else "true"


ALL_LISTS = ListScope()


def declare_value_column(log: EventLog, metric: Metric) -> EventLog:
    """Return a view of `log` that has the `value` of `metric` as a number.

    A running experiment keeps its metric, even if the attribute has since been removed from the settings.
    """
    name = metric.definition.value if metric.definition else ""
    if not name or name in OWN_VALUE_COLUMNS:
        return log
    other_columns = log.schema.events.filter_columns(lambda column: column.name != name)
    events = other_columns.add_columns(Column(name, DataType.FLOAT64, attribute_type=AttributeType.NUMBER))
    return dataclasses.replace(log, schema=dataclasses.replace(log.schema, events=events))


def get_window_hours(experiment_config: ExperimentSettings, metric: Metric) -> float:
    """Return the attribution window of `metric`: how many hours after an impression a response counts."""
    events = metric.definition.event if metric.definition else ()
    is_conversion = metric.name == "conversions" or any(event in _CONVERSION_EVENTS for event in events)
    return experiment_config.window_hours or (7 * 24 if is_conversion else 24)


def _build_per_user_query(definition: MetricSettings, scope: ListScope) -> str:
    """Return SQL that credits each of a user's events, at any place, to their latest preceding list in `scope`.

    An event with the `request_id` of such a list belongs to that list's subject, so it also counts across a login.
    """
    is_in_scope = scope.format_condition("experiment")
    return f"""
        WITH lists AS (
            SELECT subject, epoch_seconds - {MAX_CLOCK_SKEW_SECONDS} AS start_seconds, min(seq) AS seq
            FROM impressions WHERE {is_in_scope} GROUP BY ALL),
        list_subjects AS (
            SELECT request_id, min(subject) AS subject, min(user_id) AS user_id
            FROM served WHERE {is_in_scope} GROUP BY request_id),
        user_events AS (
            SELECT coalesce(i.subject, r.subject) AS subject, r.epoch_seconds, r.event_value
            FROM feedback r
            LEFT JOIN list_subjects i ON r.request_id = i.request_id AND coalesce(r.user_id = i.user_id, true)
            WHERE r.event IN ({", ".join(map(quote_literal, definition.event))}))
        SELECT lists.seq, sum(event_value) AS response
        FROM user_events e ASOF JOIN lists ON e.subject = lists.subject AND e.epoch_seconds >= lists.start_seconds
        GROUP BY lists.seq"""


def _build_value_query(metric: Metric, scope: ListScope) -> str:
    """Return SQL for the `seq` and the `response` value of each impression that has a response."""
    if metric.definition and metric.is_per_user:
        return _build_per_user_query(metric.definition, scope)
    if metric.definition:
        return "SELECT impression_seq AS seq, sum(event_value) AS response FROM attributions GROUP BY ALL"
    if metric.name == "clicks":
        return "SELECT DISTINCT impression_seq AS seq, 1 AS response FROM attributions"
    if metric.name == "time":
        return f"""
            SELECT impression_seq AS seq, max(least(coalesce(dwell_seconds, 0), {MAX_DWELL_SECONDS})) AS response
            FROM attributions GROUP BY ALL"""
    # One conversion or follow counts per subject, item and experiment, for the earliest list that has one.
    return """
        SELECT arg_min(seq, epoch_seconds) AS seq, 1 AS response
        FROM served SEMI JOIN attributions ON impression_seq = served.seq GROUP BY subject, item, experiment"""


def _build_response_query(experiment_config: ExperimentSettings, metric: Metric, scope: ListScope) -> str:
    """Return SQL for one row per impression, with its `response` value. A duplicate event adds nothing.

    If an app reports which items of a list it displayed, only those and the items with feedback are impressions.
    """
    definition = metric.definition
    rule = AttributionRule((*definition.event,), (*definition.event,)) if definition else _RULES_BY_METRIC[metric.name]
    rule = dataclasses.replace(rule, window_seconds=3600 * get_window_hours(experiment_config, metric))
    item_column = "target_user_id" if experiment_config.role == "similar" else "place_id"
    event_value = f'e."{definition.value}"' if definition and definition.value else "1"
    shared_columns = f"""seq, {SUBJECT_SQL} AS subject, user_id, request_id, {item_column} AS item,
        epoch(timestamp) AS epoch_seconds"""
    return f"""
        WITH served AS NOT MATERIALIZED (
            SELECT {shared_columns}, true AS is_served, local_day(timestamp) AS day, release,
                e.{scope.experiment_column} AS experiment, e.{scope.arm_column} AS arm
            FROM stored_events e WHERE {item_column} IS NOT NULL AND e.arm IS NOT NULL),
        feedback AS (
            SELECT {shared_columns}, event, dwell_seconds, {event_value} AS event_value
            FROM stored_events e WHERE arm IS NULL),
        acknowledged AS (
            SELECT i.seq, i.request_id, bool_or(event = 'impression') AS is_reported
            FROM feedback r JOIN served i ON {LINK_CONDITION_SQL} GROUP BY ALL),
        impressions AS NOT MATERIALIZED (
            FROM served
            WHERE seq IN (SELECT seq FROM acknowledged)
                OR request_id NOT IN (SELECT request_id FROM acknowledged WHERE is_reported)),
        {rule.build_common_tables()}
        SELECT subject, day, experiment, arm, release, coalesce(response, 0) AS response
        FROM impressions LEFT JOIN ({_build_value_query(metric, scope)}) USING (seq)"""


def attribute_responses(
    db: duckdb.DuckDBPyConnection,
    experiment_config: ExperimentSettings,
    metric: Metric,
    scope: ListScope = ALL_LISTS,
    table_name: str = "attributed_totals",
) -> None:
    """Create `table_name`, with the `impression_count` and `responses` by subject, day, experiment, arm and release.

    It has every served list. The responses of a per-user `metric` are credited only to the lists in `scope`.
    """
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE {table_name} AS
        SELECT subject, day, experiment, arm, release, count(*) AS impression_count, sum(response)::DOUBLE AS responses
        FROM ({_build_response_query(experiment_config, metric, scope)}) GROUP BY ALL""")


def query_observations(
    db: duckdb.DuckDBPyConnection, arms: Sequence[str], rows_query: str = "FROM attributed_totals", *params: object
) -> Observations:
    """Return the observations of `arms` in `rows_query`, whose placeholders are bound to `params`.

    A user's index is their rank among all users in `attributed_totals`. Days are counted from 1970-01-01.
    """
    result = db.sql(
        f"""WITH user_indices AS ({USER_INDICES_QUERY})
        SELECT user_index, list_position(?, arm) - 1, day - DATE '1970-01-01', sum(impression_count)::DOUBLE,
            sum(responses)
        FROM ({rows_query}) JOIN user_indices USING (subject)
        WHERE list_contains(?, arm) GROUP BY ALL ORDER BY ALL""",
        params=[list(arms), *params, list(arms)],
    )
    user, arm, day, impressions, responses = (column.to_numpy() for column in result.to_arrow_table().columns)
    return Observations(arms, user, arm, day, impressions, responses)


def query_pooled_observations(db: duckdb.DuckDBPyConnection, table_name: str) -> Observations:
    """Return the rows of `table_name` as the observations of a single arm."""
    return query_observations(db, ["all"], f"SELECT * REPLACE ('all' AS arm) FROM {table_name}")
