"""Hyperparameter search and input ablation of one recipe. No trial sees the offline gate's held-out days."""

import itertools
import logging
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import tomlkit
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from dujour.core.errors import DataValidationError, DujourError, UsageError
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.validation.results import read_validation_results
from dujour.evaluation.holdout_catalog import build_holdout_catalog
from dujour.evaluation.ranking_metrics import evaluate_recommender
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.evaluation.splits import HoldoutSplit, split_by_time
from dujour.features.compute import FeatureSource
from dujour.features.sql_views.compiler import compile_views
from dujour.features.sql_views.files import read_view_files
from dujour.pipeline.evaluate import OUTPUT_DIRECTORY, SNAPSHOT_DIRECTORY, train_and_load_model
from dujour.pipeline.launchers.fork_server import share_fork_server
from dujour.pipeline.run import choose_day, get_run_directory
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.pipeline.steps.train import run_training_job
from dujour.pipeline.user_deletion import erase_after_step
from dujour.recommend.recommender import Recommender
from dujour.registry.recipes import Recipe, SearchRange, load_recipe, load_tuning_config, read_recipe_values
from dujour.snapshot.training_job import TrainingJob, TrainingResult
from dujour.storage.atomic_files import write_text
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

TARGET_TRIAL_COUNT = 12  # The total budget is divided by this if `training.budget` does not set a trial's duration.
MIN_TRIAL_COUNT = 4  # No trial trains for longer than the total budget divided by this.
RANDOM_TRIAL_COUNT = 4
MAX_INITIAL_FAILURES = 3
MAX_NAME_PREFIX_LENGTH = 30


class TrialResult(NamedTuple):
    overrides: dict[str, Any]
    metric_name: str
    value: float

    def to_dict(self) -> dict[str, Any]:
        return {"changes": self.overrides, self.metric_name: self.value}


class SearchResult(NamedTuple):
    baseline: TrialResult  # the unmodified recipe
    trials: list[TrialResult]  # those that succeeded, which is at least one
    trial_seconds: float

    @property
    def best_trial(self) -> TrialResult:
        return max(self.trials, key=lambda trial: trial.value)


@dataclass
class TrialRunner:
    """Trains variants of `recipe` on the snapshot in `temporary_workspace`, and scores them on `split.held_out`."""

    workspace: Workspace
    temporary_workspace: Workspace  # Its root is a run directory of `workspace`.
    split: HoldoutSplit
    recipe: Recipe
    trial_seconds: float  # The training budget of one trial.
    deadline: float
    durations: list[float] = field(default_factory=list)

    @property
    def has_time_left(self) -> bool:
        """Whether another trial can finish by `deadline`. The first duration includes the sources, and is ignored."""
        return time.monotonic() + max(self.durations[1:], default=self.trial_seconds) < self.deadline

    def _run_job(self, job: TrainingJob) -> TrainingResult:
        result = run_training_job(self.workspace, job)
        get_store(self.workspace).pull_path(job.out)
        return result

    def run_trial(self, overrides: dict[str, Any]) -> TrialResult:
        """Train with `overrides`. The metric is per-user AUC for a model trained on impressions, or else NDCG@10."""
        start_time = time.monotonic()
        recipe = self.recipe.with_overrides(overrides)
        workspace = self.temporary_workspace
        try:
            model, result = train_and_load_model(
                workspace, recipe, self.trial_seconds, self.workspace.root, self._run_job
            )
            features = self.split.train_features
            catalog = build_holdout_catalog(features.places, features.info, workspace.settings)
            scores = evaluate_recommender(Recommender(catalog, model), self.split.held_out)
        finally:
            get_store(self.workspace).remove_path(workspace.root / OUTPUT_DIRECTORY / recipe.key)
            self.durations.append(time.monotonic() - start_time)
        metric_name = "user_auc" if "user_auc" in result.details else "ndcg@10"
        metrics = scores.summarize_metrics() | result.details
        value = float(metrics.get(metric_name, 0))
        logger.info("Trial %d: %s is %.4f with %s.", len(self.durations), metric_name, value, overrides or "no change")
        return TrialResult(overrides, metric_name, value)


