"""The `offline_gate` step: compares each evaluation model with its baselines on held-out days."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError
from dujour.core.process import import_tensorflow
from dujour.core.sql_features import list_user_columns
from dujour.core.workspace import Workspace
from dujour.deployment.arm import Arm
from dujour.deployment.state_store import read_state
from dujour.evaluation.gate import block_if_untrained, run_offline_gate, run_similar_user_gate
from dujour.evaluation.held_out_impressions import HeldOutImpressions
from dujour.evaluation.history_length_metrics import summarize_by_history_length
from dujour.evaluation.holdout_catalog import build_holdout_catalog
from dujour.evaluation.next_visit_metrics import GATE_EVENT_COUNT, NextVisitSample
from dujour.evaluation.ranking_metrics import RankingScores, evaluate_recommender
from dujour.evaluation.similar_user_metrics import evaluate_similar_users, sample_pool_and_query_users
from dujour.inference.loaded_model import LoadedModel
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.run_files import (
    SNAPSHOT_USER_COLUMNS,
    fetch_model_directory,
    get_job_directory,
    read_probe_info,
    read_snapshot_table,
)
from dujour.pipeline.steps.features import read_cutoff_date
from dujour.ranking.history import HISTORY_FEATURES
from dujour.recommend.catalog import Catalog
from dujour.recommend.recommender import Recommender
from dujour.registry.artifacts import EVAL_MODEL
from dujour.registry.recipes import BASELINE, Recipe
from dujour.registry.releases import OfflineGateResult, ReleaseRegistry, SimilarUsersGateResult
from dujour.snapshot.example_schema import EXAMPLES_DIRECTORY
from dujour.snapshot.layout import PROBE_DIRECTORY
from dujour.snapshot.training_job import RESULT_FILE, TrainingResult
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

OFFLINE_GATE_FILE = "offline.json"


class OfflineGateOutput(FrozenModel):
    verdicts: dict[str, OfflineGateResult]  # The keys are recipe keys.


def _find_deployed_eval_model(
    workspace: Workspace, arms: Iterable[Arm], recipe_name: str, cutoff_date: date
) -> Path | None:
    """Return the evaluation model of the recipe's release in `arms`, if it was trained up to `cutoff_date` at most.

    The release's serving model cannot be compared, because it was trained on the held-out days.
    """
    registry = ReleaseRegistry(workspace)
    for arm in arms:
        if arm.recipe.name == recipe_name:
            try:
                release_cutoff_date = registry.read_manifest(arm.release).offline.cut
                if release_cutoff_date and release_cutoff_date <= cutoff_date:
                    return registry.fetch_verified(arm.release) / EVAL_MODEL
                return None
            except DujourError as error:  # A corrupt release must not block its replacement.
                logger.warning("%s", error)
    return None


def is_similar_users_model(workspace: Workspace, recipe: Recipe) -> bool:
    """Return whether `recipe` serves similar users, or may compete for that role in an experiment."""
    settings = workspace.settings
    state = read_state(workspace)
    experiment_configs = [settings.experiment]
    if state.running_experiment:
        experiment_configs.append(state.running_experiment.config)
    may_compete = recipe.name != BASELINE and any(config.role == "similar" for config in experiment_configs)
    return may_compete or recipe.name in (settings.training.similar, state.get_similar_recipe_name(settings.training))


def _compare_similar_users(
    workspace: Workspace, run: PipelineRun, recipe: Recipe, cutoff_date: date
) -> SimilarUsersGateResult:
    settings = workspace.settings
    arm = read_state(workspace).similar
    users = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/users", SNAPSHOT_USER_COLUMNS)
    held_out = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/held_out")
    pool, query_users = sample_pool_and_query_users(users, held_out, settings.serving, settings.training.seed)
    deployed_directory = _find_deployed_eval_model(workspace, [arm] if arm else [], recipe.name, cutoff_date)
    candidate_directory = fetch_model_directory(workspace, run, recipe, EVAL_MODEL)
    candidate_lift = evaluate_similar_users(LoadedModel(candidate_directory), pool, query_users)
    deployed_lift = None
    if deployed_directory:
        deployed_lift = evaluate_similar_users(LoadedModel(deployed_directory), pool, query_users)
    return run_similar_user_gate(candidate_lift, deployed_lift)


def _read_held_out_impressions(
    workspace: Workspace, run: PipelineRun, catalog: Catalog, cutoff_date: date
) -> HeldOutImpressions | None:
    """Read the snapshot's examples after `cutoff_date`. It has none unless a recipe sets `impression_days`."""
    store = get_store(workspace)
    settings = workspace.settings
    files = store.list_files(run.get_snapshot_directory(workspace) / EXAMPLES_DIRECTORY, "*.tfrecord")
    held_out_files = [file for file in files if date.fromisoformat(file.path.stem) > cutoff_date]
    return HeldOutImpressions.from_files(sorted(store.fetch_files(held_out_files)), catalog, settings.training.seed)


