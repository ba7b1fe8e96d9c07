"""Selects the store of a workspace: its own directory, or an S3 bucket that several hosts share."""

from functools import cache
from pathlib import Path

from dujour.core.errors import UsageError
from dujour.core.paths import PathTrait
from dujour.core.workspace import Workspace
from dujour.storage.atomic_files import write_text
from dujour.storage.base import Store
from dujour.storage.local_store import LocalStore


def has_local_data(workspace: Workspace) -> bool:
    """Return whether the data directory holds original data, rather than cached copies."""
    paths = workspace.paths
    has_primary_data = any(path.exists() for path in paths.list_paths(PathTrait.PRIMARY))
    return has_primary_data and not paths.cache_marker.exists()


@cache
def get_s3_store(url: str, cache_directory: Path, lease_seconds: float) -> Store:
    from dujour.storage.s3_store import S3Store

    return S3Store(url, cache_directory, lease_seconds)


def get_store(workspace: Workspace) -> Store:
    """Return the S3 store at `storage.url`, or the local store if that setting is empty.

    Raises:
        UsageError: If the data directory is a cache of another URL, or holds data that has not been uploaded.
    """
    storage = workspace.settings.storage
    paths = workspace.paths
    if paths.cache_marker.exists():
        cached_url = paths.cache_marker.read_text()
        if cached_url != storage.url:
            raise UsageError(
                f"{paths.data} is a cache of {cached_url}, but `storage.url` is {storage.url!r}.",
                f"Restore that setting, or discard the cache by removing {paths.data} and {paths.feature_repo}, "
                "after you save any Feast definitions of your own.",
            )
    elif storage.url:
        if has_local_data(workspace):
            raise UsageError(
                f"{paths.data} has data that is not in {storage.url}.", "Move it there with `dujour upload`."
            )
        write_text(paths.cache_marker, storage.url)
    return get_s3_store(storage.url, paths.home, storage.lease_seconds) if storage.url else LocalStore()
