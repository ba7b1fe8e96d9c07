"""Tests the detection of anomalies in the daily metrics, and its false alarm rate."""

import pytest

from benchmarks.alerts import simulate_alerts
from dujour.core.workspace import Workspace
from dujour.monitoring.alert_text import _TEMPLATES, render_alert
from dujour.monitoring.alerts import AlertCode
from dujour.monitoring.metric_checks import MAX_EPISODE_DAYS, detect_anomalies
from dujour.monitoring.metrics import DailyMetrics, ScenarioMetrics, read_daily_metrics
from tests.support.helpers import get_day

HEALTHY = ScenarioMetrics(
    list_count=1000,
    empty_count=10,
    short_count=50,
    fallback_count=100,
    impression_count=10_000,
    click_count=660,
    listed_place_count=300,
    recipe="ranker",
    score_drift=0.1,
)


def detect(*metrics):
    """Return the alerts of one scenario that has `metrics` on consecutive days."""
    days = {get_day(offset): DailyMetrics(scenarios={"home": value}) for offset, value in enumerate(metrics)}
    return list(detect_anomalies(days))


@pytest.mark.parametrize(
    ("changes", "expected_codes"),
    [
        ({"click_count": 400}, ["click_rate_drop"]),
        ({"click_count": 0}, ["click_rate_drop"]),
        ({"empty_count": 100}, ["empty_lists"]),
        ({"short_count": 400}, ["short_lists"]),
        ({"fallback_count": 600}, ["fallback_rise"]),
        ({"fallback_count": 600, "failure_count": 500}, ["failure_fallbacks"]),
        ({"listed_place_count": 20}, ["coverage_drop"]),
        ({"score_drift": 0.6}, ["score_drift"]),
        ({"click_count": 530}, []),  # It is significant, but small.
        ({"click_count": 2000}, []),
        ({"impression_count": 100, "click_count": 1, "listed_place_count": 30}, []),  # It is large, but may be chance.
        ({"impression_count": 50_000, "click_rate_variance": 0.05**2}, []),  # One user has most of the impressions.
        ({"recipe": "popular", "listed_place_count": 20, "score_drift": None}, []),
    ],
)
def test_detect_anomalies_needs_large_significant_change(changes, expected_codes):
    alerts = detect(*[HEALTHY] * 8, HEALTHY.replace(**changes))
    assert [alert.code for alert in alerts] == expected_codes
    assert all(render_alert(alert).text.startswith("Scenario home: ") for alert in alerts)


def test_click_rate_drop_is_one_occurrence_until_it_recovers_or_becomes_usual():
    low = HEALTHY.replace(click_count=150)
    ids = [alert.id for day_count in range(1, MAX_EPISODE_DAYS + 1) for alert in detect(HEALTHY, *[low] * day_count)]
    assert ids == [ids[0]] * MAX_EPISODE_DAYS
    assert detect(HEALTHY, *[low] * (MAX_EPISODE_DAYS + 1)) == detect(HEALTHY, low, HEALTHY) == []
    [second_alert] = detect(HEALTHY, low, HEALTHY, low)
    assert second_alert.id != ids[0]


def test_gradual_click_rate_decline_is_flagged_and_weekly_dip_is_not():
    week = [HEALTHY] * 5 + [HEALTHY.replace(click_count=400)] * 2
    assert [day_count for day_count in range(1, 29) if detect(*(week * 4)[:day_count])] == []
    decline = [HEALTHY.replace(click_count=round(660 * 0.95**day)) for day in range(10)]
    assert [alert.code for alert in detect(*[HEALTHY] * 14, *decline)] == ["click_rate_drop"]


def test_feature_drift_is_relative_to_each_feature():
    days = {
        get_day(offset): DailyMetrics(feature_drift={"places:price": 0, "places:trend": 0.4}) for offset in range(7)
    }
    days[get_day(7)] = DailyMetrics(feature_drift={"places:price": 0.5, "places:trend": 0.5, "places:new": 0.9})
    [alert] = detect_anomalies(days)
    assert (alert.code, alert.parameters["features"]) == ("feature_drift", ["places:price"])


def test_every_alert_code_has_a_text_and_a_remedy():
    assert list(_TEMPLATES) == list(AlertCode)
    assert all(text and remedy for text, remedy in _TEMPLATES.values())


@pytest.mark.slow
@pytest.mark.parametrize(("user_count", "seed", "with_features"), [(60, 10, False), (300, 11, True), (600, 12, False)])
def test_healthy_month_raises_at_most_one_alert_and_fault_is_flagged(tmp_path, user_count, seed, with_features):
    *healthy_days, faulty_day = simulate_alerts(tmp_path, user_count, seed, with_features=with_features)

    assert len(healthy_days) == 30
    assert len({alert.id for alerts in healthy_days for alert in alerts}) <= 1
    *_, metrics = read_daily_metrics(Workspace.open(tmp_path)).values()
    assert bool(metrics.feature_drift) == with_features
    assert metrics.scenarios["home"].release_age_days == 1
    if user_count > 300:
        assert metrics.scenarios["home"].score_drift is not None
    if user_count > 100:  # About 25 lists a day cannot show any fall with confidence.
        assert ("click_rate_drop", "home") in [(alert.code, alert.scenario) for alert in faulty_day]
