"""Tests the training loop's calls of many steps, and the hyperparameters that follow the measured step time."""

import math

import keras
import numpy as np
import pytest
from keras import ops

from dujour.core.errors import DujourError
from dujour.core.ragged_array import RaggedHistories
from dujour.core.settings import AttributeSettings
from dujour.snapshot.generated import write_generated_snapshot
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models import config
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.config import BertSettings, DerivedHyperparameters, LoopSettings, YouTubeSettings
from dujour_trainers.models.youtube import YouTubeTrainer
from dujour_trainers.training import loop, lr_schedule
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.loop import TrainingLoop
from dujour_trainers.training.lr_schedule import LearningRateSchedule
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend
from dujour_trainers.training.train_step import DeviceDataset, StepInputs, TrainStep
from dujour_trainers.training.weight_average import WeightAverage

STEP_COUNT = 300


def train_quadratic(targets, *, on_device, xla=False):
    """Fit `weight + bias` to `targets[step]`, and return the weight and the reported losses."""
    weight, bias = (keras.Variable(np.zeros(1, np.float32)) for _ in range(2))
    backend = TensorFlowBackend.from_settings(LoopSettings(), xla)
    train_step = TrainStep(
        lambda rows, _, target: ops.sum(ops.square(weight + bias - target)), None, [weight, bias], 0, backend
    )

    def build_inputs(values, step):
        return StepInputs(np.empty(0, np.int32), (), (values[step],))

    dataset = DeviceDataset(build_inputs, backend.copy_to_device(targets))
    source = dataset if on_device else lambda step: build_inputs(targets, step)
    reports = []
    schedule = LearningRateSchedule.from_step_limit(STEP_COUNT, steps_per_epoch=1)
    training_loop = TrainingLoop(
        train_step, schedule, 0.01, lambda step, metrics: reports.append((step, metrics["loss"])), {}
    )
    training_loop.train_constant_lr(source, lambda: 0.0, TimeBudget(math.inf), None)
    training_loop.train_decaying_lr(source, TimeBudget(math.inf), None)
    return weight.numpy(), reports


@pytest.mark.parametrize("xla", [False, True])
def test_calls_of_many_steps_equal_single_steps_from_the_host(monkeypatch, xla):
    targets = np.random.default_rng(0).random(STEP_COUNT, np.float32)
    weight, reports = train_quadratic(targets, on_device=True, xla=xla)

    monkeypatch.setattr(loop, "MAX_STEPS_PER_CALL", 1)
    expected_weight, expected_reports = train_quadratic(targets, on_device=False)

    np.testing.assert_allclose(weight, expected_weight, rtol=1e-4)
    np.testing.assert_allclose(reports, expected_reports, rtol=1e-4)
    assert reports[-1][0] == STEP_COUNT


def test_non_finite_loss_inside_a_call_is_reported_with_its_step():
    targets = np.ones(STEP_COUNT, np.float32)
    targets[24] = np.nan

    with pytest.raises(DujourError, match="loss is nan at step 25"):
        train_quadratic(targets, on_device=True)


@pytest.mark.parametrize(
    ("like_count", "step_seconds", "overrides", "expected"),
    [
        (4_000_000, None, {}, (2048, 0.004, 0.31)),
        (4_000_000, 0.02, {}, (2048, 0.004, 0.1)),
        (4_000_000, 0.004, {}, (4096, 0.004 * 2**0.5, 0.21)),
        (4_000_000, 0.0001, {}, (32_768, 0.008, 0.5)),
        (4_000_000, 0.0001, {"batch_events": 2048}, (2048, 0.004, 0.31)),
        (100_000, 0.3, {}, (2048, 0.004, 0.1)),
        (100_000, None, {"steps": 200}, (2048, 0.004, 0.1)),
        (4_000_000, 0.0001, {"learning_rate": 0.004, "dropout": 0.2}, (32_768, 0.004, 0.2)),
        (100_000, 0.0001, {}, (2048, 0.004, 0.5)),
    ],
)
def test_defaults_follow_step_time_unless_the_recipe_sets_them(like_count, step_seconds, overrides, expected):
    places = np.arange(like_count, dtype=np.int32) // 10 + 1
    histories = RaggedHistories(places, np.arange(0, like_count + 1, 1000))

    derived = DerivedHyperparameters.from_data(BertSettings(**overrides), histories, 60, step_seconds)

    assert (derived.batch_events, derived.learning_rate, derived.dropout) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("place_count", "overrides", "expected"),
    [(8000, {}, True), (8000, {"steps": 100}, False), (100, {}, False), (100, {"average_weights": True}, True)],
)
def test_weights_are_averaged_for_many_epochs_on_sparse_data(place_count, overrides, expected):
    histories = RaggedHistories(np.arange(80_000) % place_count + 1, np.arange(0, 80_001, 10))

    derived = DerivedHyperparameters.from_data(BertSettings(**overrides), histories)

    assert derived.average_weights is expected


