"""The monitoring page: the daily metrics of each scenario, and the drift of features."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from dujour.core.errors import NotFoundError
from dujour.core.workspace import Workspace
from dujour.monitoring.metric_checks import MIN_DRIFT
from dujour.monitoring.metrics import DailyMetrics, read_daily_metrics
from dujour_serving.dashboard.charts import Chart, build_chart

MAX_CHART_SERIES = 7  # style.css has this many colors besides gray.
MAX_DRIFT_SERIES = 4


class MetricDisplay(NamedTuple):
    attribute: str  # of ScenarioMetrics
    title: str
    format_spec: str
    caption: str
    min_y_limit: float = 0  # It keeps harmless noise from filling the chart.


CLICK_RATE = MetricDisplay("click_rate", "Click rate", ".1%", "Clicks per place shown.")
METRIC_DISPLAYS = (
    CLICK_RATE,
    MetricDisplay("list_count", "Lists served", ",.0f", "Lists per day, including empty ones."),
    MetricDisplay("fallback_rate", "Fallback share", ".1%", "Lists of popular places, not from a model."),
    MetricDisplay("empty_rate", "Empty lists", ".1%", "Lists with no place."),
    MetricDisplay("short_rate", "Short lists", ".1%", "Lists with fewer places than requested."),
    MetricDisplay("coverage", "Coverage", ".1%", "Open places that were shown at least once."),
    MetricDisplay("release_age_days", "Model age, days", ".1f", "Since the serving model's training day."),
    MetricDisplay("score_drift", "Score drift", ".2f", "Change from the day before, from 0 to 1.", MIN_DRIFT),
)


def _list_scenarios(metrics_by_day: Mapping[date, DailyMetrics]) -> list[str]:
    """Return the scenarios in descending order of impressions."""
    impression_counts: Counter[str] = Counter()
    for metrics in metrics_by_day.values():
        impression_counts.update({name: values.impression_count for name, values in metrics.scenarios.items()})
    return [name for name, _ in impression_counts.most_common()]


def _build_metric_chart(
    display: MetricDisplay, metrics_by_day: Mapping[date, DailyMetrics], scenarios: Sequence[str]
) -> Chart | None:
    series: dict[str, dict[date, float]] = {name: {} for name in scenarios[:MAX_CHART_SERIES]}
    for day, metrics in metrics_by_day.items():
        for name in series.keys() & metrics.scenarios.keys():
            value = getattr(metrics.scenarios[name], display.attribute)
            if value is not None:
                series[name][day] = value
    return build_chart(display.title, series, display.format_spec, min_y_limit=display.min_y_limit)


def _build_feature_drift_chart(metrics_by_day: Mapping[date, DailyMetrics]) -> Chart | None:
    """Plot the MAX_DRIFT_SERIES features with the largest drift on any day."""
    series: dict[str, dict[date, float]] = {}
    for day, metrics in metrics_by_day.items():
        for feature, drift in metrics.feature_drift.items():
            series.setdefault(feature, {})[day] = drift
    features = sorted(series, key=lambda feature: -max(series[feature].values()))[:MAX_DRIFT_SERIES]
    return build_chart(
        "Feature drift", {feature: series[feature] for feature in features}, ".2f", min_y_limit=MIN_DRIFT
    )


def build_click_rate_chart(metrics_by_day: Mapping[date, DailyMetrics]) -> tuple[Chart | None, list[str]]:
    """Return the click rate of the largest scenarios, and the `color_order` that the monitoring page gives them."""
    scenarios = _list_scenarios(metrics_by_day)
    return _build_metric_chart(CLICK_RATE, metrics_by_day, scenarios), ["", *scenarios]


def build_monitoring_page(workspace: Workspace, scenario: str) -> dict[str, Any]:
    """Return the variables of `monitoring.html` for `scenario`, or for all scenarios if it is empty.

    Raises:
        NotFoundError: If `scenario` has no metrics.
    """
    metrics_by_day = read_daily_metrics(workspace)
    scenarios = _list_scenarios(metrics_by_day)
    if scenario and scenario not in scenarios:
        raise NotFoundError(
            f"The scenario {scenario!r} has no metrics.", "They appear with the run after the first day that it serves."
        )
    selected_scenarios = [scenario] if scenario else scenarios
    last_day = max((day for day, metrics in metrics_by_day.items() if metrics.scenarios), default=None)
    last_metrics = metrics_by_day[last_day].scenarios if last_day else {}
    return {
        "scenario": scenario,
        "scenarios": scenarios,
        "displays": METRIC_DISPLAYS,
        "last_day": last_day,
        "last_metrics": {name: last_metrics[name] for name in selected_scenarios if name in last_metrics},
        "charts": [
            (_build_metric_chart(display, metrics_by_day, selected_scenarios), display.caption)
            for display in METRIC_DISPLAYS
        ],
        "feature_drift_chart": _build_feature_drift_chart(metrics_by_day),
    }
