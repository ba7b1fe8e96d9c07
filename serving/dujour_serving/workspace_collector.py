"""Exports the workspace's alerts and newest daily metrics to Prometheus. They are the same on every worker."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.monitoring.alerts import Alert, AlertCode
from dujour.monitoring.metrics import DailyMetrics, read_daily_metrics
from dujour.recommend.context_loader import ContextLoader
from dujour_serving.alerts import find_server_alerts

REFRESH_TIMEOUT_SECONDS = 4  # Prometheus abandons a scrape after 10 s by default.

# By attribute of ScenarioMetrics. The gauge's name is `dujour_daily_ATTRIBUTE`.
_DAILY_DESCRIPTIONS = {
    "click_rate": "The fraction of impressions that were clicked.",
    "empty_rate": "The fraction of lists that were empty.",
    "short_rate": "The fraction of lists that were shorter than requested.",
    "fallback_rate": "The fraction of lists that the popularity fallback served.",
    "coverage": "The fraction of open places that were listed.",
    "release_age_days": "The mean age of the training data of the releases that served.",
    "score_drift": "The distance of the scores from the previous day's distribution.",
}


def _build_alert_gauge(alerts: Sequence[Alert]) -> Metric:
    gauge = GaugeMetricFamily("dujour_alerts", "The current alerts of each code.", labels=["code", "severity"])
    counts = Counter(alert.code for alert in alerts)
    for code in AlertCode:
        gauge.add_metric([code.value, code.severity], counts[code])
    return gauge


def _build_daily_gauges(metrics: DailyMetrics) -> Iterator[Metric]:
    for name, description in _DAILY_DESCRIPTIONS.items():
        gauge = GaugeMetricFamily(f"dujour_daily_{name}", description, labels=["scenario"])
        for scenario, scenario_metrics in metrics.scenarios.items():
            value = getattr(scenario_metrics, name)
            if value is not None:
                gauge.add_metric([scenario], value)
        yield gauge
    gauge = GaugeMetricFamily(
        "dujour_daily_feature_drift", "The distance from the previous day's distribution.", labels=["feature"]
    )
    for feature, drift in metrics.feature_drift.items():
        gauge.add_metric([feature], drift)
    yield gauge


class WorkspaceCollector(Collector):
    """Reads the workspace on each scrape. If the store is slow, the scrape gets the previous values."""

    def __init__(self, workspace: Workspace, loader: ContextLoader) -> None:
        self._workspace = workspace
        self._loader = loader
        self._gauges: list[Metric] = []
        self._thread_lock = threading.Lock()
        self._refresh_thread: threading.Thread | None = None

    def _refresh_gauges(self) -> None:
        gauges = [_build_alert_gauge(find_server_alerts(self._workspace, self._loader.current_context))]
        with suppress(DujourError, OSError):  # The alerts report it.
            for metrics in list(read_daily_metrics(self._workspace).values())[-1:]:
                gauges.extend(_build_daily_gauges(metrics))
        self._gauges = gauges

    def collect(self) -> list[Metric]:
        with self._thread_lock:
            if self._refresh_thread is None or not self._refresh_thread.is_alive():
                self._refresh_thread = threading.Thread(target=self._refresh_gauges, daemon=True)
                self._refresh_thread.start()
            refresh_thread = self._refresh_thread
        refresh_thread.join(REFRESH_TIMEOUT_SECONDS)
        return self._gauges
