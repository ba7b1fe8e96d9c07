"""Adds to the trained sample everything that the dashboard shows, with no further training.

The statistics of its experiments are invented, and pass through the real A/B gate and state transitions.
"""

import numpy as np

from dujour.core.experiment_results import ArmStatistics, Breakdown, OnlineEvaluation, Segment
from dujour.data.event_log import EventLog
from dujour.deployment.experiment_decisions import apply_interim_analyses
from dujour.deployment.holdout import Holdout, HoldoutLift
from dujour.deployment.promotion_policy import create_arm
from dujour.deployment.proposal import Proposal
from dujour.deployment.rollout import Holdback
from dujour.deployment.state import ChampionSelection
from dujour.deployment.state_store import update_state
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.transition_context import TransitionContext
from dujour.experiments.guardrails import apply_guardrails
from dujour.experiments.sequential_test import run_interim_analysis
from dujour.monitoring.metrics import DailyMetrics, ScenarioMetrics, write_daily_metrics
from dujour.operations import manual_actions
from dujour.pipeline.graph import build_steps
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.registry.releases import ReleaseRegistry, find_newest_releases
from tests.support.helpers import RUN_DAY, SampleWorkspace, get_day, republish_release

UNSAFE_TEXT = "<script>alert(1)</script>=1+1"
LONG_TEXT = "Unbroken" * 25
CLICK_RATE = 0.066
UNFINISHED_DAY = get_day(2)
BAD_TIME_COUNT = 110  # rows of bad-times.csv
MISSING_ID_COUNT = 3  # rows of bad-times.csv and of other.csv, each

_SCENARIOS_TOML = """
[scenarios.home]
boosts = [{ where = "region = 'north'", factor = 1.5 }]
pins = [{ place_id = "p5-5", position = 1 }]
fatigue = 0.3

[scenarios.home.variants.southern]
filter = "region = 'south'"
pins = []

[scenarios.search]
diversity = 0.3
max_per_category = 4
exploration = 0.1
"""


def _write_sources(sample):
    """Name two branches alike, add invalid rows, and add the first event of UNFINISHED_DAY."""
    places = SampleWorkspace.generate_places().assign(
        lat=lambda table: 37 + table.index % 13 / 100, lon=lambda table: 127 + table.index % 17 / 100
    )
    names = {"p1-1": "Noodle House", "p1-2": "Noodle House", "p1-3": UNSAFE_TEXT, "p1-4": LONG_TEXT}
    places["name"] = places["place_id"].map(names).fillna(places["name"])
    places.to_csv(sample.root / "places.csv", index=False)
    header = "user_id,place_id,timestamp\n"
    bad_time_rows = "".join(f"u1-1,{UNSAFE_TEXT}{number},never\n" for number in range(BAD_TIME_COUNT))
    missing_id_rows = "".join(f"{LONG_TEXT}{number},,{get_day(1)}\n" for number in range(MISSING_ID_COUNT))
    logs = sample.root / "logs"
    (logs / "bad-times.csv").write_text(header + bad_time_rows + missing_id_rows)
    (logs / "other.csv").write_text(header + missing_id_rows)
    (logs / "unfinished.csv").write_text(f"{header}u2-2,p2-1,{UNFINISHED_DAY}T01:00\n")


def _set_clock(workspace, day):
    workspace.clock.override_path.write_text(f"{day}T06:00")