def test_weight_average_favors_late_updates_and_restarts_with_each_phase():
    weight = keras.Variable(np.zeros(1, np.float32))
    average = WeightAverage([weight])
    for values in ([5, 1, 2], [7, 7, 17]):
        for value in values[:-1]:
            weight.assign([value])
            average.update_average()
        weight.assign(values[-1:])
        average.apply_average()
        assert weight.numpy() == pytest.approx(np.average(values, weights=[1, 3, 6]))


class InterruptedCheckpoint(Checkpoint):
    def save_variables(self, *arguments):
        super().save_variables(*arguments)
        raise InterruptedError


@pytest.mark.slow
def test_cpu_training_lowers_dropout_if_the_measured_steps_are_too_slow_to_overfit(tmp_path, monkeypatch):
    write_generated_snapshot(tmp_path, AttributeSettings())
    catalog = TrainingCatalog.from_snapshot(tmp_path)
    monkeypatch.setattr(lr_schedule, "MAX_STEPS", 10)
    monkeypatch.setattr(TrainStep, "measure_step_seconds", lambda self, source: 1000.0)

    def fit_trainer(budget_seconds):
        settings = YouTubeSettings(width=4, hidden=[4], pools=1, negatives=8)
        trainer = YouTubeTrainer(settings, catalog, 0, lambda step, metrics: None, TensorFlowBackend.from_settings)
        trainer.fit(trainer.read_likes(tmp_path), TimeBudget(budget_seconds), Checkpoint(tmp_path / "none", math.inf))
        return trainer

    limited_trainer = fit_trainer(600)
    assert limited_trainer.details["dropout"] == 0.1 < fit_trainer(math.inf).details["dropout"]
    assert not limited_trainer.hyperparameters.average_weights


@pytest.mark.slow
def test_resumed_training_keeps_the_hyperparameters_of_the_measured_step_time(tmp_path, monkeypatch):
    write_generated_snapshot(tmp_path, AttributeSettings())
    monkeypatch.setattr(TensorFlowBackend, "is_accelerated", True)
    monkeypatch.setattr(config, "MAX_STEP_SECONDS", math.inf)
    monkeypatch.setattr(config, "MIN_STEPS_PER_EPOCH", 2)
    monkeypatch.setattr(lr_schedule, "MAX_STEPS", 10)

    def fit_trainer(checkpoint):
        keras.utils.set_random_seed(0)
        settings = YouTubeSettings(width=4, hidden=[4], pools=1, negatives=8, average_weights=True)
        catalog = TrainingCatalog.from_snapshot(tmp_path)
        trainer = YouTubeTrainer(settings, catalog, 0, lambda step, metrics: None, TensorFlowBackend.from_settings)
        trainer.fit(trainer.read_likes(tmp_path), TimeBudget(math.inf), checkpoint)
        return trainer

    expected_trainer = fit_trainer(Checkpoint(tmp_path / "unused.checkpoint", math.inf))
    with pytest.raises(InterruptedError):
        fit_trainer(InterruptedCheckpoint(tmp_path / "job.checkpoint", 0))
    monkeypatch.setattr(TensorFlowBackend, "is_accelerated", False)
    resumed_trainer = fit_trainer(Checkpoint(tmp_path / "job.checkpoint", math.inf))

    assert expected_trainer.details["batch_events"] == 4096
    assert resumed_trainer.details == expected_trainer.details | {"resumed_at": 1}
    np.testing.assert_array_equal(
        resumed_trainer.build_servable().place_vectors, expected_trainer.build_servable().place_vectors
    )
