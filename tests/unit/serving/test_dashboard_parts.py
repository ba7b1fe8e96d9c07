"""Tests of the dashboard's charts, pagination, verdicts and templates, with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.experiment_results import ArmStatistics, InterimAnalysis
from dujour.core.settings import ExperimentSettings
from dujour.deployment.experiment import AwaitingApproval, Ended, Experiment, Running
from dujour.deployment.variant import Variant
from dujour_serving.dashboard.charts import build_chart, project_onto_map
from dujour_serving.dashboard.experiments_page import summarize_experiment
from dujour_serving.dashboard.explorer import PlaceColumn
from dujour_serving.dashboard.pagination import compute_pagination
from dujour_serving.dashboard.rendering import render_template
from tests.support.helpers import RUN_DAY, get_day

TECHNICAL_REASON = "Day 3 of 14: z is 9.8, where 2.4 wins."  # as release 0.1.0 stored it


def test_build_chart_aligns_values_with_axis_ticks():
    chart = build_chart("", {"a": {1: -0.5, 3: 1.0}}, "+.0%", [(3, 0.5, None)])
    ticks = {tick.label: tick.y for tick in chart.y_ticks}
    assert [point.y for point in chart.lines["a"]] == [ticks["-50%"], ticks["+100%"]]
    assert chart.zero_y == ticks["+0%"]
    assert chart.ranges == [(chart.lines["a"][1].x, ticks["+50%"], ticks["+100%"])]
    assert build_chart("", {"a": {RUN_DAY: 0}}).lines["a"]
    assert build_chart("", {"a": {}}) is None


def test_project_onto_map_puts_north_up_with_equal_axis_scales():
    places = [{"lat": lat, "lon": lon, "name": "x"} for lat, lon in ((59.5, 10), (60.5, 12), (None, None))]
    markers, span_km = project_onto_map({"a": places})
    south_west, north_east = markers["a"]
    assert north_east.x - south_west.x == pytest.approx(south_west.y - north_east.y)
    assert 111 < span_km < 140


@given(st.lists(st.floats(0, 2), min_size=1, max_size=5), st.sampled_from([",.0f", ".2f", ".1%", "+.0%"]))
def test_build_chart_gives_distinct_tick_labels_that_cover_values(values, format_spec):
    chart = build_chart("", {"a": dict(enumerate(values))}, format_spec)
    labels = [tick.label for tick in chart.y_ticks]
    assert len(set(labels)) == len(labels) >= 2
    assert all(chart.y_ticks[-1].y <= point.y <= chart.y_ticks[0].y for point in chart.lines["a"])


@given(st.integers(0, 200), st.integers(1, 60))
def test_pages_contain_every_item_once_and_later_pages_are_the_last(item_count, page_size):
    items = list(range(item_count))
    last_page = compute_pagination(item_count, page_size, 10**30)
    pages = [compute_pagination(item_count, page_size, number + 1) for number in range(last_page.page_count)]
    assert [item for page in pages for item in page.select_items(items)] == items
    assert pages[-1] == last_page


def test_explorer_template_shows_sources_and_features_of_ranked_place():
    features = [{"name": "distance", "contribution": 0.25}, {"name": "hour", "contribution": 0.1}]
    place = {"place_id": "p", "name": "", "category": None, "region": None, "sources": ["bert", "nearby"]}
    empty_names = ("workspace_name", "user_id", "place_text", "scenario", "scenario_options", "map_layers")
    columns = [PlaceColumn("Champion", "", [place | {"features": features}])]
    html = render_template("explorer", dict.fromkeys(empty_names, "") | {"columns": columns}).body.decode()
    assert "Sources: bert, nearby" in html
    assert "Features: distance (+0.25), hour (+0.1)" in html


def create_experiment(phase, decision, interval):
    """Return an experiment whose third valid day was analyzed on its fourth day."""
    analysis = InterimAnalysis(
        arm="challenger",
        day=3,
        decision=decision,
        reason=TECHNICAL_REASON,
        champion=ArmStatistics(),
        challenger=ArmStatistics(),
        promote_above=2.4,
        reject_below=-2.4,
        lift=0.1,
        interval=interval,
    )
    return Experiment(
        id="cheap-1",
        scenario="home",
        config=ExperimentSettings(),
        phase=phase,
        incumbent="base",
        challengers={"challenger": Variant(name="cheap", key="cheap-1")},
        traffic_fractions={"challenger": 0.5},
        last_analysis_day=get_day(4),
        interim_analyses=[analysis],
    )


def create_ended_phase(outcome, winner=None):
    return Ended(pre_period_end=RUN_DAY, outcome=outcome, winner=winner)


@pytest.mark.parametrize(
    ("phase", "decision", "interval", "expected_label", "expected_note"),
    [
        (Running(pre_period_end=RUN_DAY), "continue", (-0.1, None), "Too early to tell", ""),
        (Running(pre_period_end=RUN_DAY), "continue", (0.05, 0.2), "Ahead so far", "A win needs 7 days."),
        (
            AwaitingApproval(pre_period_end=RUN_DAY, winner="challenger"),
            "promote",
            (0.05, 0.2),
            "Won, awaits approval",
            "Approve it with `dujour experiment approve --scenario home`.",
        ),
        (create_ended_phase(f"It won. {TECHNICAL_REASON}", "challenger"), "promote", (0.05, 0.2), "Won", "It won."),
        (create_ended_phase(f"It tied. {TECHNICAL_REASON}"), "hold", (-0.1, 0.2), "No clear difference", "It tied."),
        (create_ended_phase("An operator ended it."), "continue", (0.05, 0.2), "Stopped", "An operator ended it."),
    ],
)
def test_summarize_experiment_gives_verdict_without_test_statistic(
    phase, decision, interval, expected_label, expected_note
):
    [challenger] = summarize_experiment(create_experiment(phase, decision, interval)).challengers
    assert (challenger.verdict.label, challenger.note) == (expected_label, expected_note)


def test_summarize_experiment_extends_planned_last_day_by_lost_days():
    summary = summarize_experiment(create_experiment(Running(pre_period_end=RUN_DAY), "continue", (-0.1, None)))
    assert (summary.first_day, summary.last_day) == (get_day(1), get_day(15))
