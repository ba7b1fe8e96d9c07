"""A running average of the weights during one training phase, which reduces overfitting on sparse data."""

from collections.abc import Sequence

import keras
import numpy as np

UPDATE_INTERVAL_STEPS = 20
DECAY_EXPONENT = 3  # A step's weight in the average grows with the step number to the power of this minus one.


class WeightAverage:
    """The average of `weights`, weighted towards the latest steps. A checkpoint must store its `variables`."""

    def __init__(self, weights: Sequence[keras.Variable]) -> None:
        self._weights = weights
        self._averages = [keras.Variable("zeros", weight.shape, "float32", trainable=False) for weight in weights]
        self._update_count = keras.Variable(np.float32(0), trainable=False)
        self.variables = [*self._averages, self._update_count]

    def update_average(self) -> None:
        """Add the current weights. The first update of a phase replaces the average."""
        fraction = DECAY_EXPONENT / (DECAY_EXPONENT + float(self._update_count.numpy()))
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.assign(average + (weight - average) * fraction)
        self._update_count.assign_add(1)

    def apply_average(self) -> None:
        """Assign the average to the weights, and end the phase."""
        self.update_average()
        for average, weight in zip(self._averages, self._weights, strict=True):
            weight.assign(average + 0)  # A copy, since JAX cannot donate one buffer twice.
        self._update_count.assign(0)
