"""`ranker`: the second stage, trained to order its sources' candidates by the visits that followed a cutoff."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import keras

from dujour.ranking.candidates import CANDIDATE_SOURCES, COLD_START_SOURCE
from dujour.ranking.features import list_feature_names
from dujour.ranking.kernels import load_kernels
from dujour.registry.artifacts import EVAL_MODEL, WINDOW_MODEL
from dujour.snapshot.layout import list_window_directories
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import SecondStage, ServableModel, TimeBudget, Trainer
from dujour_trainers.models.ranker.attributes import SnapshotAttributes
from dujour_trainers.models.ranker.config import RankerSettings
from dujour_trainers.models.ranker.examples import ExampleBuilder, Slates
from dujour_trainers.models.ranker.importance import compute_feature_importance
from dujour_trainers.models.ranker.network import RankerScorer
from dujour_trainers.models.ranker.replay import ExportedRetriever, WindowReplay, build_place_graph
from dujour_trainers.models.ranker.training import RankerTrainingRun
from dujour_trainers.models.retrievers import load_retrievers
from dujour_trainers.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

MIN_EXAMPLE_COUNT = 100  # With fewer, the network stays at its prior.
# The fractions of the first and of the last stage's time budget within which examples are built.
EXAMPLE_BUDGET_FRACTION = 0.8
FINE_TUNE_EXAMPLE_FRACTION = 0.6
RETRIEVER_WINDOW_WEIGHT = 0.25  # of a window with retrievers, relative to all the older windows together
MAX_SEARCHED_PLACES = 5e9  # requests times places, per window: the cost of the retrievers' exact search


class RankerTrainer(Trainer):
    settings: RankerSettings
    eval_budget_fraction = 0.75
    _slates: list[Slates]
    _attributes: SnapshotAttributes | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The evaluation stage exports a graph, and the next stage replays the same cutoff.
        self._get_place_graph = lru_cache(1)(partial(build_place_graph, catalog=self.catalog))
        load_kernels()  # Compilation must not count against the time budget.

    def _create_example_builder(self) -> ExampleBuilder:
        settings = self.settings
        retriever_names = list(self.stage.sources)
        feature_names = list(filter(settings.is_feature_enabled, list_feature_names(retriever_names)))
        source_names = [name for name in CANDIDATE_SOURCES if settings.is_source_enabled(name)]
        if not (self._attributes and self._attributes.encodings.places):
            source_names = [name for name in source_names if name != COLD_START_SOURCE]
        return ExampleBuilder(
            feature_names=feature_names + (self._attributes.feature_names if self._attributes else []),
            retriever_names=retriever_names,
            source_names=source_names,
            candidate_count=settings.candidates,
            rng=self.rng,
        )

    def _list_windows(self) -> list[tuple[Path, str | None]]:
        """Return the windows, newest first. Only the newest has a stage of retrievers that have not seen its events."""
        directories = list_window_directories(self.stage.root_snapshot)
        return [(directory, None if index else WINDOW_MODEL) for index, directory in enumerate(directories)]

    def _open_window(
        self, directory: Path, stage_name: str | None, attributes: SnapshotAttributes | None
    ) -> WindowReplay:
        sources = self.stage.sources if stage_name else {}
        retrievers = {name: ExportedRetriever(path / str(stage_name)) for name, path in sources.items()}
        return WindowReplay(directory, self.catalog, retrievers, attributes, self._get_place_graph(directory))

    def _get_window_weight(self, stage_name: str | None) -> float:
        """Return a window's relative share of the examples. Only two windows teach the retrievers' features."""
        return max(1, RETRIEVER_WINDOW_WEIGHT * self._older_window_count) if stage_name else 1

    def _add_examples(self, windows: Sequence[tuple[Path, str | None]], budget: TimeBudget) -> None:
        """Add the examples of `windows`, each a directory and the stage of the retrievers as of its cutoff, if any.

        They share the time and the requests by weight, and one that ends early leaves its time to the later ones.
        """
        weights = [self._get_window_weight(stage_name) for _, stage_name in windows]
        total_weight = self._older_window_count + 2 * self._get_window_weight(WINDOW_MODEL)
        for index, (directory, stage_name) in enumerate(windows):
            remaining_seconds = budget.remaining_seconds
            if remaining_seconds <= 0 and self._slates:
                return
            window_budget = TimeBudget(remaining_seconds * weights[index] / sum(weights[index:]))
            request_count = self.settings.max_requests * weights[index] / total_weight
            max_request_count = math.ceil(min(request_count, MAX_SEARCHED_PLACES / self.catalog.size))
            replay = self._open_window(directory, stage_name, self._attributes)
            for slates in self._builder.iterate_slates(replay, max_request_count):
                self._slates.append(slates)
                if window_budget.remaining_seconds <= 0:
                    break

    def _train_network(self, budget: TimeBudget) -> None:
        """Train on all the examples so far."""
        example_count = sum(len(slates.labels) for slates in self._slates)
        self.details |= {"examples": "visits", "example_count": example_count}
        if example_count < MIN_EXAMPLE_COUNT:
            logger.warning(
                "%d examples are too few to train on, so the ranker orders by its sources' scores.", example_count
            )
            return
        slates = Slates.from_batches(self._slates)
        self._slates = [slates]
        self._run.train_network(slates, budget, self.report_metrics, self.details)

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Train on the snapshot's windows."""
        windows = self._list_windows()
        self._attributes = SnapshotAttributes.from_catalog(self.catalog, self.settings)
        self._builder = self._create_example_builder()
        self._older_window_count = len(windows[1:])
        self._slates = []
        backend = self.backend_factory(self.settings, False)
        self.details["hardware"] = str(backend)
        self._run = RankerTrainingRun(self._builder.feature_names, self.settings, backend, self.rng)
        self._add_examples(windows, replace(budget, seconds=EXAMPLE_BUDGET_FRACTION * budget.seconds))
        self._train_network(budget)

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """Add the days that the offline gate held out, and continue training on all the examples."""
        example_budget = replace(budget, seconds=FINE_TUNE_EXAMPLE_FRACTION * budget.seconds)
        self._add_examples([(self.stage.root_snapshot / EVAL_MODEL, EVAL_MODEL)], example_budget)
        self._train_network(budget)

    def _write_files(self, model_directory: Path) -> None:
        self._get_place_graph(self.stage.snapshot).write_file(model_directory)
        if self._attributes:
            self._attributes.build_artifacts(self.stage.snapshot).write_files(model_directory)

    def _combine_stages(self, scorer: keras.layers.Layer, **vocabularies: Sequence[str]) -> ServableModel:
        """Return the model of the candidate sources and `scorer`. `vocabularies` are fields of `SecondStage`."""
        builder = self._builder
        second_stage = SecondStage(
            scorer,
            builder.candidate_count,
            feature_names=builder.feature_names,
            heuristic_sources=builder.source_names,
            write_files=self._write_files,
            **vocabularies,
        )
        retrievers = load_retrievers(self.stage.sources, self.stage.name)
        return replace(retrievers, score_type="relative", second_stage=second_stage)

    def build_servable(self) -> ServableModel:
        network = self._run.network
        if self._run.step_count and self.stage.name != EVAL_MODEL:
            self.details |= compute_feature_importance(network, self._slates[0], self._builder.feature_names, self.rng)
        return self._combine_stages(RankerScorer(network))
