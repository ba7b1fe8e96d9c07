"""Power analysis: the duration that an experiment needs to detect a lift, from the variance in earlier traffic."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy.sparse as sp

from dujour.core.errors import UsageError
from dujour.core.settings import ExperimentSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.validation.results import read_validation_results
from dujour.experiments.analyzer import PRE_PERIOD_DAYS, ExperimentAnalyzer
from dujour.experiments.estimators import compute_cuped_covariate, detect_bots, prepare_daily_rows
from dujour.experiments.metrics import get_window_hours
from dujour.experiments.observations import Observations
from dujour.experiments.sequential_test import MIN_RESPONDERS, compute_boundaries
from dujour.experiments.simulation import simulate_experiment

POWER = 0.8
MIN_OBSERVED_DAYS = 3
MAX_EXPERIMENT_DAYS = 365
SIMULATED_USER_COUNT = 50_000
SIMULATED_DAY_COUNT = 14
RATE_SHIFT_RATIO = 1.5  # A smaller ratio between daily rates is treated as weekly seasonality.
RATE_SHIFT_Z = 3


def _select_usable_rows(observations: Observations) -> Observations:
    """Drop what the A/B gate ignores: bots, and days with no response at all."""
    is_bot = detect_bots(observations.sum_by_user())
    observations = observations.select_rows(~is_bot[observations.user])
    days_with_response = observations.day[observations.responses > 0]
    return observations.select_rows(np.isin(observations.day, days_with_response))


def _compute_residuals(observations: Observations, day_indices: np.ndarray) -> np.ndarray:
    """Return each row's responses minus those expected at the rate of its own day and arm.

    A rate pooled over days or arms would count their differences as variance between users.
    """
    _, cells = np.unique(day_indices * len(observations.arms) + observations.arm, return_inverse=True)
    rates = np.bincount(cells, observations.responses) / np.bincount(cells, observations.impressions)
    return np.asarray(observations.responses - observations.impressions * rates[cells])


def _find_last_rate_shift(response_counts: np.ndarray, impression_counts: np.ndarray) -> int:
    """Return the index of the first day at the current response rate, or 0 if the rate has not shifted."""
    for index in range(len(response_counts) - 1, 0, -1):
        earlier_count = response_counts[index - 1]
        later_count = response_counts[index:].sum()
        rate_ratio = (earlier_count / impression_counts[index - 1]) / (later_count / impression_counts[index:].sum())
        standard_error = math.sqrt(1 / earlier_count + 1 / later_count)  # of the log of a ratio of Poisson counts
        if abs(math.log(rate_ratio)) > max(math.log(RATE_SHIFT_RATIO), RATE_SHIFT_Z * standard_error):
            return index
    return 0


@dataclass(frozen=True)
class TrafficModel:
    """Models the relative variance of the overall rate over d days as `persistent_variance + daily_variance / d`.

    The persistent component comes from differences between returning users, so a longer experiment does not reduce it.
    """

    persistent_variance: float
    daily_variance: float
    cumulative_user_counts: list[int]  # the distinct users up to the end of each day
    rate: float

    @classmethod
    def from_observations(cls, observations: Observations, *, has_history: bool = False) -> "TrafficModel":
        """Estimate both variance components by the method of moments, at the current response rate.

        With `has_history`, the experiment will have the last PRE_PERIOD_DAYS of `observations` as its CUPED covariate.

        Raises:
            UsageError: With fewer than MIN_OBSERVED_DAYS usable days, or fewer than MIN_RESPONDERS responding users.
        """
        observations = _select_usable_rows(observations)
        days, day_indices = np.unique(observations.day, return_inverse=True)
        responder_count = len(np.unique(observations.user[observations.responses > 0]))
        if len(days) < MIN_OBSERVED_DAYS or responder_count < MIN_RESPONDERS:
            raise UsageError(
                f"A power analysis needs {MIN_OBSERVED_DAYS} days of served lists, "
                f"and feedback on them from {MIN_RESPONDERS} users.",
                "Until then, simulate the traffic with `--users N --rate 0.05`.",
            )
        residuals = sp.csr_array((_compute_residuals(observations, day_indices), (day_indices, observations.user)))
        covariances = (residuals @ residuals.T).toarray()  # between the days' response counts
        response_counts = np.bincount(day_indices, observations.responses)
        impression_counts = np.bincount(day_indices, observations.impressions)

        # Only a user's own rate makes their residuals covary across days, in proportion to both days' responses.
        is_cross_day = ~np.eye(len(days), dtype=bool)
        response_products = np.outer(response_counts, response_counts)
        persistent_variance = max(0, covariances[is_cross_day].sum() / response_products[is_cross_day].sum())

        current_days = slice(_find_last_rate_shift(response_counts, impression_counts), None)
        current_counts = response_counts[current_days]
        count_variance = np.mean(covariances.diagonal()[current_days] - persistent_variance * current_counts**2)
        daily_variance = max(0, count_variance / current_counts.mean() ** 2)

        if has_history:
            pre_period = observations.select_rows(day_indices >= len(days) - PRE_PERIOD_DAYS)
            covariate = compute_cuped_covariate(pre_period.sum_by_user())
            covariance = persistent_variance * response_counts[-PRE_PERIOD_DAYS:].sum()
            persistent_variance = max(0, persistent_variance - covariance**2 / max(covariate @ covariate, 1e-12))

        user_counts = [len(np.unique(observations.user[observations.day <= day])) for day in days]
        rate = current_counts.sum() / impression_counts[current_days].sum()
        return cls(float(persistent_variance), float(daily_variance), user_counts, float(rate))

    @classmethod
    def from_event_log(cls, workspace: Workspace, experiment_config: ExperimentSettings) -> "TrafficModel":
        """Estimate the model from the lists served on the most recent complete days that did not fail validation."""
        log = EventLog.open(workspace)
        failed_days = read_validation_results(workspace).failed_days
        days = [day for day in log.days if day <= workspace.clock.get_yesterday() and day not in failed_days]
        with open_duckdb(workspace.settings.logs.timezone, limit_memory=True) as db:
            observations = ExperimentAnalyzer(db, log, days).read_recent_observations(experiment_config)
        metric = experiment_config.get_metric()
        observations = prepare_daily_rows(observations, metric)
        # Days whose attribution window is still open would look like a drop in the rate.
        served_days = np.unique(observations.day)
        open_day_count = math.ceil(get_window_hours(experiment_config, metric) / 24) - 1
        mature_days = served_days[: max(MIN_OBSERVED_DAYS, len(served_days) - open_day_count)]
        return cls.from_observations(observations.select_rows(np.isin(observations.day, mature_days)), has_history=True)

    @classmethod
    def from_simulation(cls, user_count: int, rate: float, daily_impressions: float) -> "TrafficModel":
        """Estimate the model for `user_count` simulated users with no pre-period.

        It simulates SIMULATED_USER_COUNT users, and scales the result.
        """
        rate_multipliers = np.ones((SIMULATED_DAY_COUNT, 1))
        rng = np.random.default_rng(0)
        observations = simulate_experiment(rng, SIMULATED_USER_COUNT, rate_multipliers, rate, daily_impressions)
        unscaled = cls.from_observations(observations)
        scale = user_count / SIMULATED_USER_COUNT
        user_counts = [round(count * scale) for count in unscaled.cumulative_user_counts]
        return cls(unscaled.persistent_variance / scale, unscaled.daily_variance / scale, user_counts, unscaled.rate)

    def _extrapolate_user_count(self, day_count: int) -> int:
        """Return the distinct users in `day_count` days. New users keep arriving as on the last observed day."""
        user_counts = self.cumulative_user_counts
        new_users_per_day = user_counts[-1] - user_counts[-2]
        unobserved_day_count = max(0, day_count - len(user_counts))
        return user_counts[min(day_count, len(user_counts)) - 1] + new_users_per_day * unobserved_day_count

    def compute_min_detectable_lift(self, day_count: int, experiment_config: ExperimentSettings) -> float | None:
        """Return the relative lift that an experiment of `day_count` days promotes with probability POWER.

        Returns None if an arm would have fewer than `min_users` users, or if no lift reaches that power.
        """
        enrolled_fractions = [experiment_config.get_enrolled_fraction(day) for day in range(1, day_count + 1)]
        cohort_fractions = np.diff([0, *enrolled_fractions])  # A cohort is the users who are enrolled on one day.
        exposure_days = np.arange(day_count, 0, -1)  # the days that each cohort spends in the experiment
        arm_fractions = np.array([1 - experiment_config.share, experiment_config.share])
        arm_fractions /= arm_fractions[0] + arm_fractions[1] * experiment_config.challengers
        user_count = self._extrapolate_user_count(day_count)
        if user_count * cohort_fractions.sum() * arm_fractions.min() < experiment_config.min_users:
            return None

        mean_exposure = cohort_fractions @ exposure_days
        persistent_term = self.persistent_variance * (cohort_fractions @ exposure_days**2) / mean_exposure**2
        daily_term = self.daily_variance / mean_exposure
        champion_variance, challenger_variance = (persistent_term + daily_term) / arm_fractions
        promotion_z, _ = compute_boundaries(experiment_config.days, experiment_config, experiment_config.challengers)
        z = promotion_z + NormalDist().inv_cdf(POWER)
        # Solve lift = z * sqrt(champion_variance + challenger_variance * (1 + lift)^2): variance grows with the rate.
        denominator = 1 - z**2 * challenger_variance
        if denominator <= 0:
            return None
        return float((1 + z * math.sqrt(challenger_variance + champion_variance * denominator)) / denominator - 1)

    def compute_required_days(self, lift: float, experiment_config: ExperimentSettings) -> int | None:
        """Return the shortest duration in days that detects `lift`, or None if it exceeds MAX_EXPERIMENT_DAYS."""
        for day_count in range(min(experiment_config.min_days, experiment_config.days), MAX_EXPERIMENT_DAYS + 1):
            if (self.compute_min_detectable_lift(day_count, experiment_config) or math.inf) <= lift:
                return day_count
        return None
