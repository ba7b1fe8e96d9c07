"""Computes one day's metrics of each scenario from its impressions and clicks. The queries are in Spark SQL."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from dujour.core.fallback import FallbackReason
from dujour.core.settings.scenarios import DEFAULT_SCENARIO
from dujour.data.attribution import CLICK_EVENTS, SUBJECT_SQL, UNLINKED_CLICK_EVENTS, AttributionRule
from dujour.data.engines.base import QueryEngine
from dujour.data.event_log import EventLog
from dujour.deployment.assignment import CHAMPION
from dujour.monitoring.drift import compute_quantiles
from dujour.monitoring.metrics import ScenarioMetrics
from dujour.registry.releases import Manifest

MAX_SCORE_SAMPLE_SIZE = 200_000
MIN_SCORED_LIST_COUNT = 100  # The scores of one list are correlated, so the lists are the sample size.

_FAILURE_REASONS = (FallbackReason.NO_RELEASE, FallbackReason.FEATURE_STORE_UNAVAILABLE, FallbackReason.MODEL_FAILED)
_EVENT_COLUMNS = (
    *("seq", "user_id", "session_id", "place_id", "timestamp", "event", "request_id"),
    *("arm", "release", "scenario", "served_score", "fallback_reason", "requested_count"),
)
_SCENARIO_SQL = f"coalesce(scenario, '{DEFAULT_SCENARIO}')"
_IS_SERVED_SQL = "event = 'impression' AND arm IS NOT NULL AND place_id IS NOT NULL"

# An impression that the app reports for one of dujour's lists would count twice, and is left out.
_CLICKS_QUERY = f"""
    WITH place_events AS (
        SELECT seq, {SUBJECT_SQL} AS subject, user_id, request_id, place_id AS item, event,
            arm IS NOT NULL AS is_served, unix_micros(timestamp) / 1e6 AS epoch_seconds, {_SCENARIO_SQL} AS scenario
        FROM monitored_events WHERE place_id IS NOT NULL),
    served AS (SELECT * FROM place_events WHERE event = 'impression' AND is_served),
    reported AS (SELECT * FROM place_events WHERE event = 'impression' AND NOT is_served),
    impressions AS (
        SELECT * FROM served
        UNION ALL
        SELECT reported.* FROM reported ANTI JOIN served ON served.request_id = reported.request_id),
    feedback AS (SELECT * FROM place_events WHERE event <> 'impression'),
    {AttributionRule(CLICK_EVENTS, UNLINKED_CLICK_EVENTS).build_common_tables()},
    clicked AS (SELECT DISTINCT impression_seq FROM attributions),
    subjects AS (
        SELECT scenario, CAST(count(*) AS DOUBLE) AS shown, CAST(count(impression_seq) AS DOUBLE) AS clicks
        FROM impressions LEFT JOIN clicked ON seq = impression_seq GROUP BY scenario, subject),
    totals AS (
        SELECT scenario, sum(shown) AS shown, sum(clicks) AS clicks, sum(shown * shown) AS shown_squares,
            sum(clicks * clicks) AS click_squares, sum(shown * clicks) AS products
        FROM subjects GROUP BY scenario),
    coverage AS (SELECT scenario, count(DISTINCT item) AS place_count FROM impressions GROUP BY scenario)
    SELECT scenario, shown, clicks, shown_squares, click_squares, products, place_count
    FROM totals JOIN coverage USING (scenario)"""

_LISTS_QUERY = f"""
    WITH lists AS (
        SELECT max({_SCENARIO_SQL}) AS scenario, max(`release`) AS list_release, max(fallback_reason) AS reason,
            bool_and(arm = '{CHAMPION}') AS is_champion, coalesce(count(*) < max(requested_count), false) AS is_short
        FROM monitored_events WHERE {_IS_SERVED_SQL} GROUP BY request_id)
    SELECT scenario, list_release, reason, is_champion, is_short, count(*) AS list_count
    FROM lists GROUP BY scenario, list_release, reason, is_champion, is_short"""


class _ListGroup(NamedTuple):
    """The lists of one scenario that have equal properties."""

    release: int | None
    fallback_reason: str | None
    is_champion: bool
    is_short: bool
    list_count: int


def _compute_click_fields(engine: QueryEngine) -> dict[str, dict[str, Any]]:
    """Return the impression fields of ScenarioMetrics, by scenario."""
    fields_by_scenario = {}
    for scenario, shown, clicks, shown_squares, click_squares, products, place_count in engine.fetch_rows(
        _CLICKS_QUERY
    ):
        rate = clicks / shown
        squared_residuals = click_squares - 2 * rate * products + rate**2 * shown_squares
        fields_by_scenario[scenario] = {
            "impression_count": int(shown),
            "click_count": int(clicks),
            "click_rate_variance": max(0, squared_residuals) / shown**2,
            "listed_place_count": place_count,
        }
    return fields_by_scenario


def _compute_list_fields(groups: Sequence[_ListGroup], manifests: Mapping[int, Manifest], day: date) -> dict[str, Any]:
    """Return the list fields of ScenarioMetrics for one scenario's `groups`."""
    lists_by_recipe: Counter[str] = Counter()
    lists_by_age: Counter[int] = Counter()
    for group in groups:
        manifest = manifests.get(group.release or 0)
        if manifest:
            lists_by_age[(day - manifest.day).days] += group.list_count
        if manifest and group.is_champion:
            lists_by_recipe[manifest.recipe.name] += group.list_count
    age_sum = sum(age * list_count for age, list_count in lists_by_age.items())
    return {
        "list_count": sum(group.list_count for group in groups),
        "short_count": sum(group.list_count for group in groups if group.is_short),
        "fallback_count": sum(group.list_count for group in groups if group.fallback_reason),
        "failure_count": sum(group.list_count for group in groups if group.fallback_reason in _FAILURE_REASONS),
        "recipe": max(sorted(lists_by_recipe), key=lists_by_recipe.__getitem__, default=None),
        "release_age_days": age_sum / lists_by_age.total() if lists_by_age else None,
    }


