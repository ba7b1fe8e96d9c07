"""Compares the newest day's metrics with a baseline of earlier days.

A change must be both large and significant. Anomalous days stay out of the baseline, so an alert lasts until the metric
recovers, or until the new level has lasted for MAX_EPISODE_DAYS.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from typing import NamedTuple

from dujour.core.workspace import Workspace
from dujour.monitoring.alerts import Alert, AlertCode, create_alert
from dujour.monitoring.metrics import DailyMetrics, ScenarioMetrics, read_daily_metrics

BASELINE_DAYS = 28
MAX_EPISODE_DAYS = 14
MIN_Z = 4
MIN_CLICK_RATE_RATIO = 1 / 0.7  # Of the expected to the observed click rate. Day-to-day noise raises it.
MAX_CLICK_RATE_RATIO = 2  # A significant fall by this factor is an anomaly, however noisy or short the baseline is.
MIN_LIST_COUNT = 20
MAX_FAILURE_RATE = 0.05
MIN_FAILURE_COUNT = 5
COVERAGE_RATIO = 3
MIN_DRIFT = 0.3
DRIFT_RATIO = 2  # Of a day's drift to the largest in the baseline.
WEEK_DAYS = 7

_MEDIAN_DIFFERENCE_TO_STD = 1.05  # Converts the median absolute difference of normal samples to a standard deviation.


class _Observation(NamedTuple):
    day: date
    metrics: ScenarioMetrics


class _Anomaly(NamedTuple):
    value: float
    expected: float


_Detector = Callable[[_Observation, Sequence[_Observation]], _Anomaly | None]


def _detect_click_rate_drop(today: _Observation, baseline: Sequence[_Observation]) -> _Anomaly | None:
    """Test the click rate against the lower of the baseline's median and that of the same weekday."""
    rate = today.metrics.click_rate
    rates = {day: metrics.click_rate for day, metrics in baseline if metrics.click_rate is not None}
    if rate is None or not rates:
        return None
    weekday_rates = [past_rate for day, past_rate in rates.items() if day.weekday() == today.day.weekday()]
    expected_rate = min(statistics.median(values) for values in (list(rates.values()), weekday_rates) if values)
    min_ratio: float = MAX_CLICK_RATE_RATIO
    log_rates = [math.log(past_rate) for past_rate in rates.values() if past_rate]
    if weekday_rates and len(log_rates) >= WEEK_DAYS:
        differences = [abs(current - previous) for previous, current in itertools.pairwise(log_rates)]
        noise_ratio = math.exp(MIN_Z * _MEDIAN_DIFFERENCE_TO_STD * statistics.median(differences))
        min_ratio = min(max(MIN_CLICK_RATE_RATIO, noise_ratio), MAX_CLICK_RATE_RATIO)
    if rate * min_ratio >= expected_rate:
        return None
    # The variance of a day without clicks is 0, so the baseline's variance per impression is a lower bound.
    impression_counts = [metrics.impression_count for _, metrics in baseline]
    unit_variance = max(
        expected_rate * (1 - expected_rate),
        statistics.median(metrics.click_rate_variance * metrics.impression_count for _, metrics in baseline),
    )
    variance = max(today.metrics.click_rate_variance, unit_variance / today.metrics.impression_count)
    variance += unit_variance / sum(impression_counts)
    return _Anomaly(rate, expected_rate) if expected_rate - rate > MIN_Z * math.sqrt(variance) else None


def _detect_rate_rise(
    get_count: Callable[[ScenarioMetrics], int], min_rise: float, today: _Observation, baseline: Sequence[_Observation]
) -> _Anomaly | None:
    """Test whether the fraction of lists that `get_count` counts exceeds the baseline's median by `min_rise`."""
    past_metrics = [metrics for _, metrics in baseline if metrics.list_count]
    list_count = today.metrics.list_count
    if list_count < MIN_LIST_COUNT or not past_metrics:
        return None
    rate = get_count(today.metrics) / list_count
    expected_rate = statistics.median(get_count(metrics) / metrics.list_count for metrics in past_metrics)
    mean_rate = (rate + expected_rate) / 2
    variance = mean_rate * (1 - mean_rate) * (1 / list_count + 1 / sum(metrics.list_count for metrics in past_metrics))
    return _Anomaly(rate, expected_rate) if rate - expected_rate > max(min_rise, MIN_Z * math.sqrt(variance)) else None


def _detect_failure_fallbacks(today: _Observation, baseline: Sequence[_Observation]) -> _Anomaly | None:
    metrics = today.metrics
    if metrics.failure_count < max(MIN_FAILURE_COUNT, MAX_FAILURE_RATE * metrics.list_count):
        return None
    return _Anomaly(metrics.failure_count / metrics.list_count, 0)


