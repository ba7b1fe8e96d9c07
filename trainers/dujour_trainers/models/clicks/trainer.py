"""`clicks`: the ranker, trained on impression labels, with embeddings of ids, text and context as further inputs."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy.special import logit

from dujour.core.errors import UsageError
from dujour.registry.artifacts import EVAL_MODEL
from dujour.snapshot.example_schema import MAX_RECENT_LIKES
from dujour.snapshot.layout import read_snapshot_info
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.word_embeddings import TokenizedTexts, download_word_vectors
from dujour_trainers.models.base import ServableModel, TimeBudget
from dujour_trainers.models.clicks.attribute_features import build_context_table, join_attribute_features
from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.clicks.dataset import ImpressionDataset
from dujour_trainers.models.clicks.impression_features import ImpressionFeatureTable, sample_requests
from dujour_trainers.models.clicks.model import NORMALIZER_SAMPLE_SIZE, ClickModel
from dujour_trainers.models.clicks.network import ClickScorer
from dujour_trainers.models.clicks.training import ClickTrainingRun, fit_platt_scaling
from dujour_trainers.models.ranker.attributes import SnapshotAttributes
from dujour_trainers.models.ranker.importance import measure_importance
from dujour_trainers.models.ranker.trainer import RankerTrainer
from dujour_trainers.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

MIN_EXAMPLES_PER_CLASS = 100  # Logged impressions are used only with this many clicks, and as many non-clicks.
FEATURE_BUDGET_FRACTION = 0.3  # of a stage's time budget, for reading the impressions and computing named features
LOOP_BUDGET_FRACTION = 0.93  # The rest of the time budget is for the final validation and the calibration.
IMPORTANCE_SAMPLE_SIZE = 1024  # impressions


class ClickTrainer(RankerTrainer):
    """A stage with too few impressions is trained on visit labels, as `ranker` is."""

    settings: ClickSettings
    eval_budget_fraction = 0.5
    _dataset: ImpressionDataset | None = None  # None if the latest stage had too few impressions

    def download_resources(self) -> None:
        download_word_vectors(self.catalog, self.settings)

    @cached_property
    def _texts(self) -> TokenizedTexts | None:
        return TokenizedTexts.from_catalog(self.catalog, self.settings)

    def _read_impressions(self) -> ImpressionDataset | None:
        """Return the impressions of the current stage, or None if they are too few.

        Raises:
            UsageError: If `weight_by_time` is set, and no click has a dwell time.
        """
        dataset = ImpressionDataset.from_snapshot(self.stage.snapshot, self.catalog)
        click_count = dataset.rows.click_count.sum() if dataset else 0
        impression_count = dataset.rows.impression_count.sum() if dataset else 0
        if not dataset or min(click_count, impression_count - click_count) < MIN_EXAMPLES_PER_CLASS:
            logger.warning(
                "%d impressions with %d clicks are too few. The labels are visits, and scores are not probabilities.",
                impression_count,
                click_count,
            )
            return None
        if self.settings.weight_by_time and not dataset.rows.dwell_seconds.any():
            raise UsageError(
                "`weight_by_time` is set, but no click has a `dwell_seconds`.",
                "Log `dwell_seconds`, or set `weight_by_time = false`.",
            )
        return dataset

    def _add_features(
        self, dataset: ImpressionDataset, windows: Sequence[tuple[Path, str | None]], budget: TimeBudget
    ) -> None:
        """Compute the named features of up to `max_requests` requests in `windows`, which are newest first."""
        feature_budget = replace(budget, seconds=FEATURE_BUDGET_FRACTION * budget.seconds)
        remaining_count = self.settings.max_requests
        end_time = math.inf
        for directory, stage_name in windows:
            start_time = read_snapshot_info(directory).as_of
            requests = sample_requests(dataset.feature_keys, start_time, end_time, remaining_count, self.rng)
            if len(requests) and self._feature_table.feature_names and feature_budget.remaining_seconds > 0:
                replay = self._open_window(directory, stage_name, attributes=None)
                self._feature_table.add_window(replay, requests, feature_budget)
            remaining_count -= len(requests)
            end_time = start_time

    def _join_attribute_features(self, dataset: ImpressionDataset) -> ImpressionDataset:
        """Fit the encodings, with the contexts of `dataset`, and compute their features for all of its impressions."""
        snapshot = self.stage.root_snapshot
        history_length = MAX_RECENT_LIKES * self.settings.history
        contexts = build_context_table(dataset, snapshot, self.rng)
        self._attributes = SnapshotAttributes.from_catalog(self.catalog, self.settings, history_length, contexts)
        self._builder = self._create_example_builder()
        if not self._attributes:
            return dataset
        return join_attribute_features(dataset, self._attributes, self.rng)

    def _initialize_context_weights(self, dataset: ImpressionDataset) -> None:
        """Start the network at the main effects of the request context."""
        encodings = self._attributes.encodings.context if self._attributes else []
        names = [name for encoding in encodings for name in encoding.value_feature_names]
        if names:
            indices = self.rng.integers(len(dataset.rows.place), size=NORMALIZER_SAMPLE_SIZE)
            self._model.network.initialize_wide_head(
                dataset.get_features(dataset.rows.select_rows(indices)),
                np.array([self._builder.feature_names.index(name) for name in names]),
                dataset.context_effects[dataset.context_indices[indices]],
            )

    def _train_on_impressions(
        self, dataset: ImpressionDataset, budget: TimeBudget, checkpoint: Checkpoint | None
    ) -> None:
        """Train a new network, and calibrate it."""
        settings = self.settings
        backend = self._backend
        dataset = self._join_attribute_features(dataset.join_features(self._feature_table))
        self._dataset = dataset
        rows = dataset.rows
        with backend.create_variable_scope():
            self._model = ClickModel(settings, self.catalog, dataset, self._texts, self.rng)
            self._model.network.bias.assign([logit(rows.click_count.sum() / rows.impression_count.sum())] * 2)
            self._initialize_context_weights(dataset)
            run = ClickTrainingRun(self._model, dataset, backend, int(self.rng.integers(2**31)))
        completed_steps = int(self.details.get("steps", 0))
        loop_budget = replace(budget, seconds=LOOP_BUDGET_FRACTION * budget.seconds)
        self.step_count = run.train_model(
            lambda step, metrics: self.report_metrics(completed_steps + step, metrics),
            self.details,
            loop_budget,
            checkpoint,
        )
        budget.set_elapsed_seconds(loop_budget.elapsed_seconds)  # This includes the time restored from a checkpoint.
        self._calibration = fit_platt_scaling(run.predict_logits(run.validation_rows), run.validation_rows)
        self.details.pop("example_count", None)
        self.details |= {
            "examples": "impressions",
            "impressions": float(rows.impression_count.sum()),
            "impressions_with_features": float(rows.impression_count[rows.feature_row > 0].sum()),
            "user_auc": round(run.auc, 4),
            "hardware": str(backend),
        }

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        # The devices must be configured before TensorFlow reads the examples. Batch shapes vary, so XLA is disabled.
        self._backend = self.backend_factory(self.settings, False)
        self._checkpoint = checkpoint
        builder = self._create_example_builder()
        self._feature_table = ImpressionFeatureTable(builder.feature_names, builder.retriever_names, self.catalog)
        self._dataset = self._read_impressions()
        if self._dataset:
            self._add_features(self._dataset, self._list_windows(), budget)
            self._train_on_impressions(self._dataset, budget, checkpoint)
        else:
            super().fit(likes, budget, checkpoint)

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """Train again from scratch, because all impressions may be later than `cutoff_timestamp`."""
        had_impressions = self._dataset is not None
        self._dataset = self._read_impressions()
        if self._dataset:
            earlier_windows = [] if had_impressions else self._list_windows()
            held_out_window = (self.stage.root_snapshot / EVAL_MODEL, EVAL_MODEL)
            self._add_features(self._dataset, [held_out_window, *earlier_windows], budget)
            self._train_on_impressions(self._dataset, budget, None)
            return
        if had_impressions:  # They are now older than `impression_days`.
            self.details.clear()
            super().fit(likes, replace(budget, seconds=budget.seconds / 2), self._checkpoint)
        super().fine_tune(likes, cutoff_timestamp, budget)

    def _measure_importance(self, scorer: ClickScorer, dataset: ImpressionDataset) -> dict[str, float]:
        """Measure the named features' effects on the click probability, preferring impressions that have them all."""
        indices = self.rng.permutation(len(dataset.rows.place))
        indices = indices[(dataset.rows.feature_row[indices] == 0).argsort(kind="stable")]
        rows = dataset.rows.select_rows(indices[:IMPORTANCE_SAMPLE_SIZE])
        inputs = (dataset.history[rows.record], dataset.build_context(rows), rows.place[:, None])
        predict = tf.function(lambda features: scorer.call(*inputs, features)["chance"], autograph=False)
        features = dataset.get_features(rows)[:, None]
        return measure_importance(features, self._builder.feature_names, lambda values: predict(values).numpy())

    def build_servable(self) -> ServableModel:
        dataset = self._dataset
        if not dataset:
            return super().build_servable()
        model = self._model
        slope, intercept = self._calibration
        # Serving predicts for the top logged position. Position 0 is unknown, and is used only if there is no other.
        top_position = min(np.unique(dataset.rows.position), key=lambda position: (position == 0, position))
        position_bias = float(model.network.get_position_bias(int(top_position) * self.settings.position))
        intercepts = (intercept + slope * position_bias, position_bias + float(np.log(model.seconds_per_click)))
        scorer = ClickScorer(model.network, model.build_serving_tables(), self.settings, slope, intercepts)
        if self._builder.feature_names and self.stage.name != EVAL_MODEL:
            self.details |= self._measure_importance(scorer, dataset)
        servable = self._combine_stages(
            scorer, user_ids=dataset.user_ids.to_pylist(), genders=dataset.genders.to_pylist()
        )
        return replace(servable, max_history=max(servable.max_history, MAX_RECENT_LIKES), score_type="calibrated")
