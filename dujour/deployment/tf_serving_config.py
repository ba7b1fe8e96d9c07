"""Writes TensorFlow Serving's config files, in the order in which the server accepts changes."""

import logging
import time
from collections.abc import Collection, Mapping

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from dujour.core.errors import DujourError
from dujour.core.schema import MODEL_NAME
from dujour.core.workspace import Workspace
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import write_text
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

LOAD_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.2
_PREDICT_TIMEOUT_SECONDS = 30
_OUTPUT_TOLERANCE = 1e-2
# tensorflow-serving-api does not include the message type of this file, BatchingParameters.
# Padding is disabled, because the server would pad on the right, and histories are padded on the left.
BATCHING_CONFIG = """\
max_batch_size { value: 256 }
batch_timeout_micros { value: 0 }
max_enqueued_batches { value: 100 }
pad_variable_length_inputs: false
"""


def _read_config(workspace: Workspace) -> tuple[dict[str, int], set[int]]:
    """Return the version labels and the versions in the config file. A missing, empty or malformed file has none."""
    try:
        text = workspace.paths.tf_serving_config.read_text(encoding="utf-8")
        [model] = text_format.Parse(text, ModelServerConfig()).model_config_list.config
    except (FileNotFoundError, ValueError, text_format.ParseError):
        return {}, set()
    return dict(model.version_labels), set(model.model_version_policy.specific.versions)


def _write_config(workspace: Workspace, labels: Mapping[str, int], versions: Collection[int]) -> None:
    """Write a config that lists `versions`. By default the server loads the highest, which may be a challenger."""
    model = ModelConfig(
        name=MODEL_NAME,
        base_path=workspace.settings.serving.model_server_path or str(workspace.paths.releases),
        model_platform="tensorflow",
        model_version_policy={"specific": {"versions": sorted(set(versions))}},
        version_labels=labels,
    )
    config = ModelServerConfig(model_config_list={"config": [model] if versions else []})
    write_text(workspace.paths.tf_serving_config, text_format.MessageToString(config, as_utf8=True))


def _verify_served_release(workspace: Workspace, release: int, deadline: float) -> None:
    """Wait until the server has loaded `release`, and compare its outputs with those of the local model.

    Raises:
        DujourError: If the server is unreachable, has not loaded `release` by `deadline`, or gives other outputs.
    """
    import numpy as np
    from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

    from dujour.inference.backends import get_model_server_client
    from dujour.inference.export_validation import build_sample_requests
    from dujour.inference.loaded_model import LoadedModel

    client = get_model_server_client(workspace.settings.serving.model_server)
    hint = "Check that it runs at `serving.model_server`, and that it polls store/models.config."
    retrying = Retrying(
        retry=retry_if_result(lambda readiness: readiness not in ("available", "unreachable")),
        stop=stop_after_delay(deadline - time.monotonic()),
        wait=wait_fixed(_POLL_INTERVAL_SECONDS),
    )
    try:
        readiness = retrying(client.get_readiness, release)
    except RetryError:
        raise DujourError(f"The model server has not loaded the release in {LOAD_TIMEOUT_SECONDS} s.", hint) from None
    if readiness == "unreachable":
        raise DujourError("The model server cannot be reached.", hint)
    model = LoadedModel(ReleaseRegistry(workspace).fetch_verified(release))
    for signature, inputs in build_sample_requests(model).items():
        remote_outputs = client.predict(release, inputs, _PREDICT_TIMEOUT_SECONDS, signature)
        local_outputs = model.backend(inputs, signature)
        outputs_match = all(
            name in remote_outputs
            and np.allclose(remote_outputs[name], expected, rtol=_OUTPUT_TOLERANCE, atol=_OUTPUT_TOLERANCE)
            for name, expected in local_outputs.items()
        )
        if not outputs_match:
            raise DujourError(
                "The model server's outputs differ from the local model's.", "Check `serving.model_server_path`."
            )


def sync_config(workspace: Workspace, labels: Mapping[str, int]) -> None:
    """Update the config files so that each label in `labels` points to its release.

    The server validates labels before it loads versions, so a config that both adds and labels a version never takes
    effect. If `serving.model_server` is set, a version is therefore added, verified, and only then labelled. A version
    that loses its label stays loaded until the next change, for API processes that have not switched yet.
    """
    write_text(workspace.paths.tf_serving_batching_config, BATCHING_CONFIG)
    if not workspace.settings.serving.model_server:
        _write_config(workspace, labels, labels.values())
        return
    old_labels, old_versions = _read_config(workspace)
    if old_labels == labels:
        _write_config(workspace, old_labels, old_versions)
        return

    for release in set(labels.values()):
        get_store(workspace).pull_path(ReleaseRegistry(workspace).get_path(release))
    versions = {*old_labels.values(), *labels.values()}
    deadline = time.monotonic() + LOAD_TIMEOUT_SECONDS
    _write_config(workspace, old_labels, versions)

    failed_releases = set()
    for release in sorted(set(labels.values()) - set(old_labels.values())):
        try:
            _verify_served_release(workspace, release, deadline)
        except (DujourError, TimeoutError) as error:
            logger.warning("Release %d gets no label on the model server yet. %s", release, error)
            failed_releases.add(release)
    new_labels = {
        label: old_labels.get(label) if release in failed_releases else release for label, release in labels.items()
    }
    _write_config(workspace, {label: release for label, release in new_labels.items() if release}, versions)
