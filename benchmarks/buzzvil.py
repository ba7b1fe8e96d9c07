"""Run Buzzvil's A/B test in the simulated city, through the real commands, API and gate.

A single-stage model then challenges the two-stage winner.
"""

import shutil
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.load_generator import run_load_test
from benchmarks.runner import BenchmarkRunner, pin_saved_names
from benchmarks.serving import run_api_server, run_cli
from dujour.client import Client
from dujour.core.group_auc import compute_user_aucs
from dujour.core.settings import ExperimentSettings, LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.evaluation.ranking_metrics import TOP_K
from dujour.features.offline_store import read_offline_table
from dujour.inference.loaded_model import LoadedModel
from dujour.local.simulator import CitySimulator
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import iter_lists, score_places
from dujour.recommend.user_context import build_request_contexts
from dujour.registry.releases import ReleaseRegistry, find_newest_releases
from dujour.storage.atomic_files import write_text

USER_COUNT = 3000
PLACE_COUNT = 1440
START_DAY = date(2026, 3, 1)
HISTORY_DAYS = 21
RANDOM_DAYS = 10
ARMS = ("random", "topics", "clicks", "bert")
AUC_SAMPLE_SIZE = 100
TOPICS = (
    "rooftop terrace skyline sunset",
    "chef award tasting menu",
    "cheap lunch budget portions",
    "live music jazz evening",
    "family children playground stroller",
    "late night midnight open",
    "quiet study laptop sockets",
    "wine cellar bottles sommelier",
    "historic building founded grandfather",
    "dogs welcome leash bowls",
    "parking drive motorway trucks",
    "canteen office trays queue",
)


class TopicCitySimulator(CitySimulator):
    """A city in which each place's description has a topic.

    The n-th topic has a relative frequency of 1 / n, and multiplies the click probability by n ** -0.3.
    """

    def __init__(self, user_count: int, place_count: int) -> None:
        super().__init__(user_count, place_count)
        self._text_rng = np.random.default_rng(1)
        weights = 1 / np.arange(1, len(TOPICS) + 1)
        self.topic_indices = self._text_rng.choice(len(TOPICS), place_count, p=weights / weights.sum())

    def build_places_table(self) -> pd.DataFrame:
        texts = [
            " ".join(self._text_rng.permutation(TOPICS[topic_index].split())[:3]) for topic_index in self.topic_indices
        ]
        return super().build_places_table().assign(description=texts)

    def compute_click_probabilities(self, user: int, place_ids: Sequence[str]) -> np.ndarray:
        topic_ranks = 1 + self.topic_indices[[int(place_id[1:]) - 1 for place_id in place_ids]]
        return super().compute_click_probabilities(user, place_ids) * topic_ranks**-0.3


class SimulatedService:
    def __init__(self, root: Path, city: CitySimulator, settings: Settings) -> None:
        self.workspace = Workspace.create(root, settings)
        self.city = city
        self.day = START_DAY
        write_text(root / "places.csv", city.build_places_table().to_csv(index=False))
        for days_ago in range(HISTORY_DAYS):
            self._write_log(START_DAY - timedelta(days=days_ago))

    def _write_log(self, day: date) -> None:
        write_text(self.workspace.root / "logs" / f"{day}.csv", self.city.generate_visits(day).to_csv(index=False))

    def _set_clock(self, hours: float) -> None:
        clock = self.workspace.clock
        write_text(clock.override_path, (clock.get_day_end(self.day) + timedelta(hours=hours)).isoformat())

    def simulate_days(self, day_count: int) -> None:
        with run_api_server(self.workspace) as (port, _), Client(f"http://127.0.0.1:{port}") as client:
            for _ in range(day_count):
                self.day += timedelta(days=1)
                self._set_clock(-12)
                self.city.simulate_traffic(client)
                self._write_log(self.day)

    def run_pipeline(self) -> DeploymentState:
        self._set_clock(0)
        run_cli(self.workspace, "run")
        return read_state(self.workspace)

    def run_experiment(self, *challengers: str) -> list[dict[str, Any]]:
        """Run an experiment until it ends, and return each challenger's last interim analysis."""
        if read_state(self.workspace).experiment:
            run_cli(self.workspace, "experiment", "stop")
        run_cli(self.workspace, "experiment", "start", *challengers)
        state = read_state(self.workspace)
        experiment = state.running_experiment
        while state.running_experiment and state.running_experiment.id == experiment.id:
            self.simulate_days(1)
            state = self.run_pipeline()
        interim_analyses = {analysis.arm: analysis for analysis in state.ended_experiment.interim_analyses}.values()
        return [
            {
                "arm": experiment.challengers[analysis.arm].recipe.name,
                "against": experiment.incumbent,
                **analysis.model_dump(exclude={"arm"}),
            }
            for analysis in interim_analyses
        ]


