"""Measure cold-start ranking: a tenth of MovieLens 100K's movies are removed from the log, and then ranked."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.runner import BenchmarkRunner, pin_saved_names
from dujour.core.group_auc import compute_user_aucs
from dujour.core.settings import LogSettings, Settings
from dujour.core.workspace import Workspace
from dujour.evaluation.ranking_metrics import TOP_K, compute_ndcg
from dujour.pipeline.evaluate import prepare_snapshot, train_and_load_model
from dujour.ranking.model_inputs import UserContext
from dujour.registry.recipes import load_recipe

BUDGET_SECONDS = 60


@pin_saved_names("new_films", overrides="changes")
def evaluate_cold_start(
    model: str, *, runner: BenchmarkRunner, overrides: dict[str, Any] | None = None, validation: bool = False
) -> dict[str, float]:
    """Return the AUC and NDCG@10 on the removed movies. With `validation`, a second tenth is removed and ranked."""
    source = runner.data_directory / "ml-100k"
    events = pd.read_csv(
        source / "ratings.tsv.gz", sep="\t", header=0, names=["user_id", "place_id", "rating", "timestamp"]
    )
    movies = pd.read_csv(source / "movies.tsv.gz", sep="\t", header=0, names=["place_id", "name", "year", "category"])
    folds = np.array_split(np.random.default_rng(0).permutation(movies["place_id"]), 10)
    cold_ids = folds[validation]
    is_hidden = events["place_id"].isin(np.concatenate(folds[: 1 + validation]))
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        events[~is_hidden].to_csv(root / "events.csv", index=False)
        movies.assign(category=movies["category"].str.replace(" ", "|")).to_csv(root / "places.csv", index=False)
        workspace = Workspace(
            root, Settings(logs=LogSettings(events=str(root / "events.csv"), places=str(root / "places.csv")))
        )
        users = prepare_snapshot(workspace, "last")[0].train_features.users.to_pandas()
        loaded_model, result = train_and_load_model(
            workspace, load_recipe(model).with_overrides(overrides or {}), BUDGET_SECONDS
        )
    queries = loaded_model.encode([UserContext(list(liked)) for liked in users["liked"]]).queries
    scores = queries @ loaded_model.place_vectors[[loaded_model.row_by_place_id[str(movie)] for movie in cold_ids]].T
    ratings = events.pivot(index="user_id", columns="place_id", values="rating").loc[
        users["user_id"].astype(int), cold_ids
    ]
    liked = ratings.to_numpy() >= np.maximum(users[["mean_rating"]].to_numpy(), 3)
    top_indices = np.argsort(-scores, axis=1)[:, :TOP_K]
    ndcg_scores = [
        compute_ndcg(indices, set(np.flatnonzero(is_liked)))
        for indices, is_liked in zip(top_indices, liked, strict=True)
        if is_liked.any()
    ]
    auc = compute_user_aucs(
        np.arange(len(users)).repeat(len(cold_ids)), scores.ravel(), 1.0 * liked.ravel(), np.ones(liked.size)
    ).mean()
    return {"auc": auc, "ndcg": float(np.mean(ndcg_scores)), "users": len(ndcg_scores), "seconds": result.train_seconds}
