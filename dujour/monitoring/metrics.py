"""The stored daily metrics. They are counts and quantiles, and contain no user id."""

from datetime import date
from typing import Literal

from pydantic import computed_field

from dujour.core.base_model import FrozenModel
from dujour.core.workspace import Workspace
from dujour.storage.factory import get_store

RETAINED_DAY_COUNT = 90


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


class ScenarioMetrics(FrozenModel):
    """One scenario's lists of places on one day. A rate is None if its denominator is 0.

    Attributes:
        list_count: The lists that dujour served to a user or a session, including the empty ones.
        empty_count: The first pages with no place.
        short_count: The first pages with some places, but fewer than were requested.
        fallback_count: The lists that popularity served, for any reason.
        failure_count: The fallbacks that a failure caused, as opposed to a cold start.
        impression_count: The impressions that dujour or the app logged.
        click_count: The impressions with a click on the same day.
        click_rate_variance: The sampling variance of `click_rate`, clustered by user.
        listed_place_count: The distinct places with an impression.
        open_place_count: The open places of the catalog, or 0 if no features had been computed.
        recipe: The recipe that served most of the champion arm's lists.
        release_age_days: The mean number of days from a list's release's training day to the list.
        score_quantiles: Evenly spaced quantiles of the scores of `recipe`, or none if there were too few scores.
        score_drift: The distance of `score_quantiles` from the previous day's, from 0 to 1.
    """

    list_count: int = 0
    empty_count: int = 0
    short_count: int = 0
    fallback_count: int = 0
    failure_count: int = 0
    impression_count: int = 0
    click_count: int = 0
    click_rate_variance: float = 0
    listed_place_count: int = 0
    open_place_count: int = 0
    recipe: str | None = None
    release_age_days: float | None = None
    score_quantiles: list[float] = []
    score_drift: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def click_rate(self) -> float | None:
        return _divide(self.click_count, self.impression_count)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def empty_rate(self) -> float | None:
        return _divide(self.empty_count, self.list_count)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def short_rate(self) -> float | None:
        return _divide(self.short_count, self.list_count)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fallback_rate(self) -> float | None:
        return _divide(self.fallback_count, self.list_count)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def coverage(self) -> float | None:
        """The fraction of the open places that were listed. Places that opened during the day cannot lift it over 1."""
        return _divide(min(self.listed_place_count, self.open_place_count), self.open_place_count)


class DailyMetrics(FrozenModel):
    """One day's metrics.

    Attributes:
        input_digest: Identifies the counts from which `scenarios` was computed, so that late rows are noticed.
        scenarios: The metrics of each scenario that had a list or an impression.
        feature_drift: By `VIEW:COLUMN`, the distance of a feature from its previous day's distribution, from 0 to 1.
    """

    input_digest: str = ""
    scenarios: dict[str, ScenarioMetrics] = {}
    feature_drift: dict[str, float] = {}


class MetricsHistory(FrozenModel):
    format: Literal[1] = 1
    days: dict[date, DailyMetrics] = {}  # Oldest first.


def read_daily_metrics(workspace: Workspace) -> dict[date, DailyMetrics]:
    """Return the metrics of the last RETAINED_DAY_COUNT monitored days, oldest first."""
    return get_store(workspace).read_record(workspace.paths.daily_metrics, MetricsHistory, MetricsHistory()).days


def write_daily_metrics(workspace: Workspace, metrics_by_day: dict[date, DailyMetrics]) -> None:
    """Add or replace the days of `metrics_by_day`, and drop all but the newest RETAINED_DAY_COUNT days."""

    def merge_days(history: MetricsHistory) -> MetricsHistory:
        days = history.days | metrics_by_day
        return MetricsHistory(days={day: days[day] for day in sorted(days)[-RETAINED_DAY_COUNT:]})

    get_store(workspace).update_record(workspace.paths.daily_metrics, MetricsHistory(), merge_days)
