"""Tests which recipe challenges next: after ties and losses, and when tuning proposes one."""

from collections import Counter
from random import Random

import pytest

from dujour.deployment import transitions
from dujour.deployment.challenger_queue import expire_losses, has_log_grown, record_tuning_run
from dujour.deployment.proposal import Proposal
from dujour.deployment.state import DeploymentState
from dujour.storage.atomic_files import serialize_record
from tests.support.deployment_simulator import NOW, DeploymentSimulator
from tests.support.helpers import get_day


def create_simulator(history_day_count=40):
    """Return a simulator in which `bert` challenges `popular`, and every day of the log has 100 events."""
    simulator = DeploymentSimulator(expect_feedback=True)
    simulator.event_counts.update({get_day(-offset): 100 for offset in range(history_day_count)})
    simulator.run_day(has_feedback=True)
    return simulator


def run_logged_day(simulator, decision="", **options):
    simulator.event_counts[get_day(len([day for day in simulator.event_counts if day >= get_day(0)]))] = 100
    return simulator.run_day(decision, **options)


def add_proposal(simulator, name="bert"):
    number = simulator.state.tuning_count + 1
    proposal = Proposal(
        recipe=simulator.recipes[name].with_overrides({"width": number}).as_proposal(number),
        day=simulator.state.day,
        tuned_name=name,
        overrides={"width": number},
        metric_name="ndcg@10",
        baseline_score=0.1,
        score=0.2,
        trial_count=3,
    )
    simulator.state = record_tuning_run(simulator.state, proposal, NOW, proposal.summary)


@pytest.mark.parametrize(("history_day_count", "required_day_count"), [(8, 2), (90, 23), (1000, 23)])
def test_log_growth_is_relative_to_at_most_90_days(history_day_count, required_day_count):
    def build_counts(new_day_count):
        return {get_day(offset): 7 for offset in range(1 - history_day_count, new_day_count + 1)}

    assert not has_log_grown(build_counts(required_day_count - 1), get_day(0), 0.25)
    assert has_log_grown(build_counts(required_day_count), get_day(0), 0.25)


def test_tied_recipes_alternate_and_are_not_denylisted():
    simulator = create_simulator()
    assert [simulator.run_day("hold")[1] for _ in range(4)] == ["youtube", "bert", "youtube", "bert"]
    assert (simulator.state.denylist, simulator.state.queued_names) == ({}, ["youtube"])


def test_manual_promotion_removes_recipe_from_queue():
    simulator = create_simulator()
    assert simulator.state.queued_names == ["youtube"]
    assert transitions.promote_arm(simulator.state, simulator.get_latest_arm("youtube"), NOW).queued_names == []


def test_manual_experiment_removes_its_challenger_from_queue():
    simulator = create_simulator()
    state = transitions.stop_experiment(simulator.state, NOW)
    assert state.queued_names == ["youtube"]
    state = transitions.start_manual_experiment(state, [simulator.get_latest_arm("youtube")], simulator.run_context)
    assert state.queued_names == []


def test_replaced_proposal_leaves_queue():
    simulator = create_simulator()
    add_proposal(simulator)
    simulator.run_day("continue")
    assert simulator.state.queued_names == ["bert-tuned1", "youtube"]
    add_proposal(simulator)
    assert simulator.state.queued_names == ["youtube"]


def test_tied_recipe_is_retested_at_once_if_no_other_is_eligible():
    simulator = create_simulator()
    assert simulator.run_day("reject") == ("popular", "youtube")
    first_id = simulator.state.experiment.id
    assert simulator.run_day("hold") == ("popular", "youtube")
    assert simulator.state.experiment.id != first_id


def test_loser_is_retested_once_log_has_grown():
    simulator = create_simulator(history_day_count=39)
    run_logged_day(simulator, "reject")  # The log has 40 days, so the loss expires after 10 more.
    run_logged_day(simulator, "reject")
    assert {run_logged_day(simulator) for _ in range(8)} == {("popular",)}
    assert run_logged_day(simulator) == ("popular", "bert")
    assert list(simulator.state.denylist) == [simulator.recipes["youtube"].key]


