"""Tests the online evaluation that is computed from logged impressions and feedback."""

import itertools

import pytest

from dujour.core.settings import ExperimentSettings
from dujour.deployment.rollout import Holdback
from dujour.deployment.state import ChampionSelection, DeploymentState
from dujour.experiments.power_analysis import TrafficModel
from tests.support.helpers import get_day, run_cli_json
from tests.support.traffic_log import TrafficLog, build_arm, build_experiment_state


@pytest.fixture
def traffic_log(tmp_path):
    return TrafficLog(tmp_path)


def test_click_is_attributed_once_to_its_request_within_window(tmp_path):
    traffic_log = TrafficLog(tmp_path, timezone="Asia/Seoul")
    traffic_log.add_impressions("u", "1", "2026-03-01 23:59")
    traffic_log.add_impressions("v", "2", "2026-03-02 00:30", arm="challenger")
    for unattributable_click in ("u a", "u z 1", "u a 2", "u a 9"):
        traffic_log.add_event(*(*unattributable_click.split(), None)[:3], "click", "2026-03-02 00:31")
    traffic_log.add_event("v", "b", "2", "dislike", "2026-03-02 00:31")
    traffic_log.add_event("v", "a", "2", "click", "2026-03-03 00:31")
    assert traffic_log.get_attributed_rows() == [("u", 1, "champion", 2, 0), ("v", 2, "challenger", 2, 0)]
    for event, timestamp in (("click", "00:01"), ("click", "00:02"), ("like", "09:00")):  # late, and after midnight
        traffic_log.add_event("u", "a", "1", event, f"2026-03-02 {timestamp}")
    traffic_log.add_event(None, "b", "2", "click", "2026-03-02 00:29", session_id="a phone whose clock is slow")
    assert traffic_log.get_attributed_rows() == [("u", 1, "champion", 2, 1), ("v", 2, "challenger", 2, 1)]
    assert traffic_log.get_attributed_rows(window_hours=48)[1] == ("v", 2, "challenger", 2, 2)


def test_client_impressions_override_served_list(traffic_log):
    for request_id in "12":
        traffic_log.add_impressions("u", request_id, "2026-03-01 12:00", "abcde")
    for place in "abz":
        traffic_log.add_event("u", place, "1", "impression", "2026-03-01 12:00")
    traffic_log.add_event("u", "c", "1", "click", "2026-03-01 12:00")
    assert traffic_log.get_attributed_rows() == [("u", 1, "champion", 3 + 5, 1)]


def test_visit_is_one_conversion_for_latest_preceding_list(traffic_log):
    for day in (1, 2, 6):
        traffic_log.add_impressions("u", str(day), f"2026-03-0{day} 12:00", "abcd")
    traffic_log.add_event("u", "a", None, "visit", "2026-03-05")
    traffic_log.add_event("u", "a", None, "visit", "2026-03-07")
    traffic_log.add_event("u", "b", "1", "conversion", "2026-03-07")
    for user, place, event, timestamp in (
        ("u", "c", "click", "03-07"),
        ("u", "c", "visit", "02-28"),
        ("v", "c", "visit", "03-07"),
    ):
        traffic_log.add_event(user, place, None, event, f"2026-{timestamp}")
    traffic_log.add_event("u", "d", None, "visit", "2026-03-14")
    assert [(day, responses) for _, day, _, _, responses in traffic_log.get_attributed_rows(metric="conversions")] == [
        (1, 1),
        (2, 1),
        (6, 0),
    ]


def test_conversion_with_expired_request_id_is_attributed_to_latest_list(traffic_log):
    for day in (1, 9):
        traffic_log.add_impressions("u", str(day), f"2026-03-0{day} 12:00")
    traffic_log.add_event("u", "a", "1", "conversion", "2026-03-10")
    rows = traffic_log.get_attributed_rows(metric="conversions")
    assert rows == [("u", 1, "champion", 2, 0), ("u", 9, "champion", 2, 1)]


def test_time_metric_takes_max_dwell_per_place_capped_at_30_minutes(traffic_log):
    traffic_log.add_impressions("u", "1", "2026-03-01 12:00", "abc")
    for place, seconds in (("a", 10), ("a", 25), ("b", 86_400), ("c", None)):
        traffic_log.add_event("u", place, "1", "click", "2026-03-01 12:01", dwell_seconds=seconds)
    assert traffic_log.get_attributed_rows(metric="time") == [("u", 1, "champion", 3, 25 + 1800)]


def test_follows_metric_counts_only_suggested_users(traffic_log):
    traffic_log.add_impressions("u", "1", "2026-03-01 12:00", "vw", column="target_user_id")
    traffic_log.add_impressions("u", "2", "2026-03-01 12:00", "abc")
    for target_user in "vx":
        traffic_log.add_event("u", None, None, "follow", "2026-03-01 13:00", target_user_id=target_user)
    assert traffic_log.get_attributed_rows(metric="follows") == [("u", 1, "champion", 2, 1)]
    assert traffic_log.get_attributed_rows() == [("u", 1, "champion", 3, 0)]


