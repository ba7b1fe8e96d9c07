"""Tests the migration of the records that version 0.1.0 stored, and the JSON output that keeps their form."""

import json
from datetime import date

import pytest
from pydantic_core import to_jsonable_python

from dujour.core.experiment_results import OnlineEvaluation
from dujour.core.settings import ExperimentSettings
from dujour.deployment.experiment import AwaitingApproval, Ended, Experiment, Pending, Running
from dujour.deployment.flat_format import flatten_experiment
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_ended_experiments, read_state, update_state
from dujour.storage.atomic_files import write_text
from tests.support.helpers import create_workspace, run_cli_json

PRE_PERIOD_END = date(2026, 3, 1)


def build_arm(name, release):
    recipe = {"name": name, "model": "popular", "settings": {}, "sources": [], "impression_days": 0}
    return {"recipe": recipe, "release": release, "day": "2026-03-02"}


STATISTICS = {"users": 9, "shown": 90, "responses": 8, "responders": 7, "robots": 1, "rate": 0.1, "variance": 0.01}
ANALYSIS = {
    "arm": "challenger",
    "day": 1,
    "decision": "promote",
    "reason": "Day 1 of 14.",
    "champion": STATISTICS,
    "challenger": STATISTICS,
    "promote_above": 2,
    "reject_below": -2,
    "z": 3,
    "lift": 0.5,
    "interval": [0.1, None],
}
EXPERIMENT = {
    "id": "second-123",
    "kind": "ab",
    "policy": ExperimentSettings(days=7).model_dump(mode="json"),
    "after": str(PRE_PERIOD_END),
    "incumbent": "first",
    "incumbent_file": "first-456",
    "challengers": {"challenger": build_arm("second", 5), "challenger2": build_arm("third", 6)},
    "shares": {"challenger": 0.25, "challenger2": 0.25},
    "enrolled": 0.5,
    "stopped": {"challenger2": "It lost."},
    "looked": "2026-03-02",
    "looks": [ANALYSIS],
    "winner": None,
    "outcome": None,
}
STATE = {
    "format": 2,
    "revision": 11,
    "interventions": 2,
    "forgotten": 3,
    "day": "2026-03-02",
    "batch": 4,
    "run": "2026-03-02-abc",
    "champion": build_arm("first", 4),
    "similar": build_arm("third", 6),
    "similar_over": "bert",
    "experiment": EXPERIMENT,
    "ended": EXPERIMENT | {"id": "older", "winner": "challenger", "outcome": "It won."},
    "earlier": [{"champion": build_arm("first", 1), "similar": None}],
    "before_refresh": build_arm("first", 1),
    "holdback": 0.1,
    "wary": False,
    "barred": {"third-789": "it failed"},
    "frozen_through": "2026-02-27",
    "has_feedback": True,
    "follows_offline": False,
    "changes": [{"at": "2026-03-02T02:00:00Z", "text": "A change.", "notice": "stopped"}],
}


