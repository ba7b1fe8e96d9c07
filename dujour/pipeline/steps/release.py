"""The `release` step: publishes each trained model with its offline gate result."""

import logging
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dujour import __version__
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.deployment.state_store import read_state
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.run_files import (
    SNAPSHOT_USER_COLUMNS,
    fetch_model_directory,
    get_job_directory,
    read_snapshot_table,
)
from dujour.pipeline.steps.offline_gate import OFFLINE_GATE_FILE, OfflineGateOutput, is_similar_users_model
from dujour.pipeline.steps.release_indexes import SourceRelease, finalize_release
from dujour.registry.artifacts import EVAL_MODEL, WINDOW_MODEL
from dujour.registry.recipes import Recipe, expand_sources
from dujour.registry.releases import Manifest, ReleaseRegistry
from dujour.snapshot.training_job import MODEL_DIRECTORY, RESULT_FILE, TrainingResult
from dujour.storage.atomic_files import read_record
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)


def read_run_manifests(workspace: Workspace, run: PipelineRun) -> dict[str, Manifest]:
    """Return the manifests of the releases that `run` has published so far, by recipe key."""
    directory = get_store(workspace).pull_path(run.get_directory(workspace) / "released")
    manifests = [read_record(path, Manifest) for path in sorted(directory.glob("*.json"))]
    return {manifest.recipe.key: manifest for manifest in manifests}


def _find_source_releases(workspace: Workspace, run: PipelineRun, recipe: Recipe) -> list[SourceRelease]:
    """Return the releases of `recipe.sources` if `run` has published them all, or else none."""
    manifests = read_run_manifests(workspace, run)
    if any(source.key not in manifests for source in recipe.sources):
        return []
    registry = ReleaseRegistry(workspace)
    source_manifests = [manifests[source.key] for source in recipe.sources]
    return [
        SourceRelease(registry.fetch_verified(manifest.number), manifest.recall["places"])
        for manifest in source_manifests
    ]


def _add_release_files(
    workspace: Workspace, run: PipelineRun, recipe: Recipe, staging_directory: Path
) -> dict[str, Any]:
    """Add the indexes and the evaluation model to `staging_directory`, and return the measured manifest fields."""
    users = read_snapshot_table(workspace, run, "users", SNAPSHOT_USER_COLUMNS)
    with_user_index = is_similar_users_model(workspace, recipe)
    published_arm = read_state(workspace).similar if with_user_index else None
    previous_directory = None
    if published_arm:
        with suppress(DujourError):  # A corrupt release must not block its replacement.
            previous_directory = ReleaseRegistry(workspace).fetch_verified(published_arm.release)
    source_releases = _find_source_releases(workspace, run, recipe)
    manifest_fields = finalize_release(staging_directory, users, with_user_index, previous_directory, source_releases)
    eval_model_directory = fetch_model_directory(workspace, run, recipe, EVAL_MODEL)
    if eval_model_directory.is_dir():
        shutil.copytree(eval_model_directory, staging_directory / EVAL_MODEL)
    return manifest_fields


def publish_releases(workspace: Workspace, run: PipelineRun) -> None:
    """Publish a release of each recipe, and then remove the run's snapshot and models.

    A recipe that failed the offline gate is released too: it may serve similar users, or be promoted manually.
    """
    store = get_store(workspace)
    run_directory = run.get_directory(workspace)
    published_manifests = read_run_manifests(workspace, run)
    gate_results = store.read_record(run_directory / OFFLINE_GATE_FILE, OfflineGateOutput).verdicts
    for recipe in run.recipes:
        if recipe.key in published_manifests:
            continue
        result = store.read_record(get_job_directory(workspace, run, recipe) / RESULT_FILE, TrainingResult)
        manifest = Manifest(
            recipe=recipe,
            day=run.day,
            run=run.id,
            batch=run.batch,
            seed=workspace.settings.training.seed,
            version=__version__,
            created=workspace.clock.now(),
            train_seconds=result.train_seconds,
            training=result.details,
            curve=result.curve,
            offline=gate_results[recipe.key],
        )
        model_directory = fetch_model_directory(workspace, run, recipe, MODEL_DIRECTORY)
        add_files = partial(_add_release_files, workspace, run, recipe)
        manifest = ReleaseRegistry(workspace).publish_release(model_directory, manifest, add_files)
        store.write_record(run_directory / "released" / f"{recipe.key}.json", manifest)
        logger.info("%s: release %d", recipe.name, manifest.number)
    store.remove_path(run.get_snapshot_directory(workspace))
    for recipe in expand_sources(run.recipes):
        for stage in (MODEL_DIRECTORY, EVAL_MODEL, WINDOW_MODEL):
            store.remove_path(get_job_directory(workspace, run, recipe) / stage)