def _detect_coverage_drop(today: _Observation, baseline: Sequence[_Observation]) -> _Anomaly | None:
    """Compare with the days of the same recipe. Fewer impressions explain a proportional fall."""
    past_metrics = [metrics for _, metrics in baseline if metrics.recipe == today.metrics.recipe and metrics.list_count]
    if today.metrics.list_count < MIN_LIST_COUNT or not past_metrics:
        return None
    expected_count = statistics.median(
        metrics.listed_place_count * min(1, today.metrics.impression_count / max(1, metrics.impression_count))
        for metrics in past_metrics
    )
    place_count = today.metrics.listed_place_count
    return _Anomaly(place_count, expected_count) if place_count * COVERAGE_RATIO < expected_count else None


def _detect_drift(drift: float | None, past_drifts: Sequence[float]) -> _Anomaly | None:
    """Test a day-to-day distance against those of at least a whole week, which has the weekly seasonality."""
    if drift is None or len(past_drifts) < WEEK_DAYS or drift < max(MIN_DRIFT, DRIFT_RATIO * max(past_drifts)):
        return None
    return _Anomaly(drift, max(past_drifts))


def _detect_score_drift(today: _Observation, baseline: Sequence[_Observation]) -> _Anomaly | None:
    past_drifts = [
        metrics.score_drift
        for _, metrics in baseline
        if metrics.recipe == today.metrics.recipe and metrics.score_drift is not None
    ]
    return _detect_drift(today.metrics.score_drift, past_drifts)


_DETECTORS: dict[AlertCode, _Detector] = {
    AlertCode.CLICK_RATE_DROP: _detect_click_rate_drop,
    AlertCode.EMPTY_LISTS: partial(_detect_rate_rise, lambda metrics: metrics.empty_count, 0.05),
    AlertCode.SHORT_LISTS: partial(_detect_rate_rise, lambda metrics: metrics.short_count, 0.2),
    AlertCode.FALLBACK_RISE: partial(
        _detect_rate_rise, lambda metrics: metrics.fallback_count - metrics.failure_count, 0.25
    ),
    AlertCode.FAILURE_FALLBACKS: _detect_failure_fallbacks,
    AlertCode.COVERAGE_DROP: _detect_coverage_drop,
    AlertCode.SCORE_DRIFT: _detect_score_drift,
}


def _find_episode(observations: Sequence[_Observation], detect: _Detector) -> tuple[date, _Anomaly] | None:
    """Return the first day and the newest anomaly of the anomalous days that end `observations`, if there are any."""
    baseline: list[_Observation] = []
    episode: list[_Observation] = []
    anomaly = None
    for observation in observations:
        if len(episode) >= MAX_EPISODE_DAYS:
            baseline = episode
            episode = []
        anomaly = detect(observation, baseline[-BASELINE_DAYS:])
        if anomaly:
            episode.append(observation)
        else:
            baseline.append(observation)
            episode = []
    return (episode[0].day, anomaly) if anomaly else None


def _list_drifted_features(days: Sequence[DailyMetrics]) -> list[str]:
    """Return the features whose drift on the last of `days` is anomalous."""
    *past_days, today = days[-BASELINE_DAYS - 1 :]
    return [
        name
        for name, drift in today.feature_drift.items()
        if _detect_drift(drift, [day.feature_drift[name] for day in past_days if name in day.feature_drift])
    ]


def detect_anomalies(metrics_by_day: Mapping[date, DailyMetrics]) -> Iterator[Alert]:
    """Yield the alerts about the last day of `metrics_by_day`, which is ordered by day."""
    if not metrics_by_day:
        return
    last_day = max(metrics_by_day)
    for scenario in metrics_by_day[last_day].scenarios:
        observations = [
            _Observation(day, metrics.scenarios[scenario])
            for day, metrics in metrics_by_day.items()
            if scenario in metrics.scenarios
        ]
        for code, detect in _DETECTORS.items():
            episode = _find_episode(observations, detect)
            if episode:
                first_day, anomaly = episode
                yield create_alert(code, first_day, scenario, day=last_day, first_day=first_day, **anomaly._asdict())
    features = _list_drifted_features(list(metrics_by_day.values()))
    if features:
        yield create_alert(AlertCode.FEATURE_DRIFT, last_day, day=last_day, features=features)


def check_metrics(workspace: Workspace) -> Iterator[Alert]:
    return detect_anomalies(read_daily_metrics(workspace))
