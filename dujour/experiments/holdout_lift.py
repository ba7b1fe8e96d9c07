"""Estimates the total lift: the difference between the global holdout and all other users."""

from collections.abc import Sequence
from datetime import date
from statistics import NormalDist

import duckdb
import numpy as np

from dujour.core.settings import ExperimentSettings
from dujour.data.event_log import EventLog
from dujour.deployment.holdout import HOLDOUT, Holdout, HoldoutLift
from dujour.experiments.analyzer import RECENT_FEEDBACK_DAYS, ExperimentAnalyzer
from dujour.experiments.estimators import compute_arm_statistics
from dujour.experiments.observations import Observations
from dujour.experiments.sequential_test import compute_z_score, estimate_lift

_SIMILAR_PLACES_ARM = "similar"


def _group_by_membership(observations: Observations) -> Observations:
    """Return each user's rows under one of two arms: the holdout, and the others.

    Lists of similar places have the same arm in both groups, so a user who got no other list is omitted.
    """
    arm_names = np.array(observations.arms)[observations.arm]
    is_member = np.isin(observations.user, observations.user[arm_names == HOLDOUT])
    has_known_group = np.isin(observations.user, observations.user[arm_names != _SIMILAR_PLACES_ARM])
    return observations.replace(arms=[HOLDOUT, "others"], arm=np.where(is_member, 0, 1)).select_rows(has_known_group)


def compute_holdout_lift(
    db: duckdb.DuckDBPyConnection, log: EventLog, days: Sequence[date], holdout: Holdout, config: ExperimentSettings
) -> HoldoutLift | None:
    """Return the lift over the last RECENT_FEEDBACK_DAYS of `days` since the holdout began, or None if there is none.

    The metric is that of `config`, or clicks if that one is for similar users, which the holdout does not change.
    """
    window_days = [day for day in days if day >= holdout.start_day][-RECENT_FEEDBACK_DAYS:]
    if not window_days:
        return None
    if config.role == "similar":
        config = config.replace(metric="clicks")
    metric = config.get_metric()
    observations = _group_by_membership(ExperimentAnalyzer(db, log, window_days).read_recent_observations(config))
    members, others = compute_arm_statistics(observations.sum_by_user(), metric=metric)
    result = HoldoutLift(
        metric=metric.label, first_day=window_days[0], last_day=window_days[-1], holdout=members, others=others
    )
    if min(members.users, others.users) < config.min_users or compute_z_score(members, others) is None:
        return result
    critical_z = NormalDist().inv_cdf(1 - config.alpha / 2)
    return result.replace(**estimate_lift(members, others, critical_z, -critical_z))
