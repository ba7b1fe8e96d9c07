"""Runs a SavedModel, either in a local graph session as TensorFlow Serving would, or on TensorFlow Serving itself."""

import math
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dujour.core.circuit_breaker import CircuitBreaker
from dujour.core.errors import DujourError, UnavailableError
from dujour.core.process import import_tensorflow
from dujour.core.schema import ENCODE_SIGNATURE, SCORE_SIGNATURE, TIMED_ENCODE_SIGNATURE
from dujour.ranking.model_inputs import Tensors

if TYPE_CHECKING:
    from dujour.inference.tf_serving_client import ModelServerClient

MAX_REMOTE_BATCH_SIZE = 256  # TensorFlow Serving rejects more rows than `max_batch_size` in its batching.config.
_SCORE_ROWS_PER_TIMEOUT = 8  # One list's candidates span several rows.


@cache
def get_model_server_client(address: str) -> "ModelServerClient":
    """Return this process's client for the gRPC `address`. The first call imports TensorFlow."""
    import_tensorflow()
    from dujour.inference.tf_serving_client import ModelServerClient

    return ModelServerClient(address)


def _create_zero_inputs(signature_def: Any) -> Tensors:
    """Return the smallest inputs of zeros that `signature_def` accepts."""
    tf = import_tensorflow()
    inputs = {}
    for key, tensor_info in signature_def.inputs.items():
        shape = [max(1, dim.size) for dim in tensor_info.tensor_shape.dim]
        inputs[key] = np.zeros(shape, tf.as_dtype(tensor_info.dtype).as_numpy_dtype)
    return inputs


class SessionBackend:
    """Runs the SavedModel in `model_directory` in this process.

    Raises:
        DujourError: If the SavedModel cannot be loaded.
    """

    def __init__(self, model_directory: Path) -> None:
        tf = import_tensorflow()
        with tf.Graph().as_default():
            self._session = tf.compat.v1.Session()
            # An open session that outlives TensorFlow's modules prints a traceback when the interpreter exits.
            weakref.finalize(self, self._session.close)
            try:
                self.meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(model_directory))
            except (tf.errors.OpError, OSError, ValueError) as error:  # ValueError: `variables/` is missing
                hint = "Restore the SavedModel's files, or train it again with `dujour run`."
                raise DujourError(f"Cannot load the SavedModel in {model_directory}: {error}", hint) from error
        self._callables: dict[str, Callable[[Tensors], Tensors]] = {}
        signature_defs = self.meta_graph.signature_def
        encode_signature = TIMED_ENCODE_SIGNATURE if TIMED_ENCODE_SIGNATURE in signature_defs else ENCODE_SIGNATURE
        for name in (encode_signature, SCORE_SIGNATURE):
            if name in signature_defs:  # Warm up the signatures that requests use, since the first call is slow.
                self(_create_zero_inputs(signature_defs[name]), name)

    def _build_callable(self, signature_def: Any) -> Callable[[Tensors], Tensors]:
        """Return a function that runs `signature_def` without `Session.run`, whose overhead dominates small graphs."""
        from tensorflow.core.protobuf.config_pb2 import CallableOptions, RunOptions

        feeds = {key: tensor_info.name for key, tensor_info in signature_def.inputs.items()}
        fetches = {key: tensor_info.name for key, tensor_info in signature_def.outputs.items()}
        unique_fetches = list(set(fetches.values()))
        # Schedule the operations on the calling thread: handing each to a pool costs more than a small graph does.
        run_options = RunOptions(inter_op_thread_pool=-1)
        options = CallableOptions(feed=feeds.values(), fetch=unique_fetches, run_options=run_options)
        session_callable = self._session._make_callable_from_options(options)

        def run_signature(inputs: Tensors) -> Tensors:
            outputs = session_callable(*(inputs[key] for key in feeds))
            return {key: outputs[unique_fetches.index(name)] for key, name in fetches.items()}

        return run_signature

    def __call__(self, inputs: Tensors, signature: str = ENCODE_SIGNATURE) -> Tensors:
        if signature not in self._callables:
            self._callables[signature] = self._build_callable(self.meta_graph.signature_def[signature])
        return self._callables[signature](inputs)


class RemoteBackend:
    """Runs the release `version` on the model server at `address`, with a timeout of `timeout_seconds` per list."""

    def __init__(self, address: str, version: int, timeout_seconds: float) -> None:
        self._client = get_model_server_client(address)
        self._version = version
        self._timeout_seconds = timeout_seconds
        self._breaker = CircuitBreaker("The model server", TimeoutError, UnavailableError)

    def _predict_batch(self, inputs: Tensors, signature: str) -> Tensors:
        rows_per_timeout = _SCORE_ROWS_PER_TIMEOUT if signature == SCORE_SIGNATURE else 1
        timeout_seconds = self._timeout_seconds * math.ceil(len(inputs["history"]) / rows_per_timeout)
        with self._breaker.guard_call():
            return self._client.predict(self._version, inputs, timeout_seconds, signature)

    def __call__(self, inputs: Tensors, signature: str = ENCODE_SIGNATURE) -> Tensors:
        batch_outputs = []
        for start in range(0, len(inputs["history"]), MAX_REMOTE_BATCH_SIZE):
            batch = {name: values[start : start + MAX_REMOTE_BATCH_SIZE] for name, values in inputs.items()}
            batch_outputs.append(self._predict_batch(batch, signature))
        return {name: np.concatenate([outputs[name] for outputs in batch_outputs]) for name in batch_outputs[0]}
