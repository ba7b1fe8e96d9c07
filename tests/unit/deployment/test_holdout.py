"""Tests the global holdout's state and its assignment of users."""

import dataclasses

import pytest

from dujour.core.settings import ImprovementSettings, parse_settings
from dujour.deployment.assignment import ArmAssignment, VariantAssignment, assign_variant
from dujour.deployment.experiment_lifecycle import start_experiment
from dujour.deployment.variant import list_variants
from tests.support.deployment_simulator import DeploymentSimulator
from tests.support.helpers import get_day


def set_fraction(simulator, fraction):
    simulator.settings = simulator.settings.replace(improvement=ImprovementSettings(holdout=fraction))


def find_members(simulator):
    return {user for user, assignment in enumerate(simulator.assign_users()) if assignment == ArmAssignment("holdout")}


def test_holdout_is_off_by_default_and_follows_its_setting():
    simulator = DeploymentSimulator()
    simulator.run_day()
    assert (simulator.state.holdout, find_members(simulator)) == (None, set())
    set_fraction(simulator, 0.05)
    simulator.run_day()
    first_members = find_members(simulator)
    assert len(first_members) == pytest.approx(200, abs=45)
    set_fraction(simulator, 0.1)
    simulator.run_day()
    assert find_members(simulator) > first_members
    assert simulator.state.holdout.start_day == get_day(3)
    set_fraction(simulator, 0)
    simulator.run_day()
    assert "holdout" not in simulator.state.version_labels


def test_holdout_users_keep_fresh_popular_through_tests_and_refreshes():
    simulator = DeploymentSimulator(expect_feedback=True, ramp=[])
    set_fraction(simulator, 0.1)
    simulator.run_day(has_feedback=True)
    members = find_members(simulator)
    for decision in ("continue", "promote", "hold"):
        simulator.run_day(decision)
        assert find_members(simulator) == members
        assert simulator.state.arms["holdout"] == simulator.get_latest_arm("popular")
    assert simulator.state.holdout.start_day == get_day(1)


def test_holdout_users_are_in_no_test_of_similar_users_or_variants():
    simulator = DeploymentSimulator(expect_feedback=True, metric="follows", ramp=[])
    set_fraction(simulator, 0.1)
    simulator.run_day()
    members = find_members(simulator)
    assignments = simulator.assign_users("similar")
    assert {user for user, assignment in enumerate(assignments) if assignment == ArmAssignment()} == members

    values = {"experiment": {"ramp": []}, "scenarios": {"home": {"variants": {"varied": {"diversity": 0.5}}}}}
    settings = parse_settings(values, "the test")
    variants = list_variants(settings, "home")
    context = dataclasses.replace(simulator.run_context, settings=settings)
    state = start_experiment(simulator.state, [variants["varied"]], context, scenario="home")
    unenrolled_users = {
        user for user in range(4000) if assign_variant(str(user), state, "home", variants) == VariantAssignment()
    }
    assert unenrolled_users == members
