"""The training loop of every network: it follows a schedule, validates, reports metrics and saves checkpoints."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np

from dujour.core.errors import DujourError
from dujour_trainers.models.base import MetricReporter, TimeBudget, TrainingDetails
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.lr_schedule import LearningRateSchedule
from dujour_trainers.training.train_step import MAX_STEPS_PER_CALL, StepSource, TrainStep
from dujour_trainers.training.weight_average import UPDATE_INTERVAL_STEPS, WeightAverage

MIN_REPORT_INTERVAL_STEPS = 100  # in the decay phase
# The clock is read between calls of `TrainStep.run_steps`, so these limit the expected duration of one call.
MAX_CALL_SECONDS = 2.0
MAX_CALL_BUDGET_FRACTION = 0.05  # of the remaining time


def _get_next_report_step(step: int) -> int:
    return step + max(MIN_REPORT_INTERVAL_STEPS, step // 7)


@dataclass
class TrainingLoop:
    train_step: TrainStep
    schedule: LearningRateSchedule
    learning_rate: float
    report_metrics: MetricReporter
    details: TrainingDetails
    weight_average: WeightAverage | None = None  # The caller applies it at the end of a phase.
    _unreported_losses: list[float] = field(default_factory=list)
    _step_seconds: float = math.inf  # the mean of the latest call

    def _list_variables(self) -> list[keras.Variable]:
        return [*self.train_step.variables, *(self.weight_average.variables if self.weight_average else ())]

    def _save_checkpoint(self, checkpoint: Checkpoint, budget: TimeBudget) -> None:
        checkpoint.save_variables(self._list_variables(), self.schedule.model_dump_json(), budget.elapsed_seconds)

    def restore_checkpoint(self, checkpoint: Checkpoint | None, budget: TimeBudget) -> None:
        """Restore the variables, the schedule and the elapsed time of `budget`, if the checkpoint file exists."""
        if checkpoint and checkpoint.path.exists():
            schedule_json, elapsed_seconds = checkpoint.restore_variables(self._list_variables())
            self.schedule = LearningRateSchedule.model_validate_json(schedule_json)
            budget.set_elapsed_seconds(elapsed_seconds)
            self.details["resumed_at"] = self.schedule.step
            self.report_metrics(self.schedule.step, {"resumed": 1, "seconds": elapsed_seconds})

    def _plan_lr_multipliers(self, stop_step: int, budget: TimeBudget, checkpoint: Checkpoint | None) -> list[float]:
        """Return the multipliers of the next call's steps, before `stop_step`. There are none if training has ended."""
        call_seconds = min(
            MAX_CALL_SECONDS,
            MAX_CALL_BUDGET_FRACTION * budget.remaining_seconds,
            checkpoint.interval_seconds if checkpoint else math.inf,
        )
        if self.weight_average:
            stop_step = min(stop_step, (self.schedule.step // UPDATE_INTERVAL_STEPS + 1) * UPDATE_INTERVAL_STEPS)
        step_count = min(MAX_STEPS_PER_CALL, stop_step - self.schedule.step, int(call_seconds / self._step_seconds))
        multipliers = (self.schedule.get_lr_multiplier(budget, index) for index in range(max(1, step_count)))
        return list(itertools.takewhile(bool, multipliers))

    def _run_steps(
        self, source: StepSource, lr_multipliers: list[float], budget: TimeBudget, checkpoint: Checkpoint | None
    ) -> None:
        """Run a step for each of `lr_multipliers`, and raise DujourError if a loss is not finite."""
        if checkpoint and checkpoint.is_due and self.schedule.step:
            self._save_checkpoint(checkpoint, budget)
        learning_rates = [self.learning_rate * multiplier for multiplier in lr_multipliers]
        started_at = time.perf_counter()
        losses = self.train_step.run_steps(source, self.schedule.step, learning_rates).tolist()
        self._step_seconds = (time.perf_counter() - started_at) / len(losses)
        for loss in losses:
            self.schedule.step += 1
            if not math.isfinite(loss):
                raise DujourError(
                    f"The training loss is {loss} at step {self.schedule.step}.", "Lower `learning_rate` in the recipe."
                )
        self._unreported_losses += losses
        if self.weight_average and self.schedule.step % UPDATE_INTERVAL_STEPS == 0:
            self.weight_average.update_average()

    def _report_progress(self, budget: TimeBudget, **metrics: float) -> None:
        if self._unreported_losses:
            mean_loss = float(np.mean(self._unreported_losses))
            self.report_metrics(self.schedule.step, {"loss": mean_loss, **metrics, "seconds": budget.elapsed_seconds})
        self._unreported_losses.clear()
        self.details["steps"] = self.schedule.step

    def train_constant_lr(
        self, source: StepSource, validation_fn: Callable[[], float], budget: TimeBudget, checkpoint: Checkpoint | None
    ) -> None:
        """Warm up, and train at the full learning rate while the score from `validation_fn` improves."""
        while self.schedule.continue_constant_phase(budget):
            stop_step = min(self.schedule.next_validation_step, self.schedule.max_constant_step)
            self._run_steps(source, self._plan_lr_multipliers(stop_step, budget, checkpoint), budget, checkpoint)
            if self.schedule.step >= self.schedule.next_validation_step:
                score = validation_fn()
                self.schedule.record_validation_score(score, budget)
                self._report_progress(budget, validation=score)

    def train_decaying_lr(
        self, source: StepSource, budget: TimeBudget, checkpoint: Checkpoint | None, peak_multiplier: float = 1
    ) -> None:
        """Train while the learning rate decays from `peak_multiplier * learning_rate` to zero."""
        self.schedule.start_decay(budget)
        report_step = _get_next_report_step(self.schedule.step - len(self._unreported_losses))
        while lr_multipliers := self._plan_lr_multipliers(report_step, budget, checkpoint):
            self._run_steps(source, [peak_multiplier * multiplier for multiplier in lr_multipliers], budget, checkpoint)
            if self.schedule.step >= report_step:
                self._report_progress(budget)
                report_step = _get_next_report_step(self.schedule.step)
        self._report_progress(budget)
        if checkpoint and (checkpoint.is_due or budget.elapsed_seconds > checkpoint.interval_seconds):
            self._save_checkpoint(checkpoint, budget)
