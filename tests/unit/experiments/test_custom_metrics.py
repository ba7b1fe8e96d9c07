"""Tests custom metrics, guardrails and breakdowns, from the settings and the event log to the commands."""

import numpy as np
import pandas as pd
import pytest

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.experiment_results import EXPLORATORY_NOTE
from dujour.core.settings import AttributeSettings, ExperimentSettings, LogSettings, parse_settings
from dujour.core.workspace import Workspace
from dujour.deployment.state import ScenarioDeployment
from dujour.deployment.state_store import update_state
from dujour.deployment.variant import Variant
from dujour.experiments.breakdowns import MAX_SEGMENTS, build_segmentation
from dujour.experiments.external_logs import read_experiments
from dujour.experiments.power_analysis import TrafficModel
from tests.support.helpers import get_day, run_cli, run_cli_json
from tests.support.traffic_log import TrafficLog, build_experiment_state

ATTRIBUTES = {
    "events": {"order_value": "number", "device": "category"},
    "users": {"income": "number", "tags": "categories", "joined": "timestamp"},
}
REVENUE = {"event": "conversion", "value": "order_value"}
METRICS = {
    "revenue": REVENUE,
    "list_revenue": REVENUE | {"per": "impression"},
    "orders": {"event": ["conversion", "visit"]},
}
SETTINGS_TEXT = """
[attributes.events]
order_value = "number"
[experiment]
guardrails = ["revenue"]
[experiment.metrics.revenue]
event = "conversion"
value = "order_value"
"""


