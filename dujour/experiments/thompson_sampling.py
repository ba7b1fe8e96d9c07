"""Thompson sampling: each arm gets traffic in proportion to its posterior probability of having the highest rate."""

from collections.abc import Sequence

import numpy as np

from dujour.core.experiment_results import ArmStatistics
from dujour.core.settings import ExperimentSettings
from dujour.experiments.sequential_test import MIN_RESPONDERS

MIN_TRAFFIC_FRACTION = 0.05  # Every arm keeps this fraction, so that an improvement in its rate can be detected.
POSTERIOR_SAMPLE_COUNT = 20_000


def allocate_traffic(arms: Sequence[ArmStatistics], experiment_config: ExperimentSettings) -> list[float] | None:
    """Return the traffic fraction of each arm.

    Returns None until every arm has `min_users` users, and the arms together have MIN_RESPONDERS responders.
    """
    if min(arm.users for arm in arms) < experiment_config.min_users:
        return None
    if sum(arm.responders for arm in arms) < MIN_RESPONDERS:
        return None
    rates = [arm.rate for arm in arms]
    standard_errors = np.sqrt([arm.variance for arm in arms])
    samples = np.random.default_rng(0).normal(rates, standard_errors, (POSTERIOR_SAMPLE_COUNT, len(arms)))
    win_counts = np.bincount(samples.argmax(1), minlength=len(arms))
    adaptive_fraction = 1 - MIN_TRAFFIC_FRACTION * len(arms)
    return list((MIN_TRAFFIC_FRACTION + adaptive_fraction * win_counts / POSTERIOR_SAMPLE_COUNT).tolist())
