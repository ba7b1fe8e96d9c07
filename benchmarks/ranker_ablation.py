"""Measure the ranker on the validation periods without each candidate source and without each feature group.

A source is removed when the lists are built. A feature group is removed by training the network again on the same
examples, with the group's values unknown.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.model_tables import Rows
from benchmarks.runner import BenchmarkRunner
from benchmarks.temporal import create_workspace
from benchmarks.temporal_datasets import DISCOVERY_DATASETS, TemporalSplit, load_discovery_split, load_next_visit_split
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.journal.interactions import Interaction
from dujour.evaluation.ranking_metrics import TOP_K, compute_ndcg
from dujour.pipeline.graph import build_steps, run_steps
from dujour.pipeline.run import plan_run
from dujour.pipeline.run_files import get_job_directory
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.ranking.candidates import CANDIDATE_SOURCES, COLD_START_SOURCE, find_candidates
from dujour.ranking.features import (
    FEATURE_GROUPS,
    RETRIEVER_GROUP,
    compute_features,
    get_group_name,
    list_feature_names,
)
from dujour.registry.artifacts import EVAL_MODEL, WINDOW_MODEL
from dujour.snapshot.layout import list_window_directories
from dujour.snapshot.training_job import MODEL_DIRECTORY
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.ranker.config import RankerSettings
from dujour_trainers.models.ranker.examples import ExampleBuilder, Slates
from dujour_trainers.models.ranker.replay import ExportedRetriever, WindowReplay
from dujour_trainers.models.ranker.training import RankerTrainingRun
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend

NEXT_VISIT = "next visit"
RETRIEVERS = ("bert", "youtube")
RETRIEVER_STEPS = 200  # of the first stage. Unlike a time budget, this gives the same models on every host.
REQUEST_COUNT = 16_000
SETTINGS = RankerSettings()
FEATURE_NAMES = list_feature_names(RETRIEVERS)


class ScoredRequest(NamedTuple):
    rows: np.ndarray
    features: np.ndarray
    rows_by_source: dict[str, np.ndarray]
    target_rows: list[int]  # An unknown place has a distinct negative row.


def _train_retrievers(root: Path, day: object) -> tuple[Path, dict[str, Path]]:
    """Run the pipeline up to the retrievers, and return the snapshot and each retriever's output directory."""
    workspace = Workspace.open(root)
    workspace.paths.recipes.mkdir(exist_ok=True)
    for name in RETRIEVERS:
        (workspace.paths.recipes / f"{name}.toml").write_text(f"steps = {RETRIEVER_STEPS}\n")
    ingest_sources(workspace)
    run = plan_run(workspace, EventLog.open(workspace), day)
    step_names = {"validate", "features", *(f"train_{name}" for name in RETRIEVERS)}
    run_steps(workspace, run, [step for step in build_steps(workspace) if step.name in step_names])
    recipes = (recipe for recipe in run.recipes if recipe.name in RETRIEVERS)
    directories = {recipe.name: get_job_directory(workspace, run, recipe) for recipe in recipes}
    return run.get_directory(workspace) / "snapshot", directories


def _replay_targets(replay: WindowReplay, split: TemporalSplit, is_next_visit: bool) -> Iterator[ScoredRequest]:
    """Yield a request before each target if `is_next_visit`, or else one for each user at the cutoff."""
    later_events = split.later_events.astype({"user_id": str, "place_id": str})
    features_by_user = replay.read_user_features(later_events["user_id"].unique().tolist())
    histories, times, target_ids = [], [], []
    for user_id, rows in later_events.groupby("user_id"):
        features = features_by_user.get(user_id, {})
        events = [Interaction(row.place_id, timestamp=row.timestamp.timestamp()) for row in rows.itertuples()]
        target_indices = np.flatnonzero(rows["is_target"])
        if is_next_visit:
            histories += [replay.build_history(features, events[:index]) for index in target_indices]
            times += [events[index].timestamp for index in target_indices]
            target_ids += [[events[index].place_id] for index in target_indices]
        elif len(target_indices):
            histories.append(replay.build_history(features, []))
            times.append(None)
            target_ids.append([events[index].place_id for index in target_indices])
    places = replay.index.places
    for request, place_ids in zip(
        replay.replay_requests(histories, times, SETTINGS.candidates), target_ids, strict=True
    ):
        excluded_rows = places.find_rows([] if is_next_visit else request.query.history.seen)
        is_allowed = partial(np.isin, test_elements=excluded_rows, invert=True)
        rows_by_source = find_candidates(request.query, SETTINGS.candidates, CANDIDATE_SOURCES, is_allowed)
        rows_by_source |= request.retrieved_rows
        rows = np.unique(np.concatenate(list(rows_by_source.values())))
        target_rows = [row if row >= 0 else -1 - index for index, row in enumerate(places.find_rows(place_ids))]
        features = compute_features(request.query, rows, FEATURE_NAMES, RETRIEVERS)
        yield ScoredRequest(rows, features, rows_by_source, target_rows)