@pytest.mark.parametrize(
    ("experiment", "expected_message"),
    [
        ({"metric": "profit"}, "`metric` names 'profit'; define it"),
        ({"guardrails": ["profit"]}, "`guardrails` names 'profit'; define it"),
        ({"guardrails": ["clicks"]}, "'clicks' is repeated"),
        ({"guardrails": ["follows"]}, "measure different lists"),
        ({"guardrails": ["time"], "thompson": True}, "Thompson sampling makes no decision"),
        ({"metrics": {"clicks": REVENUE}}, "'clicks' is a built-in metric"),
        ({"metrics": {"x'; --": REVENUE}}, "should match pattern"),
        ({"metrics": {"revenue": {"event": "purchase"}}}, "metrics.revenue.event.0: Input should be 'visit'"),
        ({"metrics": {"revenue": REVENUE | {"per": "session"}}}, "metrics.revenue.per: Input should be 'user'"),
        ({"metrics": {"revenue": REVENUE | {"value": "device"}}}, "revenue.value is 'device'; declare it as a"),
        ({"metric": "cost", "metrics": {"cost": REVENUE | {"lower_is_better": True}}}, "only a guardrail"),
        ({"breakdowns": ["device"]}, "lists 'device'.*context.device"),
    ],
)
def test_invalid_metric_settings_are_rejected(experiment, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parse_settings({"attributes": ATTRIBUTES, "experiment": experiment}, "dujour.toml")


def test_doctor_names_an_undeclared_value(tmp_path):
    (tmp_path / "dujour.toml").write_text(SETTINGS_TEXT.replace('value = "order_value"', 'value = "total"'))
    assert "experiment.metrics.revenue.value is 'total'" in run_cli(tmp_path, "doctor", exit_code=2).stderr


@pytest.mark.parametrize(
    ("metric", "expected_responses"), [("revenue", [1 + 2, 4 + 8]), ("list_revenue", [1, 4]), ("orders", [2, 3])]
)
def test_metric_per_user_counts_all_later_events_and_per_impression_only_attributed_ones(
    tmp_path, metric, expected_responses
):
    traffic_log = TrafficLog(tmp_path, ATTRIBUTES)
    traffic_log.add_impressions("u", "1", "2026-03-02 12:00")
    traffic_log.add_impressions("u", "2", "2026-03-03 12:00")
    for user, place, request_id, timestamp, order_value in (
        ("u", "a", None, "03-02 09:00", 100),  # before the first list
        ("u", "a", "1", "03-02 12:01", 1),
        ("u", "z", None, "03-02 13:00", 2),  # at a place that was not listed
        ("u", "b", None, "03-04 12:00", 4),
        ("u", "a", None, "03-19 12:00", 8),  # after the attribution window
        ("u", "b", "2", "03-04 13:00", None),
        ("v", "a", "1", "03-02 12:01", 100),
    ):
        traffic_log.add_event(user, place, request_id, "conversion", f"2026-{timestamp}", order_value=order_value)

    rows = traffic_log.get_attributed_rows(metric=metric, metrics=METRICS)

    assert [responses for *_, responses in rows] == expected_responses


@pytest.fixture(scope="module")
def shop_log(tmp_path_factory):
    """Return the log of a test whose challenger gets more clicks on iOS and halves the revenue.

    The even users were active on the day before it. An independent test of variants doubles the order value.
    """
    root = tmp_path_factory.mktemp("shop")
    traffic_log = TrafficLog(root, ATTRIBUTES, users="users.csv", places="places.csv")
    users = np.arange(600)
    pd.DataFrame(
        {
            "user_id": users,
            "region": np.where(users < 100, "o'north", ""),
            "income": users,
            "tags": np.where(users < 200, "a|b", "a"),
            "joined": pd.Timestamp("2025-01-01") + pd.to_timedelta(users % 100, "D"),
        }
    ).to_csv(root / "users.csv", index=False)
    (root / "places.csv").write_text("place_id,region\na,south\nb,south\n")
    rng = np.random.default_rng(0)
    for user in users.tolist():
        is_challenger, is_variant, is_ios = rng.random(3) < 0.5
        budget = rng.lognormal(3, 0.5)
        if user % 2 == 0:
            traffic_log.add_impressions(str(user), f"0-{user}", f"{get_day(0)} 12:00", experiment=None)
            traffic_log.add_event(str(user), "a", None, "conversion", f"{get_day(0)} 12:05", order_value=budget)
        for day in (1, 2):
            request_id = f"{day}-{user}"
            traffic_log.add_impressions(
                str(user),
                request_id,
                f"{get_day(day)} 12:00",
                arm="challenger" if is_challenger else "champion",
                variant_experiment="y",
                variant_arm="challenger" if is_variant else "champion",
                device=("ios" if is_ios else "web") if day == 1 else "tv",
            )
            if rng.random() < (0.9 if is_challenger and is_ios else 0.3):
                traffic_log.add_event(str(user), "b", request_id, "click", f"{get_day(day)} 12:01")
            order_value = budget * (0.5 if is_challenger else 1) * (2 if is_variant else 1)
            if is_challenger and user % 250 == 0:
                order_value = 1e9
            traffic_log.add_event(str(user), "a", None, "conversion", f"{get_day(day)} 12:05", order_value=order_value)
    return traffic_log


def analyze_shop(shop_log, kind="ab", failed_days=(), **config):
    state = build_experiment_state(kind, days=2, metrics=METRICS, **config)
    return shop_log.evaluate_day(state, 2, failed_days)


def get_segments(analysis):
    return {
        breakdown.dimension: {segment.value: segment for segment in breakdown.segments}
        for breakdown in analysis.breakdowns
    }


def test_guardrail_vetoes_a_win_on_clicks_and_show_prints_it(shop_log):
    [unguarded] = analyze_shop(shop_log).interim_analyses
    state = build_experiment_state(days=2, metrics=METRICS, guardrails=["revenue"])
    [analysis] = shop_log.evaluate_day(state, 2).interim_analyses
    assert (unguarded.decision, analysis.decision, analysis.is_vetoed) == ("promote", "reject", True)
    assert analysis.guardrails[0].lift == pytest.approx(-0.5, abs=0.1)

    experiment = state.experiment.replace(interim_analyses=[analysis])
    (shop_log.workspace.root / "dujour.toml").write_text("")
    update_state(shop_log.workspace, lambda _: state.replace(experiment=experiment))
    output = run_cli(shop_log.workspace.root, "experiment", "show").stdout
    rows = [line.split()[:2] for line in output.splitlines()]
    assert ["revenue", "failed"] in rows
    assert ["context.device", "ios"] in rows
    assert EXPLORATORY_NOTE in output


def test_breakdowns_use_history_attributes_and_the_first_context(shop_log):
    [analysis] = analyze_shop(shop_log).interim_analyses
    segments = get_segments(analysis)
    user_counts = {
        dimension: {value: segment.champion_users + segment.challenger_users for value, segment in by_value.items()}
        for dimension, by_value in segments.items()
    }
    assert list(user_counts) == ["new_or_returning", "region", "context.device", "user.income"]
    assert user_counts["new_or_returning"] == {"new": 300, "returning": 300}
    assert user_counts["region"] == {"south": 250, "o'north": 100, "(unknown)": 250}
    assert list(user_counts["user.income"].values()) == [150] * 4
    assert segments["context.device"].keys() == {"ios", "web"}
    assert segments["context.device"]["ios"].interval[0] > 1 > segments["context.device"]["web"].interval[1]


def test_breakdowns_setting_selects_attributes_of_any_type(shop_log):
    [analysis] = analyze_shop(shop_log, breakdowns=["user.tags", "user.joined", "user.removed"]).interim_analyses
    segments = get_segments(analysis)
    assert list(segments) == ["user.tags", "user.joined"]
    assert [tag.champion_users + tag.challenger_users for tag in segments["user.tags"].values()] == [600, 200]
    assert next(iter(segments["user.joined"])) == "up to 2025-01-25"


def test_segmentation_is_bounded_and_omits_rare_values():
    values = np.array([f"common {index % 30}" for index in range(900)] + ["someone@example.com"], dtype=object)
    segments = dict(build_segmentation(np.arange(901), values, 1000))
    assert len(segments) == MAX_SEGMENTS + 2
    assert sorted(np.concatenate(list(segments.values()))) == list(range(1000))
    assert list(dict(build_segmentation(np.arange(1), values[-1:], 1))) == ["(other)"]


def test_cuped_reduces_the_variance_of_revenue(shop_log):
    adjusted, unadjusted = (
        analyze_shop(shop_log, failed_days=failed_days, metric="revenue").interim_analyses[0]
        for failed_days in ([], [0])
    )
    assert adjusted.champion.variance < 0.9 * unadjusted.champion.variance
    assert "revenue per user" in adjusted.reason


def test_variant_test_and_model_test_are_analyzed_side_by_side(shop_log):
    state = build_experiment_state(days=2, metric="revenue", metrics=METRICS)
    challengers = {"challenger": Variant(name="cheap", key="cheap-1")}
    variant_test = state.experiment.replace(id="y", scenario="home", incumbent="base", challengers=challengers)
    state = state.replace(scenarios={"home": ScenarioDeployment(experiment=variant_test)})

    evaluation = shop_log.evaluate_day(state, 2)

    [variant_analysis] = evaluation.scenarios["home"].interim_analyses
    assert (evaluation.interim_analyses[0].decision, variant_analysis.decision) == ("reject", "promote")
    assert variant_analysis.lift == pytest.approx(1, abs=0.3)


def test_thompson_sampling_maximizes_a_custom_metric(shop_log):
    assert analyze_shop(shop_log, "thompson", metric="revenue").traffic_fractions["challenger"] < 0.1


def test_running_test_keeps_its_metric_after_the_attribute_is_removed(shop_log, monkeypatch):
    [expected] = analyze_shop(shop_log, metric="revenue").interim_analyses
    settings = shop_log.workspace.settings.replace(attributes=AttributeSettings())
    monkeypatch.setattr(shop_log, "workspace", Workspace(shop_log.workspace.root, settings))
    [analysis] = analyze_shop(shop_log, metric="revenue").interim_analyses
    assert analysis.lift == pytest.approx(expected.lift)


def test_interleaving_attributes_a_per_user_metric_to_the_teams(tmp_path):
    traffic_log = TrafficLog(tmp_path, ATTRIBUTES)
    for user in map(str, range(120)):
        for place, arm, order_value in (("a", "champion", 10), ("b", "challenger", 20)):
            traffic_log.add_impressions(user, user, f"{get_day(1)} 12:00", place, arm=arm, experiment="x/challenger")
            traffic_log.add_event(user, place, user, "conversion", f"{get_day(1)} 12:05", order_value=order_value)
    state = build_experiment_state("interleaving", days=1, metric="revenue", metrics=METRICS, guardrails=["clicks"])
    [analysis] = traffic_log.evaluate_day(state, 1).interim_analyses
    assert (analysis.champion.rate, analysis.challenger.rate, analysis.guardrails) == (10, 20, [])
    assert "revenue per impression" in analysis.reason


def test_day_with_clicks_and_no_orders_is_not_an_outage(tmp_path):
    traffic_log = TrafficLog(tmp_path, ATTRIBUTES)
    for day, click_rate in enumerate((0.1, 0, 0.1), 1):
        traffic_log.simulate_users(day, "a", click_rate, 100)
    state = build_experiment_state(metric="revenue", metrics=METRICS)
    assert traffic_log.evaluate_day(state, 3).interim_analyses[0].day == 2


def test_plan_uses_a_custom_metric(shop_log):
    analyze_shop(shop_log)
    traffic = TrafficModel.from_event_log(shop_log.workspace, ExperimentSettings(metric="revenue", metrics=METRICS))
    assert 15 < traffic.rate < 35


@pytest.fixture(scope="module")
def external_log():
    """Return a log in which the challenger has 50% more clicks and half the order value."""
    rng = np.random.default_rng(0)
    day, user = np.divmod(np.arange(14 * 1000), 1000)
    is_challenger = user % 2
    order_values = (rng.pareto(2, len(user)) + 1) * 20 / (1 + is_challenger)
    columns = {
        "day": day,
        "user_id": user,
        "arm": np.where(is_challenger, "challenger", "champion"),
        "impressions": 10,
        "clicks": rng.binomial(10, 0.1 + 0.05 * is_challenger),
        "Order Value": np.where(rng.random(len(user)) < 0.1, order_values.round(2), np.nan),
    }
    return pd.DataFrame(columns)


def test_analyze_takes_metrics_from_options_or_settings(tmp_path, external_log):
    path = tmp_path / "log.csv"
    external_log.to_csv(path, index=False)

    def analyze(*options):
        [result] = run_cli_json(tmp_path, "experiment", "analyze", path, *options)
        return result["metric"], result["decision"], [guardrail["status"] for guardrail in result["guardrails"]]

    assert analyze() == ("clicks", "promote", [])
    assert analyze("--guardrail", "Order Value") == ("clicks", "reject", ["failed"])
    assert analyze("--metric", "order_value", "--per", "impression") == ("order_value", "reject", [])
    (tmp_path / "dujour.toml").write_text(SETTINGS_TEXT)
    assert analyze() == ("clicks", "reject", ["failed"])
    assert analyze("--metric", "revenue") == ("revenue", "reject", [])


def read_revenue(path):
    [(_, observations)] = read_experiments(path, LogSettings(), ExperimentSettings(metric="revenue", metrics=METRICS))
    return observations.sum_by_user()


def test_external_revenue_needs_no_impressions_and_may_have_decimal_commas(tmp_path, external_log):
    external_log.drop(columns=["impressions", "clicks"]).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    assert read_revenue(tmp_path / "log.csv").responses.sum() == pytest.approx(external_log["Order Value"].sum())


def test_external_revenue_counts_on_a_day_without_impressions(tmp_path):
    rows = "1,u,champion,5,\n2,u,champion,0,7.5\n1,v,challenger,5,-2"
    (tmp_path / "log.csv").write_text(f"day,user_id,arm,impressions,revenue\n{rows}\n")
    totals = read_revenue(tmp_path / "log.csv")
    assert (totals.days.sum(1).tolist(), totals.responses.sum(1).tolist()) == ([1, 1], [7.5, -2])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("day,user_id,arm,clicks\n1,u,champion,1", "no column for the metric revenue.*named revenue or order_value"),
        ("day,user_id,arm,revenue\n1,u,champion,$5", "row 2: revenue is not a number"),
        ("day,user_id,arm,revenue\n1,u,champion,inf", "row 2: revenue is not a number"),
    ],
)
def test_invalid_external_revenue_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "log.csv").write_text(f"{text}\n")
    with pytest.raises(DataValidationError, match=expected_message):
        read_revenue(tmp_path / "log.csv")
