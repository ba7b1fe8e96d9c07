"""Training on TensorFlow. On GPUs it defaults to XLA, static shapes, mixed precision and data parallelism."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dujour.core.errors import UsageError
from dujour_trainers.models.config import LoopSettings
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.backend import GradientFn, LoopBodyFn, LoopFn, LossFn, TrainingBackend

_MIN_BFLOAT16_CAPABILITY = (8, 0)  # bfloat16 has the range of float32, so no loss scaling is needed.


def _get_cpu_device() -> tf.config.PhysicalDevice:
    return tf.config.list_physical_devices("CPU")[0]


@dataclass(frozen=True)
class TensorFlowBackend(TrainingBackend):
    strategy: tf.distribute.Strategy

    @classmethod
    def from_settings(cls, settings: LoopSettings, xla: bool | None) -> TrainingBackend:
        """Select the devices. Call this before TensorFlow runs any operation.

        Without a GPU, `settings.devices` logical CPU devices are created. If `xla` is None, XLA is used on GPUs only.

        Raises:
            UsageError: If there are GPUs, but fewer than `settings.devices`.
        """
        gpus = tf.config.list_physical_devices("GPU")
        device_type = "GPU" if gpus else "CPU"
        device_count = settings.devices or max(1, len(gpus))
        if gpus and device_count > len(gpus):
            raise UsageError(
                f"`devices` is {device_count}, but only {len(gpus)} GPUs are available.", "Lower `devices`."
            )
        available_count = len(gpus or tf.config.get_logical_device_configuration(_get_cpu_device()) or [None])
        if device_count > available_count:
            logical_devices = [tf.config.LogicalDeviceConfiguration()] * device_count
            tf.config.set_logical_device_configuration(_get_cpu_device(), logical_devices)
        devices = [f"{device_type}:{index}" for index in range(device_count)]
        strategy = tf.distribute.MirroredStrategy(devices) if device_count > 1 else tf.distribute.get_strategy()
        capabilities = [
            tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in gpus
        ]
        has_bfloat16 = min(capabilities[:device_count], default=(0, 0)) >= _MIN_BFLOAT16_CAPABILITY
        return cls(
            device_type=device_type,
            replica_count=device_count,
            xla=bool(gpus) if xla is None else xla,
            mixed_precision=has_bfloat16 if settings.mixed_precision is None else settings.mixed_precision,
            strategy=strategy,
        )

    def copy_to_device(self, array: np.ndarray) -> Tensor:
        """Widen int32 for XLA, because TensorFlow keeps int32 tensors in host memory even on a GPU."""
        return tf.identity(array.astype(np.int64) if self.xla and array.dtype == np.int32 else array)

    def compile_function(self, function: Callable) -> Callable:
        is_compiled_separately = self.xla and self.replica_count > 1
        return tf.function(function, jit_compile=True, autograph=False) if is_compiled_separately else function

    def create_variable_scope(self) -> AbstractContextManager:
        return self.strategy.scope()

    def gather_rows(self, table: keras.Variable, indices: Tensor) -> Tensor:
        return tf.gather(table.value, indices)

    def scatter_rows(self, table: keras.Variable, indices: Tensor, rows: Tensor) -> None:
        table.value.scatter_update(tf.IndexedSlices(rows, indices))

    def sum_weighted_rows(self, table: keras.Variable, indices: Tensor, weights: Tensor) -> Tensor:
        """Use a sparse matrix product, which has no intermediate [bags, slots, embedding_dim]. XLA does not have it."""
        if self.xla:
            return super().sum_weighted_rows(table, indices, weights)
        bag_count = tf.shape(indices, tf.int64)[0]
        columns = tf.reshape(tf.cast(indices, tf.int64), [-1])
        coordinates = tf.stack([tf.range(bag_count * indices.shape[1]) // indices.shape[1], columns], 1)
        matrix = tf.SparseTensor(coordinates, tf.reshape(weights, [-1]), [bag_count, table.shape[0]])
        return tf.sparse.sparse_dense_matmul(matrix, table.value)

    def build_gradient_fn(self, loss_fn: LossFn, weights: Sequence[keras.Variable]) -> GradientFn:
        strategy = self.strategy
        tf_variables = [weight.value for weight in weights]

        def compute_shard_gradients(rows: Tensor, shared_inputs: Any, shard: Any) -> list[Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(rows)
                loss = loss_fn(rows, shared_inputs, shard)
            gradients = tape.gradient(loss, [rows, *tf_variables], unconnected_gradients="zero")
            return [loss, *map(tf.convert_to_tensor, gradients)]

        compiled_fn = tf.function(compute_shard_gradients, jit_compile=self.xla, autograph=False)

        def compute_gradients(rows: Tensor, shared_inputs: Any, shards: Sequence[Any]) -> list[Tensor]:
            if self.replica_count == 1:
                return (compiled_fn if self.xla else compute_shard_gradients)(rows, shared_inputs, *shards)
            per_replica_shards = strategy.experimental_distribute_values_from_function(
                lambda context: shards[context.replica_id_in_sync_group]
            )
            # Given `compiled_fn` directly, the strategy would compile the work of all CPU devices as one function.
            results = strategy.run(lambda shard: compiled_fn(rows, shared_inputs, shard), (per_replica_shards,))
            return [strategy.reduce("sum", per_replica_values, None) for per_replica_values in results]

        return compute_gradients

    def _create_tensor_spec(self, array: Tensor) -> tf.TensorSpec:
        has_dynamic_length = len(array.shape) and not self.xla
        return tf.TensorSpec((None, *array.shape[1:]) if has_dynamic_length else array.shape, array.dtype)

    def _trace_lazily(self, function: Callable[..., Tensor], jit_compile: bool) -> Callable[..., Tensor]:
        """Wrap `function` so that it is traced once, or with `xla` once for each combination of shapes.

        A call has less overhead than one of a `tf.function`, which inspects its nested arguments every time.
        """
        concrete_fns: dict[tuple, Callable[..., Tensor]] = {}

        def call_function(*arguments: Any) -> Tensor:
            tensors = [tf.constant(array) for array in tf.nest.flatten(arguments)]
            shapes = tuple(tuple(tensor.shape) for tensor in tensors) if self.xla else ()
            if shapes not in concrete_fns:
                specs = tf.nest.map_structure(self._create_tensor_spec, arguments)
                flat_fn = tf.function(
                    lambda *values: function(*tf.nest.pack_sequence_as(specs, values)),
                    jit_compile=jit_compile or None,
                    autograph=False,
                )
                concrete_fns[shapes] = flat_fn.get_concrete_function(*tf.nest.flatten(specs))
            return concrete_fns[shapes](*tensors)

        return call_function

    def compile_step(
        self, step_fn: Callable[..., Tensor], variables: Sequence[keras.Variable]
    ) -> Callable[..., Tensor]:
        return self._trace_lazily(step_fn, jit_compile=False)

    def compile_loop(self, body_fn: LoopBodyFn, variables: Sequence[keras.Variable]) -> LoopFn:
        """With XLA and one device, compile the whole loop as one program. An XLA program cannot span devices."""

        def run_loop(iteration_count: Tensor, initial_result: Tensor, inputs: Any) -> Tensor:
            _, result = tf.while_loop(
                lambda index, _: index < iteration_count,
                lambda index, result: (index + 1, body_fn(index, result, inputs)),
                (0, initial_result),
                parallel_iterations=1,
            )
            return result

        return self._trace_lazily(run_loop, jit_compile=self.xla and self.replica_count == 1)

    def compile_encoder(
        self, encode_fn: Callable[..., Any], embedding_dim: int, weights: Sequence[keras.Variable]
    ) -> Callable:
        signature = [tf.TensorSpec([None, None, embedding_dim]), tf.TensorSpec([None, None], tf.bool)]
        return tf.function(encode_fn, input_signature=signature, autograph=False)
