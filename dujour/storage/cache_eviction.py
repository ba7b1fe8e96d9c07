"""Evicts stale files from a host's cache of a shared workspace."""

import time
from contextlib import suppress
from pathlib import Path

from dujour.core.paths import PathTrait
from dujour.core.workspace import Workspace
from dujour.storage.factory import get_store
from dujour.storage.local_store import LocalStore

IDLE_SECONDS = 24 * 3600  # A newer file may be a job's checkpoint, or may not have been uploaded yet.


def _remove_if_idle(path: Path, root_directory: Path, idle_seconds: float) -> None:
    """Remove `path` if it is unchanged for `idle_seconds`, and then its empty parents below `root_directory`."""
    with suppress(OSError):
        if path.stat().st_ctime < time.time() - idle_seconds:
            path.unlink()
            for parent in path.parents[: len(path.parts) - len(root_directory.parts) - 1]:
                parent.rmdir()


def evict_stale_copies(workspace: Workspace, idle_seconds: float = IDLE_SECONDS) -> None:
    """Remove the local copies, unchanged for `idle_seconds`, whose S3 object has been modified or deleted."""
    store = get_store(workspace)
    if not store.shared:
        return
    from dujour.storage.s3_store import is_current

    for directory in workspace.paths.list_paths(PathTrait.EVICTABLE):
        local_files = LocalStore().list_files(directory)
        if not local_files:
            continue
        remote_files = {file.path: file for file in store.list_files(directory)}
        for local_file in local_files:
            remote_file = remote_files.get(local_file.path)
            if remote_file is None or not is_current(remote_file):
                _remove_if_idle(local_file.path, directory, idle_seconds)
