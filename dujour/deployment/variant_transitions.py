"""Pure state transitions of a scenario's variants: an operator's actions, and the results of a daily run."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime

from dujour.core.errors import DujourError, UsageError
from dujour.core.experiment_results import OnlineEvaluation
from dujour.core.settings import MAX_CHALLENGERS, Settings
from dujour.deployment.experiment import format_command
from dujour.deployment.experiment_decisions import apply_interim_analyses
from dujour.deployment.experiment_lifecycle import deploy_variant, end_experiment, start_experiment, stop_edited_arms
from dujour.deployment.state import DeploymentState, NotificationKind
from dujour.deployment.transition_context import TransitionContext
from dujour.deployment.transitions import require_no_experiment
from dujour.deployment.variant import BASE_VARIANT, Variant, list_variants


def find_variants(settings: Settings, scenario: str, names: Sequence[str] = ()) -> list[Variant]:
    """Return the variants of `scenario` that `names` lists, without duplicates.

    Raises:
        UsageError: If `settings` lack the scenario or one of the variants.
    """
    variants = list_variants(settings, scenario)
    if not variants:
        known_text = f" The scenarios are: {', '.join(settings.scenarios)}." if settings.scenarios else ""
        raise UsageError(
            f"There is no scenario named {scenario!r}.", f"Add it under `[scenarios]` in dujour.toml.{known_text}"
        )
    for name in names:
        if name not in variants:
            raise UsageError(
                f"The scenario {scenario!r} has no variant named {name!r}. Its variants are: {', '.join(variants)}.",
                f"Add it under `[scenarios.{scenario}.variants]` in dujour.toml.",
            )
    return [variants[name] for name in dict.fromkeys(names)]


def _apply_settings(state: DeploymentState, scenario: str, context: TransitionContext) -> DeploymentState:
    """Stop the arms of `scenario` that were edited, and record that BASE_VARIANT replaces a removed variant."""
    state = stop_edited_arms(state, context, scenario)
    variant = state.get_scenario(scenario).variant
    if variant == BASE_VARIANT or variant in list_variants(context.settings, scenario):
        return state
    message = f"The promoted variant {variant} was removed from the settings, so {BASE_VARIANT} replaces it."
    state = state.replace_in_scope(scenario, variant=BASE_VARIANT, rollback_history=[])
    return state.append_change(context.now, message, "rollback", scenario)


def apply_scenario_evaluations(
    state: DeploymentState, evaluations: Mapping[str, OnlineEvaluation], day: date, context: TransitionContext
) -> DeploymentState:
    """Apply the current settings to every scenario, and then its entry of `evaluations`, the results of `day`."""
    for scenario in state.scenarios:
        state = _apply_settings(state, scenario, context)
        if scenario in evaluations:
            state = apply_interim_analyses(state, evaluations[scenario], day, context, scenario)
    return state


def start_variant_experiment(
    state: DeploymentState, scenario: str, names: Sequence[str], context: TransitionContext
) -> DeploymentState:
    """Start an experiment in which the variants `names` challenge the one that `scenario` serves.

    Raises:
        UsageError: If a name is unknown or the incumbent's, there are over MAX_CHALLENGERS names, no release is
            deployed, the metric is not of places, or the scenario has an experiment.
    """
    challengers = find_variants(context.settings, scenario, names)
    if len(challengers) > MAX_CHALLENGERS:
        raise UsageError(
            f"An experiment has at most {MAX_CHALLENGERS} challengers, got {len(challengers)}.", "Name fewer variants."
        )
    if context.settings.experiment.role == "similar":
        raise UsageError(
            f"The metric {context.settings.experiment.metric!r} measures similar users, and a scenario lists places.",
            "Pass another one, such as `--metric clicks`.",
        )
    if state.champion is None:
        raise UsageError("No release is deployed, so no list can be tested.", "Run `dujour run` first.")
    state = _apply_settings(state, scenario, context)
    require_no_experiment(state, scenario)
    incumbent = state.get_scenario(scenario).variant
    if incumbent in names:
        raise UsageError(f"{incumbent} is the incumbent, and cannot challenge itself.", "Name another variant.")
    return start_experiment(state, challengers, context, scenario=scenario)


def _record_intervention(
    state: DeploymentState, scenario: str, now: datetime, message: str, kind: NotificationKind
) -> DeploymentState:
    """Append `message` to the change log, and end the experiment of `scenario`, if any."""
    experiment = state.get_experiment(scenario)
    if experiment:
        message += f" That ends the experiment with {experiment.challenger_names}."
    return end_experiment(state, now, message, kind, scenario=scenario)


def promote_variant(
    state: DeploymentState, scenario: str, name: str, settings: Settings, now: datetime
) -> DeploymentState:
    """Make `scenario` serve the variant `name` at an operator's request.

    Raises:
        UsageError: If the settings lack the scenario or the variant.
    """
    find_variants(settings, scenario, [name])
    if state.get_scenario(scenario).variant == name:
        return state
    state = _record_intervention(state, scenario, now, f"An operator promoted {name}.", "promotion")
    return deploy_variant(state, scenario, name)


def roll_back_variant(state: DeploymentState, scenario: str, settings: Settings, now: datetime) -> DeploymentState:
    """Restore the newest variant in the rollback history of `scenario` that the settings still have.

    Raises:
        DujourError: If there is no such variant, or the settings lack the scenario.
    """
    find_variants(settings, scenario)
    deployment = state.get_scenario(scenario)
    restorable_names = list_variants(settings, scenario).keys() - {deployment.variant}
    history = [name for name in deployment.rollback_history if name in restorable_names]
    if not history:
        raise DujourError(
            f"The scenario {scenario!r} has no earlier variant: its rollback history is empty.",
            f"{format_command('promote VARIANT', scenario)} deploys another variant.",
        )
    *remaining_history, target = history
    message = f"An operator rolled back from {deployment.variant} to {target}."
    state = _record_intervention(state, scenario, now, message, "rollback")
    return state.replace_in_scope(scenario, variant=target, rollback_history=remaining_history)
