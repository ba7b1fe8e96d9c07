"""Cleans up the files of failed and killed processes, which may contain a deleted user's id."""

import fcntl
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dujour.core.paths import PathTrait
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers
from dujour.deployment.run_status import StepStatus
from dujour.storage.atomic_files import STAGING_PREFIX
from dujour.storage.cache_eviction import evict_stale_copies
from dujour.storage.factory import get_store

REDACTED = "[redacted]"
_TOKEN = re.compile(r"""[^\s,;:|=/'"`()\[\]{}]*[^\s,;:|=/'"`()\[\]{}.]""")


@contextmanager
def lock_steps(workspace: Workspace, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Lock this host's steps with the `flock` operation `operation`. Every running step holds a shared lock."""
    workspace.paths.data.mkdir(parents=True, exist_ok=True)
    with workspace.paths.steps_lock.open("a") as lock_file:
        fcntl.flock(lock_file, operation)
        yield


def _remove_staging_files(directory: Path) -> None:
    for path in list(directory.rglob(f"{STAGING_PREFIX}*")):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def remove_stale_files(workspace: Workspace) -> None:
    """Remove this host's staging files, each under its writer's lock, and its stale cached copies of S3 objects.

    Cached copies, and the staging files of runs and releases, are skipped while a step is running. That step repeats
    the erasure.
    """
    store = get_store(workspace)
    paths = workspace.paths
    for directory in (paths.log_batches, paths.frames, paths.posted_events, paths.examples):
        with store.acquire_lock(directory):
            _remove_staging_files(directory)
    with store.acquire_lock(paths.online_state):
        _remove_staging_files(paths.offline_features)
    with (
        store.acquire_lock(paths.releases),
        store.acquire_lock(paths.examples),
        suppress(BlockingIOError),
        lock_steps(workspace, fcntl.LOCK_EX | fcntl.LOCK_NB),
    ):
        for directory in paths.list_paths(PathTrait.STAGED):
            _remove_staging_files(directory)
        evict_stale_copies(workspace, idle_seconds=0)


def redact_step_errors(workspace: Workspace, deleted_users: DeletedUsers, user_ids: Sequence[str]) -> None:
    """Replace `user_ids`, and any other token that is a deleted user's id, in the steps' recorded errors."""

    def redact_error(status: StepStatus) -> StepStatus:
        error = status.error
        for user_id in user_ids:
            error = re.sub(rf"(?<!\w){re.escape(user_id)}(?!\w)", REDACTED, error)
        error = _TOKEN.sub(lambda match: REDACTED if deleted_users.has_user(match[0]) else match[0], error)
        return status.replace(error=error)

    store = get_store(workspace)
    for file in store.list_files(workspace.paths.step_statuses, "*.json"):
        store.update_record(file.path, StepStatus(step=file.path.stem), redact_error)
    store.pull_path(workspace.paths.step_statuses)