def _build_replays(
    workspace: Workspace, run: PipelineRun, catalog: Catalog, cutoff_date: date
) -> tuple[NextVisitSample, HeldOutImpressions | None]:
    """Return the held-out visits and impressions, each with its user's history up to its time."""
    settings = workspace.settings
    events = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/events")
    info = read_probe_info(workspace, run)
    user_columns = ["user_id", *HISTORY_FEATURES, *info.attributes.users, *list_user_columns(info.sql_features)]
    users = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/users", user_columns)
    next_visits = NextVisitSample.from_events(events, users, catalog, settings, GATE_EVENT_COUNT)
    impressions = _read_held_out_impressions(workspace, run, catalog, cutoff_date)
    return next_visits, impressions.replay_histories(users, events, settings) if impressions else None


def _compare_models(workspace: Workspace, run: PipelineRun, cutoff_date: date) -> dict[str, OfflineGateResult]:
    """Return each recipe's gate result on the events after `cutoff_date`, by recipe key."""
    places = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/places")
    catalog = build_holdout_catalog(places, read_probe_info(workspace, run), workspace.settings)
    held_out = read_snapshot_table(workspace, run, f"{PROBE_DIRECTORY}/held_out")
    next_visits, impressions = _build_replays(workspace, run, catalog, cutoff_date)

    def score_recommender(recommender: Recommender, recipe: Recipe) -> RankingScores:
        scores = evaluate_recommender(recommender, held_out)
        if impressions is None:
            return scores
        user_aucs = impressions.compute_user_aucs(recommender)
        return replace(scores, user_aucs=user_aucs, is_click_model=recipe.impression_days > 0)

    def score_candidate(recipe: Recipe) -> tuple[RankingScores, dict[str, float]]:
        """Return the scores that decide, and the metrics that are only reported."""
        recommender = Recommender(catalog, LoadedModel(fetch_model_directory(workspace, run, recipe, EVAL_MODEL)))
        scores = score_recommender(recommender, recipe)
        return scores, next_visits.compute_metrics(recommender) | summarize_by_history_length(scores.ndcg, held_out)

    scores_by_key = {}
    reported_metrics = {}
    for recipe in run.recipes:
        scores_by_key[recipe.key], reported_metrics[recipe.key] = score_candidate(recipe)
    baseline_scores = next(scores_by_key[recipe.key] for recipe in run.recipes if recipe.name == BASELINE)
    gate_results = {}
    for recipe in run.recipes:
        arms = read_state(workspace).arms.values()
        deployed_directory = _find_deployed_eval_model(workspace, arms, recipe.name, cutoff_date)
        deployed_scores = None
        if deployed_directory:
            deployed_scores = score_recommender(Recommender(catalog, LoadedModel(deployed_directory)), recipe)
        source_keys = [source.key for source in recipe.sources if source.key in scores_by_key]
        result = run_offline_gate(
            scores_by_key[recipe.key], scores_by_key, baseline_scores, deployed_scores, cutoff_date, source_keys
        )
        result = result.replace(scores=result.scores | reported_metrics[recipe.key])
        if is_similar_users_model(workspace, recipe):
            result = result.replace(similar=_compare_similar_users(workspace, run, recipe, cutoff_date))
        gate_results[recipe.key] = result
    return gate_results


def preload_tensorflow(workspace: Workspace, run: PipelineRun) -> None:
    """Import TensorFlow if `run` has yet to evaluate its models."""
    if not run.backfill and not get_store(workspace).has_path(run.get_directory(workspace) / OFFLINE_GATE_FILE):
        import_tensorflow()


def evaluate_models(workspace: Workspace, run: PipelineRun) -> None:
    """Write the gate result of each recipe to the run's directory, for the `release` step."""
    store = get_store(workspace)
    output_path = run.get_directory(workspace) / OFFLINE_GATE_FILE
    if store.has_path(output_path):
        return
    cutoff_date = read_cutoff_date(workspace, run)
    if cutoff_date is None:
        default_result = OfflineGateResult(
            reason="Passed with insufficient data: no user has likes both before and after any cutoff date."
        )
        gate_results = {recipe.key: default_result for recipe in run.recipes}
    else:
        gate_results = _compare_models(workspace, run, cutoff_date)
    for recipe in run.recipes:
        step_count = store.read_record(
            get_job_directory(workspace, run, recipe) / RESULT_FILE, TrainingResult
        ).step_count
        is_similar_user_recipe = is_similar_users_model(workspace, recipe)
        result = block_if_untrained(gate_results[recipe.key], step_count, is_similar_user_recipe=is_similar_user_recipe)
        gate_results[recipe.key] = result
        logger.info("%s: %s", recipe.name, result.reasons)
    store.write_record(output_path, OfflineGateOutput(verdicts=gate_results))
