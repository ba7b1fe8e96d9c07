"""Replays a recorded experiment through the A/B gate, with an interim analysis at the end of each day."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dujour.core.experiment_results import InterimAnalysis
from dujour.core.settings import ExperimentSettings
from dujour.experiments.estimators import compute_arm_statistics
from dujour.experiments.guardrails import apply_guardrails
from dujour.experiments.observations import Observations, UserTotals
from dujour.experiments.sequential_test import run_interim_analysis

MAX_CROSSOVER_FRACTION = 0.01  # the tolerated fraction of users who were in more than one arm


def _analyze_day(
    arms: Sequence[str],
    totals_by_metric: Mapping[str, UserTotals],
    day: int,
    experiment_config: ExperimentSettings,
    covariate: np.ndarray | None,
) -> Iterator[InterimAnalysis]:
    """Yield each challenger's analysis of the cumulative totals, excluding the users in more than one arm."""
    arm_counts = np.count_nonzero(totals_by_metric[experiment_config.metric].impressions, axis=0)
    crossover_count = np.count_nonzero(arm_counts > 1)
    statistics = {}
    for name, totals in totals_by_metric.items():
        if crossover_count:
            totals = UserTotals(*(matrix * (arm_counts == 1) for matrix in totals))
        metric_covariate = covariate if name == experiment_config.metric else None
        statistics[name] = compute_arm_statistics(totals, metric_covariate, experiment_config.get_metric(name))
    champion, *challengers = statistics.pop(experiment_config.metric)
    for row, challenger in enumerate(challengers, 1):
        analysis = run_interim_analysis(champion, challenger, day, experiment_config, arms[row], len(challengers))
        pairs = {name: (arm_statistics[0], arm_statistics[row]) for name, arm_statistics in statistics.items()}
        analysis = apply_guardrails(analysis, pairs, experiment_config)
        if crossover_count > max(1, MAX_CROSSOVER_FRACTION * np.count_nonzero(arm_counts)):
            reason = f"Day {day} of {experiment_config.days}: {crossover_count:,} users were in more than one arm."
            analysis = analysis.replace(decision="invalid", reason=reason)
        yield analysis


def replay_experiment(
    observations: Observations, experiment_config: ExperimentSettings, covariate: np.ndarray | None = None
) -> list[InterimAnalysis]:
    """Return each challenger's last interim analysis. `covariate` is each user's CUPED covariate for `metric`.

    As in a live experiment, a promotion or an invalid result, such as a sample ratio mismatch, stops every arm.
    """
    latest_by_arm: dict[str, InterimAnalysis] = {}
    within_duration = observations.select_rows(observations.day <= experiment_config.days)
    responses_by_metric = {experiment_config.metric: within_duration.responses, **within_duration.guardrail_responses}
    daily_totals = (
        within_duration.replace(responses=responses, guardrail_responses={}).iter_cumulative_totals()
        for responses in responses_by_metric.values()
    )
    for entries in zip(*daily_totals, strict=True):
        day, _ = entries[0]
        totals_by_metric = {name: totals for name, (_, totals) in zip(responses_by_metric, entries, strict=True)}
        for analysis in _analyze_day(observations.arms, totals_by_metric, day, experiment_config, covariate):
            if analysis.arm not in latest_by_arm or latest_by_arm[analysis.arm].decision == "continue":
                latest_by_arm[analysis.arm] = analysis
        analyses = latest_by_arm.values()
        invalid_reasons = [analysis.reason for analysis in analyses if analysis.decision == "invalid"]
        if invalid_reasons:
            return [
                analysis.replace(decision="invalid", reason=invalid_reasons[0]) if analysis.day == day else analysis
                for analysis in analyses
            ]
        decisions = {analysis.decision for analysis in analyses}
        if "promote" in decisions or "continue" not in decisions:
            break
    return list(latest_by_arm.values())
