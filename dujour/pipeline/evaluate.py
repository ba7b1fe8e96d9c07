"""`dujour evaluate`: trains and scores one model on one log, with the daily run's ingest, features, job and ranking."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa

from dujour.core.errors import DataValidationError
from dujour.core.paths import WorkspacePaths
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.evaluation import similar_user_metrics
from dujour.evaluation.history_length_metrics import summarize_by_history_length
from dujour.evaluation.holdout_catalog import build_holdout_catalog
from dujour.evaluation.next_visit_metrics import EVALUATE_EVENT_COUNT, NextVisitSample
from dujour.evaluation.ranking_metrics import RankingScores, evaluate_recommender
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.evaluation.splits import HoldoutSplit, split_by_time, split_leave_last_out
from dujour.evaluation.windows import UserEventTable
from dujour.features.compute import FeatureSource, convert_to_micros
from dujour.features.sql_views.compiler import SqlView, compile_views
from dujour.features.sql_views.files import read_view_files
from dujour.inference.export_validation import validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.pipeline.launchers.fork_server import share_fork_server
from dujour.pipeline.launchers.local import run_local_job
from dujour.pipeline.recipe_validation import validate_recipes
from dujour.recommend.recommender import Recommender
from dujour.registry.recipes import Recipe
from dujour.snapshot.training_job import MODEL_DIRECTORY, TrainingJob, TrainingResult

logger = logging.getLogger(__name__)

SplitName = Literal["time", "last"]
JobLauncher = Callable[[TrainingJob], TrainingResult]

# In the root of a temporary workspace.
SNAPSHOT_DIRECTORY = "snapshot"
OUTPUT_DIRECTORY = "jobs"


@dataclass(frozen=True)
class EvaluationReport:
    """The result of `evaluate_recipe`. `user_ids` and the rows of `scores` are aligned by index."""

    user_ids: list[str]
    scores: RankingScores
    metrics_by_history_length: dict[str, float]
    neighbor_lift: similar_user_metrics.NeighborLift
    training_result: TrainingResult
    quarantined_count: int


@dataclass(frozen=True)
class NextVisitReport:
    """The result of `evaluate_next_visits`."""

    metrics: dict[str, float]
    training_result: TrainingResult
    quarantined_count: int


def _build_split(source: FeatureSource, workspace: Workspace, split_name: SplitName, last_day: date) -> HoldoutSplit:
    if split_name == "last":
        split = split_leave_last_out(source, workspace)
        if len(split.train_features.users) and len(split.held_out):
            return split
        raise DataValidationError("No user has two events, so `--split last` leaves no training data.")
    features = source.compute_features(workspace.clock.get_day_end(last_day))
    time_split = split_by_time(source, workspace, last_day, features)
    if time_split:
        return time_split
    raise DataValidationError(
        "No user likes a new place in the log's last 28 days and another on an earlier day.",
        "If the timestamps carry only an order, use `--split last`.",
    )


def _read_held_out_events(source: FeatureSource, workspace: Workspace, split: HoldoutSplit) -> pa.Table:
    """Return the events that `split` excludes from training, by its cutoff or by its filter."""
    clock = workspace.clock
    end_micros = convert_to_micros(clock.get_day_end(max(source.days)))
    if split.held_out_days:
        events = UserEventTable.from_source(source, clock, end_micros)
        return events.read_events(split.train_features.end_micros, end_micros)
    start_micros = convert_to_micros(clock.get_day_end(min(source.days) - timedelta(days=1)))
    events = UserEventTable.from_source(source, clock, end_micros, f"NOT ({split.train_filter})")
    return events.read_events(start_micros, end_micros)


def prepare_snapshot(
    workspace: Workspace,
    split_name: SplitName,
    recipes: Sequence[Recipe] = (),
    *,
    with_events: bool = False,
    sql_views: Sequence[SqlView] = (),
) -> tuple[HoldoutSplit, int]:
    """Ingest the logs into the empty `workspace`, and write the training side of the split to its `snapshot` directory.

    The snapshot includes the windows and the impressions that `recipes` read. With `with_events`, the split has
    its `held_out_events`.

    Returns:
        The split, and the number of quarantined rows.

    Raises:
        DataValidationError: If the log has too few usable events for the split.
    """
    logs = workspace.settings.logs
    place_sources = [logs.places] if logs.places else []
    user_sources = [logs.users] if logs.users else []
    report = ingest_batch(workspace, [logs.events], place_sources, user_sources)
    for reason, row_count in report.reasons.items():
        logger.warning("%s rows are quarantined: %s.", f"{row_count:,}", reason)
    if not report.accepted:
        raise DataValidationError(f"{logs.events} has no usable event.")
    logger.info("Computing features from %s events.", f"{report.accepted:,}")
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings, sql_views)
        split = _build_split(source, workspace, split_name, max(log.days))
        writer = SnapshotWriter(source, workspace, recipes, workspace.paths.examples, split.train_filter)
        snapshot_directory = workspace.root / SNAPSHOT_DIRECTORY
        writer.write_snapshot(snapshot_directory, split.train_features, split.last_day, split.held_out_days)
        if with_events:
            split = replace(split, held_out_events=_read_held_out_events(source, workspace, split))
    return split, report.quarantined


def _train_with_sources(
    workspace: Workspace,
    recipe: Recipe,
    budget: float,
    base_directory: Path,
    launcher: JobLauncher,
    *,
    is_source: bool = False,
) -> tuple[Path, TrainingResult]:
    """Train the sources of `recipe` and then `recipe`, and return its output directory and result.

    Each source gets the full `budget`, as in the daily run.
    """
    trained_sources = [
        _train_with_sources(workspace, source, budget, base_directory, launcher, is_source=True)
        for source in recipe.sources
    ]
    job = TrainingJob(
        snapshot=workspace.root / SNAPSHOT_DIRECTORY,
        out=workspace.root / OUTPUT_DIRECTORY / recipe.key,
        tensorboard=workspace.root / "tensorboard" / recipe.key,
        recipe=recipe,
        seed=workspace.settings.training.seed,
        budget=budget,
        sources=[directory for directory, _ in trained_sources],
        is_source=is_source,
        base=base_directory,
    )
    result = launcher(job)
    if trained_sources:
        source_seconds = sum(source_result.train_seconds for _, source_result in trained_sources)
        result = result.replace(details=result.details | {"source_seconds": source_seconds})
    return job.out, result


def train_and_load_model(
    workspace: Workspace,
    recipe: Recipe,
    budget: float,
    base_directory: Path = Path(),
    launcher: JobLauncher = run_local_job,
) -> tuple[LoadedModel, TrainingResult]:
    """Train `recipe` on the snapshot of `prepare_snapshot` within `budget` seconds, and load and validate the model.

    Relative paths in the recipe's settings are resolved against `base_directory`. `launcher` runs each job, and must
    leave its output on this host.
    """
    output_directory, result = _train_with_sources(workspace, recipe, budget, base_directory, launcher)
    model = LoadedModel(output_directory / MODEL_DIRECTORY)
    validate_export(model)
    return model, result


class _TrainedRecipe(NamedTuple):
    recommender: Recommender
    model: LoadedModel
    split: HoldoutSplit
    training_result: TrainingResult
    quarantined_count: int


def _train_on_split(
    settings: Settings, recipe: Recipe, split_name: SplitName, base_directory: Path, *, with_events: bool = False
) -> _TrainedRecipe:
    """Split `settings.logs` in a temporary workspace, and train `recipe` on the training side.

    If `base_directory` is a workspace, its SQL views are computed too.
    """
    validate_recipes([recipe], base_directory)
    paths = WorkspacePaths(base_directory)
    sql_views = compile_views(read_view_files(paths.sql_views), settings.schema) if paths.settings.is_file() else ()
    with share_fork_server(), tempfile.TemporaryDirectory(prefix="dujour-") as temporary_name:
        workspace = Workspace(Path(temporary_name), settings)
        split, quarantined_count = prepare_snapshot(
            workspace, split_name, [recipe], with_events=with_events, sql_views=sql_views
        )
        model, training_result = train_and_load_model(workspace, recipe, settings.training.budget, base_directory)
        catalog = build_holdout_catalog(split.train_features.places, split.train_features.info, settings)
        return _TrainedRecipe(Recommender(catalog, model), model, split, training_result, quarantined_count)


def evaluate_recipe(
    settings: Settings, recipe: Recipe, split_name: SplitName, base_directory: Path
) -> EvaluationReport:
    """Train `recipe` on `settings.logs`, and score its recommendations of new places and its similar users."""
    trained = _train_on_split(settings, recipe, split_name, base_directory)
    held_out = trained.split.held_out
    logger.info("Scoring %s users.", f"{len(held_out):,}")
    pool, query_users = similar_user_metrics.sample_pool_and_query_users(
        trained.split.train_features.users, held_out, settings.serving, settings.training.seed
    )
    scores = evaluate_recommender(trained.recommender, held_out)
    return EvaluationReport(
        user_ids=held_out["user_id"].to_pylist(),
        scores=scores,
        metrics_by_history_length=summarize_by_history_length(scores.ndcg, held_out),
        neighbor_lift=similar_user_metrics.evaluate_similar_users(trained.model, pool, query_users),
        training_result=trained.training_result,
        quarantined_count=trained.quarantined_count,
    )


def evaluate_next_visits(
    settings: Settings, recipe: Recipe, split_name: SplitName, base_directory: Path
) -> NextVisitReport:
    """Train `recipe` on `settings.logs`, and score its prediction of each held-out visit from the events before it."""
    trained = _train_on_split(settings, recipe, split_name, base_directory, with_events=True)
    split = trained.split
    catalog = trained.recommender.catalog
    sample = NextVisitSample.from_events(
        split.held_out_events, split.train_features.users, catalog, settings, EVALUATE_EVENT_COUNT
    )
    logger.info("Scoring %s visits.", f"{len(sample.target_ids):,}")
    metrics = sample.compute_metrics(trained.recommender)
    return NextVisitReport(metrics, trained.training_result, trained.quarantined_count)
