"""Tunes the champion and proposes the next challenger, for `dujour propose` and the weekly DAG."""

from typing import Any, NamedTuple

from dujour.core.workspace import Workspace
from dujour.deployment.challenger_queue import record_tuning_run
from dujour.deployment.proposal import Proposal
from dujour.deployment.run_status import TUNING_STEP, StepStatus, get_step_lock_path, record_step_status
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.deployment.state_updates import apply_transition
from dujour.evaluation.gate import MIN_RELATIVE_GAIN
from dujour.monitoring.notifications import send_alerts
from dujour.pipeline.tuning import SearchResult, search_hyperparameters
from dujour.pipeline.user_deletion import erase_after_step
from dujour.registry.recipes import Recipe, load_configured_recipes, load_tuning_config, read_recipe_values
from dujour.registry.releases import ReleaseRegistry, find_newest_releases
from dujour.storage.factory import get_store


class TuningTarget(NamedTuple):
    recipe: Recipe  # the recipe that the proposal derives from
    stage: Recipe  # the part that is tuned: `recipe` itself, or one of its sources
    search_space: dict[str, Any]


class TuningReport(NamedTuple):
    text: str
    proposal: Proposal | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `dujour propose --json`."""
        return {"proposal": self.proposal.to_dict() if self.proposal else None, "text": self.text}


def _load_search_space(workspace: Workspace, recipe: Recipe) -> dict[str, Any]:
    """Return the search space of the recipe's file, or its model's if the file is gone or names another model."""
    directory = workspace.paths.recipes
    has_file = (directory / f"{recipe.base_name}.toml").is_file()
    has_same_model = has_file and read_recipe_values(recipe.base_name, directory)[1]["model"] == recipe.model
    return load_tuning_config(recipe.base_name if has_same_model else recipe.model, directory).space


def _list_other_recipes(workspace: Workspace, state: DeploymentState) -> list[Recipe]:
    """Return the configured recipes that have a release and are not excluded for good, by descending NDCG@10."""
    newest_releases = find_newest_releases(ReleaseRegistry(workspace).list_manifests())
    recipes = [
        recipe
        for recipe in load_configured_recipes(workspace).values()
        if recipe.name in newest_releases and (recipe.key not in state.denylist or recipe.key in state.last_results)
    ]
    return sorted(recipes, key=lambda recipe: -newest_releases[recipe.name].offline.scores.get("ndcg@10", 0))


def choose_target(workspace: Workspace, state: DeploymentState) -> TuningTarget | None:
    """Return what to tune: the incumbent, or if it has no search space, the best other recipe that has one.

    Successive tuning runs rotate through a ranker and its sources, since its retrievers have most of its parameters.
    """
    incumbent = state.arms.get(workspace.settings.experiment.role)
    if incumbent is None:
        return None
    for recipe in (incumbent.recipe, *_list_other_recipes(workspace, state)):
        stages = (recipe, *recipe.sources)
        all_targets = (TuningTarget(recipe, stage, _load_search_space(workspace, stage)) for stage in stages)
        targets = [target for target in all_targets if target.search_space]
        if targets:
            return targets[state.tuning_count % len(targets)]
    return None


def build_proposed_recipe(target: TuningTarget, overrides: dict[str, Any], number: int) -> Recipe:
    """Return `target.recipe` with `overrides` applied to `target.stage`, named after the tuning run `number`."""
    tuned_stage = target.stage.with_overrides(overrides).as_proposal(number)
    if target.stage == target.recipe:
        return tuned_stage
    sources = [tuned_stage if source == target.stage else source for source in target.recipe.sources]
    return target.recipe.with_sources(sources).as_proposal(number)


def _build_report(workspace: Workspace, target: TuningTarget, search: SearchResult, number: int) -> TuningReport:
    """Propose the best trial that changes a setting, unless it is worse than the baseline by more than seed noise."""
    settings = target.stage.settings
    changed_trials = [trial for trial in search.trials if settings | trial.overrides != settings]
    best_trial = max(changed_trials, key=lambda trial: trial.value, default=None)
    baseline = search.baseline
    if best_trial is None or best_trial.value < (1 - MIN_RELATIVE_GAIN) * baseline.value:
        return TuningReport(
            f"Tuning proposes no challenger: none of {len(search.trials)} trials of {target.stage.name} has other "
            f"settings and comes within {MIN_RELATIVE_GAIN:.0%} of its {baseline.metric_name} of {baseline.value:.4f}."
        )
    proposal = Proposal(
        recipe=build_proposed_recipe(target, best_trial.overrides, number),
        day=workspace.clock.now().astimezone(workspace.clock.zone).date(),
        tuned_name=target.stage.name,
        overrides=best_trial.overrides,
        metric_name=best_trial.metric_name,
        baseline_score=baseline.value,
        score=best_trial.value,
        trial_count=len(search.trials),
    )
    return TuningReport(f"Tuning proposes a challenger. {proposal.summary}", proposal)


def _tune_and_store_proposal(workspace: Workspace, budget: float | None) -> TuningReport:
    settings = workspace.settings
    state = read_state(workspace)
    target = choose_target(workspace, state)
    if target is None:
        return TuningReport(
            "There is nothing to tune: no released recipe has a search space. "
            "Add a [tune] table to a recipe in `training.recipes`, and run `dujour run`."
        )
    number = state.tuning_count + 1
    budget = budget or settings.improvement.tuning_budget
    sampler_seed = settings.training.seed + number  # Otherwise every week would repeat the same random trials.
    search = search_hyperparameters(workspace, target.stage, target.search_space, budget, sampler_seed)
    report = _build_report(workspace, target, search, number)
    apply_transition(
        workspace, lambda state: record_tuning_run(state, report.proposal, workspace.clock.now(), report.text)
    )
    return report


def propose_challenger(workspace: Workspace, budget: float | None = None) -> TuningReport:
    """Tune for `budget` seconds, by default `improvement.tuning_budget`, and store the proposal in the state.

    The next daily run trains it. Trials are scored on days before the offline gate's cutoff.

    Raises:
        DataValidationError: If the log is too short for a validation window.
        DujourError: If every trial fails.
    """
    status = StepStatus(step=TUNING_STEP)
    try:
        with (
            get_store(workspace).acquire_lock(get_step_lock_path(workspace, status)),
            erase_after_step(workspace),  # The recorded error may contain a user id.
            record_step_status(workspace, status),
        ):
            return _tune_and_store_proposal(workspace, budget)
    except Exception:
        send_alerts(workspace)
        raise
