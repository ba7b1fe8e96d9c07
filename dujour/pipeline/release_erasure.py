"""Removes deleted users from releases, and from the trained models that a run has not released yet.

Row indices do not change, because the network and the index refer to them. An erased row has an empty id and a
zero vector. So any mix of a release's old and new files is consistent, and a server can load it at any time.
"""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.errors import DujourError, UnavailableError
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import ERASED_ID, DeletedUsers
from dujour.inference import vector_index
from dujour.inference.loaded_model import LoadedModel
from dujour.inference.query_cache import QUERY_CACHE_FILE, QueryCache
from dujour.ranking.model_inputs import UserContext
from dujour.recommend.user_embeddings import USER_FINGERPRINTS_FILE, USER_INDEX_FILE
from dujour.registry.artifacts import EVAL_MODEL, KNOWN_USERS_FILE, USERS_FILE
from dujour.registry.releases import USER_VECTORS_FILE, ReleaseRegistry, compute_checksum
from dujour.storage.base import MANIFEST_FILE
from dujour.storage.factory import get_store

# In the order of replacement. The id files are last, so that a repeat after a crash can still find the rows.
USER_FILES = (
    QUERY_CACHE_FILE,
    USER_INDEX_FILE,
    USER_VECTORS_FILE,
    USER_FINGERPRINTS_FILE,
    USERS_FILE,
    KNOWN_USERS_FILE,
    f"{EVAL_MODEL}/{KNOWN_USERS_FILE}",
)


def _erase_ids(source_path: Path, output_path: Path, deleted_users: DeletedUsers) -> np.ndarray:
    """Return the deleted users' row indices. If there are any, write the table without their ids to `output_path`."""
    if not source_path.exists():
        return np.empty(0, np.int64)
    table = pq.read_table(source_path)
    is_deleted = pa.array(map(deleted_users.has_user, table["user_id"].to_pylist()), pa.bool_())
    row_indices = np.flatnonzero(is_deleted)
    if len(row_indices):
        blank_values = {"user_id": ERASED_ID, "like_count": 0}
        columns = [pc.if_else(is_deleted, blank_values[name], table[name]) for name in table.column_names]
        output_path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns, table.schema), output_path)
    return row_indices


def _write_erased_files(
    release_directory: Path, output_directory: Path, deleted_users: DeletedUsers, user_contexts: Sequence[UserContext]
) -> None:
    """Write a new version of each file of the release that holds a deleted user to `output_directory`."""
    for name in (KNOWN_USERS_FILE, f"{EVAL_MODEL}/{KNOWN_USERS_FILE}"):
        _erase_ids(release_directory / name, output_directory / name, deleted_users)
    input_hashes: list[int] = []
    row_indices = _erase_ids(release_directory / USERS_FILE, output_directory / USERS_FILE, deleted_users)
    if len(row_indices):
        input_hashes += np.load(release_directory / USER_FINGERPRINTS_FILE)[row_indices].tolist()
        for name in (USER_VECTORS_FILE, USER_FINGERPRINTS_FILE):
            values = np.load(release_directory / name)
            values[row_indices] = 0
            np.save(output_directory / name, values)
        vector_index.remove_rows(release_directory / USER_INDEX_FILE, output_directory / USER_INDEX_FILE, row_indices)
    query_cache = QueryCache.from_directory(release_directory)
    if query_cache is None:
        return
    if user_contexts:
        input_hashes += LoadedModel(release_directory).hash_inputs(user_contexts).tolist()
    keep_mask = np.isin(query_cache.input_hashes, np.array(input_hashes, np.int64), invert=True)
    if not keep_mask.all():
        QueryCache(query_cache.input_hashes[keep_mask], query_cache.queries[keep_mask]).write_file(output_directory)


def _erase_from_release(
    workspace: Workspace, number: int, deleted_users: DeletedUsers, user_contexts: Sequence[UserContext]
) -> None:
    """Replace the release's files. While that lasts, its manifest accepts both the old and the new checksums."""
    store = get_store(workspace)
    releases = ReleaseRegistry(workspace)
    directory = releases.get_path(number)
    try:
        releases.fetch_verified(number)
    except UnavailableError:
        raise
    except DujourError:  # A corrupt release cannot be loaded or reliably edited, so its user files are deleted.
        for name in USER_FILES:
            store.remove_path(directory / name)
        return
    stored_manifest = releases.read_manifest(number)
    interrupted_checksums = {name: compute_checksum(directory / name) for name in stored_manifest.pending_checksums}
    checksums = stored_manifest.checksums | interrupted_checksums
    with tempfile.TemporaryDirectory(prefix="dujour-") as temporary_name:
        output_directory = Path(temporary_name)
        _write_erased_files(directory, output_directory, deleted_users, user_contexts)
        new_names = [name for name in USER_FILES if (output_directory / name).exists()]
        new_checksums = {name: compute_checksum(output_directory / name) for name in new_names}
        if not new_checksums and not interrupted_checksums:
            return
        store.write_record(
            directory / MANIFEST_FILE, stored_manifest.replace(checksums=checksums, pending_checksums=new_checksums)
        )
        for name in new_names:
            with store.write_atomically(directory / name) as staging_path:
                shutil.copyfile(output_directory / name, staging_path)
    store.write_record(
        directory / MANIFEST_FILE, stored_manifest.replace(checksums=checksums | new_checksums, pending_checksums={})
    )


def _erase_from_job_outputs(workspace: Workspace, deleted_users: DeletedUsers) -> None:
    """Erase the deleted users from the model of every training stage, including a retriever's window model."""
    store = get_store(workspace)
    for path in store.fetch_files(store.list_files(workspace.paths.runs, f"*/jobs/*/*/{KNOWN_USERS_FILE}")):
        with tempfile.TemporaryDirectory(prefix="dujour-") as temporary_name, suppress(FileNotFoundError):
            output_path = Path(temporary_name) / KNOWN_USERS_FILE
            if len(_erase_ids(path, output_path, deleted_users)):
                with store.write_atomically(path) as staging_path:
                    shutil.copyfile(output_path, staging_path)
    # A SageMaker job whose output archive has been removed is rerun.
    for archive in store.list_files(workspace.paths.sagemaker, "*/output/**/*"):
        store.remove_path(archive.path)


def erase_from_models(workspace: Workspace, deleted_users: DeletedUsers, user_contexts: Sequence[UserContext]) -> None:
    """Erase the deleted users from every stored model. `user_contexts` are their cached queries' inputs."""
    store = get_store(workspace)
    releases_directory = workspace.paths.releases
    with store.acquire_lock(releases_directory):
        _erase_from_job_outputs(workspace, deleted_users)
        for manifest_file in store.list_files(releases_directory, f"[0-9]*/{MANIFEST_FILE}"):
            _erase_from_release(workspace, int(manifest_file.path.parent.name), deleted_users, user_contexts)