def assert_keeps_values(actual, expected):
    """Assert that `actual` equals `expected`, except for additional keys at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_keeps_values(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_keeps_values(actual_item, expected_item)
    else:
        assert actual == expected


def parse_state(**flat_fields):
    return DeploymentState.model_validate_json(json.dumps(STATE | flat_fields))


def test_format_2_state_opens_with_every_value_and_is_rewritten_in_current_format(tmp_path):
    workspace = create_workspace(tmp_path)
    write_text(workspace.paths.state, json.dumps(STATE))

    state = read_state(workspace)

    assert (state.revision, state.intervention_count, state.deleted_user_count) == (11, 2, 3)
    assert (state.day, state.batch, state.run) == (date(2026, 3, 2), 4, "2026-03-02-abc")
    assert state.frozen_through == date(2026, 2, 27)
    assert state.version_labels == {"champion": 4, "challenger": 5, "similar": 6, "previous": 1, "standby": 1}
    assert (state.overridden_similar_name, state.denylist) == ("bert", STATE["barred"])
    assert (state.experiment.id, state.ended_experiment.id) == ("second-123", "older")
    assert to_jsonable_python(state.changes) == STATE["changes"]
    update_state(workspace, lambda state: state.replace(batch=5))
    assert json.loads(workspace.paths.state.read_text())["format"] == 4
    assert read_state(workspace) == state.replace(batch=5, revision=12)


@pytest.mark.parametrize(
    ("previous_release", "holdback_fraction", "is_canary", "expected_name"),
    [
        (None, 0, False, "steady"),
        (1, 0, False, "steady"),
        (1, 0.1, False, "holdback"),
        (None, 0, True, "canary_pending"),
        (1, 0.9, True, "canary"),
    ],
)
def test_format_2_flags_become_rollout(previous_release, holdback_fraction, is_canary, expected_name):
    previous_arm = previous_release and build_arm("first", previous_release)
    rollout = parse_state(before_refresh=previous_arm, holdback=holdback_fraction, wary=is_canary).rollout
    assert (rollout.name, rollout.holdback_fraction) == (expected_name, holdback_fraction)
    assert (rollout.previous and rollout.previous.release) == previous_release


@pytest.mark.parametrize(
    ("has_feedback", "follows_offline", "expected_selection"),
    [(False, True, "offline"), (False, False, "awaiting_feedback"), (True, False, "online")],
)
def test_format_2_flags_become_champion_selection(has_feedback, follows_offline, expected_selection):
    state = parse_state(has_feedback=has_feedback, follows_offline=follows_offline, holdback=0, experiment=None)
    assert state.champion_selection == expected_selection


@pytest.mark.parametrize(
    ("flat_fields", "expected_phase"),
    [
        ({"after": None, "looked": None, "looks": []}, Pending()),
        ({}, Running(pre_period_end=PRE_PERIOD_END)),
        ({"winner": "challenger"}, AwaitingApproval(pre_period_end=PRE_PERIOD_END, winner="challenger")),
        ({"outcome": "It lost."}, Ended(pre_period_end=PRE_PERIOD_END, outcome="It lost.")),
        (
            {"winner": "challenger", "outcome": "It won."},
            Ended(pre_period_end=PRE_PERIOD_END, winner="challenger", outcome="It won."),
        ),
    ],
)
def test_flat_experiment_gets_its_phase_and_flattens_to_same_values(flat_fields, expected_phase):
    flat_record = EXPERIMENT | flat_fields
    experiment = Experiment.model_validate_json(json.dumps(flat_record))
    flattened = flatten_experiment(experiment.model_dump(mode="json"))
    assert experiment.phase == expected_phase
    assert {role: arm["release"] for role, arm in flattened["challengers"].items()} == {
        "challenger": 5,
        "challenger2": 6,
    }
    del flat_record["challengers"]  # Their recipes have gained fields.
    assert_keeps_values(flattened, flat_record)


def test_archived_flat_experiment_opens(tmp_path):
    workspace = create_workspace(tmp_path)
    write_text(workspace.paths.ended_experiments / "older.json", json.dumps(STATE["ended"]))
    assert read_ended_experiments(workspace, DeploymentState()) == {"older": parse_state().ended_experiment}


def test_online_evaluation_keeps_its_stored_keys():
    stored = {"has_feedback": True, "release": 4, "collapse": None, "experiment": "x"}
    stored |= {"looks": [ANALYSIS], "shares": {"challenger": 0.9}}
    evaluation = OnlineEvaluation.model_validate_json(json.dumps(stored))
    assert evaluation.interim_analyses[0].champion.impression_count == 90
    assert_keeps_values(json.loads(evaluation.model_dump_json()), stored)


def test_commands_print_documented_keys(tmp_path):
    workspace = create_workspace(tmp_path)
    write_text(workspace.paths.state, json.dumps(STATE))
    write_text(workspace.paths.settings, "")

    status = run_cli_json(tmp_path, "status")
    report = run_cli_json(tmp_path, "experiment", "show")

    assert status["held_back"] == {"recipe": "first", "release": 1, "day": "2026-03-02", "share": 0.1}
    assert status["challengers"] == [
        {"recipe": "second", "release": 5, "day": "2026-03-02", "share": 0.125, "testing": True}
    ]
    assert (status["barred"], status["changes"]) == (STATE["barred"], STATE["changes"])
    assert report["experiment"].keys() >= EXPERIMENT.keys()
    assert_keeps_values(report, {"look": ANALYSIS, "ended": ["older"]})
