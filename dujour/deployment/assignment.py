"""Assigns users to arms by hashing. The result is the same on every host, and independent between experiments."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from dujour.deployment.experiment import Experiment
from dujour.deployment.holdout import HOLDOUT, Holdout
from dujour.deployment.state import DeploymentState
from dujour.deployment.variant import BASE_VARIANT, Variant, get_variant_keys

CHAMPION = "champion"
STANDBY = "standby"
BOTH = "both"


class ArmAssignment(NamedTuple):
    arm: str = CHAMPION  # a challenger's role, CHAMPION, STANDBY or HOLDOUT
    experiment: str | None = None  # the id of the experiment in which the user's impressions count
    interleaved: bool = False  # whether the arm's list is interleaved with the champion's


class VariantAssignment(NamedTuple):
    variant: str = BASE_VARIANT  # the name of the variant whose rules apply
    experiment: str | None = None  # the id of the scenario's experiment in which the user's impressions count
    arm: str | None = None  # the user's role in that experiment


def _hash_to_uniforms(salt: object, user_id: str) -> tuple[float, float]:
    """Return two independent, uniformly distributed numbers in [0, 1) that depend only on `salt` and `user_id`."""
    hash_bytes = hashlib.sha256(f"{salt}:{user_id}".encode()).digest()
    return int.from_bytes(hash_bytes[:8]) / 2**64, int.from_bytes(hash_bytes[8:16]) / 2**64


def is_in_holdout(user_id: str, holdout: Holdout) -> bool:
    """Return whether `user_id` is in the global holdout. The salt is constant, so a larger fraction only adds users."""
    return _hash_to_uniforms(HOLDOUT, user_id)[0] < holdout.fraction


def build_interleaving_id(experiment_id: str, arm: str) -> str:
    """Return the `experiment` value of an interleaved list's impressions. Their `arm` names each place's team."""
    return f"{experiment_id}/{arm}"


def _assign_experiment_arm(user_id: str, experiment: Experiment) -> ArmAssignment:
    """Assign `user_id` to an arm of `experiment`, or to the champion if the user is not enrolled.

    One hash selects the arm and another the day of enrollment, so all arms ramp up together and no user changes arm.
    """
    arm_hash, enrollment_hash = _hash_to_uniforms(experiment.id, user_id)
    upper_bounds = zip(
        experiment.traffic_fractions, itertools.accumulate(experiment.traffic_fractions.values()), strict=True
    )
    arm = next((arm for arm, upper_bound in upper_bounds if arm_hash < upper_bound), CHAMPION)
    if enrollment_hash >= experiment.enrolled_fraction or arm in experiment.stop_reasons:
        return ArmAssignment()
    if experiment.kind != "interleaving":
        return ArmAssignment(arm, experiment.id)
    if arm == CHAMPION:
        return ArmAssignment()
    return ArmAssignment(arm, build_interleaving_id(experiment.id, arm), interleaved=True)


def assign_arm(user_id: str, state: DeploymentState, role: str = CHAMPION) -> ArmAssignment:
    """Return the arm that serves `user_id`. `role` is CHAMPION for places, and "similar" for similar users.

    The holdback group of a refresh is sampled from every arm, and its impressions of that day count in no arm. The
    global holdout is in no experiment and in no holdback group.
    """
    if state.holdout and is_in_holdout(user_id, state.holdout):
        return ArmAssignment(HOLDOUT if role == CHAMPION else CHAMPION)
    experiment = state.experiment
    assignment = (
        _assign_experiment_arm(user_id, experiment) if experiment and experiment.role == role else ArmAssignment()
    )
    if role == CHAMPION and state.rollout.holdback_fraction:
        holdback_hash, _ = _hash_to_uniforms(state.arms[CHAMPION].release, user_id)
        if holdback_hash < state.rollout.holdback_fraction:
            uses_champion = assignment.arm == CHAMPION or assignment.interleaved
            return ArmAssignment(STANDBY if uses_champion else assignment.arm)
    return assignment


def assign_variant(
    user_id: str | None, state: DeploymentState, scenario: str, variants: Mapping[str, Variant]
) -> VariantAssignment:
    """Return the variant of `scenario` that serves `user_id`, among the `variants` in the caller's settings.

    If an arm of the experiment has other rules in those settings, no user is enrolled in any arm, so that the
    analysis never counts lists that it did not intend to test.
    """
    deployment = state.get_scenario(scenario)
    incumbent = deployment.variant if deployment.variant in variants else BASE_VARIANT
    experiment = deployment.experiment
    if user_id is None or experiment is None or not experiment.is_configured(get_variant_keys(variants)):
        return VariantAssignment(incumbent)
    if state.holdout and is_in_holdout(user_id, state.holdout):
        return VariantAssignment(incumbent)
    arm, experiment_id, _ = _assign_experiment_arm(user_id, experiment)
    if experiment_id is None:
        return VariantAssignment(incumbent)
    return VariantAssignment(incumbent if arm == CHAMPION else experiment.challengers[arm].name, experiment_id, arm)
