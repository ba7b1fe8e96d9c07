"""The DataFrames that the Python API has stored as Parquet files. Ingest reads them beside the configured files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers, read_deleted_users
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.input_files import InputFile, LocalFile
from dujour.data.readers.sources import find_files
from dujour.storage.factory import get_store

_USER_ID_COLUMNS = ("user_id", "target_user_id")


def find_frame_files(workspace: Workspace, table: str) -> list[InputFile]:
    """Return the stored frames of `table`, oldest first."""
    store = get_store(workspace)
    directory = workspace.paths.frames / table
    return find_files(store.get_address(directory), workspace.root) if store.has_path(directory) else []


def _find_deleted_rows(workspace: Workspace, table: str, path: Path, deleted_users: DeletedUsers) -> np.ndarray:
    """Return the indices of the rows in the Parquet file `path` that ingest would attribute to a deleted user.

    Raises:
        DataValidationError: If ingest could not read the file as `table`.
    """
    settings = workspace.settings
    schema = getattr(settings.schema, "event_file" if table == "events" else table)
    with open_duckdb(settings.logs.timezone, limit_memory=True) as db:
        rows, _ = read_rows(db, LocalFile(path), schema, settings.logs)
        id_columns = [name for name in _USER_ID_COLUMNS if name in schema.names]
        condition = deleted_users.format_sql_condition(*id_columns) if id_columns else "false"
        db.register("frame_rows", rows)
        return db.sql(f"SELECT row - 1 FROM frame_rows WHERE {condition}").to_arrow_table().column(0).to_numpy()


def _write_without_rows(workspace: Workspace, source_path: Path, target_path: Path, row_indices: np.ndarray) -> None:
    frame = pq.read_table(source_path, partitioning=None)
    is_kept = np.ones(len(frame), bool)
    is_kept[row_indices] = False
    with get_store(workspace).write_atomically(target_path) as staging_path:
        pq.write_table(frame.filter(is_kept), staging_path, compression="zstd")


def store_frames(workspace: Workspace, frame_paths: Mapping[str, Path]) -> None:
    """Copy the Parquet files `frame_paths`, by table, into the store, without the rows of deleted users.

    Raises:
        DataValidationError: If one of the files cannot be read as its table. None is stored then, because it would
            stop every later ingest.
    """
    if not frame_paths:
        return
    store = get_store(workspace)
    with store.acquire_lock(workspace.paths.frames):
        deleted_users = read_deleted_users(workspace)
        deleted_rows = {
            table: _find_deleted_rows(workspace, table, path, deleted_users) for table, path in frame_paths.items()
        }
        for table, path in frame_paths.items():
            directory = workspace.paths.frames / table
            numbers = [int(file.path.stem) for file in store.list_files(directory, "[0-9]*.parquet")]
            target_path = directory / f"{max(numbers, default=0) + 1:06}.parquet"
            _write_without_rows(workspace, path, target_path, deleted_rows[table])


def erase_from_frames(workspace: Workspace, deleted_users: DeletedUsers) -> None:
    """Rewrite each stored frame that has rows of `deleted_users`, without those rows."""
    store = get_store(workspace)
    with store.acquire_lock(workspace.paths.frames):
        for table in ("events", "users"):
            for path in store.fetch_files(store.list_files(workspace.paths.frames / table, "*.parquet")):
                row_indices = _find_deleted_rows(workspace, table, path, deleted_users)
                if len(row_indices):
                    _write_without_rows(workspace, path, path, row_indices)
