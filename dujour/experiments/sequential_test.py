"""The A/B gate: a group sequential test, as a pure function from two arms' statistics to a decision and its reason."""

import math
from statistics import NormalDist

from dujour.core.experiment_results import ArmStatistics, Decision, InterimAnalysis, format_lift
from dujour.core.settings import ExperimentSettings

SAMPLE_RATIO_MISMATCH_Z = 3.9  # p = 0.0001 per interim analysis
MIN_RESPONDERS = 20  # With fewer, the z-score is far from normally distributed.


def compute_boundaries(
    day: int, experiment_config: ExperimentSettings, challenger_count: int = 1
) -> tuple[float, float]:
    """Return the z-scores that promote and that reject on `day`. Alpha is divided by `challenger_count`.

    The promotion boundary has the O'Brien-Fleming shape, z(alpha / 2) * sqrt(planned days / day). By the reflection
    principle, a driftless random walk crosses it with probability alpha under continuous monitoring, and so with a
    lower one under daily analyses. The rejection boundary uses the fourth root (Wang and Tsiatis 1987) to stop
    earlier, because a worse arm harms users for as long as it serves.
    """
    final_z = NormalDist().inv_cdf(1 - experiment_config.alpha / challenger_count / 2)
    inverse_information_fraction = experiment_config.days / min(day, experiment_config.days)
    return final_z * inverse_information_fraction**0.5, -final_z * inverse_information_fraction**0.25


def compute_z_score(champion: ArmStatistics, challenger: ArmStatistics) -> float | None:
    """Return the challenger's rate minus the champion's in standard errors, or None below MIN_RESPONDERS responders."""
    standard_error = math.sqrt(champion.variance + challenger.variance)
    if champion.responders + challenger.responders < MIN_RESPONDERS:
        return None
    return (challenger.rate - champion.rate) / max(standard_error, 1e-9 * max(champion.rate, challenger.rate), 1e-300)


def _compute_ratio_lower_bound(numerator: ArmStatistics, denominator: ArmStatistics, z: float) -> float:
    """Return the lower confidence bound of `numerator.rate / denominator.rate` (Fieller 1954).

    It exceeds 1 exactly when the z-score of the difference exceeds `z`.
    """
    constant_term = numerator.rate**2 - z**2 * numerator.variance
    if constant_term <= 0:
        return 0.0
    root_term = math.sqrt(denominator.rate**2 * numerator.variance + constant_term * denominator.variance)
    return constant_term / (numerator.rate * denominator.rate + abs(z) * root_term)


def estimate_lift(
    champion: ArmStatistics, challenger: ArmStatistics, promotion_z: float, rejection_z: float
) -> dict[str, object]:
    """Return the `lift` and `interval` fields of a result, or no fields if the champion's rate is not positive.

    `promotion_z` gives the interval's lower limit, and `rejection_z` its upper limit.
    """
    if champion.rate <= 0:
        return {}
    if challenger.rate < 0:  # The Fieller bounds assume positive rates, so this uses the delta method.
        ratio = challenger.rate / champion.rate
        standard_error = math.sqrt(challenger.variance + ratio**2 * champion.variance) / champion.rate
        lift = ratio - 1
        return {"lift": lift, "interval": (lift - promotion_z * standard_error, lift - rejection_z * standard_error)}
    if not challenger.rate:
        return {"lift": -1, "interval": (-1, abs(rejection_z) * math.sqrt(challenger.variance) / champion.rate - 1)}
    min_ratio = _compute_ratio_lower_bound(challenger, champion, promotion_z)
    min_inverse_ratio = _compute_ratio_lower_bound(champion, challenger, rejection_z)
    max_lift = 1 / min_inverse_ratio - 1 if min_inverse_ratio else None
    return {"lift": challenger.rate / champion.rate - 1, "interval": (min_ratio - 1, max_lift)}


