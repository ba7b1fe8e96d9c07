"""Tests that the deployment state rejects impossible values, and that no sequence of transitions produces one."""

from collections import Counter
from contextlib import suppress
from random import Random

import pytest
from pydantic import ValidationError

from dujour.core.errors import DujourError
from dujour.deployment import transitions
from dujour.deployment.experiment import AwaitingApproval, Ended, Pending
from dujour.deployment.rollout import Holdback, Steady
from dujour.deployment.state import ChampionSelection, DeploymentState
from dujour.registry.recipes import Recipe
from dujour.storage.atomic_files import serialize_record
from tests.support.deployment_simulator import NOW, DeploymentSimulator
from tests.support.helpers import get_day

SEQUENCE_COUNT = 60
SEQUENCE_LENGTH = 30
RECIPE_NAMES = ["popular", "bert", "youtube"]
DECISIONS = ["continue", "continue", "promote", "promote", "hold", "reject", "invalid"]


def create_random_simulator(rng):
    return DeploymentSimulator(
        expect_feedback=rng.random() < 0.3,
        metric=rng.choice(["clicks", "clicks", "follows"]),
        screen_days=rng.choice([0, 0, 2]),
        challengers=rng.choice([1, 2]),
        thompson=rng.random() < 0.15,
        approval=rng.random() < 0.5,
    )


def run_random_day(simulator, rng):
    state = simulator.state
    has_collapsed = state.rollout.holdback_fraction > 0 and rng.random() < 0.25
    is_thompson = state.experiment is not None and state.experiment.kind == "thompson"
    is_frozen = state.frozen_through == state.day
    simulator.run_day(
        "" if is_thompson else " ".join(rng.choices(DECISIONS, k=2)),
        has_feedback=rng.random() < 0.3,
        blocked=[name for name in RECIPE_NAMES if rng.random() < 0.15],
        is_rerun=not is_frozen and not has_collapsed and rng.random() < 0.15,
        evaluation_fields={"collapse": "Statistics." if has_collapsed else None},
        youtube=rng.choice([0.25, 0.5]),
    )


def apply_random_action(simulator, rng):
    """Run a day, edit a recipe, or apply an operator's or a server's transition, which may be rejected."""
    state = simulator.state
    context = simulator.run_context
    recipe_name = rng.choice(RECIPE_NAMES)
    arm = simulator.get_latest_arm(recipe_name)
    role, failed_arm = rng.choice(list(state.arms.items()))
    interleave = context.settings.experiment.screen_days > 0
    transition_functions = [
        lambda: transitions.promote_arm(state, arm, NOW),
        lambda: transitions.roll_back(state, NOW),
        lambda: transitions.remove_failed_release(state, role, failed_arm.release, NOW, "failed."),
        lambda: transitions.start_manual_experiment(state, [arm], context, interleave=interleave),
        lambda: transitions.stop_experiment(state, NOW),
        lambda: transitions.approve_winner(state, context),
    ]
    [action] = rng.choices(["run", "edit", "transition"], weights=[5, 1, 4])
    if action == "transition":
        with suppress(DujourError):
            simulator.state = rng.choice(transition_functions)()
        return
    if action == "edit":
        simulator.recipes[recipe_name] = Recipe(name=recipe_name, model=recipe_name, settings={"width": state.revision})
    run_random_day(simulator, rng)


def assert_transition_is_valid(old_state, state):
    """Assert what the validators do not check: properties of the history, and of the stored form."""
    selections = list(ChampionSelection)
    assert selections.index(state.champion_selection) >= selections.index(old_state.champion_selection)
    assert state.intervention_count >= old_state.intervention_count
    assert state.champion.recipe.key not in state.denylist
    assert len(state.rollback_history) <= transitions.ROLLBACK_DEPTH
    assert state.rollout.previous != state.champion
    if old_state.running_experiment and old_state.running_experiment.id != (state.experiment and state.experiment.id):
        assert state.ended_experiment != old_state.ended_experiment
    assert DeploymentState.model_validate_json(serialize_record(state)) == state


