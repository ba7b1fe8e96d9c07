"""Tests the experiment statistics. `python -m benchmarks` runs the same simulations 2,000 times each."""

from random import Random

import numpy as np
import pandas as pd
import pytest
import tea_tasting as tt
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gate import simulate_gate_decisions, simulate_random_click_interleaving, simulate_thompson_sampling
from dujour.core.settings import ExperimentSettings
from dujour.experiments.estimators import compute_arm_statistics, compute_cuped_covariate, detect_bots
from dujour.experiments.observations import UserTotals
from dujour.experiments.power_analysis import TrafficModel
from dujour.experiments.sequential_test import run_interim_analysis
from dujour.experiments.simulation import simulate_experiment
from dujour.recommend.interleaving import interleave_team_draft


def build_user_totals(*arms):
    """Return the UserTotals of `arms`, each of which is a pair of per-user impression and click counts."""
    offsets = np.cumsum([0, *(len(impressions) for impressions, _ in arms)])
    counts = np.zeros((2, len(arms), offsets[-1]))
    for arm_index, arm_counts in enumerate(arms):
        counts[:, arm_index, offsets[arm_index] : offsets[arm_index + 1]] = arm_counts
    return UserTotals(counts[0] > 0, *counts)


@pytest.mark.parametrize(
    "case",
    [{}, {"users": 200}, {"challengers": 3}, {"ramp": True, "weekly_seasonality": True}, {"history": True}]
    + [{"bots": bots} for bots in ((1, 500, 0.9), (0, 500, 0))],
    ids=str,
)
def test_sequential_test_controls_false_positives_on_identical_arms(case):
    rates = simulate_gate_decisions(200, **case)
    # The bound of 0.07 is the expected 0.04 plus sampling noise.
    assert rates["promote"] <= 0.07
    assert rates["reject"] + rates["invalid"] <= 0.1


def test_sequential_test_promotes_true_gain_and_rejects_true_loss_early():
    gain = simulate_gate_decisions(100, lift=0.25)
    loss = simulate_gate_decisions(100, lift=-0.25)
    assert gain["promote"] >= 0.9
    assert loss["reject"] >= 0.95
    assert loss["day"] <= 5


def test_cuped_increases_power():
    assert (
        simulate_gate_decisions(50, lift=0.1, history=True)["promote"]
        > simulate_gate_decisions(50, lift=0.1)["promote"] + 0.3
    )


def test_arm_variance_is_clustered_by_user():
    # Residuals from the rate of 0.2 are 2, -2 and 0, over 40 impressions.
    totals = build_user_totals(([10, 10, 20], [4, 0, 4]))
    assert compute_arm_statistics(totals)[0].variance == pytest.approx(8 / 40**2 * 3 / 2)


@pytest.mark.parametrize("use_cuped", [False, True])
def test_interim_analysis_matches_tea_tasting(use_cuped):
    observations = simulate_experiment(np.random.default_rng(1), 5000, [[1, 1]] * 7 + [[1, 1.1]] * 7)
    pre_period, experiment_period = (
        observations.select_rows(rows).sum_by_user(observations.user_count)
        for rows in (observations.day <= 7, observations.day > 7)
    )
    human_mask = experiment_period.impressions.any(0) & ~detect_bots(experiment_period) & ~detect_bots(pre_period)
    pre_period, experiment_period = (
        UserTotals(*(matrix[:, human_mask] for matrix in period)) for period in (pre_period, experiment_period)
    )
    columns = {
        "n": experiment_period.impressions,
        "y": experiment_period.responses,
        "n0": pre_period.impressions,
        "y0": pre_period.responses,
    }
    frame = pd.DataFrame(
        {name: values.sum(0) for name, values in columns.items()} | {"variant": experiment_period.impressions.argmax(0)}
    )
    metric = tt.RatioOfMeans("y", "n", *(("y0", "n0") if use_cuped else ()), use_t=False)
    expected = tt.Experiment(rate=metric).analyze(frame)["rate"]
    analysis = run_interim_analysis(
        *compute_arm_statistics(experiment_period, compute_cuped_covariate(pre_period) if use_cuped else None),
        1,
        ExperimentSettings(days=1),
    )
    assert analysis.z == pytest.approx(expected.statistic, rel=0.02 if use_cuped else 1e-9)
    assert (analysis.lift, *analysis.interval) == pytest.approx(
        (expected.rel_effect_size, expected.rel_effect_size_ci_lower, expected.rel_effect_size_ci_upper), abs=0.002
    )


def test_interim_analysis_is_inconclusive_with_many_impressions_from_few_users():
    impressions = np.full(200, 1000)
    clicks = np.arange(200) % 2 * 200
    statistics = compute_arm_statistics(build_user_totals((impressions, clicks), (impressions, clicks + 5)))
    assert run_interim_analysis(*statistics, 14, ExperimentSettings()).decision == "hold"


def detect_bots_among_daily_users():
    """Return the indices of the flagged users, out of 1,000 of whom the first three are active on 14 days."""
    days, impressions, clicks = np.ones((3, 1, 1000)) * [[[1]], [[20]], [[1]]]
    days[0, :3] = 14
    impressions[0, :3] = (280, 280, 1400)
    clicks[0, :3] = (14, 250, 0)
    return np.flatnonzero(detect_bots(UserTotals(days, impressions, clicks))).tolist()


def test_detect_bots_keeps_daily_active_users():
    assert 0 not in detect_bots_among_daily_users()


def test_detect_bots_flags_low_volume_bots():
    assert detect_bots_among_daily_users() == [1, 2]


