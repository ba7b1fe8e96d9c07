"""The `train_RECIPE` steps."""

import logging
import os
from pathlib import Path

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError
from dujour.core.process import cancellation_event
from dujour.core.workspace import Workspace
from dujour.deployment.state_store import read_state
from dujour.pipeline.launchers import local
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.run_files import get_job_directory
from dujour.registry.recipes import BASELINE, Recipe, expand_sources
from dujour.snapshot.training_job import RESULT_FILE, TrainingJob, TrainingResult
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_CHAMPION_CODE_HINT = (
    "The job ran the code that the champion was promoted with, not the current files. To stop retraining it, "
    "promote another recipe, for example with `dujour promote popular`, and run the day again."
)


class _ProposalFailure(FrozenModel):
    error_type: str  # only the class name, because the message may contain a user's id


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_training_job(workspace: Workspace, job: TrainingJob) -> TrainingResult:
    """Run `job` locally or on SageMaker unless its result is stored, and return the result."""
    store = get_store(workspace)
    sagemaker_settings = workspace.settings.sagemaker
    if not store.has_path(job.out / RESULT_FILE):
        if sagemaker_settings.image and job.recipe.base_name not in sagemaker_settings.local:
            from dujour.pipeline.launchers import sagemaker

            sagemaker.run_sagemaker_job(workspace, job)
        else:
            for input_directory in (job.snapshot, *job.sources):
                store.pull_path(input_directory)
            local.run_local_job(job)
        store.push_path(job.tensorboard)
        store.push_path(job.out)
    return store.read_record(job.out / RESULT_FILE, TrainingResult)


def _get_failure_path(workspace: Workspace, run: PipelineRun, recipe: Recipe) -> Path:
    return run.get_directory(workspace) / "failed" / f"{recipe.key}.json"


def exclude_failed_proposals(workspace: Workspace, run: PipelineRun) -> PipelineRun:
    """Return `run` without the proposals that have failed to train, or whose source has."""

    def has_failed(recipe: Recipe) -> bool:
        return recipe.is_proposal and get_store(workspace).has_path(_get_failure_path(workspace, run, recipe))

    recipes = [recipe for recipe in run.recipes if not any(map(has_failed, expand_sources([recipe])))]
    return run.replace(recipes=recipes)


def _is_optional(workspace: Workspace, recipe: Recipe) -> bool:
    """Return whether `recipe` is a proposal that neither the champion nor the model for similar users needs."""
    if not recipe.is_proposal:
        return False
    state = read_state(workspace)
    required_recipes = expand_sources(arm.recipe for arm in (state.champion, state.similar) if arm)
    return all(recipe.key != required.key for required in required_recipes)


def train_recipe(workspace: Workspace, run: PipelineRun, recipe_name: str) -> None:
    """Train each recipe of `run` that is named `recipe_name`, and each proposal that derives from it.

    Nobody has reviewed a proposal, so the run continues without one that fails, unless it has been promoted.

    Jobs run concurrently and divide the CPUs among them, because small matrices use one core far more efficiently
    than several. Recipes with sources run after the others, and divide the CPUs among themselves.
    """
    recipes = expand_sources(run.recipes)
    source_keys = {source.key for recipe in recipes for source in recipe.sources}
    configured_recipes = [recipe for recipe in run.recipes if recipe.key in run.configured]
    configured_keys = {recipe.key for recipe in expand_sources(configured_recipes)}
    for recipe in recipes:
        if recipe.base_name != recipe_name:
            continue
        concurrent_names = {other.base_name for other in recipes if bool(other.sources) == bool(recipe.sources)}
        concurrent_names.discard(BASELINE)
        job = TrainingJob(
            snapshot=run.get_snapshot_directory(workspace),
            out=get_job_directory(workspace, run, recipe),
            tensorboard=workspace.paths.tensorboard / run.id / recipe.key,
            recipe=recipe,
            seed=workspace.settings.training.seed,
            budget=run.budget,
            threads=max(1, get_cpu_count() // max(1, len(concurrent_names))),
            sources=[get_job_directory(workspace, run, source) for source in recipe.sources],
            is_source=recipe.key in source_keys,
            base=workspace.root,
        )
        try:
            result = run_training_job(workspace, job)
        except DujourError as error:
            if not cancellation_event.is_set() and _is_optional(workspace, recipe):
                logger.warning("The run continues without the proposal %s. %s", recipe.name, error.cause)
                failure = _ProposalFailure(error_type=type(error).__name__)
                get_store(workspace).write_record(_get_failure_path(workspace, run, recipe), failure)
                continue
            if recipe.code and recipe.key not in configured_keys:
                raise type(error)(error.cause, f"{error.hint} {_CHAMPION_CODE_HINT}".strip()) from None
            raise
        logger.info("%s: trained in %.1f s", recipe.name, result.train_seconds)
