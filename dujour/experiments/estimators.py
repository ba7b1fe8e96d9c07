"""Estimates each arm's response rate and its variance. Users are the independent units; impressions are not."""

from typing import NamedTuple

import numpy as np

from dujour.core.experiment_results import ArmStatistics
from dujour.core.settings import Metric
from dujour.experiments.observations import Observations, UserTotals

# Multiples of the count of the user at the 90th percentile.
BOT_VOLUME_RATIO = 10
HEAVY_USER_RATIO = 3
# Multiples of the overall response rate.
HIGH_RESPONSE_RATIO = 5
LOW_RESPONSE_RATIO = 0.1
MAX_RATE_OUTLIER_COUNT = 10  # for each of the two response ratios

_CLICKS = Metric("clicks")


class MetricTotals(NamedTuple):
    """The per-user totals of one metric, with its outliers handled. The matrices have the shape [arm, user]."""

    impressions: np.ndarray
    denominators: np.ndarray  # The impressions, or 1 for each exposed user if the metric is per user.
    responses: np.ndarray
    is_bot: np.ndarray  # of shape [user]

    def select_users(self, user_indices: np.ndarray) -> "MetricTotals":
        """Return the totals of the users `user_indices`."""
        return MetricTotals(*(array[..., user_indices] for array in self))


def _is_volume_outlier(counts: np.ndarray, ratio: float) -> np.ndarray:
    """Return a mask of the `counts` above `ratio` times the 90th percentile of the positive counts."""
    percentile_90 = np.quantile(counts[counts > 0], 0.9) if counts.any() else 0
    return counts > ratio * percentile_90


def _find_heavy_outliers(counts: np.ndarray, is_rate_outlier: np.ndarray) -> np.ndarray:
    """Return the indices of the heavy users in `is_rate_outlier`: at most MAX_RATE_OUTLIER_COUNT, by `counts`."""
    user_indices = np.flatnonzero(is_rate_outlier & _is_volume_outlier(counts, HEAVY_USER_RATIO))
    return user_indices[np.argsort(counts[user_indices])[-MAX_RATE_OUTLIER_COUNT:]]


def detect_bots(totals: UserTotals, metric: Metric = _CLICKS) -> np.ndarray:
    """Return a mask of the users with extreme daily impressions, and of a few heavy users with an extreme rate.

    The thresholds are the same for every arm, so excluding these users favors no arm. An extreme rate of a custom
    `metric`, such as a large order, is not a sign of a bot.
    """
    impressions = totals.impressions.sum(0)
    responses = totals.responses.sum(0)
    daily_impressions = impressions / np.maximum(totals.days.max(0), 1)
    is_bot = _is_volume_outlier(daily_impressions, BOT_VOLUME_RATIO)
    if metric.definition:
        return is_bot
    impressions = impressions * ~is_bot
    responses = responses * ~is_bot
    expected_responses = impressions * responses.sum() / max(1, impressions.sum())
    is_bot[_find_heavy_outliers(responses, responses > HIGH_RESPONSE_RATIO * expected_responses)] = True
    is_bot[_find_heavy_outliers(impressions, responses + 1 < LOW_RESPONSE_RATIO * expected_responses)] = True
    return is_bot


def winsorize(values: np.ndarray, quantile: float) -> np.ndarray:
    """Cap the magnitude of `values` at `quantile` of their nonzero magnitudes, pooled over all axes.

    The cap is one of the values, so below a `quantile` of 1 it never depends on the largest of several.
    """
    magnitudes = np.abs(values[values != 0])
    cap = np.quantile(magnitudes, quantile, method="lower") if len(magnitudes) else 0
    return np.clip(values, -cap, cap)


def prepare_totals(totals: UserTotals, metric: Metric = _CLICKS) -> MetricTotals:
    """Detect the bots in `totals`, and cap a custom `metric`. Neither rule depends on a user's arm."""
    is_bot = detect_bots(totals, metric)
    if metric.definition is None:
        return MetricTotals(totals.impressions, totals.impressions, totals.responses, is_bot)
    is_exposed = totals.impressions > 0
    responses = winsorize(totals.responses * (is_exposed & ~is_bot), metric.definition.cap_quantile)
    denominators = is_exposed.astype(float) if metric.is_per_user else totals.impressions
    return MetricTotals(totals.impressions, denominators, responses, is_bot)


def prepare_daily_rows(observations: Observations, metric: Metric) -> Observations:
    """Return the rows of a custom `metric` as responses per impression, for the analyses that compare days.

    Bots are dropped, each user's daily total is capped, and a per-user metric has one impression per user and day.
    The rows of a built-in metric are unchanged.
    """
    if metric.definition is None:
        return observations
    rows = observations.select_rows(~detect_bots(observations.sum_by_user(), metric)[observations.user])
    impressions = np.ones(len(rows.user)) if metric.is_per_user else rows.impressions
    return rows.replace(impressions=impressions, responses=winsorize(rows.responses, metric.definition.cap_quantile))


