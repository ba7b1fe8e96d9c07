"""Pure state transitions that no experiment decides: operator actions, and the removal of a failed release."""

from collections.abc import Sequence
from datetime import datetime

from dujour.core.errors import DujourError, UsageError
from dujour.deployment.arm import Arm
from dujour.deployment.challenger_queue import dequeue_recipes
from dujour.deployment.denylist import denylist_recipe
from dujour.deployment.experiment import AwaitingApproval, Experiment, Pending, format_command
from dujour.deployment.experiment_lifecycle import (
    ROLLBACK_DEPTH,
    end_experiment,
    promote_winner,
    start_experiment,
    stop_challenger,
)
from dujour.deployment.rollout import Rollout, Steady, abort_rollout, is_in_canary_mode
from dujour.deployment.state import DeploymentSnapshot, DeploymentState, NotificationKind
from dujour.deployment.transition_context import TransitionContext


def push_rollback_target(old_state: DeploymentState, new_state: DeploymentState) -> DeploymentState:
    """Return `new_state` with the arms of `old_state` added to its rollback history.

    Nothing is added unless the champion has changed, or another recipe has won the role of similar users.
    """
    has_new_similar_winner = (
        new_state.similar
        and old_state.similar
        and new_state.overridden_similar_name
        and new_state.similar.recipe.key != old_state.similar.recipe.key
    )
    if old_state.champion is None or (old_state.champion == new_state.champion and not has_new_similar_winner):
        return new_state
    snapshot = DeploymentSnapshot(champion=old_state.champion, similar=old_state.similar)
    return new_state.replace(rollback_history=[*old_state.rollback_history, snapshot][-ROLLBACK_DEPTH:])


def _replace_champion(
    state: DeploymentState,
    champion: Arm,
    rollout: Rollout,
    now: datetime,
    message: str,
    notification_kind: NotificationKind,
) -> DeploymentState:
    """Deploy `champion`, remove it from the denylist and the queue, end any experiment, and count one intervention."""
    if state.running_experiment:
        message += f" That ends the experiment with {state.running_experiment.challenger_names}."
    state = end_experiment(state, now, message, notification_kind)
    state = dequeue_recipes(denylist_recipe(state, champion.recipe, "champion", None), [champion.name])
    return state.replace(champion=champion, rollout=rollout, intervention_count=state.intervention_count + 1)


def promote_arm(state: DeploymentState, arm: Arm, now: datetime) -> DeploymentState:
    """Make `arm` the champion at an operator's request, and disable promotion by offline results."""
    if state.champion == arm and not is_in_canary_mode(state.rollout):
        return state
    new_state = _replace_champion(state, arm, Steady(), now, f"An operator promoted {arm}.", "promotion")
    return push_rollback_target(state, new_state.disable_offline_selection())


def _restore_snapshot(
    state: DeploymentState, target: DeploymentSnapshot, now: datetime, message: str
) -> DeploymentState:
    """Deploy `target`. The replaced release leaves the rollback history, and a replaced recipe is denylisted."""
    old_champion = state.arms["champion"]
    rollback_history = [
        snapshot
        for snapshot in state.rollback_history
        if snapshot != target and snapshot.champion.release != old_champion.release
    ]
    denylist_reason = f"it was rolled back on {now.date()}"
    if old_champion.recipe.key != target.champion.recipe.key:
        state = denylist_recipe(state, old_champion.recipe, "champion", denylist_reason)
        rollback_history = [
            snapshot for snapshot in rollback_history if snapshot.champion.recipe.key != old_champion.recipe.key
        ]
    old_similar = state.similar
    if (
        state.overridden_similar_name
        and old_similar
        and target.similar
        and old_similar.recipe.key != target.similar.recipe.key
    ):
        state = denylist_recipe(state, old_similar.recipe, "similar", denylist_reason)
        state = denylist_recipe(state, target.similar.recipe, "similar", None)
    state = _replace_champion(state, target.champion, abort_rollout(state.rollout), now, message, "rollback")
    return state.replace(similar=target.similar, rollback_history=rollback_history, frozen_through=state.day)


def roll_back(state: DeploymentState, now: datetime) -> DeploymentState:
    """Restore the newest snapshot of the rollback history.

    Raises:
        DujourError: If the rollback history is empty.
    """
    if not state.rollback_history or state.champion is None:
        raise DujourError(
            "There is no earlier release: the rollback history is empty.",
            "`dujour promote RECIPE` deploys another recipe.",
        )
    target = state.rollback_history[-1]
    message = f"An operator rolled back from {state.champion}, to {target.champion}."
    return _restore_snapshot(state, target, now, message)


def withdraw_champion(state: DeploymentState, now: datetime, failure_reason: str) -> DeploymentState:
    """Replace the champion's release with the rollback target, if there is one.

    `failure_reason` completes a sentence whose subject is the release.
    """
    failed_arm = state.champion
    target_arm = state.rollback_target
    if failed_arm is None or target_arm is None:
        return state
    similar_arm = (
        state.rollback_history[-1].similar if state.similar == failed_arm and state.rollback_history else state.similar
    )
    message = f"{failed_arm}, {failure_reason} It is rolled back to {target_arm}."
    state = _restore_snapshot(state, DeploymentSnapshot(champion=target_arm, similar=similar_arm), now, message)
    return state.replace(
        rollback_history=[snapshot for snapshot in state.rollback_history if snapshot.champion != target_arm],
        changes=[*state.changes[:-1], state.changes[-1].replace(is_automatic_rollback=True)],
    )


