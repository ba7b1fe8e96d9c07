"""Tests the experiments between a scenario's variants, on a deployment state in memory."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta
from random import Random

import pytest
from pydantic import ValidationError
from scipy.stats import chi2_contingency

from dujour.core.errors import DujourError, UsageError
from dujour.core.experiment_results import ArmStatistics, InterimAnalysis, OnlineEvaluation
from dujour.core.settings import Settings
from dujour.deployment import transitions
from dujour.deployment.assignment import VariantAssignment, assign_variant
from dujour.deployment.state import DeploymentState, ScenarioDeployment
from dujour.deployment.transition_context import TransitionContext
from dujour.deployment.variant import list_variants
from dujour.deployment.variant_transitions import promote_variant, roll_back_variant, start_variant_experiment
from dujour.operations.manual_actions import select_approval_request
from dujour.storage.atomic_files import serialize_record
from tests.support.deployment_simulator import NOW, DeploymentSimulator

CHEAP = {"filter": "price <= 2"}
VARIED = {"diversity": 0.5}
HOME = {"filter": "has_delivery", "variants": {"cheap": CHEAP, "varied": VARIED}}


class VariantSimulator(DeploymentSimulator):
    """Adds the scenarios `home` and `search`, with equal variants. A test between recipes runs from the start."""

    def __init__(self, **experiment_config):
        super().__init__(expect_feedback=True, **experiment_config)
        self.write_scenarios(home=HOME, search=HOME)
        self.run_day()

    def write_scenarios(self, **tables):
        self.settings = self.settings.replace(scenarios=Settings(scenarios=tables).scenarios)

    @property
    def context(self):
        return TransitionContext(NOW, self.state.day, self.settings, self.run_context.configured_keys)

    def start_variants(self, scenario, *names):
        self.state = start_variant_experiment(self.state, scenario, names, self.context)

    def promote_variant(self, scenario, name):
        self.state = promote_variant(self.state, scenario, name, self.settings, NOW)

    def roll_back_variant(self, scenario):
        self.state = roll_back_variant(self.state, scenario, self.settings, NOW)

    def build_evaluation(self, scenario, decisions):
        """Return the next day's results of `scenario` from the space-separated `decisions`, with increasing rates."""
        experiment = self.state.get_experiment(scenario)
        analyses = [
            InterimAnalysis(
                arm=role,
                day=(self.state.day + timedelta(days=1) - experiment.pre_period_end).days,
                decision=decision,
                reason="",
                champion=ArmStatistics(),
                challenger=ArmStatistics(rate=rate),
                promote_above=2,
                reject_below=-2,
            )
            for rate, (role, decision) in enumerate(zip(experiment.active_challengers, decisions.split(), strict=False))
        ]
        return OnlineEvaluation(experiment=experiment.id, interim_analyses=analyses)

    def run_variant_day(self, **decisions_by_scenario):
        evaluations = {name: self.build_evaluation(name, text) for name, text in decisions_by_scenario.items()}
        self.run_day(evaluation_fields={"scenarios": evaluations})

    def assign_variants(self, scenario, user_count=4000):
        variants = list_variants(self.settings, scenario)
        return [assign_variant(str(user), self.state, scenario, variants) for user in range(user_count)]

    def list_served_variants(self, scenario):
        return {assignment.variant for assignment in self.assign_variants(scenario, 200)}


def test_variant_follows_the_ramp_and_is_promoted_without_ending_other_experiments():
    simulator = VariantSimulator()
    simulator.start_variants("home", "cheap")
    simulator.start_variants("search", "varied")
    model_experiment, home_experiment, search_experiment = simulator.state.experiments

    enrolled_fractions = []
    for _ in range(3):
        assignments = simulator.assign_variants("home")
        enrolled_fractions.append(sum(bool(assignment.experiment) for assignment in assignments) / len(assignments))
        assert set(assignments) <= {
            VariantAssignment("base"),
            VariantAssignment("base", home_experiment.id, "champion"),
            VariantAssignment("cheap", home_experiment.id, "challenger"),
        }
        simulator.run_variant_day(home="continue", search="continue")
    simulator.run_variant_day(home="promote", search="continue")

    assert enrolled_fractions == pytest.approx([0.2, 0.5, 1], abs=0.03)
    assert set(simulator.assign_variants("home")) == {VariantAssignment("cheap")}
    assert [experiment.id for experiment in simulator.state.experiments] == [model_experiment.id, search_experiment.id]
    [change] = [change for change in simulator.state.changes if change.notice]
    assert (change.notice, change.scenario) == ("promotion", "home")
    assert change.text.startswith("Scenario home: cheap won its A/B test against base.")


