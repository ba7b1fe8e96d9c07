"""A client of TensorFlow Serving's gRPC API. Importing this module imports TensorFlow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog, PredictLog

from dujour.core.errors import DujourError, UnavailableError
from dujour.core.schema import ENCODE_SIGNATURE, MODEL_NAME

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
Readiness = Literal["available", "loading", "unreachable"]

_STATUS_TIMEOUT_SECONDS = 2
_VERSION_STATES = get_model_status_pb2.ModelVersionStatus
# These are not errors of the model: the server is down or overloaded, has not loaded that version since it started,
# or has batched the request with one of another shape.
_OUTAGE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)


def build_predict_request(inputs: Mapping[str, np.ndarray], signature: str = ENCODE_SIGNATURE) -> PredictRequest:
    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    return PredictRequest(model_spec={"name": MODEL_NAME, "signature_name": signature}, inputs=tensors)


def write_warmup_requests(model_directory: Path, requests: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Write `requests`, which holds inputs by signature, to the file that the server replays when it loads a model."""
    path = model_directory / WARMUP_FILE
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests.items():
            record = PredictionLog(predict_log=PredictLog(request=build_predict_request(inputs, signature)))
            writer.write(record.SerializeToString())


class ModelServerClient:
    """Sends a version with every request, since the server's default is the highest, which may be a challenger."""

    def __init__(self, address: str) -> None:
        options = {"grpc.enable_http_proxy": 0, "grpc.max_reconnect_backoff_ms": 2000}
        channel = grpc.insecure_channel(address, list(options.items()))
        self._prediction_stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._model_stub = model_service_pb2_grpc.ModelServiceStub(channel)

    def predict(
        self, version: int, inputs: Mapping[str, np.ndarray], timeout_seconds: float, signature: str = ENCODE_SIGNATURE
    ) -> dict[str, np.ndarray]:
        """Run `signature` of the release `version` on `inputs`, and return the outputs by name.

        Raises:
            TimeoutError: If no response arrives within `timeout_seconds`.
            UnavailableError: If the server is down or overloaded, or has not loaded `version`.
            DujourError: If the server returns any other error.
        """
        request = build_predict_request(inputs, signature)
        request.model_spec.version.value = version
        try:
            outputs = self._prediction_stub.Predict(request, timeout=timeout_seconds).outputs
        except grpc.RpcError as error:
            message = f"The model server returned {error.code().name} for release {version}."
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(message) from None
            if error.code() in _OUTAGE_CODES:
                raise UnavailableError(message) from None
            raise DujourError(message) from None
        return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}

    def get_readiness(self, version: int) -> Readiness:
        """Return whether `version` is loaded, is not loaded yet, or the server is unreachable.

        Raises:
            DujourError: If the server has failed to load `version`.
        """
        request = get_model_status_pb2.GetModelStatusRequest(
            model_spec={"name": MODEL_NAME, "version": {"value": version}}
        )
        try:
            response = self._model_stub.GetModelStatus(request, timeout=_STATUS_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            return "loading" if error.code() == grpc.StatusCode.NOT_FOUND else "unreachable"
        [version_status] = response.model_version_status
        # The state END without an error code means that the version was unloaded normally.
        if version_status.state == _VERSION_STATES.END and version_status.status.error_code:
            raise DujourError(f"The model server cannot load release {version}: {version_status.status.error_message}")
        return "available" if version_status.state == _VERSION_STATES.AVAILABLE else "loading"