def test_loser_is_retested_once_when_it_comes_to_beat_champion_offline():
    simulator = create_simulator()
    simulator.run_day("promote")
    assert simulator.run_day("reject") == ("bert",)
    assert simulator.run_day(popular=0.5) == ("bert", "popular")
    assert simulator.run_day("reject", popular=0.5) == simulator.run_day(popular=0.5) == ("bert",)


def test_deposed_champion_is_retested_and_stopped_recipe_is_not():
    simulator = create_simulator(history_day_count=3)
    assert run_logged_day(simulator, "hold") == ("popular", "youtube")
    assert run_logged_day(simulator, "promote") == ("youtube", "bert")
    simulator.state = transitions.stop_experiment(simulator.state, NOW)
    for _ in range(10):
        run_logged_day(simulator, "hold")
    assert simulator.serving_recipes == ("youtube", "popular")
    assert list(simulator.state.denylist) == [simulator.recipes["bert"].key]


def test_ties_and_losses_of_released_state_expire():
    reasons = {
        "tied": "it did not win its A/B test on 2026-03-20",
        "lost": "it lost its A/B test on 2026-03-20",
        "deposed": "it lost an A/B test to bert on 2026-03-20",
        "screened": "it lost in interleaved lists on 2026-03-20",
        "stopped": "its test was stopped on 2026-03-20",
        "failed": "it failed on 2026-03-20",
    }
    state = DeploymentState.model_validate({"format": 2, "barred": reasons})
    assert state.denylist == reasons
    assert expire_losses(state, {get_day(0): 8}, 0.25).denylist.keys() == reasons.keys() - {"tied"}
    assert expire_losses(state, {get_day(0): 8, get_day(1): 2}, 0.25).denylist.keys() == {"stopped", "failed"}


def test_proposals_and_other_recipes_take_turns():
    simulator = create_simulator()
    challenger_names = []
    for _ in range(4):
        add_proposal(simulator)
        challenger_names.append(simulator.run_day("hold")[1])
    assert challenger_names == ["bert-tuned1", "youtube", "bert-tuned3", "bert"]


def test_new_proposal_does_not_interrupt_test_of_older_one():
    simulator = create_simulator()
    add_proposal(simulator)
    simulator.run_day("hold")
    for _ in range(2):
        add_proposal(simulator)
    assert simulator.run_day("continue") == ("popular", "bert-tuned1")
    assert list(simulator.state.proposed_recipes) == ["bert-tuned1", "bert-tuned3"]
    assert simulator.run_day("promote") == ("bert-tuned1", "youtube")
    assert simulator.run_day("hold") == ("bert-tuned1", "bert-tuned3")
    simulator.run_day("reject")
    assert list(simulator.state.proposed_recipes) == ["bert-tuned1"]
    assert not any("tuned" in key for key in (*simulator.state.denylist, *simulator.state.last_results))


@pytest.mark.parametrize("seed", range(5))
def test_random_results_keep_every_recipe_tested_and_proposals_bounded(seed):
    rng = Random(seed)
    simulator = create_simulator(history_day_count=10)
    late_serving_counts = Counter()
    for day_number in range(120):
        if day_number % 7 == 0:
            add_proposal(simulator, rng.choice(["bert", "youtube"]))
        [decision] = rng.choices(["continue", "hold", "reject", "promote"], weights=[6, 2, 2, 1])
        serving_names = run_logged_day(simulator, decision)
        late_serving_counts.update(serving_names if day_number >= 60 else ())
        state = simulator.state
        assert len(state.proposals) <= 3  # the champion, the challenger and the newest
        assert {name for name in serving_names if "tuned" in name} <= state.proposed_recipes.keys()
    assert late_serving_counts.keys() >= simulator.recipes.keys()
    stored_text = serialize_record(state)
    assert serialize_record(DeploymentState.model_validate_json(stored_text)) == stored_text
