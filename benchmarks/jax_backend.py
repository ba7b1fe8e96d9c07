"""The training step on Keras's JAX backend, for a GPU host without TensorFlow. Import this before any trainer."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras

from dujour_trainers.models.config import LoopSettings
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.backend import GradientFn, LoopBodyFn, LoopFn, LossFn, TrainingBackend


def _get_values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign_values(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _call_stateless(
    function: Callable, variables: Sequence[keras.Variable], values: Sequence[Tensor], *arguments: Any
) -> Any:
    """Call `function` with `variables` set to `values`, and return its result and the variables' new values."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))):
        return function(*arguments), _get_values(variables)


class JaxBackend(TrainingBackend):
    @classmethod
    def from_settings(cls, settings: LoopSettings, xla: bool | None) -> TrainingBackend:
        """Return a single-device backend. `xla` is ignored, because JAX always compiles with XLA."""
        return cls(jax.devices()[0].device_kind, 1, True, settings.mixed_precision is not False)

    def create_variable_scope(self) -> AbstractContextManager:
        return nullcontext()

    def gather_rows(self, table: keras.Variable, place_indices: Tensor) -> Tensor:
        return table.value[place_indices]

    def scatter_rows(self, table: keras.Variable, place_indices: Tensor, rows: Tensor) -> None:
        table.assign(table.value.at[place_indices].set(rows))

    def build_gradient_fn(self, loss_fn: LossFn, weights: Sequence[keras.Variable]) -> GradientFn:
        def compute_loss(values: list[Tensor], shared_inputs: Any, shard: Any) -> Tensor:
            _assign_values(weights, values[1:])
            return loss_fn(values[0], shared_inputs, shard)

        def compute_gradients(rows: Tensor, shared_inputs: Any, shards: Sequence[Any]) -> list[Tensor]:
            values = _get_values(weights)
            loss, gradients = jax.value_and_grad(compute_loss)([rows, *values], shared_inputs, *shards)
            _assign_values(weights, values)
            return [loss, *gradients]

        return compute_gradients

    def compile_step(self, step: Callable[..., Tensor], variables: Sequence[keras.Variable]) -> Callable[..., Tensor]:
        compiled = jax.jit(partial(_call_stateless, step, variables), donate_argnums=0)

        def run_step(*arguments: Any) -> Tensor:
            loss, values = compiled(_get_values(variables), *arguments)
            _assign_values(variables, values)
            return loss

        return run_step

    def compile_loop(self, body_fn: LoopBodyFn, variables: Sequence[keras.Variable]) -> LoopFn:
        def run_loop(iteration_count: Tensor, initial_result: Tensor, inputs: Any) -> Tensor:
            def run_iteration(index: Tensor, state: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
                result, values = state
                return _call_stateless(body_fn, variables, values, index, result, inputs)

            initial_state = (initial_result, _get_values(variables))
            result, values = jax.lax.fori_loop(0, iteration_count, run_iteration, initial_state)
            _assign_values(variables, values)
            return result

        return self.compile_step(run_loop, variables)

    def compile_encoder(
        self, encode: Callable[..., Any], embedding_dim: int, weights: Sequence[keras.Variable]
    ) -> Callable:
        compiled = jax.jit(partial(_call_stateless, encode, weights))
        return lambda *arguments: compiled(_get_values(weights), *arguments)[0]
