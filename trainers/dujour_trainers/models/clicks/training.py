"""Trains and calibrates the click model. It overfits quickly, so its best weights are restored."""

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from scipy.special import expit

from dujour.core.group_auc import compute_user_aucs
from dujour_trainers.data.categorical_features import map_in_batches
from dujour_trainers.models.base import MetricReporter, TimeBudget, TrainingDetails
from dujour_trainers.models.clicks.batches import GROUP_SIZE, ClickBatchBuilder
from dujour_trainers.models.clicks.dataset import ImpressionDataset, ImpressionRows, estimate_user_biases
from dujour_trainers.models.clicks.model import ClickModel
from dujour_trainers.training.backend import TrainingBackend
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.loop import TrainingLoop
from dujour_trainers.training.lr_schedule import LearningRateSchedule
from dujour_trainers.training.train_step import TrainStep

# The default batch size gives TARGET_STEPS_PER_EPOCH, within these bounds.
TARGET_STEPS_PER_EPOCH = 100
MIN_BATCH_SIZE = 256
MAX_BATCH_SIZE = 1024
PREDICTION_BATCH_SIZE = 4096
DECAY_LR_MULTIPLIER = 0.5
RESIDUAL_WEIGHT = 0.5
MIN_USERS_TO_SHRINK = 500  # With fewer, the validation AUC is too noisy to choose by.


def fit_platt_scaling(logits: np.ndarray, rows: ImpressionRows) -> tuple[float, float]:
    """Return the slope and the intercept that calibrate `logits` to the clicks in `rows`.

    The slope is positive, so the ranking is unchanged. An L2 penalty keeps the result near (1, 0) with little data.
    """
    mean_logit = float(logits.mean())
    design_matrix = np.column_stack([logits.astype(np.float64) - mean_logit, np.ones(len(logits))])

    def compute_loss_and_gradient(deltas: np.ndarray) -> tuple[float, np.ndarray]:
        calibrated_logits = logits + design_matrix @ deltas
        losses = rows.impression_count * np.logaddexp(0, calibrated_logits) - rows.click_count * calibrated_logits
        residuals = rows.impression_count * expit(calibrated_logits) - rows.click_count
        return np.sum(losses) + deltas @ deltas, design_matrix.T @ residuals + 2 * deltas

    result = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, bounds=[(-0.99, 9), (None, None)])
    slope_delta, intercept_delta = result.x
    return float(1 + slope_delta), float(intercept_delta - mean_logit * slope_delta)


