"""An operator's actions on the champion, on the scenarios' variants and on experiments."""

import logging
import time
from collections.abc import Sequence

from dujour.core.errors import UsageError
from dujour.core.settings import MAX_CHALLENGERS, ExperimentSettings
from dujour.core.settings.scenarios import get_table_name
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import read_deleted_users
from dujour.deployment import transitions, variant_transitions
from dujour.deployment.experiment import Experiment
from dujour.deployment.promotion_policy import create_arm
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import load_active_recipes, read_state, replace_lost_state
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.transition_context import TransitionContext
from dujour.registry.releases import Manifest, ReleaseRegistry, find_newest_releases
from dujour.storage.replicated_record import RecordLostError

logger = logging.getLogger(__name__)


def _build_context(workspace: Workspace, experiment_config: ExperimentSettings | None = None) -> TransitionContext:
    settings = workspace.settings.replace(experiment=experiment_config or workspace.settings.experiment)
    recipe_keys = {recipe.key for recipe in load_active_recipes(workspace).values()}
    return TransitionContext(workspace.clock.now(), workspace.clock.get_yesterday(), settings, recipe_keys)


def _find_newest_release(workspace: Workspace, recipe_name: str) -> Manifest:
    """Verify the newest release of `recipe_name` and return its manifest, even if it failed the offline gate."""
    registry = ReleaseRegistry(workspace)
    newest_by_recipe = find_newest_releases(registry.list_manifests())
    if recipe_name not in newest_by_recipe:
        released_names = ", ".join(sorted(newest_by_recipe))
        hint = f"These recipes have one: {released_names}." if released_names else "Run `dujour run` first."
        raise UsageError(f"{recipe_name!r} has no release.", hint)
    newest = newest_by_recipe[recipe_name]
    registry.fetch_verified(newest.number)
    if not newest.offline.passed:
        logger.warning("Release %d failed the offline gate: %s", newest.number, newest.offline.reason)
    return newest


def _build_initial_state(workspace: Workspace) -> DeploymentState:
    """Return a state without a champion, holding what can be recomputed from the rest of the workspace."""
    newest_by_recipe = find_newest_releases(ReleaseRegistry(workspace).list_manifests())
    similar_release = newest_by_recipe.get(workspace.settings.training.similar)
    return DeploymentState(
        revision=int(time.time()),  # Running servers must not mistake it for a revision that they have loaded.
        deleted_user_count=len(read_deleted_users(workspace).marks),
        similar=create_arm(similar_release) if similar_release else None,
    )


def promote_recipe(workspace: Workspace, recipe_name: str) -> None:
    """Make the newest release of `recipe_name` the champion, in a new state if the stored one is lost."""
    arm = create_arm(_find_newest_release(workspace, recipe_name))
    try:
        read_state(workspace)
    except RecordLostError as error:
        logger.warning("%s Starting a new state.", error.cause)
        replace_lost_state(workspace, _build_initial_state(workspace))
    apply_transition(workspace, lambda state: transitions.promote_arm(state, arm, workspace.clock.now()))


def _validate_variants(workspace: Workspace, scenario: str, names: Sequence[str]) -> None:
    """Raise a UsageError unless `scenario` has the variants `names`, and their rules are valid for the catalog."""
    from dujour.operations.scenario_check import validate_rules  # It imports Feast, which is slow to load.

    variant_transitions.find_variants(workspace.settings, scenario, names)
    scenario_settings = workspace.settings.scenarios[scenario]
    rules_by_table = {get_table_name(scenario, name): scenario_settings.resolve_variant(name) for name in names}
    for note in validate_rules(workspace, rules_by_table):
        logger.warning("%s", note)


def promote_by_name(workspace: Workspace, name: str, scenario: str | None) -> None:
    """Make `scenario` serve its variant `name`, or if `scenario` is None, promote the recipe `name`."""
    if scenario is None:
        promote_recipe(workspace, name)
        return
    _validate_variants(workspace, scenario, [name])
    settings = workspace.settings
    now = workspace.clock.now()
    apply_transition(workspace, lambda state: variant_transitions.promote_variant(state, scenario, name, settings, now))


