"""Simulates an experiment with returning users, who differ in their impression volume and their click rate."""

from collections.abc import Sequence

import numpy as np

from dujour.deployment.arm import get_challenger_roles
from dujour.experiments.observations import Observations

# With these defaults, click rates follow Beta(1.5, 28.5) and mean daily impressions follow LogNormal(1.5, 1).
CLICK_RATE_ALPHA = 1.5
VOLUME_LOG_STD = 1.0
DEFAULT_CLICK_RATE = 0.05
DEFAULT_DAILY_IMPRESSIONS = float(np.exp(2))


def simulate_experiment(
    rng: np.random.Generator,
    users_per_arm: int,
    rate_multipliers: np.ndarray | Sequence[Sequence[float]],
    rate: float = DEFAULT_CLICK_RATE,
    daily_impressions: float = DEFAULT_DAILY_IMPRESSIONS,
) -> Observations:
    """Draw the impressions and clicks of each user on each day. Days are counted from 1.

    Args:
        rng: The source of all random draws.
        users_per_arm: The number of users in each arm.
        rate_multipliers: Factors applied to the users' click rates, of shape [day, arm]. The champion is column 0.
        rate: The mean click rate before the multipliers.
        daily_impressions: The mean number of impressions per user and day.
    """
    rate_multipliers = np.asarray(rate_multipliers)
    day_count, arm_count = rate_multipliers.shape
    user_count = arm_count * users_per_arm
    user_volumes = rng.lognormal(np.log(daily_impressions) - VOLUME_LOG_STD**2 / 2, VOLUME_LOG_STD, user_count)
    user_rates = rng.beta(CLICK_RATE_ALPHA, CLICK_RATE_ALPHA * (1 / rate - 1), user_count)
    impression_matrix = rng.poisson(user_volumes, (day_count, user_count))
    day_indices, user_indices = np.nonzero(impression_matrix)
    arm_indices = user_indices // users_per_arm
    impressions = impression_matrix[day_indices, user_indices]
    click_probabilities = np.minimum(user_rates[user_indices] * rate_multipliers[day_indices, arm_indices], 1)
    clicks = rng.binomial(impressions, click_probabilities)
    arms = ["champion", *get_challenger_roles(arm_count - 1)]
    return Observations(arms, user_indices, arm_indices, day_indices + 1, impressions, clicks)