def test_analysis_filters_by_experiment_and_counts_fallback_in_assigned_arm(traffic_log):
    traffic_log.simulate_users(1, "a", 0.05)
    traffic_log.simulate_users(1, "b", 0.2, arm="challenger", release=None)
    traffic_log.simulate_users(1, "c", 0.9, experiment="older")
    traffic_log.simulate_users(1, "d", 0.9, experiment=None)
    state = build_experiment_state(days=1)
    [analysis] = traffic_log.evaluate_day(state, 1).interim_analyses
    assert (analysis.decision, analysis.champion.users, analysis.challenger.users) == ("promote", 300, 300)
    assert (
        traffic_log.evaluate_day(
            state.replace(experiment=state.experiment.replace(last_analysis_day=get_day(1))), 1
        ).interim_analyses
        == []
    )


def test_cuped_reduces_variance_with_pre_period_clicks(traffic_log):
    for day, name, rate in itertools.product((1, 0), "ab", (0.02, 0.6)):
        impression_fields = {"arm": {"a": "champion", "b": "challenger"}[name]} if day else {"experiment": None}
        traffic_log.simulate_users(day, f"{name}{rate}-", rate, 100, **impression_fields)
    traffic_log.simulate_users(0, "unenrolled", 0.3, experiment=None)
    adjusted, unadjusted = (
        traffic_log.evaluate_day(build_experiment_state(), 1, failed_days).interim_analyses[0].champion
        for failed_days in ([], [0])
    )
    assert adjusted.variance < unadjusted.variance / 2


def test_traffic_model_is_estimated_from_event_log(traffic_log):
    for day in range(6):
        traffic_log.simulate_users(day, "a", 0.1, experiment=None)
    traffic_log.get_attributed_rows()
    traffic = TrafficModel.from_event_log(traffic_log.workspace, ExperimentSettings())
    assert traffic.cumulative_user_counts == [300] * 6
    assert traffic.rate == pytest.approx(0.1, abs=0.01)
    daily_binomial_variance = 0.9 / 0.1 / 3000
    assert traffic.persistent_variance + traffic.daily_variance == pytest.approx(daily_binomial_variance, rel=0.25)


def test_plan_command_uses_the_current_rate_after_a_fall(traffic_log):
    for day, rate in enumerate([0.066] * 4 + [0.015] * 2):
        traffic_log.simulate_users(day, f"day{day}-", rate, 600, experiment=None)
    traffic_log.get_attributed_rows()
    (traffic_log.workspace.root / "dujour.toml").write_text("")
    plan = run_cli_json(traffic_log.workspace.root, "experiment", "plan", "--lift", 0.25)
    # About 90 clicks a day need 9 days, by the binomial's variance.
    assert plan["lifts"][0]["days"] in range(7, 14)
    assert plan["rate"] == pytest.approx(0.015, rel=0.15)


def test_experiment_duration_excludes_failed_days_and_days_without_feedback(traffic_log):
    for day, rate in enumerate((0.1, 0, 0.1, 0), 1):
        traffic_log.simulate_users(day, "a", rate, 150)
        traffic_log.simulate_users(day, "b", rate, 150, arm="challenger")
    [analysis] = traffic_log.evaluate_day(build_experiment_state(days=3), 3, failed_days=[3]).interim_analyses
    assert (analysis.day, analysis.decision, analysis.champion.impression_count) == (1, "continue", 1500)
    assert (
        traffic_log.evaluate_day(build_experiment_state(days=3), 4, failed_days=[3]).interim_analyses[0].decision
        == "invalid"
    )


def test_interleaving_analysis_compares_within_users(traffic_log):
    traffic_log.simulate_users(1, "a", 0.05, experiment="x/challenger")
    traffic_log.simulate_users(1, "a", 0.1, experiment="x/challenger", arm="challenger")
    traffic_log.simulate_users(1, "a", 0.9, experiment="x/challenger", arm="both")
    [analysis] = traffic_log.evaluate_day(build_experiment_state("interleaving", days=1), 1).interim_analyses
    assert (analysis.decision, analysis.challenger.users) == ("promote", 300)
    assert analysis.lift == pytest.approx(1, abs=0.4)


def test_thompson_sampling_adjusts_for_daily_rate_confounding(traffic_log):
    for day, rate, user_counts in ((1, 0.05, (500, 100)), (2, 0.3, (100, 500))):
        traffic_log.simulate_users(day, "a", rate * 1.3, user_counts[0])
        traffic_log.simulate_users(day, "b", rate, user_counts[1], arm="challenger")
    assert 0.05 <= traffic_log.evaluate_day(build_experiment_state("thompson"), 2).traffic_fractions["challenger"] < 0.1


@pytest.mark.parametrize(
    ("holdback_rate", "refreshed_rate", "is_collapse"),
    [(0.1, 0.02, True), (0.1, 0.09, False), (0, 0, False), (0.01, 0.01, False)],
)
def test_refresh_collapse_is_measured_against_holdback(traffic_log, holdback_rate, refreshed_rate, is_collapse):
    traffic_log.simulate_users(0, "a", 0.1, experiment=None)
    traffic_log.simulate_users(1, "a", refreshed_rate, 900, experiment=None, release=2)
    traffic_log.simulate_users(1, "b", holdback_rate, 100, experiment=None, arm="standby")
    rollout = Holdback(previous=build_arm(1), holdback_fraction=0.1)
    state = DeploymentState(champion=build_arm(2), rollout=rollout, champion_selection=ChampionSelection.ONLINE)
    assert bool(traffic_log.evaluate_day(state, 1).collapse) == is_collapse