def roll_back(workspace: Workspace, scenario: str | None = None) -> None:
    """Restore the previous variant of `scenario`, or if it is None, the previous releases, after verifying them."""

    def roll_back_and_verify(state: DeploymentState) -> DeploymentState:
        if scenario is not None:
            return variant_transitions.roll_back_variant(state, scenario, workspace.settings, workspace.clock.now())
        state = transitions.roll_back(state, workspace.clock.now())
        for arm in state.arms.values():
            ReleaseRegistry(workspace).fetch_verified(arm.release)
        return state

    apply_transition(workspace, roll_back_and_verify)


def start_experiment(
    workspace: Workspace,
    recipe_names: Sequence[str],
    experiment_config: ExperimentSettings,
    *,
    interleave: bool = False,
) -> None:
    """Start an experiment with the newest releases of `recipe_names`. `interleave` adds an interleaving pre-test.

    Raises:
        UsageError: If there are more than MAX_CHALLENGERS recipes, or one has no eligible release.
    """
    context = _build_context(workspace, experiment_config)
    manifests = [_find_newest_release(workspace, name) for name in dict.fromkeys(recipe_names)]
    if len(manifests) > MAX_CHALLENGERS:
        raise UsageError(
            f"An experiment has at most {MAX_CHALLENGERS} challengers, got {len(manifests)}.", "Name fewer recipes."
        )
    for manifest in manifests:
        if manifest.recipe.key not in context.configured_keys:
            raise UsageError(
                f"{manifest.recipe.name} has been edited or removed since its last release.",
                "List it in `training.recipes`, and run `dujour run` first.",
            )
        if experiment_config.role == "similar" and not manifest.has_user_embeddings:
            raise UsageError(
                f"Release {manifest.number} of {manifest.recipe.name} cannot suggest users: it has no user embeddings.",
                'Set `experiment.metric = "follows"`, and run `dujour run`. `popular` never has any.',
            )
    arms = [create_arm(manifest) for manifest in manifests]
    apply_transition(
        workspace, lambda state: transitions.start_manual_experiment(state, arms, context, interleave=interleave)
    )


def start_variant_experiment(
    workspace: Workspace, scenario: str, variant_names: Sequence[str], experiment_config: ExperimentSettings
) -> None:
    """Start an experiment in which `variant_names` challenge the variant that `scenario` serves."""
    _validate_variants(workspace, scenario, variant_names)
    context = _build_context(workspace, experiment_config)
    apply_transition(
        workspace, lambda state: variant_transitions.start_variant_experiment(state, scenario, variant_names, context)
    )


def stop_experiment(workspace: Workspace, scenario: str | None = None) -> None:
    apply_transition(
        workspace, lambda state: transitions.stop_experiment(state, workspace.clock.now(), scenario=scenario)
    )


def approve_winner(workspace: Workspace, scenario: str | None = None) -> None:
    apply_transition(
        workspace, lambda state: transitions.approve_winner(state, _build_context(workspace), scenario=scenario)
    )


def select_approval_request(state: DeploymentState) -> Experiment | None:
    """Return the experiment whose winner Airflow asks about. Several rotate by day, so that none blocks the others."""
    experiments = [experiment for experiment in state.experiments if experiment.winner]
    day_number = state.day.toordinal() if state.day else 0
    return experiments[day_number % len(experiments)] if experiments else None


def apply_approval_response(workspace: Workspace, experiment_id: str, actor: str, *, approved: bool) -> None:
    """Apply the response of `actor` to Airflow's approval request. It is ignored if the experiment has ended."""

    def apply_response(state: DeploymentState) -> DeploymentState:
        experiment = next((current for current in state.experiments if current.id == experiment_id), None)
        if experiment is None:
            logger.info("The experiment %s has already ended.", experiment_id)
            return state
        context = _build_context(workspace)
        if approved:
            return transitions.approve_winner(state, context, actor, experiment.scenario)
        return transitions.stop_experiment(state, context.now, actor, experiment.scenario)

    apply_transition(workspace, apply_response)