@contextmanager
def _open_run_directory(workspace: Workspace) -> Iterator[Path]:
    """Yield a temporary directory in the store, where SageMaker, `dujour forget` and maintenance can reach it."""
    directory = get_run_directory(workspace, f"tuning-{uuid.uuid4().hex}")
    with erase_after_step(workspace):
        try:
            yield directory
        finally:
            get_store(workspace).remove_path(directory)


@contextmanager
def _open_trial_runner(
    workspace: Workspace, recipe: Recipe, budget: float, target_trial_count: int
) -> Iterator[TrialRunner]:
    """Yield a runner whose validation days precede the offline gate's cutoff date. `budget` is in seconds."""
    deadline = time.monotonic() + budget
    sql_views = compile_views(read_view_files(workspace.paths.sql_views), workspace.settings.schema)
    ingest_sources(workspace)
    log = EventLog.open(workspace)
    last_day = choose_day(workspace, log)
    failed_days = read_validation_results(workspace).failed_days
    with share_fork_server(), _open_run_directory(workspace) as root:
        days = [day for day in log.days if day <= last_day and day not in failed_days]
        with open_engine(workspace.settings) as engine:
            source = FeatureSource(engine, log, days, workspace.settings, sql_views)
            gate_split = split_by_time(
                source, workspace, last_day, source.compute_features(workspace.clock.get_day_end(last_day))
            )
            split = (
                split_by_time(source, workspace, gate_split.last_day, gate_split.train_features) if gate_split else None
            )
            if not gate_split or not split or not (len(split.held_out) or recipe.impression_days):
                raise DataValidationError(
                    "The log is too short: in the days before the offline gate's cutoff, "
                    "no user has an organic like of a new place.",
                    "Retry when the log has more days.",
                )
            features = split.train_features
            # Impressions extend to the gate's cutoff: a model that trains on them is not scored on `split.held_out`.
            if recipe.impression_days:
                features = replace(features, places=gate_split.train_features.places)
            with (
                tempfile.TemporaryDirectory(prefix="dujour-") as example_cache_name,
                get_store(workspace).write_atomically(root / SNAPSHOT_DIRECTORY) as staging_directory,
            ):
                writer = SnapshotWriter(source, workspace, [recipe], Path(example_cache_name))
                writer.write_snapshot(staging_directory, features, gate_split.last_day, split.held_out_days)
        trial_seconds = min(workspace.settings.training.budget or budget / target_trial_count, budget / MIN_TRIAL_COUNT)
        yield TrialRunner(workspace, Workspace(root, workspace.settings), split, recipe, trial_seconds, deadline)


def _build_distribution(values: SearchRange | list[Any]) -> BaseDistribution:
    """Return the Optuna distribution of `values`. A list is sampled by index, because Optuna accepts only scalars."""
    if isinstance(values, SearchRange):
        return FloatDistribution(values.low, values.high, log=True)
    return CategoricalDistribution(range(len(values)))


def _decode_parameters(params: dict[str, Any], search_space: dict[str, Any]) -> dict[str, Any]:
    """Convert Optuna's `params` to recipe overrides. Floats are rounded to three significant digits."""
    return {
        key: values[params[key]] if isinstance(values, list) else float(f"{params[key]:.3g}")
        for key, values in search_space.items()
    }


def _write_tuned_recipe(recipes_directory: Path, recipe_name: str, overrides: dict[str, Any], comment: str) -> Path:
    """Write the recipe with `overrides` under an unused name, so that no deployed recipe is edited."""
    suffixes = (number if number > 1 else "" for number in itertools.count(1))
    prefix = recipe_name[:MAX_NAME_PREFIX_LENGTH]
    candidate_paths = (recipes_directory / f"{prefix}_tuned{suffix}.toml" for suffix in suffixes)
    path = next(candidate for candidate in candidate_paths if not candidate.exists())
    values = read_recipe_values(recipe_name, recipes_directory)[1]
    write_text(path, f"# {comment}\n\n" + tomlkit.dumps(values | overrides))
    return path