def _collect_score_sample(engine: QueryEngine, impression_count: int) -> None:
    """Create `score_sample` in the engine's database, from the champion's lists whose hashed id is below a bound."""
    max_hash = min(0xFFFFFF, 0xFFFFFF * MAX_SCORE_SAMPLE_SIZE // impression_count)
    engine.collect_table(
        "score_sample",
        f"""SELECT {_SCENARIO_SQL} AS scenario, `release`, served_score FROM monitored_events
        WHERE {_IS_SERVED_SQL} AND arm = '{CHAMPION}' AND fallback_reason IS NULL AND served_score IS NOT NULL
            AND substring(md5(request_id), 1, 6) <= '{max_hash:06x}'""",
    )


def compute_scenario_metrics(
    engine: QueryEngine, log: EventLog, day: date, manifests: Mapping[int, Manifest]
) -> dict[str, ScenarioMetrics]:
    """Return the metrics that the events of `day` determine, by scenario. `day` must have an impression.

    `manifests` has the retained releases by number. Empty lists, `open_place_count` and `score_drift` are not set.
    """
    log.register_events(engine, "monitored_events", [day], _EVENT_COLUMNS)
    click_fields = _compute_click_fields(engine)
    groups_by_scenario = defaultdict(list)
    for scenario, *values in engine.fetch_rows(_LISTS_QUERY):
        groups_by_scenario[scenario].append(_ListGroup(*values))
    _collect_score_sample(engine, log.days[day]["impression"])
    score_rows = engine.db.sql("SELECT scenario, release, list(served_score) FROM score_sample GROUP BY ALL").fetchall()
    metrics_by_scenario = {}
    for scenario, fields in sorted(click_fields.items()):
        metrics = ScenarioMetrics(**fields, **_compute_list_fields(groups_by_scenario[scenario], manifests, day))
        scores = [
            score
            for score_scenario, release, release_scores in score_rows
            if score_scenario == scenario and release in manifests and manifests[release].recipe.name == metrics.recipe
            for score in release_scores
        ]
        if metrics.list_count >= MIN_SCORED_LIST_COUNT:
            metrics = metrics.replace(score_quantiles=compute_quantiles(np.array(scores, float)))
        metrics_by_scenario[scenario] = metrics
    return metrics_by_scenario
