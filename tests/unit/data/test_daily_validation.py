"""Tests the daily data validation: volume, quarantine rate and drift."""

from collections import Counter

import numpy as np
import pytest

from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.validation.daily_statistics import compute_daily_statistics
from dujour.data.validation.results import validate_days, waive_day_failures
from dujour.pipeline.run import has_log_arrived
from tests.support.helpers import SampleWorkspace, create_workspace, get_day


def compute_volume_distances(volumes):
    days = {get_day(offset): Counter(visit=int(volume)) for offset, volume in enumerate(volumes)}
    return [compute_daily_statistics(day, days, 3).volume_distance for day in days]


@pytest.mark.parametrize(("volume", "should_fail"), [(100, True), (600, False), (1900, False), (10_000, True)])
def test_volume_check_compares_with_baseline(volume, should_fail):
    assert (compute_volume_distances([1000] * 20 + [volume])[-1] > 1) == should_fail


def test_volume_check_allows_weekly_seasonality():
    week = [1000] * 5 + [150] * 2
    assert max(compute_volume_distances(week * 6)[14:]) < 1
    assert compute_volume_distances([*week * 6, 150])[-1] > 1


def test_volume_check_accepts_level_shift_after_three_days():
    distances = compute_volume_distances([1000] * 28 + [8000] * 40)
    assert [distance > 1 for distance in distances[28:]] == [True] * 3 + [False] * 37


@pytest.mark.parametrize("mean", [3, 30, 3000])
def test_volume_check_tolerates_random_noise(mean):
    rng = np.random.default_rng(0)
    assert max(compute_volume_distances(rng.poisson(mean * rng.lognormal(0, 0.2, 200)))) < 1


@pytest.fixture
def validate_until(tmp_path):
    """Return a function that ingests and validates up to a day, after a week of constant volume."""
    sample_workspace = SampleWorkspace(tmp_path)
    workspace = create_workspace(tmp_path)
    for days_ago in range(7):
        sample_workspace.write_log(get_day(-days_ago))

    def ingest_and_validate(day, waive_failures=False, workspace=workspace):
        ingest_batch(workspace)
        return validate_days(workspace, EventLog.open(workspace), day, waive_failures=waive_failures)

    assert ingest_and_validate(get_day(0), waive_failures=True).failed_days == {}
    ingest_and_validate.sample_workspace = sample_workspace
    ingest_and_validate.workspace = workspace
    return ingest_and_validate


def test_validation_fails_empty_invalid_and_low_volume_days_but_not_later_days(validate_until):
    invalid_events = SampleWorkspace.generate_visits(get_day(2), 600)
    invalid_events.loc[200:, "user_id"] = ""
    invalid_events.to_csv(validate_until.sample_workspace.root / "logs" / "bad.csv", index=False)
    validate_until.sample_workspace.write_log(get_day(3), 20)
    validate_until.sample_workspace.write_log(get_day(4))
    assert validate_until(get_day(1)).failed_days == {get_day(1): ["it has no events"]}
    results = validate_until(get_day(4))
    assert {day: list(results.days[day].failed) for day in results.failed_days} == {
        get_day(1): ["empty"],
        get_day(2): ["quarantined"],
        get_day(3): ["volume"],
    }


def test_validation_failure_clears_after_missing_rows_arrive_or_waiver(validate_until):
    validate_until.sample_workspace.write_log(get_day(1), 20)
    validate_until.sample_workspace.write_log(get_day(2), 20)
    assert list(validate_until(get_day(2)).failed_days) == [get_day(1), get_day(2)]
    validate_until.sample_workspace.write_log(get_day(1))
    assert waive_day_failures(validate_until.workspace, get_day(2)) == [
        "it has 20 events, where about 250 are expected"
    ]
    validate_until.sample_workspace.write_log(get_day(2), 21)
    assert validate_until(get_day(2)).failed_days == {}


def test_waived_validation_failure_stays_waived(validate_until):
    validate_until.sample_workspace.write_log(get_day(1), 5)
    assert "volume" in validate_until(get_day(1), waive_failures=True).days[get_day(1)].failed
    assert validate_until(get_day(1)).failed_days == {}


def test_empty_check_ignores_impressions(validate_until):
    SampleWorkspace.generate_visits(get_day(1)).assign(event="impression").to_csv(
        validate_until.sample_workspace.root / "logs" / "shown.csv", index=False
    )
    assert validate_until(get_day(1)).failed_days == {get_day(1): ["it has no events"]}


def test_validation_warns_on_drift_and_fails_ratings_outside_scale(validate_until):
    SampleWorkspace.generate_visits(get_day(1)).assign(event="like", rating=5).to_csv(
        validate_until.sample_workspace.root / "logs" / "new.csv", index=False
    )
    result = validate_until(get_day(1)).days[get_day(1)]
    assert (set(result.warnings), result.blocking_failures) == ({"mix", "ratings"}, [])
    narrow_scale_workspace = create_workspace(validate_until.sample_workspace.root, rating_scale=(1, 4))
    results = validate_days(
        narrow_scale_workspace, EventLog.open(narrow_scale_workspace), get_day(1), waive_failures=False
    )
    assert "rating" in results.days[get_day(1)].failed
    later_results = validate_days(
        narrow_scale_workspace, EventLog.open(narrow_scale_workspace), get_day(2), waive_failures=False
    )
    assert "rating" in later_results.days[get_day(1)].failed
    assert get_day(1) not in validate_until(get_day(2)).failed_days  # The wider scale admits it again.


def test_has_log_arrived_requires_most_of_expected_volume(validate_until):
    def has_arrived():
        ingest_batch(validate_until.workspace)
        return has_log_arrived(validate_until.workspace, EventLog.open(validate_until.workspace), get_day(1))

    assert not has_arrived()
    validate_until.sample_workspace.write_log(get_day(1), 10)
    assert not has_arrived()
    validate_until.sample_workspace.write_log(get_day(1), 2000)  # excess volume is left to validation
    assert has_arrived()
