"""Trains the ranker's network on examples, with a softmax over each example's candidates."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from dujour.snapshot.training_job import MIN_TRAINING_STEPS
from dujour_trainers.models.base import MetricReporter, TimeBudget, TrainingDetails
from dujour_trainers.models.ranker.config import RankerSettings
from dujour_trainers.models.ranker.examples import Slates
from dujour_trainers.models.ranker.network import RankerNetwork
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.backend import TrainingBackend
from dujour_trainers.training.loop import TrainingLoop
from dujour_trainers.training.lr_schedule import LearningRateSchedule
from dujour_trainers.training.train_step import InputFn, StepInputs, TrainStep

EXAMPLES_PER_BATCH = 64
EPOCH_COUNT = 4
FINE_TUNE_EPOCH_COUNT = 2
REFERENCE_EPOCH_STEPS = 100  # An epoch of fewer steps counts as the geometric mean of the two.
NORMALIZER_SAMPLE_SIZE = 2000  # examples


class RankerTrainingRun:
    """A new `network` over `feature_names`, with its optimizer."""

    def __init__(
        self, feature_names: Sequence[str], settings: RankerSettings, backend: TrainingBackend, rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._replica_count = backend.replica_count
        self._rng = rng
        self.step_count = 0
        with backend.create_variable_scope():
            self.network = RankerNetwork(feature_names, settings.hidden)
            variables = self.network.variables
            self._train_step = TrainStep(self._compute_loss, None, variables, settings.weight_decay, backend)

    def _compute_loss(self, _rows: Tensor, _shared_inputs: object, slates: Slates) -> Tensor:
        """Return this shard's part of the batch's mean cross-entropy."""
        logits = self.network.call(slates.features) + slates.logit_offsets
        return -ops.sum(slates.labels * ops.log_softmax(logits)) / EXAMPLES_PER_BATCH

    def _create_input_fn(self, slates: Slates) -> InputFn:
        """Return a batch sampler in which each kind of example has a share proportional to the root of its count."""
        kind_counts = np.bincount(slates.is_discovery, minlength=2)
        kind_weights = np.maximum(kind_counts, 1) ** -0.5
        cumulative_weights = np.cumsum(kind_weights[slates.is_discovery.astype(int)])
        shard_shape = (self._replica_count, math.ceil(EXAMPLES_PER_BATCH / self._replica_count))

        def get_step_inputs(step: int) -> StepInputs:
            indices = cumulative_weights.searchsorted(self._rng.random(shard_shape) * cumulative_weights[-1])
            return StepInputs(np.empty(0, np.int32), (), tuple(map(slates.select_examples, indices)))

        return get_step_inputs

    def train_network(
        self, slates: Slates, budget: TimeBudget, report_metrics: MetricReporter, details: TrainingDetails
    ) -> None:
        """Train at a decaying learning rate. The first call adapts the normalizer, and later ones fine-tune."""
        is_first_call = not self.step_count
        if is_first_call:
            features = slates.features[self._rng.permutation(len(slates.labels))[:NORMALIZER_SAMPLE_SIZE]]
            self.network.normalizer.adapt(features.astype(np.float32).reshape(-1, features.shape[-1]))
        epoch_count = EPOCH_COUNT if is_first_call else FINE_TUNE_EPOCH_COUNT
        steps_per_epoch = len(slates.labels) / EXAMPLES_PER_BATCH
        steps_per_epoch = max(steps_per_epoch, math.sqrt(steps_per_epoch * REFERENCE_EPOCH_STEPS))
        default_step_count = max(MIN_TRAINING_STEPS, int(epoch_count * steps_per_epoch))
        final_step = self.step_count + (self._settings.steps or default_step_count)
        schedule = LearningRateSchedule(step=self.step_count, final_step=final_step)
        loop = TrainingLoop(self._train_step, schedule, self._settings.learning_rate, report_metrics, details)
        loop.train_decaying_lr(self._create_input_fn(slates), budget, None)
        self.step_count = schedule.step
