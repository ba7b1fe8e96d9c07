"""Simulate A/B tests with heavy-tailed revenue, alone and two at once, through the product's decision function."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from dujour.core.experiment_results import InterimAnalysis
from dujour.core.settings import ExperimentSettings, MetricSettings
from dujour.deployment.assignment import _hash_to_uniforms
from dujour.experiments.observations import Observations
from dujour.experiments.replay import replay_experiment
from dujour.experiments.simulation import CLICK_RATE_ALPHA, DEFAULT_CLICK_RATE, VOLUME_LOG_STD

ORDERS_PER_CLICK = 0.1
PARETO_SHAPE = 1.5  # Below 2, the variance of an order's value is infinite.
MIN_ORDER_VALUE = 10
VOLUME_LOG_MEAN = 1.5
DAY_COUNT = ExperimentSettings().days


class Effect(NamedTuple):
    """The challenger's factors on its users' clicks, on their order count, and on the value of an order."""

    clicks: float = 1
    orders: float = 1
    order_value: float = 1


def build_settings(metric: str, guardrail: str | None = None, cap_quantile: float = 0.99) -> ExperimentSettings:
    """Return the default settings, with the metric `revenue` per user."""
    revenue = MetricSettings(event=["conversion"], value="order_value", cap_quantile=cap_quantile)
    return ExperimentSettings(metric=metric, guardrails=[guardrail] if guardrail else [], metrics={"revenue": revenue})


def _assign_users(salt: str, user_count: int, settings: ExperimentSettings) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's arm index, and whether they are enrolled, of shape [day, user], from the API's hashes."""
    arm_hashes, enrollment_hashes = np.array([_hash_to_uniforms(salt, f"u{user}") for user in range(user_count)]).T
    enrolled_fractions = np.array([settings.get_enrolled_fraction(day) for day in range(1, DAY_COUNT + 1)])
    return (arm_hashes < settings.share).astype(int), enrollment_hashes < enrolled_fractions[:, None]


def _simulate_responses(rng: np.random.Generator, factors: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the impressions and each metric, of shape [day, user]. `factors` has the shape [Effect, day, user]."""
    click_factors, order_factors, value_factors = factors
    user_count = factors.shape[-1]
    impressions = rng.poisson(rng.lognormal(VOLUME_LOG_MEAN, VOLUME_LOG_STD, user_count), (DAY_COUNT, user_count))
    user_rates = rng.beta(CLICK_RATE_ALPHA, CLICK_RATE_ALPHA * (1 / DEFAULT_CLICK_RATE - 1), user_count)
    click_probabilities = np.minimum(user_rates * click_factors, 1)
    clicks = rng.binomial(impressions, click_probabilities)
    click_cells = np.repeat(np.arange(clicks.size), clicks.ravel())
    order_probabilities = ORDERS_PER_CLICK * (order_factors / click_factors).ravel()[click_cells]
    order_cells = click_cells[rng.random(len(click_cells)) < order_probabilities]
    order_values = MIN_ORDER_VALUE * (1 + rng.pareto(PARETO_SHAPE, len(order_cells)))
    revenue = np.bincount(order_cells, order_values, clicks.size).reshape(clicks.shape) * value_factors
    return impressions, {"clicks": clicks, "revenue": revenue}


def _run_concurrent_tests(
    rng: np.random.Generator, user_count: int, effects: Sequence[Effect], settings: ExperimentSettings
) -> list[InterimAnalysis]:
    """Run one test for each of `effects` on the same users, and return each test's last analysis."""
    assignments = [_assign_users(f"test-{rng.integers(2**40):x}", user_count, settings) for _ in effects]
    factors = np.ones((len(Effect._fields), DAY_COUNT, user_count))
    for effect, (arms, is_enrolled) in zip(effects, assignments, strict=True):
        factors *= np.where(is_enrolled & (arms == 1), np.array(effect)[:, None, None], 1)
    impressions, responses = _simulate_responses(rng, factors)
    analyses = []
    for arms, is_enrolled in assignments:
        cells = day_indices, users = np.nonzero(is_enrolled & (impressions > 0))
        observations = Observations(
            ["champion", "challenger"],
            users,
            arms[users],
            day_indices + 1,
            impressions[cells],
            responses[settings.metric][cells],
            {name: responses[name][cells] for name in settings.guardrails},
        )
        analyses += replay_experiment(observations, settings)
    return analyses


def _summarize(analyses: Iterable[InterimAnalysis]) -> dict[str, float]:
    outcomes, days = zip(
        *(("veto" if analysis.is_vetoed else analysis.decision, analysis.day) for analysis in analyses), strict=True
    )
    counts = Counter(outcomes)
    fractions = {name: counts[name] / len(days) for name in ("promote", "veto", "reject", "hold", "invalid")}
    return fractions | {"day": median(days)}


def simulate_revenue_tests(
    run_count: int,
    users_per_arm: int,
    effects: Sequence[Effect],
    metric: str,
    guardrail: str | None = None,
    cap_quantile: float = 0.99,
    runner: object = None,
) -> list[dict[str, float]]:
    """Return, for each of the concurrent tests `effects`, the fraction of runs by outcome and the median last day."""
    rng = np.random.default_rng(0)
    settings = build_settings(metric, guardrail, cap_quantile)
    runs = [_run_concurrent_tests(rng, 2 * users_per_arm, effects, settings) for _ in range(run_count)]
    return [_summarize(analyses) for analyses in zip(*runs, strict=True)]