def test_random_transition_sequences_keep_invariants():
    visit_counts = Counter()
    for seed in range(SEQUENCE_COUNT):
        rng = Random(seed)
        simulator = create_random_simulator(rng)
        simulator.run_day()
        for _ in range(SEQUENCE_LENGTH):
            old_state = simulator.state
            apply_random_action(simulator, rng)
            state = simulator.state
            assert_transition_is_valid(old_state, state)
            phase_names = [
                experiment.phase.name for experiment in (state.experiment, state.ended_experiment) if experiment
            ]
            visit_counts.update([state.rollout.name, state.champion_selection.value, *phase_names])

    assert visit_counts.keys() == {
        *("steady", "holdback", "canary_pending", "canary"),
        *("offline", "awaiting_feedback", "online"),
        *("pending", "running", "awaiting_approval", "ended"),
    }


@pytest.fixture(scope="module")
def state():
    """Return a state with a holdback, and a running experiment that has had one interim analysis."""
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day(has_feedback=True)
    simulator.run_day("continue")
    return simulator.state


ENDED = Ended(pre_period_end=get_day(0), outcome="Stopped.")
INVALID_STATE_FIELDS = {
    "Extra inputs": lambda state: {"holdback": 0.1},
    "greater than or equal to 0": lambda state: {"revision": -1},
    "require a champion": lambda state: {"champion": None},
    "must have the recipe of the champion": lambda state: {"rollout": Steady(previous=state.arms["challenger"])},
    "requires champion_selection 'online'": lambda state: {"champion_selection": "awaiting_feedback"},
    "only a pending experiment": lambda state: {"champion_selection": "offline", "rollout": Steady()},
    "experiment has the phase 'ended'": lambda state: {"experiment": state.experiment.replace(phase=ENDED)},
    "ended_experiment has the phase 'running'": lambda state: {"ended_experiment": state.experiment},
    "no incumbent": lambda state: {"champion": None, "rollout": Steady(), "rollback_history": []},
}


@pytest.mark.parametrize("expected_message", INVALID_STATE_FIELDS)
def test_replace_rejects_invalid_state(state, expected_message):
    fields = INVALID_STATE_FIELDS[expected_message](state)
    with pytest.raises(ValidationError, match=expected_message):
        state.replace(**fields)


AWAITING_APPROVAL = AwaitingApproval(pre_period_end=get_day(0), winner="challenger")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"stop_reasons": {"challenger9": "Lost."}}, "are not in challengers"),
        ({"traffic_fractions": {}}, "are not in traffic_fractions"),
        ({"enrolled_fraction": 1.5}, "less than or equal to 1"),
        ({"stop_reasons": {"challenger": "Lost."}}, "requires an active challenger"),
        ({"phase": Pending()}, "allows no interim analysis"),
        ({"phase": AWAITING_APPROVAL.replace(winner="challenger2")}, "is not an active challenger"),
        ({"phase": AWAITING_APPROVAL, "interim_analyses": []}, "has no interim analysis"),
        ({"phase": AWAITING_APPROVAL, "kind": "thompson"}, "only the kind 'ab' has a winner"),
    ],
)
def test_replace_rejects_invalid_experiment(state, fields, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        state.experiment.replace(**fields)


def test_experiment_rejects_traffic_fractions_above_one_in_total(state):
    challengers = dict.fromkeys(["challenger", "challenger2"], state.arms["challenger"])
    with pytest.raises(ValidationError, match="must sum to at most 1"):
        state.experiment.replace(challengers=challengers, traffic_fractions=dict.fromkeys(challengers, 0.6))


@pytest.mark.parametrize("fields", [{"previous": None}, {"holdback_fraction": 0}, {"holdback_fraction": 0.9}])
def test_holdback_requires_control_release_and_minority_fraction(state, fields):
    assert isinstance(state.rollout, Holdback)
    with pytest.raises(ValidationError):
        state.rollout.replace(**fields)