def test_assignments_of_simultaneous_experiments_are_independent():
    simulator = VariantSimulator(ramp=[])
    for scenario in ("home", "search"):
        simulator.start_variants(scenario, "cheap")

    assignments = (simulator.assign_users(), simulator.assign_variants("home"), simulator.assign_variants("search"))
    cell_counts = Counter(tuple(assignment.arm for assignment in row) for row in zip(*assignments, strict=True))

    roles = ("champion", "challenger")
    table = [[[cell_counts[model, home, search] for search in roles] for home in roles] for model in roles]
    assert chi2_contingency(table).pvalue > 0.001
    assert min(cell_counts.values()) > 400


@pytest.mark.parametrize("decision", ["reject", "hold", "invalid"])
def test_variant_that_does_not_win_is_stopped_and_can_be_tested_again(decision):
    simulator = VariantSimulator(ramp=[])
    simulator.start_variants("home", "cheap")

    simulator.run_variant_day(home=decision)

    assert simulator.list_served_variants("home") == {"base"}
    assert (simulator.state.get_experiment("home"), simulator.state.denylist) == (None, {})
    simulator.start_variants("home", "cheap")
    assert simulator.state.get_experiment("home").id != simulator.state.scenarios["home"].ended_experiment.id


def test_losing_variant_stops_while_the_other_continues_and_wins():
    simulator = VariantSimulator(ramp=[])
    simulator.start_variants("home", "cheap", "varied", "cheap")
    assert simulator.list_served_variants("home") == {"base", "cheap", "varied"}

    simulator.run_variant_day(home="reject continue")
    assert simulator.list_served_variants("home") == {"base", "varied"}
    simulator.run_variant_day(home="promote")
    assert simulator.list_served_variants("home") == {"varied"}


def test_thompson_allocation_moves_users_between_variants():
    simulator = VariantSimulator(ramp=[], thompson=True)
    simulator.start_variants("home", "cheap")
    evaluation = simulator.build_evaluation("home", "").replace(traffic_fractions={"challenger": 0.9})

    simulator.run_day(evaluation_fields={"scenarios": {"home": evaluation}})

    counts = Counter(assignment.variant for assignment in simulator.assign_variants("home"))
    assert counts["cheap"] / counts.total() == pytest.approx(0.9, abs=0.03)


def test_winners_await_approval_and_are_requested_in_turn():
    simulator = VariantSimulator(ramp=[], approval=True)
    for scenario in ("home", "search"):
        simulator.start_variants(scenario, "cheap")
    simulator.run_variant_day(home="promote", search="promote")
    first_request = select_approval_request(simulator.state)
    simulator.run_day()

    assert {first_request.scenario, select_approval_request(simulator.state).scenario} == {"home", "search"}
    assert simulator.list_served_variants("home") == {"base", "cheap"}
    simulator.state = transitions.approve_winner(simulator.state, simulator.context, scenario="home")
    assert simulator.list_served_variants("home") == {"cheap"}

    simulator.write_scenarios(home=HOME, search=HOME | {"variants": {"cheap": VARIED}})
    with pytest.raises(UsageError, match="edited or removed since they were tested"):
        transitions.approve_winner(simulator.state, simulator.context, scenario="search")


@pytest.mark.parametrize(
    ("tables", "expected_cause"),
    [
        ({"home": HOME | {"filter": "true"}}, "the table of base was edited or removed"),
        ({"home": HOME | {"variants": {"cheap": {"filter": "price <= 1"}}}}, "its table was edited or removed"),
        ({"home": HOME | {"variants": {}}}, "its table was edited or removed"),
        ({}, "the table of base was edited or removed"),
    ],
)
def test_edit_suspends_enrollment_at_once_and_the_next_run_ends_the_experiment(tables, expected_cause):
    simulator = VariantSimulator(ramp=[])
    simulator.start_variants("home", "cheap")

    simulator.write_scenarios(**tables)
    assert set(simulator.assign_variants("home", 200)) == {VariantAssignment("base")}
    simulator.run_variant_day(home="promote")

    deployment = simulator.state.scenarios["home"]
    assert (deployment.variant, deployment.experiment) == ("base", None)
    assert expected_cause in deployment.ended_experiment.outcome


def test_edit_that_changes_no_tested_rule_keeps_the_experiment():
    simulator = VariantSimulator(ramp=[])
    simulator.start_variants("home", "cheap")

    simulator.write_scenarios(home=HOME | {"diversity": 0, "variants": {"cheap": CHEAP, "new": VARIED}})
    simulator.run_variant_day(home="continue")

    assert simulator.list_served_variants("home") == {"base", "cheap"}


def test_promoted_variant_keeps_serving_after_an_edit_and_is_replaced_by_base_after_removal():
    simulator = VariantSimulator()
    simulator.promote_variant("home", "cheap")
    simulator.write_scenarios(home=HOME | {"variants": {"cheap": VARIED}})
    simulator.run_day()
    assert simulator.list_served_variants("home") == {"cheap"}

    simulator.write_scenarios(home=HOME | {"variants": {}})
    assert simulator.list_served_variants("home") == {"base"}
    simulator.run_day()
    simulator.write_scenarios(home=HOME)

    assert simulator.list_served_variants("home") == {"base"}
    assert [change.notice for change in simulator.state.changes if change.scenario] == ["promotion", "rollback"]


