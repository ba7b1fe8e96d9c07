"""Score `clicks` on KuaiRand's real impressions, through `dujour init`, `dujour run` and `POST /v1/rank`.

The data directory has `kuairand/impressions.parquet` and `kuairand/videos.parquet`. A long view counts as a click.
It is scored without and with ATTRIBUTES, each of which is known before an impression.
"""

import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import tomlkit

from benchmarks.runner import BenchmarkRunner
from benchmarks.serving import run_api_server, run_cli
from dujour.core.group_auc import compute_user_aucs
from dujour.core.paths import WorkspacePaths
from dujour.core.process import build_module_command
from dujour.core.workspace import Workspace

TIMEZONE = "Asia/Shanghai"
LAST_TRAINING_DATE = 20220421
PERIODS = {"validation": (20220422, 20220428), "test": (20220429, 20220508)}  # the first and the last `date`
BUDGET_SECONDS = 60
POPULARITY_PRIOR_IMPRESSIONS = 20
ATTRIBUTES = (
    "events.tab=category",  # the screen, which is request context
    "places.video_type=category",
    "places.video_duration=number",
    "places.upload_dt=timestamp",
)


def read_impressions(directory: Path) -> pd.DataFrame:
    table = pd.read_parquet(directory / "impressions.parquet").rename(columns={"video_id": "place_id"})
    return table.astype({"user_id": str, "place_id": str, "tab": str})


def _read_places(directory: Path) -> pd.DataFrame:
    videos = pd.read_parquet(directory / "videos.parquet")
    return videos[["video_type", "video_duration", "upload_dt"]].assign(
        place_id=videos["video_id"].astype(str),
        category=videos["tag"].str.replace(",", "|"),
        provider=videos["author_id"].astype(str),
    )


def train_workspace(root: Path, data_directory: Path, with_attributes: bool) -> Workspace:
    """Create a workspace in the directory `root` from the training dates, and make `clicks` its champion."""
    impressions = read_impressions(data_directory).query(f"date <= {LAST_TRAINING_DATE}")
    clicks = impressions.query("long_view == 1")
    events = pd.concat([impressions.assign(event="impression"), clicks.assign(event="click")])
    events_path = root / "events.parquet"
    places_path = root / "places.parquet"
    events[["user_id", "place_id", "timestamp", "event", "tab"]].to_parquet(events_path, index=False)
    _read_places(data_directory).to_parquet(places_path, index=False)
    log_options = ["--events", events_path, "--places", places_path, "--timezone", TIMEZONE]
    if with_attributes:
        log_options += [f"--attribute={declaration}" for declaration in ATTRIBUTES]
    subprocess.run(build_module_command("dujour", "init", root, *log_options), check=True, stdout=sys.stderr)
    settings_path = WorkspacePaths(root).settings
    settings = tomlkit.parse(settings_path.read_text())
    settings["training"]["recipes"] = ["clicks"]
    settings_path.write_text(tomlkit.dumps(settings))
    workspace = Workspace.open(root)
    run_cli(workspace, "run", "--day", pd.Timestamp(str(LAST_TRAINING_DATE)).date(), "--budget", BUDGET_SECONDS)
    run_cli(workspace, "promote", "clicks")
    return workspace


def select_scorable_impressions(impressions: pd.DataFrame, period: str) -> pd.DataFrame:
    """Return the impressions in `period` of the users who have both labels in it."""
    impressions = impressions[impressions["date"].between(*PERIODS[period])]
    return impressions[impressions.groupby("user_id")["long_view"].transform("nunique") == 2]


def request_scores(workspace: Workspace, impressions: pd.DataFrame) -> pd.Series:
    """Return a score per impression, from one request per user and context, at the time of the user's first.

    No event is posted.
    """
    context_names = list(workspace.settings.attributes.context_types)
    first_timestamps = impressions.groupby("user_id")["timestamp"].min()
    scores = pd.Series(np.nan, impressions.index)
    with run_api_server(workspace) as (port, _), httpx.Client(trust_env=False, timeout=60) as client:
        for (user_id, *context_values), rows in impressions.groupby(["user_id", *context_names]):
            request = {
                "user_id": user_id,
                "place_ids": rows["place_id"].unique().tolist(),
                "time": datetime.fromtimestamp(first_timestamps[user_id], UTC).isoformat(),
                "context": dict(zip(context_names, context_values, strict=True)),
            }
            response = client.post(f"http://127.0.0.1:{port}/v1/rank", json=request).raise_for_status().json()
            if response["source"] != "model":
                raise RuntimeError(f"The ranking for user {user_id} has the source {response['source']}.")
            score_by_place = {place["place_id"]: place["score"] for place in response["places"]}
            scores[rows.index] = rows["place_id"].map(score_by_place).astype(float)
    return scores.fillna(scores.min() - 1)  # The API lists a place with no score last.


def compute_popularity(impressions: pd.DataFrame) -> pd.Series:
    """Return a score per impression: its video's long-view rate on the training dates, shrunk towards the mean."""
    is_training = impressions["date"] <= LAST_TRAINING_DATE
    labels = impressions["long_view"].where(is_training)
    by_place = labels.groupby(impressions["place_id"])
    smoothed_counts = by_place.transform("sum") + POPULARITY_PRIOR_IMPRESSIONS * labels.mean()
    return smoothed_counts / (by_place.transform("count") + POPULARITY_PRIOR_IMPRESSIONS)


def compute_gauc(impressions: pd.DataFrame, scores: pd.Series) -> float:
    """Return the mean of the users' AUCs, weighted by their positives. Every user must have both labels."""
    user_indices, _ = pd.factorize(impressions["user_id"])
    labels = impressions["long_view"].to_numpy()
    aucs = compute_user_aucs(user_indices, scores[impressions.index].to_numpy(), labels, np.ones_like(labels))
    return float(np.average(aucs, weights=np.bincount(user_indices, labels)))


def measure_gaucs(with_attributes: bool, *, runner: BenchmarkRunner) -> dict[str, float]:
    """Return the GAUC of `clicks` in each of PERIODS."""
    data_directory = runner.data_directory / "kuairand"
    impressions = read_impressions(data_directory)
    with tempfile.TemporaryDirectory() as directory_name:
        workspace = train_workspace(Path(directory_name), data_directory, with_attributes)
        rows_by_period = {period: select_scorable_impressions(impressions, period) for period in PERIODS}
        return {period: compute_gauc(rows, request_scores(workspace, rows)) for period, rows in rows_by_period.items()}


def build_kuairand_table(runner: BenchmarkRunner) -> list[list[str]]:
    impressions = read_impressions(runner.data_directory / "kuairand")
    popularity = compute_popularity(impressions)
    results = {
        "Item popularity": {
            period: compute_gauc(select_scorable_impressions(impressions, period), popularity) for period in PERIODS
        }
    }
    measurements = {"`clicks`": partial(measure_gaucs, False), "`clicks` with attributes": partial(measure_gaucs, True)}
    results |= runner.run_measurements(measurements, cores_per_process=2)
    rows = [[method, *(f"{gaucs[period]:.3f}" for period in PERIODS)] for method, gaucs in results.items()]
    return [["GAUC", *(period.capitalize() for period in PERIODS)], *rows]