def _create_statistics(day_count, rate, relative_variance):
    """Return an arm of 1,000 users a day. `relative_variance` is one user's variance over the squared `rate`."""
    user_count = 1000 * day_count
    variance = relative_variance * rate**2 / user_count
    return ArmStatistics(users=user_count, responders=user_count // 3, rate=rate, variance=variance)


def _create_breakdown(dimension, values, lift):
    segments = [
        Segment(
            value=value,
            champion_users=900,
            challenger_users=910,
            champion_rate=CLICK_RATE,
            challenger_rate=CLICK_RATE * (1 + lift),
            lift=lift,
            interval=(lift - 0.09, lift + 0.1),
        )
        for value in values
    ]
    return Breakdown(dimension=dimension, segments=segments)


def _analyze_days(workspace, scenario, day_count, click_lift, revenue_lift=0):
    """Apply the analyses of the first `day_count` days of the experiment of `scenario`, or until it ends."""

    def apply_analyses(state):
        experiment = state.get_experiment(scenario)
        config = experiment.config
        for day_number in range(1, day_count + 1):
            clicks = [_create_statistics(day_number, CLICK_RATE * ratio, 3) for ratio in (1, 1 + click_lift)]
            revenue = [_create_statistics(day_number, 12.5 * ratio, 15) for ratio in (1, 1 + revenue_lift)]
            analysis = run_interim_analysis(*clicks, day_number, config)
            analysis = apply_guardrails(analysis, dict.fromkeys(config.guardrails, revenue), config)
            breakdowns = [
                _create_breakdown("new_or_returning", ["new", "returning"], click_lift),
                _create_breakdown("region", ["north", UNSAFE_TEXT, LONG_TEXT], click_lift),
            ]
            evaluation = OnlineEvaluation(
                experiment=experiment.id, interim_analyses=[analysis.replace(breakdowns=breakdowns)]
            )
            day = get_day((experiment.pre_period_end - RUN_DAY).days + day_number)
            context = TransitionContext(workspace.clock.get_day_end(day), day, workspace.settings, set())
            state = apply_interim_analyses(state, evaluation, day, context, scenario)
        return state

    apply_transition(workspace, apply_analyses)


def _run_experiments(workspace):
    """Veto youtube, and then test bert and the variant `southern` side by side."""
    config = workspace.settings.experiment
    guarded_config = config.replace(guardrails=["revenue"])
    _set_clock(workspace, get_day(-13))
    manual_actions.promote_recipe(workspace, "popular")
    manual_actions.start_experiment(workspace, ["youtube"], guarded_config)
    _analyze_days(workspace, None, 7, click_lift=0.1, revenue_lift=-0.25)
    _set_clock(workspace, get_day(-4))
    manual_actions.start_experiment(workspace, ["bert"], guarded_config)
    manual_actions.start_variant_experiment(workspace, "home", ["southern"], config)
    _analyze_days(workspace, None, 5, click_lift=0.2, revenue_lift=0.02)
    _analyze_days(workspace, "home", 5, click_lift=-0.02)


def _add_holdback_holdout_and_proposal(workspace):
    releases = find_newest_releases(ReleaseRegistry(workspace).list_manifests())
    previous_arm = create_arm(releases["popular"])
    refreshed_arm = create_arm(republish_release(workspace, "popular"))
    total_lift = HoldoutLift(
        metric="click rate",
        first_day=get_day(-13),
        last_day=RUN_DAY,
        holdout=ArmStatistics(users=700),
        others=ArmStatistics(users=13_300),
        lift=0.31,
        interval=(0.18, 0.46),
    )
    proposal = Proposal(
        recipe=releases["bert"].recipe.replace(name="bert-tuned1"),
        day=RUN_DAY,
        tuned_name="bert",
        overrides={"width": 128},
        metric_name="NDCG@10",
        baseline_score=0.081,
        score=0.088,
        trial_count=12,
    )
    fields = {
        "champion": refreshed_arm,
        "champion_selection": ChampionSelection.ONLINE,
        "rollout": Holdback(previous=previous_arm, holdback_fraction=0.1),
        "holdout": Holdout(arm=refreshed_arm, fraction=0.05, start_day=get_day(-13), lift=total_lift),
        "proposals": [proposal],
        "queued_names": ["ranker"],
    }
    update_state(workspace, lambda state: state.replace(**fields))


def create_daily_metrics(day, click_rate=CLICK_RATE):
    """Return metrics with seeded noise. The scenario `home` has exactly `click_rate`."""
    rng = np.random.default_rng(day.toordinal())

    def create_scenario_metrics(list_count, scenario_click_rate):
        return ScenarioMetrics(
            list_count=list_count,
            empty_count=int(rng.binomial(list_count, 0.003)),
            short_count=int(rng.binomial(list_count, 0.02)),
            fallback_count=int(rng.binomial(list_count, 0.08)),
            impression_count=10 * list_count,
            click_count=round(10 * list_count * scenario_click_rate),
            listed_place_count=int(rng.integers(120, 140)),
            open_place_count=180,
            recipe="popular",
            release_age_days=1,
            score_drift=rng.uniform(0.02, 0.08),
        )

    scenarios = {
        "home": create_scenario_metrics(int(rng.integers(2000, 2400)), click_rate),
        "search": create_scenario_metrics(int(rng.integers(600, 800)), rng.uniform(0.038, 0.044)),
    }
    feature_drift = {name: rng.uniform(0.01, 0.06) for name in ("places:rating", "users:like_count")}
    return DailyMetrics(scenarios=scenarios, feature_drift=feature_drift)


def build_dashboard_sample(trained_sample, parent_directory):
    """Return a healthy copy of `trained_sample`, whose clock is at 06:00 on UNFINISHED_DAY."""
    sample = trained_sample.copy(parent_directory)
    _write_sources(sample)
    ingest_sources(sample.workspace)
    run = plan_run(sample.workspace, EventLog.open(sample.workspace), RUN_DAY)
    for step in build_steps(sample.workspace)[:2]:  # `validate` and `features` publish the new names.
        step(sample.workspace, run)
    sample.update_settings("experiment", metrics={"revenue": {"event": "conversion"}})
    with (sample.root / "dujour.toml").open("a") as settings_file:
        settings_file.write(_SCENARIOS_TOML)
    workspace = sample.workspace
    _run_experiments(workspace)
    _add_holdback_holdout_and_proposal(workspace)
    write_daily_metrics(workspace, {day: create_daily_metrics(day) for day in map(get_day, range(-27, 1))})
    _set_clock(workspace, UNFINISHED_DAY)
    return sample
