"""Tests the cap of custom metrics and the guardrail rule. `python -m benchmarks` runs these simulations 2,000 times."""

import numpy as np
import pandas as pd
import pytest
import tea_tasting as tt
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.revenue import Effect, build_settings, simulate_revenue_tests
from dujour.core.experiment_results import ArmStatistics
from dujour.core.settings import ExperimentSettings
from dujour.experiments.estimators import compute_arm_statistics, winsorize
from dujour.experiments.guardrails import apply_guardrails, evaluate_guardrail
from dujour.experiments.observations import UserTotals
from dujour.experiments.sequential_test import run_interim_analysis

METRICS = {"revenue": {"event": "conversion"}, "dislikes": {"event": "dislike", "lower_is_better": True}}


def build_statistics(rate, standard_error=0.01):
    return ArmStatistics(users=1000, responders=500, rate=rate, variance=standard_error**2)


@pytest.mark.parametrize(
    ("guardrail", "rate", "standard_error", "day", "expected"),
    [
        ("revenue", 0.75, 0.01, 2, ("failed", "reject")),
        ("revenue", 0.75, 0.01, 14, ("failed", "reject")),
        ("revenue", 1.1, 0.01, 6, ("passed", "continue")),
        ("revenue", 1.1, 0.01, 7, ("passed", "promote")),
        ("revenue", 0.98, 0.05, 7, ("inconclusive", "continue")),
        ("revenue", 0.98, 0.05, 14, ("inconclusive", "promote")),
        ("revenue", 0.995, 0.0001, 7, ("passed", "promote")),
        ("dislikes", 1.25, 0.01, 7, ("failed", "reject")),
        ("dislikes", 0.75, 0.01, 7, ("passed", "promote")),
    ],
)
def test_guardrail_vetoes_delays_or_allows_a_win(guardrail, rate, standard_error, day, expected):
    config = ExperimentSettings(metrics=METRICS, guardrails=[guardrail])
    win = run_interim_analysis(build_statistics(1), build_statistics(2), day, config)
    statistics = build_statistics(1, standard_error), build_statistics(rate, standard_error)

    analysis = apply_guardrails(win, {guardrail: statistics}, config)

    assert (analysis.guardrails[0].status, analysis.decision) == expected
    assert (f"The guardrail {guardrail} vetoes it" in analysis.reason) == analysis.is_vetoed


@given(st.floats(0.5, 1.5), st.floats(0.001, 0.05), st.integers(1, 14), st.sampled_from(list(METRICS)))
def test_guardrail_status_agrees_with_its_interval(rate, standard_error, day, name):
    config = ExperimentSettings(metrics=METRICS, guardrails=[name], guardrail_margin=0.0123)
    arms = build_statistics(1, standard_error), build_statistics(rate, standard_error)

    result = evaluate_guardrail(config.get_metric(name), *arms, day, config)

    direction = -1 if name == "dislikes" else 1
    worst_change, best_change = sorted(direction * limit for limit in result.interval)
    assert (result.status == "passed") == (worst_change >= -0.0123)
    assert (result.status == "failed") == (best_change <= 0 and direction * result.lift < -0.0123)


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=50), st.randoms(use_true_random=False))
def test_winsorize_does_not_depend_on_the_arm(values, random):
    totals = np.zeros((2, len(values)))
    totals[[random.randrange(2) for _ in values], np.arange(len(values))] = values
    assert winsorize(totals, 0.9).sum(0).tolist() == winsorize(np.array(values), 0.9).tolist()


def test_winsorize_caps_the_largest_of_few_values_and_ignores_zeros():
    assert winsorize(np.array([0] * 1000 + [10, 20, 30, -1e9]), 0.99)[-4:].tolist() == [10, 20, 30, -30]


def test_revenue_per_user_matches_tea_tasting_on_capped_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"variant": np.arange(4000) % 2, "revenue": rng.pareto(1.5, 4000) * (rng.random(4000) < 0.3)})
    is_in_arm = np.arange(2)[:, None] == frame.variant.to_numpy()
    totals = UserTotals(is_in_arm, is_in_arm * rng.integers(1, 20, 4000), is_in_arm * frame.revenue.to_numpy())
    config = build_settings("revenue").replace(days=1)

    analysis = run_interim_analysis(*compute_arm_statistics(totals, metric=config.get_metric()), 1, config)

    cap = frame.revenue[frame.revenue > 0].quantile(0.99, interpolation="lower")
    capped_frame = frame.assign(revenue=frame.revenue.clip(upper=cap))
    expected = tt.Experiment(mean=tt.Mean("revenue", use_t=False)).analyze(capped_frame)["mean"]
    assert (analysis.z, analysis.lift) == pytest.approx((expected.statistic, expected.rel_effect_size))


def test_identical_arms_are_rarely_promoted_on_revenue_beside_a_test_with_a_real_effect():
    effects = [Effect(), Effect(clicks=1.25, orders=1.25)]
    identical, better = simulate_revenue_tests(150, 500, effects, "revenue", "clicks")
    # The bounds are the expected 0.03 plus sampling noise.
    assert identical["promote"] <= 0.07
    assert identical["veto"] <= 0.07
    assert better["promote"] > 0.2


def test_more_clicks_with_less_revenue_is_vetoed():
    [summary] = simulate_revenue_tests(50, 4000, [Effect(clicks=1.1, orders=0.75)], "clicks", "revenue")
    assert summary["veto"] >= 0.9
