"""The operations beyond `keras.ops` that training needs from a Keras backend. Jobs use `TensorFlowBackend`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from dujour_trainers.models.config import LoopSettings
from dujour_trainers.networks.layers import Tensor

# The arguments are the gathered rows of the embedding table, the inputs shared by all devices, and one shard.
LossFn = Callable[[Tensor, Any, Any], Tensor]
# The arguments are those of LossFn, with all shards instead of one.
GradientFn = Callable[[Tensor, Any, Sequence[Any]], list[Tensor]]
# The arguments are the iteration's index, the previous iteration's result, and the inputs of the whole loop.
LoopBodyFn = Callable[[Tensor, Tensor, Any], Tensor]
# The arguments are the number of iterations, the initial result, and the inputs of the whole loop.
LoopFn = Callable[[np.int32, np.ndarray, Any], Tensor]


@dataclass(frozen=True)
class TrainingBackend(ABC):
    """The devices that training runs on, and how a step is differentiated and compiled for them."""

    device_type: str
    replica_count: int
    xla: bool  # XLA requires static shapes.
    mixed_precision: bool

    def __str__(self) -> str:
        return f"{self.replica_count} {self.device_type}" + ", XLA" * self.xla + ", bfloat16" * self.mixed_precision

    @property
    def is_accelerated(self) -> bool:
        """Whether training uses a GPU, or the GPU's code path on the CPU."""
        return self.xla or self.device_type == "GPU"

    def copy_to_device(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor that a compiled function reads without a transfer. Integers may be widened."""
        return ops.convert_to_tensor(array)

    def compile_function(self, function: Callable) -> Callable:
        """Compile `function` if the loop that calls it is not compiled with XLA as a whole, but `xla` is true."""
        return function

    @abstractmethod
    def create_variable_scope(self) -> AbstractContextManager:
        """Return a context in which new variables are replicated on every device."""

    @abstractmethod
    def gather_rows(self, table: keras.Variable, indices: Tensor) -> Tensor:
        """Return the rows of `table` at `indices`. Unlike `ops.take`, this does not read the whole table."""

    @abstractmethod
    def scatter_rows(self, table: keras.Variable, indices: Tensor, rows: Tensor) -> None:
        """Assign `rows` to `table` at `indices`."""

    def sum_weighted_rows(self, table: keras.Variable, indices: Tensor, weights: Tensor) -> Tensor:
        """Return the embedding bags [bags, embedding_dim] of `table`. `indices` and `weights` are [bags, slots]."""
        return ops.sum(ops.take(table, indices, axis=0) * weights[:, :, None], 1)

    @abstractmethod
    def build_gradient_fn(self, loss_fn: LossFn, weights: Sequence[keras.Variable]) -> GradientFn:
        """Return a function that computes [loss, row gradient, *gradients of `weights`], summed over the shards."""

    @abstractmethod
    def compile_step(
        self, step_fn: Callable[..., Tensor], variables: Sequence[keras.Variable]
    ) -> Callable[..., Tensor]:
        """Compile `step_fn`, which takes nested structures of arrays and modifies only `variables`."""

    @abstractmethod
    def compile_loop(self, body_fn: LoopBodyFn, variables: Sequence[keras.Variable]) -> LoopFn:
        """Compile a loop that runs `body_fn` on the device, any number of times. It modifies only `variables`."""

    @abstractmethod
    def compile_encoder(
        self, encode_fn: Callable[..., Any], embedding_dim: int, weights: Sequence[keras.Variable]
    ) -> Callable:
        """Compile `encode_fn`, a `SequenceNetwork.encode`, for any batch size and history length."""


# The arguments are a recipe's settings and its `xla` setting.
BackendFactory = Callable[[LoopSettings, bool | None], TrainingBackend]
