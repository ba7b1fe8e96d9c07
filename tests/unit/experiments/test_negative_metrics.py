"""Tests a custom metric whose totals are negative, such as revenue net of refunds."""

import numpy as np
import pytest

from dujour.core.settings import ExperimentSettings
from dujour.experiments.estimators import compute_arm_statistics
from dujour.experiments.guardrails import evaluate_guardrail
from dujour.experiments.observations import UserTotals
from dujour.experiments.sequential_test import run_interim_analysis

CONFIG = ExperimentSettings(
    metrics={"net": {"event": "conversion", "value": "amount", "cap_quantile": 1}},
    guardrails=["net"],
    guardrail_margin=0.1,
)
METRIC = CONFIG.get_metric("net")


def estimate_statistics(*means):
    """Return the statistics of two arms of 1,000 users, whose totals are the arm's mean plus or minus 1."""
    impressions = np.repeat(np.eye(2), 1000, axis=1)
    responses = impressions * (np.array(means)[:, None] + np.tile([-1, 1], 1000))
    return compute_arm_statistics(UserTotals(impressions, impressions, responses), metric=METRIC)


@pytest.mark.parametrize(("means", "decision", "lift"), [((-5, -2), "promote", None), ((2, -4), "reject", -3)])
def test_negative_rates_are_reported_and_decide(means, decision, lift):
    analysis = run_interim_analysis(*estimate_statistics(*means), CONFIG.days, CONFIG)
    assert (analysis.champion.rate, analysis.challenger.rate) == means
    assert (analysis.decision, analysis.lift) == (decision, lift)
    assert lift is None or analysis.interval[0] < lift < analysis.interval[1]


@pytest.mark.parametrize(("challenger_mean", "expected_status"), [(-10.5, "passed"), (-12, "failed")])
def test_guardrail_margin_is_relative_to_magnitude_of_negative_rate(challenger_mean, expected_status):
    result = evaluate_guardrail(METRIC, *estimate_statistics(-10, challenger_mean), CONFIG.days, CONFIG)
    assert result.status == expected_status
