"""Guardrails: secondary metrics that veto a challenger, and that delay an early promotion until they are non-inferior.

A guardrail can only prevent a promotion, so it never raises the probability of a false one.
"""

import math
from collections.abc import Mapping, Sequence

from dujour.core.experiment_results import (
    ArmStatistics,
    GuardrailResult,
    GuardrailStatus,
    InterimAnalysis,
    format_lift,
)
from dujour.core.settings import ExperimentSettings, Metric
from dujour.experiments.sequential_test import compute_boundaries, compute_z_score, estimate_lift


def evaluate_guardrail(
    metric: Metric, champion: ArmStatistics, challenger: ArmStatistics, day: int, experiment_config: ExperimentSettings
) -> GuardrailResult:
    """Compare two arms on the guardrail `metric`, with the test's boundaries and alpha divided among the guardrails.

    It has failed if the harm crosses the rejection boundary and its estimate exceeds `guardrail_margin`. It has passed
    if the confidence interval excludes a harm of that margin.
    """
    z = compute_z_score(champion, challenger)
    if z is None or min(champion.users, challenger.users) < experiment_config.min_users:
        return GuardrailResult(metric=metric.name, status="inconclusive", champion=champion, challenger=challenger)
    passing_z, failing_z = compute_boundaries(day, experiment_config, len(experiment_config.guardrails))
    direction = -1 if metric.lower_is_better else 1
    tolerated_ratio = 1 - direction * math.copysign(experiment_config.guardrail_margin, champion.rate)
    margin_distance = direction * (challenger.rate - tolerated_ratio * champion.rate)
    standard_error = math.sqrt(challenger.variance + tolerated_ratio**2 * champion.variance)
    status: GuardrailStatus = "inconclusive"
    if margin_distance < 0 and direction * z <= failing_z:
        status = "failed"
    elif margin_distance >= passing_z * standard_error:
        status = "passed"
    interval_zs = (failing_z, passing_z) if metric.lower_is_better else (passing_z, failing_z)
    fields = {"metric": metric.name, "status": status, "champion": champion, "challenger": challenger, "z": z}
    return GuardrailResult.model_validate(fields | estimate_lift(champion, challenger, *interval_zs))


def _describe_veto(result: GuardrailResult, metric: Metric) -> str:
    lift_text = f", a change of {format_lift(result)}" if result.interval else ""
    return (
        f"The guardrail {result.metric} vetoes it: its {metric.label} is {metric.format_rate(result.challenger.rate)} "
        f"against {metric.format_rate(result.champion.rate)}{lift_text}."
    )


def apply_guardrails(
    analysis: InterimAnalysis,
    statistics_by_metric: Mapping[str, Sequence[ArmStatistics]],
    experiment_config: ExperimentSettings,
) -> InterimAnalysis:
    """Return `analysis` with the result of each guardrail, and with the decision that follows from them.

    A failed guardrail rejects the challenger on any day. An inconclusive one delays a promotion until the last planned
    day, so that an early win does not reduce the guardrail's power.

    Args:
        analysis: The comparison on the metric that decides the test.
        statistics_by_metric: The champion's and the challenger's statistics, by the name of the guardrail.
        experiment_config: The settings that the experiment started with.
    """
    if not statistics_by_metric or analysis.decision == "invalid":
        return analysis
    results = [
        evaluate_guardrail(experiment_config.get_metric(name), champion, challenger, analysis.day, experiment_config)
        for name, (champion, challenger) in statistics_by_metric.items()
    ]
    analysis = analysis.replace(guardrails=results)
    vetoes = [
        _describe_veto(result, experiment_config.get_metric(result.metric))
        for result in results
        if result.status == "failed"
    ]
    if vetoes:
        return analysis.replace(decision="reject", reason=" ".join([analysis.reason, *vetoes]))
    inconclusive_names = ", ".join(result.metric for result in results if result.status == "inconclusive")
    if analysis.decision != "promote" or not inconclusive_names:
        return analysis
    if analysis.day < experiment_config.days:
        reason = f"{analysis.reason} The promotion waits for more data on the guardrails: {inconclusive_names}."
        return analysis.replace(decision="continue", reason=reason)
    return analysis.replace(reason=f"{analysis.reason} Harm is neither shown nor ruled out for: {inconclusive_names}.")
