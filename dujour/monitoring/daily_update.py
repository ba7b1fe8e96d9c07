"""Brings the stored daily metrics up to date with the event log and the offline features."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date, timedelta

import pyarrow.compute as pc

from dujour.core.base_model import compute_digest
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.features.offline_store import MissingOfflineFileError, find_adjacent_days, open_offline_day
from dujour.monitoring.drift import compute_feature_drift, compute_quantile_drift
from dujour.monitoring.empty_lists import read_empty_list_counts
from dujour.monitoring.metrics import DailyMetrics, ScenarioMetrics, read_daily_metrics, write_daily_metrics
from dujour.monitoring.traffic import compute_scenario_metrics
from dujour.registry.releases import ReleaseRegistry

RECOMPUTED_DAY_COUNT = 14  # A day this recent is computed if it is missing, and again if late rows have arrived.


def _count_open_places(workspace: Workspace, day: date) -> int:
    """Return the number of open places in the latest offline features up to `day`, or 0 if there are none."""
    stored_day, _ = find_adjacent_days(workspace, "places", day + timedelta(days=1))
    try:
        places = open_offline_day(workspace, "places", stored_day or day).read_table(["open"])
    except MissingOfflineFileError:
        return 0
    return int(pc.sum(places["open"], min_count=0).as_py())


def _compute_traffic(
    workspace: Workspace, log: EventLog, days: Sequence[date]
) -> dict[date, dict[str, ScenarioMetrics]]:
    """Return the metrics of those of `days` that have an impression. No engine is started if there is none."""
    served_days = [day for day in days if log.days.get(day, Counter())["impression"]]
    if not served_days:
        return {}
    manifests = {manifest.number: manifest for manifest in ReleaseRegistry(workspace).list_manifests()}
    with open_engine(workspace.settings, limit_memory=True) as engine:
        return {day: compute_scenario_metrics(engine, log, day, manifests) for day in served_days}


def _complete_scenarios(
    scenarios: Mapping[str, ScenarioMetrics], empty_counts: Mapping[str, int], open_place_count: int
) -> dict[str, ScenarioMetrics]:
    """Add the empty lists and the catalog's size to `scenarios`. A scenario may have only empty lists."""
    completed = {}
    for scenario in sorted({*scenarios, *empty_counts}):
        metrics = scenarios.get(scenario, ScenarioMetrics())
        empty_count = empty_counts.get(scenario, 0)
        completed[scenario] = metrics.replace(
            list_count=metrics.list_count + empty_count, empty_count=empty_count, open_place_count=open_place_count
        )
    return completed


def _add_score_drift(metrics: DailyMetrics, previous_metrics: DailyMetrics) -> DailyMetrics:
    """Set the score drift of each scenario whose scores come from the same recipe on both days."""
    scenarios = dict(metrics.scenarios)
    for scenario, current in metrics.scenarios.items():
        previous = previous_metrics.scenarios.get(scenario, ScenarioMetrics())
        if previous.recipe == current.recipe and previous.score_quantiles and current.score_quantiles:
            drift = compute_quantile_drift(previous.score_quantiles, current.score_quantiles)
            scenarios[scenario] = current.replace(score_drift=drift)
    return metrics.replace(scenarios=scenarios)


def update_daily_metrics(workspace: Workspace, log: EventLog, last_day: date) -> None:
    """Store the metrics of `last_day`, and of each recent day with traffic that is missing or whose counts changed."""
    stored = read_daily_metrics(workspace)
    empty_counts = read_empty_list_counts(workspace)
    recent_days = [last_day - timedelta(days=offset) for offset in reversed(range(RECOMPUTED_DAY_COUNT))]
    digests = {day: compute_digest([log.days.get(day), empty_counts.get(day)]) for day in recent_days}
    changed_days = [day for day in recent_days if stored.get(day, DailyMetrics()).input_digest != digests[day]]
    traffic = _compute_traffic(workspace, log, changed_days)
    updated: dict[date, DailyMetrics] = {}
    for day in recent_days:
        if not (day == last_day or day in stored or day in traffic or day in empty_counts):
            continue
        metrics = stored.get(day, DailyMetrics())
        if day in changed_days:
            open_place_count = _count_open_places(workspace, day)
            scenarios = _complete_scenarios(traffic.get(day, {}), empty_counts.get(day, {}), open_place_count)
            metrics = metrics.replace(input_digest=digests[day], scenarios=scenarios)
        previous_day = day - timedelta(days=1)
        updated[day] = _add_score_drift(metrics, (stored | updated).get(previous_day, DailyMetrics()))
    updated[last_day] = updated[last_day].replace(feature_drift=compute_feature_drift(workspace, last_day))
    write_daily_metrics(workspace, updated)