def _compute_expected_metrics(service: SimulatedService) -> dict[str, dict[str, float]]:
    """Return the exact click rate and the AUC of each recipe's newest release.

    The AUC is over `AUC_SAMPLE_SIZE` random places for each user, each treated as shown in the first position.
    """
    workspace = service.workspace
    city = service.city
    rng = np.random.default_rng(0)
    cutoff = FeatureCutoff(workspace.clock.get_day_end(service.day).timestamp(), workspace.clock.zone.key)
    catalog = Catalog.from_table(read_offline_table(workspace, "places", service.day), cutoff=cutoff)
    releases = ReleaseRegistry(workspace)
    users = build_request_contexts(catalog, read_offline_table(workspace, "users", service.day))
    user_indices = [int(user.user_id[1:]) - 1 for user in users]
    place_ids = np.array(catalog.ids)
    repeated_probabilities = city.compute_click_probabilities(0, [place_ids[0]] * len(place_ids))
    position_decay = repeated_probabilities / city.compute_click_probabilities(0, place_ids[:1])
    probabilities = np.array(
        [city.compute_click_probabilities(user_index, place_ids) / position_decay for user_index in user_indices]
    )
    sampled_indices = rng.integers(len(place_ids), size=(len(users), AUC_SAMPLE_SIZE))
    sampled_probabilities = np.take_along_axis(probabilities, sampled_indices, 1)
    clicks = 1.0 * (rng.random(sampled_indices.shape) < sampled_probabilities).ravel()

    def compute_metrics(lists: Sequence[Sequence[int]], scores: np.ndarray) -> dict[str, float]:
        rate = np.mean(
            [
                user_probabilities[rows] * position_decay[:TOP_K]
                for user_probabilities, rows in zip(probabilities, lists, strict=True)
            ]
        )
        return {
            "rate": rate,
            "auc": compute_user_aucs(
                np.arange(len(users)).repeat(AUC_SAMPLE_SIZE), scores.ravel(), clicks, np.ones(len(clicks))
            ).mean(),
        }

    unseen_probabilities = (
        np.where(np.isin(place_ids, user.history.seen), 0, user_probabilities)
        for user, user_probabilities in zip(users, probabilities, strict=True)
    )
    results = {
        "best": compute_metrics(
            [np.argsort(-user_probabilities)[:TOP_K] for user_probabilities in unseen_probabilities],
            sampled_probabilities,
        )
    }
    newest_releases = find_newest_releases(releases.list_manifests())
    for name in ARMS:
        model = LoadedModel(releases.get_path(newest_releases[name].number))
        recommender = Recommender(catalog, model)
        lists = [candidates.rows for candidates in iter_lists(recommender, users, TOP_K)]
        sampled_scores = np.array(list(score_places(recommender, users, list(sampled_indices))))
        results[name] = compute_metrics(lists, sampled_scores)
        if model.info.candidates:
            true_probability = np.mean(
                [user_probabilities[rows] for user_probabilities, rows in zip(probabilities, lists, strict=True)]
            )
            predicted_probability = np.mean(list(score_places(recommender, users, lists)))
            results[name]["calibration"] = [float(predicted_probability), float(true_probability)]
    return results


def _get_workspace_directory(runner: BenchmarkRunner, with_topics: bool) -> Path:
    return runner.results_directory / f"three-arms-{'stories' if with_topics else 'plain'}"


@pin_saved_names("three_arms")
def run_three_arm_experiment(with_topics: bool, *, runner: BenchmarkRunner) -> dict[str, Any]:
    """Run both experiments. The workspace is kept for `measure_latencies`."""
    settings = Settings(
        logs=LogSettings(events="logs", places="places.csv"),
        training=TrainingSettings(recipes=list(ARMS), budget=20),
        experiment=ExperimentSettings(ramp=[], min_days=3),
    )
    directory = _get_workspace_directory(runner, with_topics)
    shutil.rmtree(directory, ignore_errors=True)
    service = SimulatedService(
        directory, (TopicCitySimulator if with_topics else CitySimulator)(USER_COUNT, PLACE_COUNT), settings
    )
    service.run_pipeline()
    run_cli(service.workspace, "promote", "random")
    service.simulate_days(RANDOM_DAYS)
    service.run_pipeline()
    interim_analyses = service.run_experiment("topics", "clicks") + service.run_experiment("bert")
    return {"looks": interim_analyses, "expected": _compute_expected_metrics(service)}


@pin_saved_names("latencies")
def measure_latencies(with_topics: bool, *, runner: BenchmarkRunner) -> dict[str, float]:
    """Return the median HTTP latency of a list, in milliseconds, with `bert` and with `clicks` as the champion."""
    workspace = Workspace.open(_get_workspace_directory(runner, with_topics))
    results = {}
    for champion in ("bert", "clicks"):
        run_cli(workspace, "promote", champion)
        with run_api_server(workspace) as (port, _):
            load_results = [
                run_load_test(
                    port, lambda rng: (f"/v1/users/u{rng.randint(1, USER_COUNT)}/recommendations", None), 2, 1
                )
                for _ in range(5)
            ]
        results[champion] = float(np.median([result.summarize_metrics()["median"] for result in load_results]))
    return results