class ClickTrainingRun:
    """The state of one training run of a `ClickModel`. Construct it inside `backend.create_variable_scope()`."""

    def __init__(self, model: ClickModel, dataset: ImpressionDataset, backend: TrainingBackend, seed: int) -> None:
        self._model = model
        self._dataset = dataset
        settings = model.settings
        is_validation = dataset.get_validation_mask()[dataset.rows.record]
        self._train_rows = dataset.rows.select_rows(~is_validation)
        # If the dataset is too small to hold out any row, the model is validated on the training rows.
        self.validation_rows = dataset.rows.select_rows(is_validation if is_validation.any() else ~is_validation)

        row_count = len(self._train_rows.place)
        default_batch_size = np.clip(row_count // TARGET_STEPS_PER_EPOCH, MIN_BATCH_SIZE, MAX_BATCH_SIZE)
        requested_batch_size = settings.batch_events or default_batch_size
        size_multiple = GROUP_SIZE * backend.replica_count
        batch_size = int(-(-requested_batch_size // size_multiple) * size_multiple)
        self._batch_builder = ClickBatchBuilder(dataset, model.place_attributes, model.tokens, settings, seed)
        self._input_fn = self._batch_builder.create_input_fn(self._train_rows, batch_size, backend.replica_count)
        self._steps_per_epoch = row_count / batch_size

        other_variables = [*model.network.variables, model.user_biases, model.dropout.seed_generator.state]
        self._train_step = TrainStep(model.compute_loss, model.table, other_variables, settings.weight_decay, backend)
        self._weights = [variable.value for variable in (*self._train_step.weights, model.user_biases)]
        self._best_weights = [tf.Variable(weight) for weight in self._weights]
        self._best_weights_auc = tf.Variable(0.0)
        self._max_auc = tf.Variable(0.0)
        self._last_refit_step = tf.Variable(0)
        # Checkpoints store the step's variables.
        self._train_step.variables += [
            *self._best_weights,
            self._best_weights_auc,
            self._max_auc,
            self._last_refit_step,
        ]

    @property
    def auc(self) -> float:
        """The mean per-user validation AUC of the best weights."""
        return float(self._best_weights_auc.numpy())

    def predict_logits(self, rows: ImpressionRows) -> np.ndarray:
        """Return the click logit of each of `rows`."""

        def predict_batch(indices: np.ndarray) -> np.ndarray:
            return self._model.predict(self._batch_builder.build_inputs(rows.select_rows(indices)))[:, 0]

        place_order = np.argsort(rows.place, kind="stable")
        logits = map_in_batches(predict_batch, place_order, PREDICTION_BATCH_SIZE)
        return logits[np.argsort(place_order)]

    def _refit_user_biases(self, step: int) -> None:
        """Estimate the user biases from the residuals of the current network.

        They alternate with network training, or else the quality of the places shown would confound a user's bias.
        """
        model = self._model
        rows = self._train_rows
        if model.settings.user_ids:
            users = self._dataset.user_context["user"][rows.record]
            if step:
                logits = self.predict_logits(rows) - model.user_biases.numpy()[users]
            else:
                logits = model.network.bias.numpy()[:1]
            model.user_biases.assign(estimate_user_biases(users, rows, logits, model.user_biases.shape[0]))
        self._last_refit_step.assign(step)

    def _refit_and_validate(self, step: int) -> float:
        if step >= self._last_refit_step.numpy() + self._steps_per_epoch / 2:
            self._refit_user_biases(step)
        return self._validate_weights()

    def _compute_validation_aucs(self) -> np.ndarray:
        rows = self.validation_rows
        subjects = self._dataset.subject_indices[rows.record]
        return compute_user_aucs(subjects, self.predict_logits(rows), rows.click_count, rows.impression_count)

    def _shrink_residual(self) -> None:
        """Average the network's logits with those of the main effects, unless the validation AUC clearly falls.

        The average has less of the noise that a short training leaves. A fall within one standard error is accepted,
        because the validation rows share their days with training rows, which favors the network.
        """
        self._model.scale_residual(RESIDUAL_WEIGHT)
        aucs = self._compute_validation_aucs()
        if len(aucs) >= MIN_USERS_TO_SHRINK and aucs.mean() >= self.auc - aucs.std() / len(aucs) ** 0.5:
            self._best_weights_auc.assign(aucs.mean())
        else:
            self._model.scale_residual(1 / RESIDUAL_WEIGHT)

    def _validate_weights(self) -> float:
        """Return the mean per-user validation AUC, and update the best weights."""
        aucs = self._compute_validation_aucs()
        auc = float(aucs.mean()) if len(aucs) else 0.5
        standard_error = aucs.std() / len(aucs) ** 0.5 if len(aucs) else 0
        self._max_auc.assign(max(auc, self._max_auc.numpy()))
        # Within one standard error of the maximum, the weights with more training are preferred.
        if auc >= self._max_auc.numpy() - max(standard_error, 1e-6):
            for best_weight, weight in zip(self._best_weights, self._weights, strict=True):
                best_weight.assign(weight)
            self._best_weights_auc.assign(auc)
        return auc

    def _restore_best_weights(self) -> None:
        self._validate_weights()
        for weight, best_weight in zip(self._weights, self._best_weights, strict=True):
            weight.assign(best_weight)

    def train_model(
        self,
        report_metrics: MetricReporter,
        details: TrainingDetails,
        budget: TimeBudget,
        checkpoint: Checkpoint | None,
    ) -> int:
        """Train the model, and return the number of optimizer steps."""
        settings = self._model.settings
        schedule = LearningRateSchedule.from_step_limit(settings.steps, self._steps_per_epoch / 2)
        loop = TrainingLoop(self._train_step, schedule, settings.learning_rate, report_metrics, details)
        self._refit_user_biases(0)
        loop.restore_checkpoint(checkpoint, budget)
        if not loop.schedule.has_started_decay:
            loop.train_constant_lr(
                self._input_fn, lambda: self._refit_and_validate(loop.schedule.step), budget, checkpoint
            )
            self._restore_best_weights()
        loop.train_decaying_lr(self._input_fn, budget, checkpoint, peak_multiplier=DECAY_LR_MULTIPLIER)
        self._restore_best_weights()
        self._shrink_residual()
        self._model.network.impute_missing(self._dataset.build_context(self._train_rows))
        return loop.schedule.step
