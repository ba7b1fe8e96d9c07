"""The interface between a model's trainer and the training job, and the time budget."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from dujour.registry.artifacts import ScoreType
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog
from dujour_trainers.stages import TrainingStage
from dujour_trainers.training.backend import BackendFactory
from dujour_trainers.training.checkpoint import Checkpoint

MetricReporter = Callable[[int, dict[str, float]], None]  # The arguments are the step and the metrics by name.
TrainingDetails = dict[str, float | str]


@dataclass
class TimeBudget:
    """A limit in wall-clock seconds. `seconds` is infinite if there is no limit."""

    seconds: float
    started_at: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds

    def set_elapsed_seconds(self, elapsed_seconds: float) -> None:
        self.started_at = time.monotonic() - elapsed_seconds


@dataclass(frozen=True)
class SecondStage:
    """A ranker of retrieved candidates.

    `scorer(history, context, candidates [batch, n])` returns each candidate's `score`, and optionally its click
    probability as `chance`. If there are `feature_names`, its last argument is `features [batch, n, feature_names]`.
    """

    scorer: keras.layers.Layer
    candidate_count: int  # from each source
    user_ids: Sequence[str] = ()  # the vocabulary of the context's user column
    genders: Sequence[str] = ()  # the vocabulary of the context's gender column
    feature_names: Sequence[str] = ()
    heuristic_sources: Sequence[str] = ()  # keys of `dujour.ranking.candidates.CANDIDATE_SOURCES`
    write_files: Callable[[Path], None] | None = None  # writes further files into the given model directory


@dataclass(frozen=True)
class ServableModel:
    """A trained model, ready for export.

    `encoder(history [batch, length], region [batch])` returns `query`, and the user embedding as `taste`. A place's
    score is the inner product of the query with its row of `place_vectors`, whose last column is its prior.
    """

    encoder: keras.layers.Layer
    place_vectors: np.ndarray  # [places, embedding_dim + 1], without the padding row
    max_history: int
    score_type: ScoreType = "order"
    has_shared_space: bool = False  # whether user embeddings are comparable with place vectors
    second_stage: SecondStage | None = None
    # The place vectors of each source after the first. `query` concatenates the sources' queries in the same order.
    extra_place_vectors: Sequence[np.ndarray] = ()
    source_names: Sequence[str] = ()  # the recipe of each source, if the model embeds other recipes' exports
    # Set as in `ModelInfo` if `encoder` has the third argument `gaps [batch, length]`.
    trained_until: int | None = None


class Trainer(ABC):
    """Trains one model.

    A job calls `download_resources` once. For each stage it then sets `stage`, and calls `read_likes`, `fit` (in the
    first stage) or `fine_tune` (in the others), and `build_servable`.
    """

    stage: TrainingStage
    step_count: int | None = None  # the optimizer steps of `fit`, if the model is a network
    # The evaluation model's fraction of the time budget. The rest is for the likes after the offline gate's cutoff.
    eval_budget_fraction = 0.8

    def __init__(
        self,
        settings: Any,
        catalog: TrainingCatalog,
        seed: int,
        report_metrics: MetricReporter,
        backend_factory: BackendFactory,
    ) -> None:
        self.settings = settings
        self.catalog = catalog
        self.report_metrics = report_metrics
        self.backend_factory = backend_factory
        self.rng = np.random.default_rng(seed)
        self.details: TrainingDetails = {}

    def download_resources(self) -> None:  # noqa: B027  (most models need none)
        """Download the files that training needs. This does not count against the time budget."""

    def read_likes(self, snapshot: Path) -> LikeDataset:
        """Read the dataset for the next `fit` or `fine_tune` from `snapshot`."""
        return LikeDataset.from_snapshot(snapshot, self.catalog)

    @abstractmethod
    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Train from scratch. A long-running model saves to `checkpoint`, and resumes from it if it exists."""

    @abstractmethod
    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """After `fit`, train on the likes after `cutoff_timestamp` (Unix seconds). `likes` includes the older ones."""

    @abstractmethod
    def build_servable(self) -> ServableModel:
        """Return the model in its current state, for export."""
