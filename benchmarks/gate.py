"""Simulate experiments through the A/B gate. The tests run a few hundred of each case, and the benchmark 2,000."""

from collections import Counter
from random import Random
from statistics import median
from typing import Any

import numpy as np

from benchmarks.runner import pin_saved_names
from dujour.core.settings import ExperimentSettings
from dujour.experiments import thompson_sampling
from dujour.experiments.analyzer import PRE_PERIOD_DAYS
from dujour.experiments.estimators import compute_arm_statistics, compute_cuped_covariate, compute_paired_statistics
from dujour.experiments.observations import Observations, UserTotals
from dujour.experiments.replay import replay_experiment
from dujour.experiments.sequential_test import run_interim_analysis
from dujour.experiments.simulation import DEFAULT_CLICK_RATE, simulate_experiment
from dujour.recommend.interleaving import interleave_team_draft

DEFAULT_SETTINGS = ExperimentSettings()
WEEKDAY_FACTORS = np.array([0.7, 0.7, 1, 1, 1, 1.3, 1.3])  # click-rate multiplier for each weekday
BOT_COUNT = 5


def _add_bots(
    observations: Observations, arm: int, impressions: int, rate: float, rng: np.random.Generator
) -> Observations:
    day, user = np.divmod(np.arange(DEFAULT_SETTINGS.days * BOT_COUNT), BOT_COUNT)
    bot_impressions = np.full(len(day), impressions)
    bot_columns = (
        user + observations.user_count,
        np.full(len(day), arm),
        day + 1,
        bot_impressions,
        rng.binomial(bot_impressions, rate),
    )
    user_columns = (
        observations.user,
        observations.arm,
        observations.day,
        observations.impressions,
        observations.responses,
    )
    return Observations(observations.arms, *map(np.append, user_columns, bot_columns))


@pin_saved_names("outcomes", weekly_seasonality="rhythm", bots="robots")
def simulate_gate_decisions(
    run_count: int,
    users: int = 1000,
    lift: float = 0,
    challengers: int = 1,
    ramp: bool = False,
    weekly_seasonality: bool = False,
    bots: tuple[int, int, float] | None = None,
    history: bool = False,
    days: int = DEFAULT_SETTINGS.days,
    runner: object = None,
    rate: float = DEFAULT_CLICK_RATE,
) -> dict[str, Any]:
    """Return the fraction of runs in which some challenger gets each decision, and the median last day.

    `bots` is the bots' arm, daily impression count and click rate. With `history`, the gate uses a two-week pre-period
    as its CUPED covariate.
    """
    rng = np.random.default_rng(0)
    decision_counts = Counter[str]()
    last_days = []
    pre_period_days = PRE_PERIOD_DAYS if history else 0
    enrolled_fractions = np.array([DEFAULT_SETTINGS.get_enrolled_fraction(day) for day in range(1, days + 1)])
    for _ in range(run_count):
        factors = np.ones((pre_period_days + days, 1 + challengers))
        factors[pre_period_days:, 1:] += lift
        if weekly_seasonality:
            factors *= np.resize(np.roll(WEEKDAY_FACTORS, rng.integers(7)), len(factors))[:, None]
        all_observations = simulate_experiment(rng, users, factors, rate)
        covariate = None
        if history:
            pre_period = all_observations.select_rows(all_observations.day <= pre_period_days)
            covariate = compute_cuped_covariate(pre_period.sum_by_user(all_observations.user_count))
        observations = all_observations.replace(day=all_observations.day - pre_period_days)
        observations = observations.select_rows(all_observations.day > pre_period_days)
        if ramp:
            observations = observations.select_rows(
                rng.random(observations.user_count)[observations.user] < enrolled_fractions[observations.day - 1]
            )
        if bots:
            observations = _add_bots(observations, *bots, rng)
        interim_analyses = replay_experiment(
            observations,
            ExperimentSettings(days=days),
            None if covariate is None else covariate[: observations.user_count],
        )
        decision_counts.update({analysis.decision for analysis in interim_analyses})
        last_days.append(max(analysis.day for analysis in interim_analyses))
    fractions = {name: decision_counts[name] / run_count for name in ("promote", "hold", "reject", "invalid")}
    return fractions | {"day": median(last_days)}


