"""The lifecycle of an experiment as pure state transitions: its start, its stopped arms and its end.

Where a function has the parameter `scenario`, it selects the experiment between that scenario's variants, and None
selects the experiment between recipes.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

from dujour.core.base_model import compute_digest
from dujour.deployment.arm import Arm, get_challenger_roles
from dujour.deployment.denylist import denylist_recipe, record_result
from dujour.deployment.experiment import (
    Challenger,
    Ended,
    Experiment,
    ExperimentKind,
    Pending,
    Running,
)
from dujour.deployment.rollout import abort_rollout
from dujour.deployment.state import DeploymentState, NotificationKind
from dujour.deployment.transition_context import TransitionContext
from dujour.deployment.variant import list_variants

ROLLBACK_DEPTH = 10
PENDING_TRAFFIC_FRACTION = 0.1  # Until feedback arrives, more traffic would yield no more information.


def create_pending_experiment(state: DeploymentState, challenger: Arm, context: TransitionContext) -> DeploymentState:
    """Route some traffic to `challenger` without analyzing it, until the first feedback arrives.

    The same pair of recipes gets the same salt, so that users stay in their arms.
    """
    experiment_config = context.settings.experiment
    incumbent = state.arms[experiment_config.role].recipe
    pending_experiment = Experiment(
        id=f"{challenger.recipe.name}-{compute_digest([incumbent.key, challenger.recipe.key])}",
        config=experiment_config,
        phase=Pending(),
        incumbent=incumbent.name,
        challengers={"challenger": challenger},
        traffic_fractions={"challenger": min(PENDING_TRAFFIC_FRACTION, experiment_config.share)},
    )
    return state.replace(experiment=pending_experiment)


def get_incumbent(state: DeploymentState, context: TransitionContext, scenario: str | None) -> Challenger:
    """Return the variant or the arm that a new experiment challenges."""
    if scenario:
        return list_variants(context.settings, scenario)[state.get_scenario(scenario).variant]
    return state.arms[context.settings.experiment.role]


def deploy_variant(state: DeploymentState, scenario: str, variant: str) -> DeploymentState:
    """Make `scenario`, which must have no experiment, serve `variant`. A rollback restores the replaced variant."""
    deployment = state.get_scenario(scenario)
    rollback_history = [*deployment.rollback_history, deployment.variant][-ROLLBACK_DEPTH:]
    return state.replace_in_scope(scenario, variant=variant, rollback_history=rollback_history)


def start_experiment(
    state: DeploymentState,
    arms: Sequence[Challenger],
    context: TransitionContext,
    *,
    interleave: bool = False,
    scenario: str | None = None,
) -> DeploymentState:
    """Start an experiment with `arms` as its challengers. With `interleave`, it is an interleaving pre-test."""
    experiment_config = context.settings.experiment
    roles = get_challenger_roles(len(arms))
    incumbent = get_incumbent(state, context, scenario)
    configured_fraction = experiment_config.share
    kind: ExperimentKind
    if interleave:
        kind = "interleaving"
        traffic_fraction = configured_fraction / len(arms)
        # Every interleaved list has both teams, so their user counts are equal whatever the traffic fraction.
        experiment_config = experiment_config.replace(days=experiment_config.screen_days, min_days=1, share=0.5)
    else:
        kind = "thompson" if experiment_config.thompson else "ab"
        traffic_fraction = configured_fraction / (1 - configured_fraction + configured_fraction * len(arms))
    salt = compute_digest([incumbent.key, [arm.key for arm in arms], context.now, state.revision])
    training = context.settings.training
    experiment = Experiment(
        id="-".join(filter(None, [scenario, arms[0].name, salt])),
        scenario=scenario,
        kind=kind,
        config=experiment_config,
        phase=Running(pre_period_end=context.last_day),
        incumbent=incumbent.name,
        incumbent_key=incumbent.key if incumbent.key in context.get_configured_keys(scenario) else None,
        default_recipe_names=[] if scenario or "recipes" in training.model_fields_set else training.recipes,
        challengers=dict(zip(roles, arms, strict=True)),
        traffic_fractions=dict.fromkeys(roles, traffic_fraction),
        enrolled_fraction=experiment_config.get_enrolled_fraction(1),
    )
    design_phrases = {
        "ab": f"for up to {experiment_config.days} days",
        "interleaving": f"in interleaved lists, for up to {experiment_config.days} days",
        "thompson": "with Thompson sampling",
    }
    verb = "challenges" if len(arms) == 1 else "challenge"
    message = f"{experiment.challenger_names} {verb} {incumbent.name} {design_phrases[kind]}."
    return state.replace_experiment(experiment).append_change(context.now, message, scenario=scenario)


def end_experiment(
    state: DeploymentState,
    now: datetime,
    message: str,
    notification_kind: NotificationKind | None = None,
    *,
    stop_reasons: Mapping[str, str] | None = None,
    scenario: str | None = None,
) -> DeploymentState:
    """Append `message` to the change log, and end the experiment, if any, with `message` as its outcome.

    `stop_reasons`, if provided, replaces the experiment's. A pending experiment is discarded: it has no results.
    """
    experiment = state.get_experiment(scenario)
    if experiment and not isinstance(experiment.phase, Pending):
        phase = Ended(pre_period_end=experiment.phase.pre_period_end, winner=experiment.winner, outcome=message)
        ended_experiment = experiment.replace(phase=phase, stop_reasons=stop_reasons or experiment.stop_reasons)
        state = state.replace_in_scope(scenario, ended_experiment=ended_experiment)
    return state.replace_in_scope(scenario, experiment=None).append_change(now, message, notification_kind, scenario)


def stop_challenger(
    state: DeploymentState,
    arm: str,
    now: datetime,
    message: str,
    denylist_reason: str | None,
    scenario: str | None = None,
) -> DeploymentState:
    """Stop the challenger with the role `arm`, and denylist its recipe if `denylist_reason` is given.

    Its users get the champion and leave the analysis. Stopping the last challenger or the winner ends the experiment.
    A variant is never denylisted, since only an operator starts its experiments.
    """
    experiment = state.get_experiment(scenario)
    if experiment is None or arm not in experiment.active_challengers:
        return state
    if denylist_reason and arm in experiment.active_arms:
        recipe = experiment.active_arms[arm].recipe
        state = denylist_recipe(state, recipe, experiment.role, f"{denylist_reason} on {now.date()}")
    stop_reasons = experiment.stop_reasons | {arm: message}
    if len(experiment.active_challengers) == 1 or arm == experiment.winner:
        return end_experiment(state, now, message, "stopped", stop_reasons=stop_reasons, scenario=scenario)
    state = state.replace_experiment(experiment.replace(stop_reasons=stop_reasons))
    return state.append_change(now, message, "stopped", scenario)


def promote_winner(
    state: DeploymentState, experiment: Experiment, arm: str, context: TransitionContext, message_subject: str = "It"
) -> DeploymentState:
    """Give the challenger `arm` the role that it competed for, and denylist the incumbent if it is a recipe.

    The other challengers may challenge it later. `message_subject` starts the sentence that reports the promotion.
    """
    role = experiment.role
    winner = experiment.challengers[arm]
    if experiment.scenario:
        message = f"{experiment.winner_summary} {message_subject} is now the variant that serves."
        state = end_experiment(state, context.now, message, "promotion", scenario=experiment.scenario)
        return deploy_variant(state, experiment.scenario, winner.name)
    denylist_reason = f"it lost an A/B test to {winner.name} on {context.now.date()}"
    incumbent = state.arms[role].recipe
    state = denylist_recipe(state, incumbent, role, denylist_reason)
    state = record_result(state, incumbent, role, "loss", experiment.last_analysis_day or context.last_day)
    if role == "champion":
        state = state.replace(champion=winner, rollout=abort_rollout(state.rollout))
        role_phrase = "the champion"
    else:
        state = state.replace(similar=winner, overridden_similar_name=context.settings.training.similar)
        role_phrase = "the recipe for similar users"
    message = f"{experiment.winner_summary} {message_subject} is now {role_phrase}."
    return end_experiment(state, context.now, message, "promotion")


def stop_edited_arms(
    state: DeploymentState, context: TransitionContext, scenario: str | None = None
) -> DeploymentState:
    """Stop the challengers that were edited or removed, or the whole experiment if the incumbent was.

    An edited recipe or variant is a different one, to which the results so far do not apply.
    """
    experiment = state.get_running_experiment(scenario)
    if experiment is None:
        return state
    configured_keys = context.get_configured_keys(scenario)
    definition = "table" if scenario else "recipe"
    if experiment.incumbent_key and experiment.incumbent_key not in configured_keys:
        message = (
            f"The experiment with {experiment.challenger_names} ended, "
            f"because the {definition} of {experiment.incumbent} was edited or removed."
        )
        return end_experiment(state, context.now, message, "stopped", scenario=scenario)
    for arm, challenger in experiment.active_challengers.items():
        if challenger.key not in configured_keys:
            message = f"The experiment with {challenger.name} ended, because its {definition} was edited or removed."
            state = stop_challenger(state, arm, context.now, message, None, scenario)
    return state
