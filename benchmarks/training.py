"""Train and score one model on one data set, with the code of `dujour evaluate --split last`."""

import tempfile
import time
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.baselines import find_jaccard_neighbors
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from dujour.core.settings import LogSettings, ServingSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.evaluation import similar_user_metrics
from dujour.evaluation.ranking_metrics import evaluate_recommender
from dujour.evaluation.splits import HoldoutSplit
from dujour.inference.loaded_model import LoadedModel
from dujour.local.simulator import CitySimulator
from dujour.pipeline.evaluate import prepare_snapshot, train_and_load_model
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import score_places
from dujour.recommend.user_context import build_request_contexts
from dujour.registry.recipes import load_recipe

LAST_DAY = date(2026, 3, 31)
DAY_COUNT = 60
CITY_SIZE = (20_000, 7200, 300_000)


def write_simulated_logs(directory: Path, user_count: int, place_count: int, event_count: int) -> LogSettings:
    city = CitySimulator(user_count, place_count)
    city.build_places_table().to_csv(directory / "places.csv", index=False)
    for day in (LAST_DAY - timedelta(days=days_ago) for days_ago in range(DAY_COUNT)):
        city.generate_visits(day, event_count / user_count / DAY_COUNT).to_csv(
            directory / f"log-{day}.csv", index=False
        )
    return LogSettings(events=str(directory / "log-*.csv"), places=str(directory / "places.csv"))


def prepare_logs(source: Path, directory: Path, validation: bool) -> LogSettings:
    """Return the log settings of the data set in `source`.

    With `validation`, each user's last event is removed, so that the event before it is held out.
    """
    if source.name == "city":
        return write_simulated_logs(directory, *CITY_SIZE)
    [events_path] = source.glob("events.*")
    places_path = source.with_name(source.name.removesuffix("-timed")) / "places.csv.gz"
    if validation:
        is_parquet = events_path.suffix == ".parquet"
        table = pd.read_parquet(events_path) if is_parquet else pd.read_csv(events_path, dtype=str)
        table = table.sort_values("timestamp", kind="stable")
        events_path = directory / "events.csv"
        table[table.duplicated("user_id", keep="last")].to_csv(events_path, index=False)
    return LogSettings(events=str(events_path), places=str(places_path))


def _compute_preference_match_rate(pool: pa.Table, query_users: pa.Table, neighbor_rows: list[np.ndarray]) -> float:
    """Return the fraction of neighbors whose two preferred cuisines both match the query user's."""
    city = CitySimulator(*CITY_SIZE[:2])
    bitmasks = pd.Series((1 << city.preferred_cuisines).sum(1), city.user_ids)
    pool_bitmasks, query_bitmasks = (bitmasks[users["user_id"].to_pylist()].to_numpy() for users in (pool, query_users))
    return float(
        np.concatenate(
            [pool_bitmasks[rows] == bitmask for bitmask, rows in zip(query_bitmasks, neighbor_rows, strict=True)]
        ).mean()
    )


def _evaluate_similar_users(model: LoadedModel, split: HoldoutSplit, is_simulated: bool) -> dict[str, dict[str, float]]:
    pool, query_users = similar_user_metrics.sample_pool_and_query_users(
        split.train_features.users, split.held_out, ServingSettings(), 0, max_query_count=len(split.held_out)
    )
    rows_by_method = {
        "jaccard": find_jaccard_neighbors(pool, query_users),
        "vectors": similar_user_metrics.find_neighbor_rows(model, pool, query_users),
    }
    return {
        method: similar_user_metrics.NeighborLift.from_neighbors(pool, query_users, neighbor_rows).summarize_metrics()
        | ({"same taste": _compute_preference_match_rate(pool, query_users, neighbor_rows)} if is_simulated else {})
        for method, neighbor_rows in rows_by_method.items()
    }


def _compute_sampled_hit_rate(recommender: Recommender, split: HoldoutSplit) -> float:
    """Return HR@10 against 99 sampled unseen places, as in He et al. 2017. The target loses ties."""
    rng = np.random.default_rng(0)
    catalog = recommender.catalog
    requests = build_request_contexts(catalog, split.held_out)
    rows_by_request = []
    for request, [target] in zip(requests, split.held_out["targets"].to_pylist(), strict=True):
        unseen_rows = np.setdiff1d(np.arange(len(catalog.ids)), catalog.find_rows([*request.history.seen, target]))
        rows_by_request.append(np.array([catalog.rows[target], *rng.choice(unseen_rows, 99, replace=False)]))
    scores = np.array(list(score_places(recommender, requests, rows_by_request)))
    return float(np.mean((scores >= scores[:, :1]).sum(1) <= 10))


@pin_saved_names("trained", overrides="changes")
def train_and_evaluate(
    dataset: str,
    model: str,
    budget: float,
    *,
    runner: BenchmarkRunner,
    seed: int = 0,
    overrides: dict[str, Any] | None = None,
    validation: bool = False,
    from_file: bool = False,
    similar: bool = False,
    by_time: bool = False,
    sampled: bool = False,
) -> dict[str, Any]:
    """Train `model` on `dataset` for `budget` seconds, and return its metrics.

    With `from_file`, ingest and feature computation count against the budget, and in the reported seconds.
    """
    recipe = load_recipe(model).with_overrides(overrides or {})
    with tempfile.TemporaryDirectory() as directory:
        logs = prepare_logs(runner.data_directory / dataset, Path(directory), validation)
        workspace = Workspace(Path(directory), Settings(logs=logs, training=TrainingSettings(seed=seed)))
        start_time = time.monotonic()
        split, _ = prepare_snapshot(workspace, "time" if by_time else "last", [recipe])
        preparation_seconds = time.monotonic() - start_time if from_file else 0
        loaded_model, result = train_and_load_model(workspace, recipe, budget - preparation_seconds)
    cutoff = FeatureCutoff(split.train_features.info.as_of, logs.timezone)
    recommender = Recommender(Catalog.from_table(split.train_features.places, cutoff=cutoff), loaded_model)
    return {
        "ndcg": float(evaluate_recommender(recommender, split.held_out).ndcg.mean()),
        "seconds": preparation_seconds + result.train_seconds,
        "sampled": _compute_sampled_hit_rate(recommender, split) if sampled else None,
        "training": result.details,
        "similar": _evaluate_similar_users(loaded_model, split, dataset == "city") if similar else None,
    }
