"""Declares the maintenance tasks. `dujour maintain` runs them all, and the DAG creates an Airflow task for each."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dujour.core.errors import DujourError
from dujour.core.paths import PathTrait
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.core.workspace import Workspace
from dujour.data.compaction import merge_batches
from dujour.deployment.arm import Arm
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.registry.releases import Manifest, ReleaseRegistry, find_newest_releases
from dujour.storage.atomic_files import STAGING_PREFIX
from dujour.storage.cache_eviction import evict_stale_copies
from dujour.storage.factory import get_store
from dujour.storage.local_store import LocalStore


def _find_expired_children(
    workspace: Workspace, directory: Path, retention_days: int, select_time: Callable[[list[float]], float] = max
) -> list[Path]:
    """Return the children of `directory` that are older than `retention_days`.

    `select_time` reduces the modification times of a child's files to the one that determines its age.
    """
    modification_times: dict[Path, list[float]] = {}
    for file in get_store(workspace).list_files(directory):
        child = directory / file.path.relative_to(directory).parts[0]
        modification_times.setdefault(child, []).append(file.modified)
    cutoff_time = time.time() - retention_days * SECONDS_PER_DAY
    return [child for child, times in modification_times.items() if select_time(times) < cutoff_time]


def find_releases_in_use(state: DeploymentState, manifests: list[Manifest]) -> set[int]:
    """Return the releases that are deployed, in an experiment or in the rollback history, and each recipe's newest.

    A recipe's newest release is the one that `dujour promote` would select. That of a discarded proposal is not kept.
    """
    rollback_arms = [arm for snapshot in state.rollback_history for arm in (snapshot.champion, snapshot.similar) if arm]
    challengers = state.experiment.challengers.values() if state.experiment else ()
    newest_releases = [
        manifest.number
        for name, manifest in find_newest_releases(manifests).items()
        if not manifest.recipe.is_proposal or name in state.proposed_recipes
    ]
    arm_releases = [arm.release for arm in (*rollback_arms, *challengers) if isinstance(arm, Arm)]
    return {*state.version_labels.values(), *arm_releases, *newest_releases}


def remove_releases(workspace: Workspace) -> str:
    """Remove the unused releases that are older than `retention.days`.

    An unused release cannot become used again, so concurrent changes of the state are safe.
    """
    registry = ReleaseRegistry(workspace)
    store = get_store(workspace)
    manifests = registry.list_manifests()
    state = read_state(workspace)
    if state.champion is None:
        return "Removed no release, because there is no champion."
    used_paths = {registry.get_path(number) for number in find_releases_in_use(state, manifests)}
    # The oldest file determines a release's age, because `dujour forget` rewrites some files of old releases.
    expired_paths = _find_expired_children(workspace, workspace.paths.releases, workspace.settings.retention.days, min)
    removable_paths = [path for path in expired_paths if path.name.isdecimal() and path not in used_paths]
    with store.acquire_lock(workspace.paths.releases):
        for path in removable_paths:
            store.remove_path(path)
    return f"Removed {len(removable_paths):,} releases."


def _remove_expired_features(workspace: Workspace) -> int:
    """Remove the offline files older than `retention.feature_days`, except each view's newest, and return the count."""
    from dujour.features.offline_store import list_offline_views, read_online_state

    feature_days = workspace.settings.retention.feature_days
    online_day = read_online_state(workspace).day if feature_days else None
    if online_day is None:
        return 0
    from dujour.features.offline_writer import remove_days_before

    first_retained_day = online_day - timedelta(days=feature_days - 1)
    with get_store(workspace).acquire_lock(workspace.paths.online_state):
        return sum(remove_days_before(workspace, view, first_retained_day) for view in list_offline_views(workspace))


def _remove_abandoned_staging_files(workspace: Workspace) -> None:
    """Remove the local staging files that have not changed for a day, which killed processes leave behind."""
    directories = (workspace.paths.data, workspace.paths.feature_repo)
    staging_paths = [path for directory in directories for path in directory.rglob(f"{STAGING_PREFIX}*")]
    for staging_path in staging_paths:
        with suppress(FileNotFoundError):
            last_change_time = max(path.stat().st_ctime for path in (staging_path, *staging_path.rglob("*")))
            if last_change_time < time.time() - SECONDS_PER_DAY:
                LocalStore().remove_path(staging_path)


def remove_old_files(workspace: Workspace) -> str:
    """Remove expired run, TensorBoard, SageMaker and feature files, abandoned staging files and stale cached copies."""
    store = get_store(workspace)
    expired_paths = []
    for directory in workspace.paths.list_paths(PathTrait.EXPIRING):
        expired_paths += _find_expired_children(workspace, directory, workspace.settings.retention.days)
    for path in expired_paths:
        store.remove_path(path)
    removed_count = len(expired_paths) + _remove_expired_features(workspace)
    _remove_abandoned_staging_files(workspace)
    evict_stale_copies(workspace)
    return f"Removed {removed_count:,} expired directories and files."


def compact_log(workspace: Workspace) -> str:
    return f"Merged {merge_batches(workspace):,} batches of the log."


def stop_orphaned_jobs(workspace: Workspace) -> str:
    if not workspace.settings.sagemaker.image:
        return "SageMaker is not configured."
    from dujour.pipeline.launchers.sagemaker import stop_orphans

    stopped_names = stop_orphans(workspace, datetime.now(UTC))
    return f"Stopped {', '.join(stopped_names) or 'no job'}."


# The keys are Airflow task ids, and the keys that `dujour maintain --json` prints. Each task returns a summary.
MAINTENANCE_TASKS: dict[str, Callable[[Workspace], str]] = {
    "stop_orphaned_jobs": stop_orphaned_jobs,
    "remove_releases": remove_releases,
    "remove_old_files": remove_old_files,
    "compact_log": compact_log,
}


def run_maintenance(workspace: Workspace) -> dict[str, str]:
    """Run every maintenance task, and return their summaries by name.

    Raises:
        DujourError: The first task's error, after the remaining tasks have run.
    """
    summaries = {}
    errors = []
    for name, run_task in MAINTENANCE_TASKS.items():
        try:
            summaries[name] = run_task(workspace)
        except DujourError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return summaries
