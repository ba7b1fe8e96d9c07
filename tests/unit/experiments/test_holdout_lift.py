"""Tests the total lift that is computed from the holdout's impressions."""

import pytest

from dujour.core.settings import ExperimentSettings
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.deployment.arm import Arm
from dujour.deployment.holdout import Holdout
from dujour.experiments.holdout_lift import compute_holdout_lift
from dujour.registry.recipes import load_recipe
from tests.support.helpers import get_day
from tests.unit.experiments.test_analyzer import TrafficLog

HOLDOUT = Holdout(arm=Arm(recipe=load_recipe("popular"), release=1, day=get_day(1)), fraction=0.1, start_day=get_day(2))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Return a log in which the holdout clicks at half the others' rate, from the day on which it began."""
    traffic_log = TrafficLog(tmp_path_factory.mktemp("holdout"))
    traffic_log.simulate_users(1, "member", 0.9, 200)
    traffic_log.simulate_users(2, "member", 0.1, 200, arm="holdout", experiment=None)
    traffic_log.simulate_users(2, "first", 0.15, 200)
    traffic_log.simulate_users(2, "second", 0.25, 200, arm="challenger")
    traffic_log.simulate_users(2, "unknown", 0.9, 50, arm="similar", experiment=None)
    return traffic_log._ingest_rows()


def estimate_holdout(log, days=None, **config):
    with open_duckdb() as db:
        lift = compute_holdout_lift(db, log, days or list(log.days), HOLDOUT, ExperimentSettings(**config))
    return HOLDOUT.replace(lift=lift)


@pytest.mark.parametrize("metric", ["clicks", "follows"])
def test_interval_contains_planted_lift(log, metric):
    holdout = estimate_holdout(log, metric=metric)
    lower_bound, upper_bound = holdout.lift.interval
    assert (holdout.lift.holdout.users, holdout.lift.others.users) == (200, 400)
    assert 0.5 < lower_bound < 1 < upper_bound < 1.7
    assert holdout.summary.startswith("The total lift in click rate over popular is +")


def test_lift_is_unknown_before_first_day_and_with_too_few_users(log):
    assert estimate_holdout(log, days=[get_day(1)]).lift is None
    holdout = estimate_holdout(log, min_users=201)
    assert (holdout.lift.lift, holdout.lift.holdout.users) == (None, 200)
    assert "not known yet" in holdout.summary