def search_hyperparameters(
    workspace: Workspace, recipe: Recipe, search_space: dict[str, Any], budget: float, sampler_seed: int
) -> SearchResult:
    """Run trials of `recipe` with overrides from `search_space`, for `budget` seconds.

    The first trial is the unmodified recipe. A second trial always runs, even if it exceeds `budget`.

    Raises:
        DataValidationError: If the log is too short for a validation window.
        DujourError: If every trial with overrides fails.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=sampler_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    results = []
    last_error = None
    with _open_trial_runner(workspace, recipe, budget, TARGET_TRIAL_COUNT) as runner:
        baseline = runner.run_trial({})
        while runner.has_time_left or not study.trials:
            trial = study.ask({key: _build_distribution(values) for key, values in search_space.items()})
            overrides = _decode_parameters(trial.params, search_space)
            try:
                results.append(runner.run_trial(overrides))
                study.tell(trial, results[-1].value)
            except DujourError as error:
                last_error = error
                logger.warning("The trial of %s failed. %s", overrides, error)
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                if not results and len(study.trials) >= MAX_INITIAL_FAILURES:
                    break
    if not results:
        raise DujourError(f"Every trial with changed settings failed. {last_error}", "Check the recipe's [tune] table.")
    return SearchResult(baseline, results, runner.trial_seconds)


def tune_recipe(workspace: Workspace, recipe_name: str, budget: float) -> dict[str, Any]:
    """Search the recipe's `[tune]` space for `budget` seconds, write the best trial as a recipe, and return a report.

    Raises:
        UsageError: If the recipe has no search space.
        DujourError: If every trial with overrides fails.
    """
    recipes_directory = workspace.paths.recipes
    search_space = load_tuning_config(recipe_name, recipes_directory).space
    if not search_space:
        raise UsageError(f"The recipe {recipe_name} has nothing to tune.", "Add a [tune] table with a search space.")
    recipe = load_recipe(recipe_name, recipes_directory)
    search = search_hyperparameters(workspace, recipe, search_space, budget, workspace.settings.training.seed)
    baseline = search.baseline
    best_result = search.best_trial
    comment = (
        f"The best of {len(search.trials)} trials of {search.trial_seconds:.0f} s, where "
        f"{best_result.metric_name} is {best_result.value:.4f}, against {baseline.value:.4f} for {recipe_name}."
    )
    path = _write_tuned_recipe(recipes_directory, recipe_name, best_result.overrides, comment)
    return {
        "recipe": path.stem,
        "file": path,
        "measure": best_result.metric_name,
        "before": baseline.value,
        "after": best_result.value,
        "changes": best_result.overrides,
        "trials": [result.to_dict() for result in search.trials],
    }


def ablate_inputs(workspace: Workspace, recipe_name: str, budget: float) -> dict[str, Any]:
    """Train the recipe once without each of its inputs within `budget` seconds, and return a report.

    A final trial repeats the unmodified recipe with another seed, to estimate the seed noise in the differences.

    Raises:
        UsageError: If the recipe's `[tune]` table lists no `inputs`.
    """
    input_names = load_tuning_config(recipe_name, workspace.paths.recipes).inputs
    if not input_names:
        raise UsageError(
            f"The recipe {recipe_name} has no inputs to ablate.", "List them as `inputs` in its [tune] table."
        )
    settings = workspace.settings
    trial_count = len(input_names) + 2
    recipe = load_recipe(recipe_name, workspace.paths.recipes)
    with _open_trial_runner(workspace, recipe, budget, 2 * trial_count) as runner:
        baseline = runner.run_trial({})
        ablated_values = {name: runner.run_trial({name: False}).value for name in input_names if runner.has_time_left}
        reseeded_training = settings.training.replace(seed=(settings.training.seed + 1) % 2**31)
        reseeded_settings = settings.replace(training=reseeded_training)
        runner.temporary_workspace = Workspace(runner.temporary_workspace.root, reseeded_settings)
        reseeded_value = runner.run_trial({}).value if runner.has_time_left else None
    rows = [
        {"input": name, "without": value, "worth": baseline.value - value} for name, value in ablated_values.items()
    ]
    return {
        "measure": baseline.metric_name,
        "whole": baseline.value,
        "another_seed": reseeded_value,
        "inputs": sorted(rows, key=lambda row: -row["worth"]),
        "not_tried": [name for name in input_names if name not in ablated_values],
    }