@pytest.mark.parametrize(
    ("user_counts", "day", "decision"),
    [
        ((500, 500), 6, "continue"),
        ((500, 500), 7, "promote"),
        ((50, 50), 7, "continue"),
        ((50, 50), 14, "hold"),
        ((500, 300), 3, "invalid"),
        ((0, 0), 20, "hold"),
    ],
)
def test_promotion_requires_min_days_min_users_and_no_sample_ratio_mismatch(user_counts, day, decision):
    arms = (
        (np.full(count, 10), np.arange(count) % 2 + extra_clicks)
        for count, extra_clicks in zip(user_counts, (0, 2), strict=True)
    )
    statistics = compute_arm_statistics(build_user_totals(*arms))
    assert run_interim_analysis(*statistics, day, ExperimentSettings()).decision == decision


@pytest.mark.parametrize(("clicking_user_count", "decision"), [(10, "hold"), (40, "reject")])
def test_arm_without_clicks_is_rejected_once_enough_control_users_click(clicking_user_count, decision):
    analysis = run_interim_analysis(
        *compute_arm_statistics(
            build_user_totals(([10] * 200, np.arange(200) < clicking_user_count), ([10] * 200, [0] * 200))
        ),
        14,
        ExperimentSettings(),
    )
    assert analysis.decision == decision


def sample_arm(seed, click_rate):
    impressions = np.arange(300) % 20 + 1
    return impressions, np.random.default_rng(seed).binomial(impressions, click_rate)


ARM_STRATEGY = st.tuples(st.integers(0, 1000), st.floats(0.01, 0.2)).map(lambda arguments: sample_arm(*arguments))


@given(ARM_STRATEGY, ARM_STRATEGY, st.integers(1, 20))
def test_confidence_interval_contains_lift_and_agrees_with_decision(control, treatment, day):
    analysis = run_interim_analysis(
        *compute_arm_statistics(build_user_totals(control, treatment)), day, ExperimentSettings(min_days=1)
    )
    low = analysis.interval[0]
    high = np.inf if analysis.interval[1] is None else analysis.interval[1]
    assert -1 <= low < analysis.lift < high
    assert (low > 0, high < 0) == (analysis.decision == "promote", analysis.decision == "reject")


@given(st.lists(st.integers(0, 15), unique=True), st.lists(st.integers(0, 15), unique=True), st.integers(1, 12))
def test_team_draft_fills_list_evenly_and_preserves_order(first_ranking, second_ranking, k):
    picks = interleave_team_draft((first_ranking, second_ranking), k, Random(0))
    assert len(picks) == min(k, len({*first_ranking, *second_ranking}))
    teams = [[item for item, picking_team in picks.items() if picking_team == team] for team in (0, 1)]
    assert abs(len(teams[0]) - len(teams[1])) <= 1
    assert all(
        team_picks == [item for item in ranking if item in team_picks]
        for team_picks, ranking in zip(teams, (first_ranking, second_ranking), strict=True)
    )


def test_interleaving_is_unbiased_under_position_only_clicks():
    result = simulate_random_click_interleaving(100)
    assert abs(result["z"]) < 0.3
    assert result["promote"] + result["reject"] <= 0.12


def test_thompson_sampling_allocates_most_users_to_best_arm():
    result = simulate_thompson_sampling(2, (-0.25, 0.25), users=1500)
    assert result["share"] > 0.7
    assert result["gain"] > 0.12


@pytest.mark.parametrize(("days", "pre_period_days"), [(14, 0), (3, 0), (14, 14)])
def test_min_detectable_lift_has_80_percent_power(days, pre_period_days):
    rng = np.random.default_rng(0)
    experiment_config = ExperimentSettings(days=days)
    sample = TrafficModel.from_observations(
        simulate_experiment(rng, 40_000, [[1]] * (pre_period_days + 14)), has_history=pre_period_days > 0
    )
    traffic = TrafficModel(sample.persistent_variance * 20, sample.daily_variance * 20, [2000, 2000], sample.rate)
    lift = traffic.compute_min_detectable_lift(days, experiment_config)
    power = simulate_gate_decisions(150, lift=lift, ramp=True, history=pre_period_days > 0, days=days)["promote"]
    assert 0.7 < power < 0.92
    assert traffic.compute_required_days(lift, experiment_config) == days
    assert traffic.compute_required_days(0.02, experiment_config) is None


@pytest.mark.parametrize(
    "daily_factors",
    [
        [[1, 1]] * 8,
        [[4.4, 4.4]] * 5 + [[1, 1]] * 3,
        [[4.4, 4.4]] * 7 + [[1, 1]],
        [[0.25, 0.25]] * 5 + [[1, 1]] * 3,
        [[1.5, 0.5]] * 8,
        [[1, 1]] * 7 + [[0, 0]],
    ],
    ids=["steady", "fall", "fall on the last day", "rise", "unequal arms", "lost feedback"],
)
def test_planned_lift_has_80_percent_power_at_the_current_rate(daily_factors):
    current_rate = 0.015
    observations = simulate_experiment(np.random.default_rng(0), 1000, daily_factors, current_rate)
    traffic = TrafficModel.from_observations(observations)
    lift = traffic.compute_min_detectable_lift(7, ExperimentSettings(days=7))
    power = simulate_gate_decisions(100, lift=lift, ramp=True, days=7, rate=current_rate)["promote"]
    assert traffic.rate == pytest.approx(current_rate, rel=0.15)
    assert 0.68 < power < 0.92