def compute_cuped_covariate(pre_period: UserTotals, metric: Metric = _CLICKS) -> np.ndarray:
    """Return each user's responses minus those expected at the overall rate. It is 0 for bots and absent users."""
    totals = prepare_totals(pre_period, metric)
    denominators = totals.denominators.sum(0) * ~totals.is_bot
    responses = totals.responses.sum(0) * ~totals.is_bot
    return np.asarray(responses - denominators * responses.sum() / max(1, denominators.sum()))


def _estimate_rate(
    denominators: np.ndarray,
    responses: np.ndarray,
    adjusted_responses: np.ndarray,
    impression_count: float,
    bot_count: int,
) -> ArmStatistics:
    """Estimate one arm's rate from per-user totals, with the delta method's variance (Deng, Knoblich and Lu 2018)."""
    user_count = len(denominators)
    denominator = denominators.sum()
    if not user_count:
        return ArmStatistics(bot_count=bot_count)
    rate = adjusted_responses.sum() / denominator
    residual_sum_of_squares = np.square(adjusted_responses - rate * denominators).sum()
    return ArmStatistics(
        users=user_count,
        impression_count=impression_count,
        responses=responses.sum(),
        responders=int(np.count_nonzero(responses)),
        bot_count=bot_count,
        rate=rate if (responses < 0).any() else max(0, rate),  # CUPED alone must not make it negative.
        variance=residual_sum_of_squares / denominator**2 * user_count / max(1, user_count - 1),
    )


def _compute_cuped_adjustment(totals: MetricTotals, mask: np.ndarray, covariate: np.ndarray) -> np.ndarray:
    """Return the part of each user's responses that `covariate` predicts: CUPED (Deng et al. 2013).

    The result and `mask`, which selects the users to include, have the shape [arm, user].
    """
    denominators = totals.denominators * mask
    responses = totals.responses * mask
    arm_rates = responses.sum(1) / np.maximum(denominators.sum(1), 1)
    residuals = responses - denominators * arm_rates[:, None]
    covariate_mean = (covariate * mask).sum() / max(1, mask.sum())
    centered = (covariate - covariate_mean) * mask
    return np.asarray(centered * (residuals * centered).sum() / max(np.square(centered).sum(), 1e-12))


def estimate_arms(totals: MetricTotals, covariate: np.ndarray | None = None) -> list[ArmStatistics]:
    """Return the statistics of each arm, for arms with disjoint users. Bots are excluded.

    `covariate` is the result of `compute_cuped_covariate` for the period before the experiment.
    """
    is_exposed = totals.impressions > 0
    mask = is_exposed & ~totals.is_bot
    adjusted_responses = totals.responses
    if covariate is not None:
        adjusted_responses = totals.responses - _compute_cuped_adjustment(totals, mask, covariate)
    bot_counts = (is_exposed & totals.is_bot).sum(1)
    return [
        _estimate_rate(
            totals.denominators[arm_index][user_mask],
            totals.responses[arm_index][user_mask],
            adjusted_responses[arm_index][user_mask],
            totals.impressions[arm_index].sum(where=user_mask),
            int(bot_count),
        )
        for arm_index, (user_mask, bot_count) in enumerate(zip(mask, bot_counts, strict=True))
    ]


def compute_arm_statistics(
    totals: UserTotals, covariate: np.ndarray | None = None, metric: Metric = _CLICKS
) -> list[ArmStatistics]:
    """Return the result of `estimate_arms` for the raw `totals` of `metric`."""
    return estimate_arms(prepare_totals(totals, metric), covariate)


def compute_paired_statistics(totals: UserTotals, metric: Metric = _CLICKS) -> list[ArmStatistics]:
    """Return the statistics of the champion and the challenger, for two arms interleaved in the same users' lists.

    The rates are per impression. The challenger carries the variance of their difference, and the champion's is 0.
    """
    impressions, _, responses, is_bot = prepare_totals(totals, metric)
    is_exposed = impressions.any(0)
    user_mask = is_exposed & ~is_bot
    impressions_per_arm = impressions[:, user_mask].sum(0) / 2
    counts = impressions_per_arm.sum(), int((is_exposed & is_bot).sum())
    control, treatment = responses[:, user_mask]
    champion = _estimate_rate(impressions_per_arm, control, control, *counts)
    challenger = _estimate_rate(impressions_per_arm, treatment, treatment, *counts)
    difference = _estimate_rate(impressions_per_arm, treatment, treatment - control, *counts)
    return [champion.replace(variance=0.0), challenger.replace(variance=difference.variance)]
