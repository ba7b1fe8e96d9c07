"""A test double of `tensorflow_model_server` that takes the same flags, runs real SavedModels and follows its rules.

- A config is validated before any version loads, and is ignored entirely if it labels an unavailable version.
- A version is NOT_FOUND until the config names it, then LOADING, then AVAILABLE, or END with an error.
- At startup it waits, with its port closed and without rereading the config, until the base path exists.
- A failed load is retried, by default five times and a minute apart, and no other version loads meanwhile.
- Warm-up records run before a version is available.
- A request with no version is routed to the highest version. GetModelStatus cannot resolve a label.
- With batching, inputs need one batch size, and requests that may share a batch need one shape.
  A request may not have more rows than `max_batch_size`.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import tensorflow as tf
from google.protobuf import text_format
from tenacity import Retrying, stop_after_attempt, wait_fixed
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.apis.predict_pb2 import PredictResponse
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig


class ShapeMismatchError(Exception):
    """A request cannot be batched with the earlier ones."""


class ModelVersion:
    def __init__(self, model_directory):
        with tf.Graph().as_default():
            self.session = tf.compat.v1.Session()
            self.shapes = {}
            self.signatures = tf.compat.v1.saved_model.load(self.session, ["serve"], str(model_directory)).signature_def
        for record in tf.data.TFRecordDataset(str(model_directory / "assets.extra" / "tf_serving_warmup_requests")):
            self.predict(PredictionLog.FromString(record.numpy()).predict_log.request)

    def predict(self, request):
        signature = self.signatures[request.model_spec.signature_name]
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        shapes = {name: values.shape[1:] for name, values in inputs.items()}
        if len({len(values) for values in inputs.values()}) != 1:
            raise ValueError("The inputs must have the same batch size.")
        if shapes != self.shapes.setdefault(request.model_spec.signature_name, shapes):
            raise ShapeMismatchError("The tensors of different tasks have different shapes, and padding is off.")
        feeds = {signature.inputs[name].name: values for name, values in inputs.items()}
        outputs = self.session.run({name: tensor.name for name, tensor in signature.outputs.items()}, feeds)
        return PredictResponse(outputs={name: tf.make_tensor_proto(values) for name, values in outputs.items()})


class ModelServerDouble(
    prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer
):
    def __init__(self, max_load_retries, retry_interval_seconds, max_batch_size):
        self.max_batch_size = max_batch_size
        self.max_load_retries = max_load_retries
        self.retry_interval_seconds = retry_interval_seconds
        self.name = None
        self.labels = {}
        self.versions = {}
        self.statuses = {}

    def apply_config(self, config_path, allow_unavailable_labels=False):
        [model] = text_format.Parse(config_path.read_text(), ModelServerConfig()).model_config_list.config
        requested_versions = set(model.model_version_policy.specific.versions)
        relabeled_versions = {
            version for label, version in model.version_labels.items() if self.labels.get(label) != version
        }
        if not allow_unavailable_labels and not relabeled_versions <= requested_versions & self.versions.keys():
            return
        self.name = model.name
        self.labels = dict(model.version_labels)
        for version in self.versions.keys() - requested_versions:
            self.statuses[version] = {"state": "END"}
            del self.versions[version]
        retrying = Retrying(
            stop=stop_after_attempt(1 + self.max_load_retries),
            wait=wait_fixed(self.retry_interval_seconds),
            reraise=True,
        )
        for version in sorted(requested_versions - self.versions.keys()):
            if "status" not in self.statuses.get(version, {}):
                self.statuses[version] = {"state": "LOADING"}
                try:
                    self.versions[version] = retrying(ModelVersion, Path(model.base_path) / str(version))
                    self.statuses[version] = {"state": "AVAILABLE"}
                except Exception as error:
                    self.statuses[version] = {"state": "END", "status": {"error_code": 2, "error_message": str(error)}}

    def Predict(self, request, context):
        spec = request.model_spec
        version_by_choice = {"version": spec.version.value, "version_label": self.labels.get(spec.version_label)}
        version = version_by_choice.get(spec.WhichOneof("version_choice"), max(self.versions, default=0))
        if spec.name != self.name or version not in self.versions:
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found.")
        if any(tensor.tensor_shape.dim[0].size > self.max_batch_size for tensor in request.inputs.values()):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The task is larger than the maximum batch size.")
        try:
            response = self.versions[version].predict(request)
        except ShapeMismatchError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        response.model_spec.version.value = version
        return response

    def GetModelStatus(self, request, context):
        version = request.model_spec.version.value
        if request.model_spec.name != self.name or version not in self.statuses:
            context.abort(grpc.StatusCode.NOT_FOUND, "Could not find that version.")
        return GetModelStatusResponse(
            model_version_status=[ModelVersionStatus(version=version, **self.statuses[version])]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("port", "model_config_file", "model_config_file_poll_wait_seconds", "batching_parameters_file"):
        parser.add_argument(f"--{flag}", required=True)
    for flag in ("enable_batching", "allow_version_labels_for_unavailable_models"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--max_num_load_retries", type=int, default=5)
    parser.add_argument("--load_retry_interval_micros", type=int, default=60_000_000)
    flags = parser.parse_args()
    batching_config = Path(flags.batching_parameters_file).read_text()
    max_batch_size = int(re.search(r"max_batch_size { value: (\d+) }", batching_config)[1])
    double = ModelServerDouble(flags.max_num_load_retries, flags.load_retry_interval_micros / 1e6, max_batch_size)
    server = grpc.server(ThreadPoolExecutor(4))
    assert "pad_variable_length_inputs: false" in batching_config
    initial_config = text_format.Parse(Path(flags.model_config_file).read_text(), ModelServerConfig())
    while not all(Path(model.base_path).is_dir() for model in initial_config.model_config_list.config):
        time.sleep(1)
    double.apply_config(Path(flags.model_config_file), flags.allow_version_labels_for_unavailable_models)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(double, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(double, server)
    server.add_insecure_port(f"127.0.0.1:{flags.port}")
    server.start()
    while True:
        time.sleep(int(flags.model_config_file_poll_wait_seconds))
        double.apply_config(Path(flags.model_config_file))