def test_rollback_restores_earlier_variants_and_ends_only_that_scenarios_experiment():
    simulator = VariantSimulator(ramp=[])
    for name in ("cheap", "varied"):
        simulator.promote_variant("home", name)
    simulator.start_variants("home", "base")
    simulator.start_variants("search", "cheap")
    assert simulator.list_served_variants("home") == {"varied", "base"}

    simulator.roll_back_variant("home")
    assert simulator.list_served_variants("home") == {"cheap"}
    assert [experiment.scenario for experiment in simulator.state.experiments] == [None, "search"]
    simulator.roll_back_variant("home")
    assert simulator.list_served_variants("home") == {"base"}
    with pytest.raises(DujourError, match="no earlier variant"):
        simulator.roll_back_variant("home")


def test_promotion_and_rollback_of_a_recipe_keep_the_scenarios():
    simulator = VariantSimulator()
    simulator.start_variants("home", "cheap")

    promoted_state = transitions.promote_arm(simulator.state, simulator.get_latest_arm("youtube"), NOW)

    assert promoted_state.scenarios == simulator.state.scenarios
    assert transitions.roll_back(promoted_state, NOW).scenarios == simulator.state.scenarios


@pytest.mark.parametrize(
    ("scenario", "name", "message"),
    [
        ("unknown", "cheap", "no scenario named 'unknown'"),
        ("home", "unknown", "no variant named 'unknown'"),
        ("home", "base", "cannot challenge itself"),
        ("search", "varied", "The experiment with cheap is running"),
    ],
)
def test_invalid_start_is_rejected(scenario, name, message):
    simulator = VariantSimulator()
    simulator.start_variants("search", "cheap")
    with pytest.raises(UsageError, match=message):
        simulator.start_variants(scenario, name)


def test_state_rejects_an_experiment_outside_its_scenario():
    simulator = VariantSimulator()
    simulator.start_variants("home", "cheap")
    model_experiment, home_experiment = simulator.state.experiments

    with pytest.raises(ValidationError, match="has the scenario home, not None"):
        simulator.state.replace(experiment=home_experiment)
    with pytest.raises(ValidationError, match="has the scenario home, not search"):
        simulator.state.replace(scenarios={"search": ScenarioDeployment(experiment=home_experiment)})
    with pytest.raises(ValidationError, match="requires challengers of type Variant"):
        model_experiment.replace(scenario="home")


def apply_random_action(simulator, rng):
    """Run a day, edit the settings, or apply an operator's transition, which may be rejected."""
    state = simulator.state
    scenario = rng.choice(["home", "search"])
    names = rng.sample(["base", "cheap", "varied"], rng.choice([1, 2]))
    action = rng.choice(["run", "run", "start", "start", "promote", "rollback", "stop", "approve", "edit"])
    if action == "run":
        decisions = " ".join(rng.choices(["continue", "promote", "promote", "hold", "reject", "invalid"], k=2))
        scenarios = [experiment.scenario for experiment in state.experiments if experiment.scenario]
        simulator.run_variant_day(**dict.fromkeys(scenarios, decisions))
    elif action == "start":
        simulator.start_variants(scenario, *names)
    elif action == "promote":
        simulator.promote_variant(scenario, names[0])
    elif action == "rollback":
        simulator.roll_back_variant(scenario)
    elif action == "stop":
        simulator.state = transitions.stop_experiment(state, NOW, scenario=scenario)
    elif action == "approve":
        simulator.state = transitions.approve_winner(state, simulator.context, scenario=scenario)
    else:
        tables = [HOME, HOME | {"filter": "true"}, HOME | {"variants": {"cheap": VARIED}}]
        simulator.write_scenarios(**{name: rng.choice(tables) for name in ("home", "search") if rng.random() < 0.9})


def test_random_actions_serve_only_configured_variants_and_keep_every_ended_experiment():
    phase_names = set()
    for seed in range(20):
        rng = Random(seed)
        simulator = VariantSimulator(ramp=[], approval=rng.random() < 0.5)
        for _ in range(25):
            old_state = simulator.state
            with suppress(DujourError):
                apply_random_action(simulator, rng)
            state = simulator.state

            assert DeploymentState.model_validate_json(serialize_record(state)) == state
            experiments = [*state.experiments, *state.last_ended_experiments]
            assert {old.id for old in old_state.experiments} <= {experiment.id for experiment in experiments}
            for scenario in simulator.settings.scenarios:
                served_names = {assignment.variant for assignment in simulator.assign_variants(scenario, 10)}
                assert served_names <= list_variants(simulator.settings, scenario).keys()
            phase_names.update(experiment.phase.name for experiment in experiments if experiment.scenario)

    assert phase_names == {"running", "awaiting_approval", "ended"}
