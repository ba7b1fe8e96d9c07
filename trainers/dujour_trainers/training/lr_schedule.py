"""A warmup-stable-decay learning-rate schedule with early stopping.

The decay can start at any step, so one schedule serves both a time budget and early stopping
(Hägele et al. 2024, "Scaling laws and compute-optimal training beyond fixed training durations").
"""

import math

from pydantic import BaseModel

from dujour.snapshot.training_job import MIN_TRAINING_STEPS
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.config import MAX_STEPS

WARMUP_STEPS = MIN_TRAINING_STEPS // 2  # A time budget shortens neither the warmup nor the decay below this.
MAX_CONSTANT_FRACTION = 0.6  # The decay starts by this fraction of the time budget or of the steps.
RESERVED_SECONDS = 0.25  # The part of the time budget that must remain after the final step.
# Without early stopping or a step limit, training ends after the longer of MAX_STEPS and MAX_EPOCHS.
MAX_EPOCHS = 3
MAX_FIRST_VALIDATION_STEP = 1000
VALIDATION_INTERVAL_GROWTH = 1.2
MIN_IMPROVEMENT_RATIO = 1.003
REGRESSION_RATIO = 0.95
# A plateau cannot stop training before the shorter of these, because early gains are smaller than the noise.
PLATEAU_GRACE_STEPS = 5000
PLATEAU_GRACE_EPOCHS = 20


class LearningRateSchedule(BaseModel):
    """The schedule's state. Each checkpoint stores it as JSON."""

    final_step: int  # unless the time budget ends first
    step: int = 0
    early_stopping: bool = True
    next_validation_step: int = 0
    min_plateau_step: int = 0  # Before this step, only a regression starts the decay.
    best_score: float = -1.0
    best_step: int = 0
    decay_start_step: int | None = None
    decay_seconds: float | None = None  # the time available for the decay, or None if it is unlimited

    @classmethod
    def from_step_limit(cls, step_limit: int | None, steps_per_epoch: float) -> "LearningRateSchedule":
        """Create a schedule of `step_limit` steps, or one with early stopping if `step_limit` is None."""
        return cls(
            final_step=step_limit or max(MAX_STEPS, int(MAX_EPOCHS * steps_per_epoch)),
            early_stopping=not step_limit,
            next_validation_step=max(2 * WARMUP_STEPS, min(MAX_FIRST_VALIDATION_STEP, int(steps_per_epoch))),
            min_plateau_step=min(PLATEAU_GRACE_STEPS, int(PLATEAU_GRACE_EPOCHS * steps_per_epoch)),
        )

    @property
    def has_started_decay(self) -> bool:
        return self.decay_start_step is not None

    @property
    def max_constant_step(self) -> int:
        return int(MAX_CONSTANT_FRACTION * self.final_step)

    def continue_constant_phase(self, budget: TimeBudget) -> bool:
        """Start the decay if MAX_CONSTANT_FRACTION has been reached, and return whether it has yet to start."""
        is_out_of_time = self.step >= WARMUP_STEPS and budget.elapsed_seconds >= MAX_CONSTANT_FRACTION * budget.seconds
        if self.step >= self.max_constant_step or is_out_of_time:
            self.start_decay(budget)
        return self.decay_start_step is None

    def start_decay(self, budget: TimeBudget) -> None:
        """Start the decay at the current step, unless it has already started."""
        if self.decay_start_step is None:
            self.decay_start_step = self.step
            remaining_seconds = budget.remaining_seconds
            self.decay_seconds = remaining_seconds - RESERVED_SECONDS if math.isfinite(remaining_seconds) else None

    def record_validation_score(self, score: float, budget: TimeBudget) -> None:
        """Update early stopping, and start the decay once `step` is twice `best_step`."""
        if score > self.best_score * MIN_IMPROVEMENT_RATIO:
            self.best_score = score
            self.best_step = self.step
        self.next_validation_step = int(self.step * VALIDATION_INTERVAL_GROWTH) + 1
        has_plateaued = self.step >= 2 * self.best_step
        has_regressed = score < REGRESSION_RATIO * self.best_score
        if self.early_stopping and has_plateaued and (self.step >= self.min_plateau_step or has_regressed):
            decay_steps = max(2 * WARMUP_STEPS, self.step // 3)
            self.final_step = min(self.final_step, self.step + decay_steps)
            self.start_decay(budget)

    def get_lr_multiplier(self, budget: TimeBudget, steps_ahead: int = 0) -> float:
        """Return the fraction of the full learning rate for the step `steps_ahead` after the next one.

        It is 0 once the steps or `budget` run out.
        """
        step = self.step + steps_ahead
        warmup_multiplier = min(1.0, (step + 1) / WARMUP_STEPS)
        if self.decay_start_step is None:
            return warmup_multiplier
        if self.decay_seconds is None:
            time_multiplier = 1.0
        else:
            time_multiplier = (budget.remaining_seconds - RESERVED_SECONDS) / max(self.decay_seconds, 1e-9)
        min_final_step = max(self.decay_start_step, WARMUP_STEPS) + WARMUP_STEPS
        shortest_decay_multiplier = (min_final_step - step) / (min_final_step - self.decay_start_step)
        step_multiplier = (self.final_step - step) / (self.final_step - self.decay_start_step)
        return warmup_multiplier * max(0.0, min(step_multiplier, max(time_multiplier, shortest_decay_multiplier)))
