"""Locates the snapshot and the trained models of a run."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.workspace import Workspace
from dujour.pipeline.run import PipelineRun
from dujour.ranking.model_inputs import USER_COLUMNS
from dujour.registry.recipes import Recipe
from dujour.snapshot.layout import INFO_FILE, PROBE_DIRECTORY, SnapshotInfo
from dujour.storage.factory import get_store

SNAPSHOT_USER_COLUMNS = ["like_count", *USER_COLUMNS]


def get_job_directory(workspace: Workspace, run: PipelineRun, recipe: Recipe) -> Path:
    return run.get_directory(workspace) / "jobs" / recipe.key


def fetch_model_directory(workspace: Workspace, run: PipelineRun, recipe: Recipe, stage: str) -> Path:
    return get_store(workspace).pull_path(get_job_directory(workspace, run, recipe) / stage)


def read_probe_info(workspace: Workspace, run: PipelineRun) -> SnapshotInfo:
    return get_store(workspace).read_record(
        run.get_snapshot_directory(workspace) / PROBE_DIRECTORY / INFO_FILE, SnapshotInfo
    )


def read_snapshot_table(
    workspace: Workspace, run: PipelineRun, name: str, columns: list[str] | None = None
) -> pa.Table:
    path = get_store(workspace).pull_path(run.get_snapshot_directory(workspace) / f"{name}.parquet")
    return pq.read_table(path, columns=columns)