def _has_sample_ratio_mismatch(
    champion: ArmStatistics, challenger: ArmStatistics, experiment_config: ExperimentSettings
) -> bool:
    user_count = champion.users + challenger.users
    if user_count < experiment_config.min_users:
        return False
    expected_fraction = experiment_config.share
    deviation = abs(challenger.users - user_count * expected_fraction)
    standard_deviation = math.sqrt(user_count * expected_fraction * (1 - expected_fraction))
    return deviation > SAMPLE_RATIO_MISMATCH_Z * standard_deviation + 1


def _describe_comparison(analysis: InterimAnalysis, experiment_config: ExperimentSettings) -> str:
    metric = experiment_config.get_metric()
    champion, challenger = analysis.champion, analysis.challenger
    bot_count = champion.bot_count + challenger.bot_count
    bot_text = f" (bots excluded: {bot_count:,})" if bot_count else ""
    lift_text = f", a lift of {format_lift(analysis)}" if analysis.interval else ""
    return (
        f"Day {analysis.day} of {experiment_config.days}: the challenger's {metric.label} is "
        f"{metric.format_rate(challenger.rate)} against {metric.format_rate(champion.rate)}{lift_text}, "
        f"over {challenger.users:,} and {champion.users:,} users{bot_text}."
    )


def run_interim_analysis(
    champion: ArmStatistics,
    challenger: ArmStatistics,
    day: int,
    experiment_config: ExperimentSettings,
    arm: str = "challenger",
    challenger_count: int = 1,
) -> InterimAnalysis:
    """Compare one challenger with the champion, and decide whether to promote it, reject it or continue.

    Args:
        champion: The champion's cumulative statistics.
        challenger: The challenger's cumulative statistics.
        day: The day of the experiment, counted from 1.
        experiment_config: The settings that the experiment started with.
        arm: The challenger's name in the result.
        challenger_count: The number of challengers that share alpha.
    """
    promotion_z, rejection_z = compute_boundaries(day, experiment_config, challenger_count)
    inconclusive_decision: Decision = "hold" if day >= experiment_config.days else "continue"

    def build_analysis(decision: Decision, reason: str, **estimates: object) -> InterimAnalysis:
        fields = {
            "reason": f"Day {day} of {experiment_config.days}: {reason}.",
            "arm": arm,
            "day": day,
            "champion": champion,
            "challenger": challenger,
            "decision": decision,
            "promote_above": promotion_z,
            "reject_below": rejection_z,
        }
        return InterimAnalysis.model_validate(fields | estimates)

    if _has_sample_ratio_mismatch(champion, challenger, experiment_config):
        ratio_text = f"{challenger.users:,} of {champion.users + challenger.users:,} users"
        reason = f"sample ratio mismatch: the challenger has {ratio_text}, expected {experiment_config.share:.0%}"
        return build_analysis("invalid", reason)
    smallest_arm_size = min(champion.users, challenger.users)
    if smallest_arm_size < experiment_config.min_users:
        reason = f"an arm has {smallest_arm_size:,} users, and a decision needs {experiment_config.min_users:,}"
        return build_analysis(inconclusive_decision, reason)
    z = compute_z_score(champion, challenger)
    if z is None:
        responder_count = champion.responders + challenger.responders
        reason = f"{responder_count} users responded, and a decision needs {MIN_RESPONDERS}"
        return build_analysis(inconclusive_decision, reason)

    decision = inconclusive_decision
    min_days = min(experiment_config.min_days, experiment_config.days)
    if z <= rejection_z:
        decision = "reject"
    elif z >= promotion_z and day >= min_days:
        decision = "promote"
    analysis = build_analysis(decision, "", z=z, **estimate_lift(champion, challenger, promotion_z, rejection_z))
    delay_text = f" A promotion needs {min_days} days." if z >= promotion_z and day < min_days else ""
    return analysis.replace(reason=_describe_comparison(analysis, experiment_config) + delay_text)
