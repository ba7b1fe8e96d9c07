"""Train `clicks` on some of Upworthy's headline tests, and predict the winners of the others."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from benchmarks.runner import BenchmarkRunner, pin_saved_names
from dujour.core.settings import LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.features.training_examples import write_examples
from dujour.pipeline.evaluate import SNAPSHOT_DIRECTORY, prepare_snapshot, train_and_load_model
from dujour.ranking.model_inputs import UserContext
from dujour.registry.recipes import load_recipe
from dujour.snapshot.example_schema import EXAMPLES_DIRECTORY, POPULARITY_FIELDS
from dujour_trainers.models.clicks.config import ClickSettings

CRITICAL_Z = 2


def _read_headline_tests(directory: Path, validation: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training headlines and the evaluation pairs.

    With `validation`, the pairs come from a held-out quarter of the training tests.
    """
    rows = pd.read_parquet(directory / "headlines.parquet").dropna(subset="headline")
    rows["test"] = rows["clickability_test_id"] + " " + rows["eyecatcher_id"]
    keys = ["test_week", "clickability_test_id", "test", "headline"]
    rows = rows.groupby(keys, as_index=False)[["impressions", "clicks"]].sum()
    rows["rate"] = np.log((rows["clicks"] + 1) / rows["impressions"])
    if not validation:
        pairs = pd.read_csv(directory / "pairs.csv.gz")
        first_won = pairs["higher_CTR"] == 1
        headlines = (pairs["headline_1"], pairs["headline_2"])
        return rows, pd.DataFrame(
            {"winner": np.where(first_won, *headlines), "loser": np.where(~first_won, *headlines)}
        )
    is_validation = rows.groupby("clickability_test_id").ngroup() % 4 == 0
    pairs = rows[is_validation].merge(rows[is_validation], on="test")
    z_scores = (pairs["rate_x"] - pairs["rate_y"]) / np.sqrt(1 / (pairs["clicks_x"] + 1) + 1 / (pairs["clicks_y"] + 1))
    return rows[~is_validation], pd.DataFrame({"winner": pairs["headline_x"], "loser": pairs["headline_y"]})[
        z_scores > CRITICAL_Z
    ]


def _build_example(test_id: str, rows: pd.DataFrame) -> dict[str, list[Any]]:
    """Build one training record. A test with one image acts as a user, since its headlines had the same readers."""
    default_values = {"hour": -1, "position": -1, "seconds": 0} | dict.fromkeys(POPULARITY_FIELDS, 0)
    return (
        {"asker": [test_id], "user_id": [test_id], "home_region": [""], "gender": [""], "age": [-1]}
        | {"place_id": list(rows["place_id"]), "shown": list(rows["impressions"]), "clicks": list(rows["clicks"])}
        | {name: [value] * len(rows) for name, value in default_values.items()}
    )


def _score_with_click_model(
    rows: pd.DataFrame, query_headlines: np.ndarray, seed: int, overrides: dict[str, Any]
) -> tuple[np.ndarray, float]:
    """Return scores for `query_headlines`, which are cold places with only text, and the training seconds."""
    place_indices, training_headlines = pd.factorize(rows["headline"])
    rows = rows.assign(place_id=place_indices.astype(str))
    names = [*training_headlines, *query_headlines]
    text_only = {name: False for name in ClickSettings.model_fields if name.endswith("_features")}
    recipe = load_recipe("clicks").replace(sources=[load_recipe("random")]).with_overrides(text_only | overrides)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        pd.DataFrame({"name": names}).to_csv(root / "places.csv", index_label="place_id")
        (root / "events.csv").write_text("user_id,place_id,timestamp\nu,0,2015-01-01\nu,1,2015-01-02\n")
        workspace = Workspace(
            root,
            Settings(
                logs=LogSettings(events=str(root / "events.csv"), places=str(root / "places.csv")),
                training=TrainingSettings(seed=seed),
            ),
        )
        prepare_snapshot(workspace, "last")
        records = (_build_example(*group) for group in rows.groupby("test", sort=False))
        write_examples(root / SNAPSHOT_DIRECTORY / EXAMPLES_DIRECTORY / "2015-01-02.tfrecord", records)
        model, result = train_and_load_model(workspace, recipe, 0)
    candidates = np.array([model.row_by_place_id[str(index)] for index in range(len(training_headlines), len(names))])
    return model.score_second_stage([UserContext()], [candidates])[0], result.train_seconds


@pin_saved_names("winners", overrides="changes")
def evaluate_winner_prediction(
    method: str,
    *,
    runner: BenchmarkRunner,
    seed: int = 0,
    validation: bool = False,
    overrides: dict[str, Any] | None = None,
) -> dict[str, float]:
    rows, pairs = _read_headline_tests(runner.data_directory / "upworthy", validation)
    query_headlines = pd.unique(pairs.to_numpy().ravel())
    seconds = 0.0
    if method == "clicks":
        scores, seconds = _score_with_click_model(rows, query_headlines, seed, overrides or {})
    else:
        vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2).fit(rows["headline"])
        centered_rates = rows["rate"] - rows.groupby("test")["rate"].transform("mean")
        scores = (
            Ridge(3)
            .fit(vectorizer.transform(rows["headline"]), centered_rates)
            .predict(vectorizer.transform(query_headlines))
        )
    winner_scores, loser_scores = (
        pd.Series(scores, query_headlines)[pairs[side]].to_numpy() for side in ("winner", "loser")
    )
    is_unseen = ~pairs.isin(set(rows["headline"])).any(axis=1)
    is_correct = winner_scores > loser_scores
    return {
        "all": is_correct.mean(),
        "unseen": is_correct[is_unseen].mean(),
        "pairs": len(pairs),
        "unseen pairs": int(is_unseen.sum()),
        "seconds": seconds,
    }
