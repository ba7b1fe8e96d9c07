"""Syncs the releases and the config of the TensorFlow Serving sidecar with the deployment state."""

import time

from dujour.core.workspace import Workspace
from dujour.deployment import tf_serving_config
from dujour.deployment.state_store import read_state
from dujour.storage.atomic_files import create_file_lock

RETRY_SECONDS = 30


class TfServingSync:
    """Syncs the config when the state's version labels change, and otherwise every RETRY_SECONDS."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._last_version_labels: dict[str, int] | None = None
        self._retry_at = 0.0

    def sync_config(self) -> None:
        """Update the config under a file lock. The first worker does the work, and the others find no change."""
        workspace = self._workspace
        with create_file_lock(workspace.paths.tf_serving_config):
            version_labels = read_state(workspace).version_labels
            if version_labels == self._last_version_labels and time.monotonic() < self._retry_at:
                return
            tf_serving_config.sync_config(workspace, version_labels)
        self._last_version_labels = version_labels
        self._retry_at = time.monotonic() + RETRY_SECONDS
