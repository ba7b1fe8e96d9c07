"""Tests the daily metrics and the drift measures on numbers that can be checked by hand."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.features.offline_writer import write_offline_table
from dujour.monitoring.daily_update import update_daily_metrics
from dujour.monitoring.drift import compute_column_drift, compute_feature_drift
from dujour.monitoring.empty_lists import EmptyListCounter
from dujour.monitoring.metrics import read_daily_metrics
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.helpers import RUN_DAY, create_workspace, get_day

NOON = f"{RUN_DAY}T12:00:00Z"


def build_list(request_id, user_id, place_ids, **fields):
    common_fields = {"event": "impression", "timestamp": NOON, "request_id": request_id, "user_id": user_id}
    return [common_fields | {"place_id": place_id, "arm": "champion", **fields} for place_id in place_ids]


def build_event(event, user_id, place_id, request_id=None):
    return {"event": event, "timestamp": NOON, "request_id": request_id, "user_id": user_id, "place_id": place_id}


def build_journal_rows():
    """Return three lists of `home` with 2 clicks on 8 impressions, and a list that has no scenario, as in 0.1.0."""
    return [
        *build_list("r1", "ann", "abc", scenario="home", requested_count=3, served_score=1.0),
        *build_list("r2", "bob", "abd", scenario="home", requested_count=3, fallback_reason="no_known_likes"),
        *build_list("r3", "bob", "ab", scenario="home", requested_count=3, fallback_reason="model_failed"),
        *build_list("r4", "cat", "ef"),
        build_event("click", "ann", "a", "r1"),
        build_event("conversion", "ann", "a", "r1"),  # The impression counts once.
        build_event("click", "ann", "b"),  # It belongs to the latest impression of its place.
        build_event("visit", "bob", "a"),  # A visit without a `request_id` is organic.
        build_event("impression", "ann", "a", "r1"),  # The app reports an impression that dujour has logged.
    ]


def ingest_rows(workspace, rows):
    with closing(open_journal(workspace)) as journal:
        journal.append(rows)
    ingest_sources(workspace, events=[])
    return EventLog.open(workspace)


def test_update_daily_metrics_counts_each_scenario_and_notices_late_clicks(tmp_path):
    workspace = create_workspace(tmp_path)
    log = ingest_rows(workspace, build_journal_rows())
    write_offline_table(
        workspace, "places", RUN_DAY, pa.table({"place_id": list("abcdefghi"), "open": [True] * 8 + [False]})
    )
    workspace.clock.override_path.write_text(NOON)
    for scenario in ("home", "search"):  # Each counter stands for one API worker.
        counter = EmptyListCounter(workspace)
        counter.count_list(scenario)
        counter.flush_counts()
    workspace.clock.override_path.unlink()

    update_daily_metrics(workspace, log, RUN_DAY)

    scenarios = read_daily_metrics(workspace)[RUN_DAY].scenarios
    home = scenarios["home"]
    assert (home.list_count, home.impression_count, home.click_count, home.failure_count) == (4, 8, 2, 1)
    assert (home.click_rate, home.empty_rate, home.short_rate, home.fallback_rate) == (0.25, 0.25, 0.25, 0.5)
    assert home.coverage == 0.5
    assert home.click_rate_variance == pytest.approx((1.25**2 + 1.25**2) / 8**2)
    assert (scenarios["search"].empty_rate, scenarios["search"].click_rate) == (1, None)
    assert (scenarios["default"].list_count, scenarios["default"].short_rate, scenarios["default"].click_rate) == (
        1,
        0,
        0,
    )

    update_daily_metrics(workspace, ingest_rows(workspace, [build_event("click", "cat", "e", "r4")]), get_day(1))

    metrics_by_day = read_daily_metrics(workspace)
    assert metrics_by_day[RUN_DAY].scenarios["default"].click_rate == 0.5
    assert metrics_by_day[RUN_DAY].scenarios["home"] == home
    assert metrics_by_day[get_day(1)].scenarios == {}


def test_compute_feature_drift_finds_changed_unit_label_and_nulls(tmp_path):
    workspace = create_workspace(tmp_path)
    prices = np.linspace(5, 25, 200)
    columns = {"place_id": list(map(str, range(200))), "lat": prices, "hourly_visits": [[1]] * 200}
    previous = {"price": prices, "kind": ["bar", "café"] * 100, "rating": [4.0] * 200, "retyped": prices}
    current = {
        "price": 100 * prices,
        "kind": ["bar", "?"] * 100,
        "rating": [4.0] * 50 + [None] * 150,
        "retyped": [""] * 200,
    }
    write_offline_table(workspace, "places", get_day(-1), pa.table(columns | previous))
    write_offline_table(workspace, "places", RUN_DAY, pa.table(columns | current))

    drift = compute_feature_drift(workspace, RUN_DAY)

    assert drift == {
        "places:lat": 0,
        "places:price": pytest.approx(0.88, 0.01),
        "places:kind": 0.5,
        "places:rating": 0.75,
    }
    assert compute_feature_drift(workspace, get_day(-1)) == compute_feature_drift(workspace, get_day(1)) == {}


COLUMN_VALUES = st.lists(st.none() | st.floats(), min_size=1, max_size=5)


@given(COLUMN_VALUES, COLUMN_VALUES)
def test_compute_column_drift_is_symmetric_and_bounded(first_values, second_values):
    first, second = (pa.chunked_array([values * 100], pa.float64()) for values in (first_values, second_values))
    assert 0 <= compute_column_drift(first, second) == compute_column_drift(second, first) <= 1
    assert compute_column_drift(first, first) == 0
