"""Tests which releases are deployed over a sequence of daily runs and manual actions."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.errors import DujourError
from dujour.deployment import transitions
from dujour.deployment.assignment import assign_arm
from dujour.deployment.experiment import Pending, Running
from dujour.deployment.transitions import promote_arm, remove_failed_release, roll_back
from dujour.evaluation.gate import run_similar_user_gate
from dujour.evaluation.similar_user_metrics import NeighborLift
from dujour.registry.recipes import Recipe
from tests.support.deployment_simulator import NOW, DeploymentSimulator
from tests.support.helpers import get_day


def compute_arm_fractions(assignments):
    """Return, for each arm, the fraction of all `assignments` that are enrolled in the experiment in that arm."""
    return {
        arm: count / len(assignments)
        for arm, count in Counter(assignment.arm for assignment in assignments if assignment.experiment).items()
    }


def test_champion_changes_only_for_significant_offline_winner_before_feedback():
    simulator = DeploymentSimulator()
    assert simulator.run_day(bert=0.15, youtube=0.12) == ("popular", "bert")
    assert simulator.run_day() == ("bert", "youtube")
    pending_experiment = simulator.state.experiment
    assert (pending_experiment.traffic_fractions, pending_experiment.phase) == ({"challenger": 0.1}, Pending())
    assert simulator.run_day(youtube=0.35) == ("bert", "youtube")
    assert simulator.state.experiment.id == pending_experiment.id


@pytest.mark.parametrize(("superseded_names", "expected_champion"), [(["bert"], "ranker"), ([], "bert")])
def test_ranker_precedes_source_that_it_supersedes(superseded_names, expected_champion):
    simulator = DeploymentSimulator()
    simulator.recipes["ranker"] = Recipe(name="ranker", model="popular")
    simulator.superseded_names["ranker"] = superseded_names
    assert simulator.run_day(bert=0.3, ranker=0.29)[0] == expected_champion


def test_parts_of_champion_ranker_get_no_traffic_before_feedback():
    simulator = DeploymentSimulator()
    recipes = simulator.recipes
    recipes["ranker"] = Recipe(name="ranker", model="popular", sources=[recipes["bert"], recipes["youtube"]])
    assert simulator.run_day(ranker=0.5) == ("ranker",)
    recipes["als"] = Recipe(name="als", model="als")
    assert simulator.run_day(ranker=0.5, als=0.15) == ("ranker", "als")
    assert simulator.run_day(has_feedback=True, ranker=0.5, als=0.15) == ("ranker", "bert")


def test_champion_changes_only_by_experiment_after_feedback():
    simulator = DeploymentSimulator()
    simulator.run_day()
    pending_experiment = simulator.state.experiment
    assert simulator.run_day(has_feedback=True, youtube=0.9) == ("bert", "youtube")
    experiment = simulator.state.experiment
    assert (experiment.traffic_fractions, experiment.phase) == ({"challenger": 0.5}, Running(pre_period_end=get_day(1)))
    assert experiment.id != pending_experiment.id
    assert simulator.run_day("continue", popular=0.95) == ("bert", "youtube")
    assert simulator.state.experiment.id == experiment.id
    assert simulator.run_day("promote") == ("youtube", "popular")
    assert simulator.release_ages == {"champion": 0, "challenger": 0, "similar": 0}
    assert simulator.state.similar.recipe.name == "bert"


def test_edit_makes_losing_recipe_eligible_without_new_events():
    simulator = DeploymentSimulator(expect_feedback=True)
    assert simulator.run_day() == ("popular", "bert")
    assert simulator.run_day("reject") == ("popular", "youtube")
    assert simulator.run_day("reject") == simulator.run_day() == ("popular",)
    simulator.recipes["bert"] = Recipe(name="bert", model="bert", settings={"width": 128})
    assert simulator.run_day() == ("popular", "bert")


def test_invalid_experiment_restarts_with_new_salt():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    first_id = simulator.state.experiment.id
    assert simulator.run_day("invalid") == ("popular", "bert")
    assert simulator.state.experiment.id != first_id


def test_experiment_arms_refresh_atomically():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    simulator.run_day(blocked=["bert"])
    assert simulator.release_ages == {"champion": 1, "challenger": 1, "similar": 1}
    simulator.run_day(blocked=["youtube"])
    assert simulator.release_ages == {"champion": 0, "challenger": 0, "similar": 0}


def test_daily_run_stops_challenger_blocked_on_two_days_and_refreshes_champion():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    simulator.run_day(blocked=["bert"])
    assert simulator.run_day(blocked=["bert"], is_rerun=True) == ("popular", "bert")
    assert simulator.run_day() == ("popular", "bert")
    assert simulator.run_day(blocked=["bert"]) == ("popular", "youtube")
    assert simulator.release_ages["champion"] == 0
    assert "bert is stopped, because the offline gate blocked it on 2 days" in simulator.state.ended_experiment.outcome
    assert list(simulator.state.denylist) == [simulator.recipes["bert"].key]


def test_daily_run_refreshes_remaining_arms_after_stopping_blocked_challenger():
    simulator = DeploymentSimulator(expect_feedback=True, challengers=2)
    simulator.run_day()
    experiment_id = simulator.state.experiment.id
    simulator.run_day(blocked=["youtube"])
    assert simulator.run_day(blocked=["youtube"]) == ("popular", "bert")
    assert simulator.state.experiment.id == experiment_id
    assert set(simulator.release_ages.values()) == {0}


def test_daily_run_keeps_challenger_when_champion_is_blocked_too():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    for _ in range(3):
        assert simulator.run_day(blocked=["popular", "bert"]) == ("popular", "bert")


def test_similar_user_regression_blocks_only_similar_role_refresh():
    simulator = DeploymentSimulator()
    rng = np.random.default_rng(0)
    baseline_lift, equal_lift, lower_lift = (
        NeighborLift(rng.poisson(rate, 2000), np.full(2000, 0.1), np.full(2000, 7)) for rate in (1, 1, 0.7)
    )
    simulator.run_day(similar=run_similar_user_gate(baseline_lift, None))
    simulator.run_day(similar=run_similar_user_gate(lower_lift, baseline_lift))
    assert simulator.release_ages == {"champion": 0, "challenger": 0, "similar": 1}
    assert "Similar users were not refreshed" in simulator.state.changes[-1].text
    simulator.run_day(similar=run_similar_user_gate(equal_lift, baseline_lift))
    assert simulator.release_ages["similar"] == 0


def test_edited_champion_keeps_serving_and_edit_becomes_challenger():
    simulator = DeploymentSimulator()
    simulator.run_day()
    simulator.recipes["bert"] = Recipe(name="bert", model="bert", settings={"width": 128})
    assert simulator.run_day(has_feedback=True) == ("bert", "bert")
    assert (simulator.state.champion.recipe.overrides, simulator.release_ages["champion"]) == ({}, 0)


def test_rolled_back_release_is_not_restored_by_run_or_rollback():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    simulator.run_day()
    previous_champion = simulator.state.champion
    simulator.run_day("promote")
    simulator.state = roll_back(simulator.state, NOW)
    assert (simulator.state.champion, simulator.state.experiment) == (previous_champion, None)
    assert simulator.run_day() == ("popular", "youtube")
    for _ in range(2):
        simulator.state = roll_back(simulator.state, NOW)
        assert simulator.serving_recipes == ("popular",)
    with pytest.raises(DujourError, match="no earlier release"):
        roll_back(simulator.state, NOW)


def test_manual_promotion_overrides_offline_scores():
    simulator = DeploymentSimulator()
    simulator.run_day()
    simulator.state = promote_arm(simulator.state, simulator.get_latest_arm("popular"), NOW)
    assert simulator.run_day() == ("popular", "bert")


def test_ramp_enrolls_arms_equally_and_keeps_assignments():
    simulator = DeploymentSimulator(expect_feedback=True)
    previous_assignments = None
    for enrolled_fraction in (0.2, 0.5, 1, 1):
        simulator.run_day("continue")
        assignments = simulator.assign_users()
        assert compute_arm_fractions(assignments) == pytest.approx(
            {"champion": enrolled_fraction / 2, "challenger": enrolled_fraction / 2}, abs=0.02
        )
        assert {assignment.arm for assignment in assignments if not assignment.experiment} <= {"champion"}
        assert all(
            old == new for old, new in zip(previous_assignments or (), assignments, strict=False) if old.experiment
        )
        previous_assignments = assignments


def test_rerun_adds_no_interim_analysis_or_ramp_step():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    simulator.run_day("continue")
    assert simulator.run_day("promote", is_rerun=True) == ("popular", "bert")
    assert (len(simulator.state.experiment.interim_analyses), simulator.state.experiment.enrolled_fraction) == (1, 0.5)


def test_multi_arm_experiment_stops_loser_and_promotes_best_winner():
    simulator = DeploymentSimulator(expect_feedback=True, challengers=3, ramp=[])
    assert simulator.run_day() == ("popular", "bert", "youtube")
    assignments = simulator.assign_users()
    assert list(compute_arm_fractions(assignments).values()) == pytest.approx([1 / 3] * 3, abs=0.03)
    assert simulator.run_day("reject continue") == ("popular", "youtube")
    assert [assignment for assignment in simulator.assign_users() if assignment.experiment] == [
        assignment for assignment in assignments if assignment.arm != "challenger"
    ]
    simulator = DeploymentSimulator(expect_feedback=True, challengers=3)
    simulator.run_day()
    assert simulator.run_day("promote promote") == ("youtube", "bert")
    assert simulator.state.ended_experiment.outcome.startswith("youtube won")
    assert len(simulator.state.ended_experiment.interim_analyses) == 2


def test_interleaving_pretest_selects_challenger_without_promotion():
    simulator = DeploymentSimulator(expect_feedback=True, screen_days=2, ramp=[])
    assert simulator.run_day() == simulator.run_day("continue continue") == ("popular", "bert", "youtube")
    assert compute_arm_fractions(simulator.assign_users()) == pytest.approx(
        {"challenger": 0.25, "challenger2": 0.25}, abs=0.03
    )
    assert simulator.run_day("hold promote") == ("popular", "youtube")
    assert simulator.state.experiment.kind == "ab"
    assert simulator.state.experiment.config.days == 14
    assert simulator.state.denylist == {}
    assert simulator.run_day("hold") == ("popular", "bert")
    assert simulator.state.experiment.kind == "interleaving"
    assert simulator.run_day("reject") == ("popular", "youtube")


def test_thompson_sampling_applies_traffic_fractions_and_allows_refresh():
    simulator = DeploymentSimulator(expect_feedback=True, thompson=True, ramp=[])
    simulator.run_day()
    simulator.run_day(evaluation_fields={"traffic_fractions": {"challenger": 0.9}}, blocked=["bert"])
    assert compute_arm_fractions(simulator.assign_users()) == pytest.approx(
        {"champion": 0.1, "challenger": 0.9}, abs=0.02
    )
    assert (simulator.release_ages["champion"], simulator.release_ages["challenger"]) == (0, 1)
    assert any("gives bert 90%" in change.text for change in simulator.state.changes)


def test_winner_awaits_approval_while_refreshes_continue():
    simulator = DeploymentSimulator(expect_feedback=True, approval=True)
    simulator.run_day()
    with pytest.raises(DujourError, match="No winner"):
        transitions.approve_winner(simulator.state, simulator.run_context)
    assert simulator.run_day("promote") == simulator.run_day("reject") == ("popular", "bert")
    assert set(simulator.release_ages.values()) == {0}
    simulator.state = transitions.approve_winner(simulator.state, simulator.run_context)
    assert simulator.run_day() == ("bert", "youtube")


def test_stopped_experiment_restarts_only_manually():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    with pytest.raises(DujourError, match="is running"):
        transitions.start_manual_experiment(
            simulator.state, [simulator.get_latest_arm("youtube")], simulator.run_context
        )
    for _ in range(2):
        simulator.state = transitions.stop_experiment(simulator.state, NOW)
        simulator.run_day()
    assert simulator.serving_recipes == ("popular",)
    simulator.state = transitions.start_manual_experiment(
        simulator.state, [simulator.get_latest_arm("bert")], simulator.run_context
    )
    assert simulator.run_day("continue") == ("popular", "bert")


def test_stop_experiment_does_not_denylist_pending_challenger():
    simulator = DeploymentSimulator()
    assert simulator.run_day() == ("bert", "youtube")
    simulator.state = transitions.stop_experiment(simulator.state, NOW)
    assert (simulator.serving_recipes, simulator.state.denylist) == (("bert",), {})
    assert simulator.run_day(has_feedback=True) == ("bert", "youtube")


@pytest.mark.parametrize("name", ["popular", "bert"])
def test_editing_either_recipe_ends_experiment(name):
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day()
    first_id = simulator.state.experiment.id
    simulator.recipes[name] = Recipe(name=name, model=name, settings={"edited": True})
    assert simulator.run_day("promote")[0] == "popular"
    assert simulator.state.ended_experiment.id == first_id
    assert "edited" in simulator.state.ended_experiment.outcome


def test_follows_experiment_changes_only_similar_role():
    simulator = DeploymentSimulator(expect_feedback=True, metric="follows", ramp=[])
    assert simulator.run_day() == ("popular", "youtube")
    assert compute_arm_fractions(simulator.assign_users()) == {}
    assert len(compute_arm_fractions(simulator.assign_users("similar"))) == 2
    assert simulator.run_day("promote") == simulator.run_day() == ("popular",)
    assert (simulator.state.similar.recipe.name, simulator.release_ages["similar"]) == ("youtube", 0)
    for _ in range(2):
        simulator.state = roll_back(simulator.state, NOW)
    assert simulator.run_day() == ("popular",)
    assert simulator.state.similar.recipe.name == "bert"


def test_refresh_holdback_lasts_one_day_and_samples_arms_equally():
    simulator = DeploymentSimulator(expect_feedback=True, ramp=[])
    simulator.run_day(has_feedback=True)
    first_champion = simulator.state.champion
    simulator.run_day("continue")
    simulator.run_day(is_rerun=True)
    assignments = simulator.assign_users()
    assert simulator.state.rollback_target == first_champion
    assert compute_arm_fractions(assignments) == pytest.approx({"champion": 0.45, "challenger": 0.45}, abs=0.025)
    assert sum(assignment.arm == "standby" for assignment in assignments) == pytest.approx(200, abs=45)
    simulator.run_day("continue", blocked=["popular"])
    assert simulator.state.rollout.holdback_fraction == 0


def test_collapsed_refresh_rolls_back_and_next_refresh_is_canary():
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.run_day(has_feedback=True)
    tested_arm = simulator.state.arms["challenger"]
    simulator.run_day("promote")
    assert simulator.run_day(evaluation_fields={"collapse": "Statistics."}) == ("bert",)
    assert simulator.state.champion == simulator.state.similar == tested_arm
    assert simulator.state.changes[-1].notice == "rollback"
    assert simulator.run_day() == ("bert",)
    assert simulator.state.rollout.holdback_fraction == 0.9
    assert simulator.state.rollback_target == tested_arm
    assert simulator.run_day() == ("bert", "youtube")
    assert simulator.state.rollout.holdback_fraction == 0.1


def test_remove_failed_release_is_idempotent():
    simulator = DeploymentSimulator(expect_feedback=True)
    for _ in range(3):
        simulator.run_day("continue")
    for role in ("challenger", "champion"):
        release = simulator.state.arms[role].release
        simulator.state = remove_failed_release(simulator.state, role, release, NOW, "failed.")
        assert remove_failed_release(simulator.state, role, release, NOW, "failed.") == simulator.state
    assert simulator.release_ages["champion"] == 1
    assert simulator.run_day() == ("popular", "youtube")


ACTIONS = ["continue", "promote", "hold", "reject", "invalid", "collapse", "fail", "rollback", "edit", "stop"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(ACTIONS), max_size=14), st.sampled_from(["clicks", "follows"]), st.integers(0, 1))
def test_no_action_sequence_restores_rolled_back_release(actions, metric, screen_days):
    simulator = DeploymentSimulator(expect_feedback=True, metric=metric, screen_days=screen_days)
    rolled_back_releases = set()
    simulator.run_day(has_feedback=True)
    for action in actions:
        state = simulator.state
        if action == "collapse" and state.rollout.holdback_fraction:
            simulator.run_day(evaluation_fields={"collapse": "Statistics."})
        elif action == "fail":
            simulator.state = remove_failed_release(state, "champion", state.champion.release, NOW, "failed.")
        elif action == "rollback" and state.rollback_history:
            simulator.state = roll_back(state, NOW)
        elif action == "stop" and state.experiment:
            simulator.state = transitions.stop_experiment(state, NOW)
        elif action == "edit":
            simulator.recipes["youtube"] = Recipe(
                name="youtube", model="youtube", settings={"revision": state.revision}
            )
        elif action in ACTIONS[:5]:
            simulator.run_day(action)
        if action in ("collapse", "fail", "rollback") and simulator.state.champion != state.champion:
            rolled_back_releases.add(state.champion.release)
        state = simulator.state
        assert not rolled_back_releases & {arm.release for arm in (state.champion, state.rollback_target) if arm}
        assert state.champion.recipe.key not in state.denylist
        assert state.rollout.previous or not state.rollout.holdback_fraction


def test_assign_arm_is_stable_per_salt_and_independent_between_salts():
    simulator = DeploymentSimulator(expect_feedback=True, share=0.2, ramp=[])
    simulator.run_day()
    state = simulator.state

    def find_challenger_users(salt):
        salted_state = state.replace(experiment=state.running_experiment.replace(id=salt))
        return {user for user in range(10_000) if assign_arm(str(user), salted_state).arm == "challenger"}

    first_users = find_challenger_users("one")
    assert sorted(first_users)[:3] == [12, 23, 32]  # the same in every process and every version
    assert len(first_users) == pytest.approx(2000, abs=120)
    assert len(first_users & find_challenger_users("two")) == pytest.approx(400, abs=60)
