"""Prometheus metrics. Label values are route patterns and constants, never ids."""

import time
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from dujour.core.response_models import RecommendationResponse, SimilarPlacesResponse
from dujour.core.workspace import Workspace
from dujour.recommend.serving_context import ServingContext

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)


class ServerMetrics:
    """The metrics of one worker process."""

    def __init__(self, *, is_multiprocess: bool) -> None:
        """`PROMETHEUS_MULTIPROC_DIR` does not imply `is_multiprocess`, because importing Feast sets that variable."""
        self._is_multiprocess = is_multiprocess
        self._registry = CollectorRegistry()
        self._latency_histogram = Histogram(
            "dujour_request_seconds",
            "The request latency.",
            ["route", "status"],
            registry=self._registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        self._list_counter = Counter(
            "dujour_lists", "Lists of places.", ["arm", "source", "reason", "reason_code"], registry=self._registry
        )
        self.event_counter = Counter("dujour_events", "Posted events that were stored.", registry=self._registry)
        self.unlogged_list_counter = Counter(
            "dujour_unlogged_lists", "Lists that were not logged during a journal outage.", registry=self._registry
        )
        self._release_gauge = self._create_gauge("dujour_release", "The loaded release of each role, or 0.", "role")
        self._features_age_gauge = self._create_gauge(
            "dujour_features_age_seconds", "The time since the end of the online features' day."
        )
        self._day_age_gauge = self._create_gauge(
            "dujour_day_age_seconds", "The time since the end of the last day whose run completed."
        )
        # `labels` validates its arguments and takes a lock on every call.
        self._get_latency_series = cache(self._latency_histogram.labels)
        self._get_list_series = cache(self._list_counter.labels)
        self._reported_roles: set[str] = set()

    def _create_gauge(self, name: str, description: str, *label_names: str) -> Gauge:
        return Gauge(name, description, label_names, registry=self._registry, multiprocess_mode="mostrecent")

    def observe_request(self, route: str, status_code: int, start_time: float) -> None:
        """Record the latency of a request. `start_time` is a value of `time.perf_counter`."""
        self._get_latency_series(route, status_code).observe(time.perf_counter() - start_time)

    def count_list(self, response: RecommendationResponse | SimilarPlacesResponse) -> None:
        label_values = (response.arm, response.source, response.reason or "", response.reason_code or "")
        self._get_list_series(*label_values).inc()

    def _update_gauges(self, workspace: Workspace, context: ServingContext) -> None:
        self._reported_roles |= context.roles.keys()
        for role in self._reported_roles:
            release = context.roles[role].release if role in context.roles else None
            self._release_gauge.labels(role).set(release or 0)
        last_run_day = context.state.day or context.day
        for gauge, day in ((self._features_age_gauge, context.day), (self._day_age_gauge, last_run_day)):
            gauge.set((workspace.clock.now() - workspace.clock.get_day_end(day)).total_seconds())

    def render_text(self, workspace: Workspace, context: ServingContext | None) -> bytes:
        """Update the gauges from `context`, and return the metrics of all workers in Prometheus text format."""
        if context:
            self._update_gauges(workspace, context)
        if not self._is_multiprocess:
            return generate_latest(self._registry)
        aggregate_registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(aggregate_registry)
        return generate_latest(aggregate_registry)