def _score_requests(slates: Slates, requests: list[ScoredRequest], omitted_group: str | None) -> list[np.ndarray]:
    """Train a network with the features of `omitted_group` unknown, and return each request's scores."""
    is_omitted = np.array([get_group_name(name) == omitted_group for name in FEATURE_NAMES])
    training_features = slates.features.copy()
    training_features[:, :, is_omitted] = np.nan
    backend = TensorFlowBackend.from_settings(SETTINGS, False)
    run = RankerTrainingRun(FEATURE_NAMES, SETTINGS, backend, np.random.default_rng(0))
    run.train_network(slates._replace(features=training_features), TimeBudget(math.inf), lambda *_: None, {})
    features = np.concatenate([request.features for request in requests])
    features[:, is_omitted] = np.nan
    scores = np.asarray(run.network.call(features[None]))[0]
    return np.split(scores, np.cumsum([len(request.rows) for request in requests[:-1]]))


def _compute_mean_ndcg(
    requests: list[ScoredRequest], scores: list[np.ndarray], omitted_sources: Collection[str] = ()
) -> float:
    values = []
    for request, request_scores in zip(requests, scores, strict=True):
        kept_rows = [rows for name, rows in request.rows_by_source.items() if name not in omitted_sources]
        ranked_rows = request.rows[np.argsort(-request_scores)]
        top_rows = ranked_rows[np.isin(ranked_rows, np.concatenate(kept_rows))][:TOP_K]
        values.append(compute_ndcg(top_rows.tolist(), set(request.target_rows)))
    return float(np.mean(values))


def measure_ablations(dataset: str, *, runner: BenchmarkRunner) -> Mapping[str, float]:
    is_next_visit = dataset == NEXT_VISIT
    directory = runner.data_directory
    split = load_next_visit_split(directory, True) if is_next_visit else load_discovery_split(directory, dataset, True)
    builder = ExampleBuilder(
        FEATURE_NAMES, RETRIEVERS, list(CANDIDATE_SOURCES), SETTINGS.candidates, np.random.default_rng(0)
    )
    with create_workspace(split) as (root, day):
        snapshot, job_directories = _train_retrievers(root, day)
        catalog = TrainingCatalog.from_snapshot(snapshot)

        def open_window(window_directory: Path, stage_name: str | None) -> WindowReplay:
            names = RETRIEVERS if stage_name else ()
            retrievers = {name: ExportedRetriever(job_directories[name] / str(stage_name)) for name in names}
            return WindowReplay(window_directory, catalog, retrievers)

        newest_window, *older_windows = list_window_directories(snapshot)
        windows = {snapshot / EVAL_MODEL: EVAL_MODEL, newest_window: WINDOW_MODEL} | dict.fromkeys(older_windows)
        batches = [
            batch
            for window in windows.items()
            for batch in builder.iterate_slates(open_window(*window), REQUEST_COUNT // len(windows))
        ]
        requests = list(_replay_targets(open_window(snapshot, MODEL_DIRECTORY), split, is_next_visit))
    slates = Slates.from_batches(batches)
    scores = _score_requests(slates, requests, None)
    results = {"Nothing": _compute_mean_ndcg(requests, scores)}
    results["The sources `bert` and `youtube`"] = _compute_mean_ndcg(requests, scores, RETRIEVERS)
    for source in (name for name in CANDIDATE_SOURCES if name != COLD_START_SOURCE):  # These logs have no attributes.
        results[f"The source `{source}`"] = _compute_mean_ndcg(requests, scores, [source])
    for group in (RETRIEVER_GROUP, *FEATURE_GROUPS):
        results[f"The `{group}` features"] = _compute_mean_ndcg(requests, _score_requests(slates, requests, group))
    return results


def build_ablation_table(runner: BenchmarkRunner) -> Rows:
    datasets = (*DISCOVERY_DATASETS, NEXT_VISIT)
    results = runner.run_measurements({dataset: partial(measure_ablations, dataset) for dataset in datasets})
    return [
        ["Removed", *(f"`{dataset}`" for dataset in DISCOVERY_DATASETS), "Next visit"],
        *([label, *(f"{results[dataset][label]:.4f}" for dataset in datasets)] for label in results[NEXT_VISIT]),
    ]