def remove_failed_release(
    state: DeploymentState, role: str, release: int, now: datetime, failure_reason: str
) -> DeploymentState:
    """Roll back or stop `release`, for which a server has reported `failure_reason`.

    Nothing changes if `release` no longer has `role`, since another server may have reported it first.
    """
    arm = state.arms.get(role)
    if arm is None or arm.release != release:
        return state
    if role == "champion":
        return withdraw_champion(state, now, failure_reason)
    return stop_challenger(state, role, now, f"{arm}, {failure_reason} It is stopped.", "it failed")


def _require_experiment(state: DeploymentState, scenario: str | None, subcommand: str) -> Experiment:
    """Return the experiment of `scenario`, or raise a UsageError that suggests `subcommand` for the other ones."""
    experiment = state.get_experiment(scenario)
    if experiment:
        return experiment
    if state.experiments:
        subject = f"in the scenario {scenario!r}" if scenario else "between recipes"
        commands = " or ".join(other.format_command(subcommand) for other in state.experiments)
        raise UsageError(f"No experiment is running {subject}.", f"For another experiment, use {commands}.")
    start_command = format_command(f"experiment start {'VARIANT' if scenario else 'RECIPE'}", scenario)
    raise UsageError("No experiment is running.", f"{start_command} starts one.")


def require_no_experiment(state: DeploymentState, scenario: str | None) -> None:
    """Raise a UsageError if an experiment is running in `scenario`, or between recipes if it is None."""
    experiment = state.get_running_experiment(scenario)
    if experiment:
        raise UsageError(
            f"The experiment with {experiment.challenger_names} is running.",
            f"End it with {experiment.format_command('stop')}.",
        )


def start_manual_experiment(
    state: DeploymentState, arms: Sequence[Arm], context: TransitionContext, *, interleave: bool = False
) -> DeploymentState:
    """Start an experiment with `arms`, even if denylisted. With `interleave`, it is an interleaving pre-test.

    Raises:
        UsageError: If an experiment is running, there is no incumbent, or an arm has the incumbent's recipe.
    """
    role = context.settings.experiment.role
    require_no_experiment(state, None)
    if role not in state.arms:
        raise UsageError(f"No release has the role {role!r}, so there is no incumbent.", "Run `dujour run` first.")
    for arm in arms:
        if arm.recipe.key == state.arms[role].recipe.key:
            raise UsageError(
                f"{arm.recipe.name} is the incumbent, and cannot challenge itself.", "Name another recipe."
            )
        state = dequeue_recipes(denylist_recipe(state, arm.recipe, role, None), [arm.name])
    return start_experiment(state.disable_offline_selection(), arms, context, interleave=interleave)


def stop_experiment(
    state: DeploymentState, now: datetime, actor: str = "An operator", scenario: str | None = None
) -> DeploymentState:
    """End the experiment of `scenario` or of the recipes on behalf of `actor`, and denylist its active recipes.

    The challenger of a pending experiment has not been tested, so it is not denylisted.

    Raises:
        UsageError: If there is no experiment.
    """
    experiment = _require_experiment(state, scenario, "stop")
    if isinstance(experiment.phase, Pending):
        message = (
            f"{actor} stopped the traffic to {experiment.challenger_names}, whose experiment had not started. "
            "It is not denylisted, so the next run may select it again."
        )
        return end_experiment(state, now, message, "stopped")
    for arm in experiment.active_arms.values():
        state = denylist_recipe(state, arm.recipe, experiment.role, f"its experiment was stopped on {now.date()}")
    message = f"{actor} stopped the experiment with {experiment.challenger_names}."
    return end_experiment(state, now, message, "stopped", scenario=scenario)


def approve_winner(
    state: DeploymentState, context: TransitionContext, actor: str = "An operator", scenario: str | None = None
) -> DeploymentState:
    """Promote the winner of the experiment of `scenario`, or of the recipes, on behalf of `actor`.

    Raises:
        UsageError: If no winner is awaiting approval, or the variants have been edited since they were tested.
    """
    experiment = _require_experiment(state, scenario, "approve")
    if not isinstance(experiment.phase, AwaitingApproval):
        raise UsageError("No winner is awaiting approval.", f"See {experiment.format_command('show')}.")
    if scenario and not experiment.is_configured(context.get_configured_keys(scenario)):
        raise UsageError(
            f"The variants of the scenario {scenario!r} have been edited or removed since they were tested.",
            f"Restore their tables, or end the experiment with {experiment.format_command('stop')}.",
        )
    new_state = promote_winner(state, experiment, experiment.phase.winner, context, f"{actor} approved, and it")
    return push_rollback_target(state, new_state)