@pin_saved_names("thompson_gain")
def simulate_thompson_sampling(
    run_count: int, lifts: tuple[float, ...], users: int = 3000, runner: object = None
) -> dict[str, float]:
    """Return the click gain over the champion alone, and the best arm's final traffic fraction.

    Each run lasts four weeks and has weekly seasonality.
    """
    rng = np.random.default_rng(0)
    arm_lifts = np.array([0, *lifts])
    gains = []
    final_fractions = []
    for _ in range(run_count):
        baseline = simulate_experiment(
            rng, users, np.resize(WEEKDAY_FACTORS, 2 * DEFAULT_SETTINGS.days)[:, None] * (1 + arm_lifts.max())
        )
        clicks = rng.binomial(baseline.responses, ((1 + arm_lifts) / (1 + arm_lifts.max()))[:, None])  # in each arm
        assignment_draws = rng.random(baseline.user_count)
        arm = np.zeros(len(baseline.user), int)
        fractions = np.full(len(arm_lifts), 1 / len(arm_lifts))
        for day in range(1, 2 * DEFAULT_SETTINGS.days + 1):
            arm[baseline.day == day] = np.searchsorted(
                fractions.cumsum()[:-1], assignment_draws[baseline.user[baseline.day == day]]
            )
            gains.append(fractions @ arm_lifts)
            observations = baseline.replace(
                arms=list(map(str, arm_lifts)), arm=arm, responses=clicks[arm, np.arange(len(arm))]
            )
            recent = observations.select_rows((baseline.day <= day) & (baseline.day > day - DEFAULT_SETTINGS.days))
            statistics = compute_arm_statistics(recent.normalize_daily_rates().sum_by_user())
            fractions = np.array(thompson_sampling.allocate_traffic(statistics, DEFAULT_SETTINGS) or fractions)
        final_fractions.append(fractions[arm_lifts.argmax()])
    return {"gain": float(np.mean(gains)), "even": float(arm_lifts.mean()), "share": float(np.mean(final_fractions))}


@pin_saved_names("random_clicks")
def simulate_random_click_interleaving(run_count: int, users: int = 300, runner: object = None) -> dict[str, float]:
    """Return the fractions won and lost, and the mean z, of three-day interleaving tests.

    Clicks depend only on the position, so neither arm is better.
    """
    rng = np.random.default_rng(0)
    draft_rng = Random(0)
    settings = ExperimentSettings(days=3, min_days=1)
    interim_analyses = []
    for _ in range(run_count):
        counts = np.zeros((2, 2, users))
        user_bias = rng.beta(1.5, 6, users)
        for day in range(1, settings.days + 1):
            for user, k in enumerate(rng.integers(1, 11, users).tolist()):
                # The challenger's list is the champion's shifted by one position, which biases simpler methods.
                teams = interleave_team_draft((range(k), [k, *range(k - 1)]), k, draft_rng)
                for position, team in enumerate(teams.values()):
                    if team is not None:
                        counts[0, team, user] += 1
                        counts[1, team, user] += draft_rng.random() < user_bias[user] * 0.8**position
            analysis = run_interim_analysis(
                *compute_paired_statistics(UserTotals(np.full((2, users), day), *counts)), day, settings
            )
            if analysis.decision != "continue":
                break
        interim_analyses.append(analysis)
    fractions = {
        name: sum(analysis.decision == name for analysis in interim_analyses) / run_count
        for name in ("promote", "reject")
    }
    return fractions | {"z": float(np.mean([analysis.z for analysis in interim_analyses]))}
