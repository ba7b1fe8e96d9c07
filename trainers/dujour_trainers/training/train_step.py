"""One training step: the loss, its gradients on each device, and the optimizer update."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from dujour_trainers.networks.layers import Tensor, use_precision
from dujour_trainers.training.backend import LoopFn, LossFn, TrainingBackend
from dujour_trainers.training.optimizers import DenseAdamW, SparseAdamW

MAX_STEPS_PER_CALL = 256
ACCELERATED_MEASUREMENT_STEPS = 10
CPU_MEASUREMENT_STEPS = 2


class StepInputs(NamedTuple):
    row_indices: Tensor  # the rows of the embedding table that the step uses, sorted
    shared_inputs: Any  # the arrays that every device receives
    shards: tuple[Any, ...]  # the arrays of each device


InputFn = Callable[[int], StepInputs]  # Builds a step's inputs on the host. The argument is the step number.


class DeviceDataset(NamedTuple):
    """Training data that stays on the device. Datasets with the same `build_inputs` share one compiled loop."""

    build_inputs: Callable[[Any, Tensor], StepInputs]  # The arguments are `arrays` and the step number.
    arrays: Any  # a nested structure of tensors from `TrainingBackend.copy_to_device`


StepSource = InputFn | DeviceDataset


class TrainStep:
    """A compiled, data-parallel step: every device holds all weights and receives one shard.

    Construct it inside `backend.create_variable_scope()`.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        table: keras.Variable | None,
        other_variables: Sequence[keras.Variable],
        weight_decay: float,
        backend: TrainingBackend,
    ) -> None:
        """`other_variables` are the weights besides the embedding `table`, and any other state that a step changes.

        If `table` is None, `loss_fn` receives an empty array as its rows.
        """
        dense_weights = [variable for variable in other_variables if variable.trainable]
        self._table = table
        self._backend = backend
        self._dense_optimizer = DenseAdamW(dense_weights, weight_decay)
        self.weights = [*dense_weights]
        self.variables = [*other_variables, *self._dense_optimizer.state]
        if table is not None:
            self._sparse_optimizer = SparseAdamW(table, weight_decay, backend)
            self.weights += [table]
            self.variables += [table, *self._sparse_optimizer.state]
        loss_fn = use_precision(mixed=backend.mixed_precision)(loss_fn)
        self._gradient_fn = backend.build_gradient_fn(loss_fn, dense_weights)
        self._compiled_step = backend.compile_step(self._run_step, self.variables)
        self._compiled_loops: dict[Callable, LoopFn] = {}

    def _update_table(self, row_indices: Tensor, rows: Tensor, row_gradient: Tensor, learning_rate: Tensor) -> None:
        if self._backend.xla:  # Padding repeats the last row index, so each repeat must get that row's gradient.
            last_position = ops.sum(ops.cast(row_indices < row_indices[-1], "int32"))
            positions = ops.minimum(ops.arange(row_indices.shape[0]), last_position)
            row_gradient = ops.take(row_gradient, positions, axis=0)
        self._sparse_optimizer.apply_gradients(row_indices, rows, row_gradient, learning_rate)

    def _run_step(self, inputs: StepInputs, learning_rate: Tensor) -> Tensor:
        rows = ops.zeros((0,)) if self._table is None else self._backend.gather_rows(self._table, inputs.row_indices)
        loss, row_gradient, *dense_gradients = self._gradient_fn(rows, inputs.shared_inputs, inputs.shards)
        if self._table is not None:
            self._update_table(inputs.row_indices, rows, row_gradient, learning_rate)
        self._dense_optimizer.apply_gradients(dense_gradients, learning_rate)
        return loss

    def _compile_loop(self, build_inputs: Callable[[Any, Tensor], StepInputs]) -> LoopFn:
        def run_iteration(index: Tensor, losses: Tensor, loop_inputs: tuple[Any, Tensor, Tensor]) -> Tensor:
            arrays, first_step, learning_rates = loop_inputs
            loss = self._run_step(build_inputs(arrays, first_step + index), learning_rates[index])
            return ops.where(ops.equal(ops.arange(ops.shape(losses)[0]), index), loss, losses)

        return self._backend.compile_loop(run_iteration, self.variables)

    def run_steps(self, source: StepSource, first_step: int, learning_rates: Sequence[float]) -> np.ndarray:
        """Run a step at each of `learning_rates`, of which there are at most MAX_STEPS_PER_CALL, and return the losses.

        With a `DeviceDataset`, all steps run in one compiled call. With an `InputFn`, a GPU runs each step while the
        host builds the inputs of the next.
        """
        step_count = len(learning_rates)
        padded_rates = np.zeros(MAX_STEPS_PER_CALL, np.float32)
        padded_rates[:step_count] = learning_rates
        if not isinstance(source, DeviceDataset):
            losses = [
                self._compiled_step(source(first_step + index), padded_rates[index]) for index in range(step_count)
            ]
            return np.array([float(loss) for loss in losses])
        if source.build_inputs not in self._compiled_loops:
            self._compiled_loops[source.build_inputs] = self._compile_loop(source.build_inputs)
        loop_fn = self._compiled_loops[source.build_inputs]
        loop_inputs = (source.arrays, np.int32(first_step), padded_rates)
        return np.asarray(loop_fn(np.int32(step_count), np.zeros_like(padded_rates), loop_inputs))[:step_count]

    def measure_step_seconds(self, source: StepSource) -> float:
        """Return the time of a compiled step. The steps have a learning rate of 0, so the weights do not change."""
        self.run_steps(source, 0, [0.0])
        step_count = ACCELERATED_MEASUREMENT_STEPS if self._backend.is_accelerated else CPU_MEASUREMENT_STEPS
        started_at = time.perf_counter()
        self.run_steps(source, 1, [0.0] * step_count)
        return (time.perf_counter() - started_at) / step_count
