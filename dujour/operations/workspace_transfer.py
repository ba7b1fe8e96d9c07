"""Uploads a workspace's local data to its S3 bucket, and downloads copies from the bucket."""

from contextlib import closing
from pathlib import Path

from dujour.core.errors import UsageError
from dujour.core.paths import PathTrait
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import get_user_key
from dujour.data.journal.posted_rows import KEY_BY_TABLE
from dujour.deployment.state_store import read_state
from dujour.deployment.state_updates import apply_transition
from dujour.features.feast.registration import apply_definitions
from dujour.features.feast.repository import lock_online_store
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.recommend.posted_row_cache import PostedRowCache
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.atomic_files import write_text
from dujour.storage.factory import get_s3_store, get_store, has_local_data

_INTERACTIONS_PER_ENTRY = 500


def _copy_posted_data(source: Workspace, target: Workspace) -> None:
    """Copy the events, places and users posted since the last run between journals, so that they keep applying."""
    with closing(open_journal(source)) as source_journal, closing(open_journal(target)) as target_journal:
        interactions = [
            (get_user_key(user_id), interaction) for user_id, interaction in source_journal.list_user_interactions()
        ]
        for start in range(0, len(interactions), _INTERACTIONS_PER_ENTRY):
            target_journal.append([], interactions[start : start + _INTERACTIONS_PER_ENTRY])
        # The copies are ingested again, so they have the current values, which a later file may have changed.
        posted_rows = PostedRowCache(source_journal)
        posted_rows.reload_rows(EventLog.open(source))
        for table in KEY_BY_TABLE:
            for values in posted_rows.get_rows(table).values():
                target_journal.append_row(table, values)


def upload_workspace(workspace: Workspace) -> None:
    """Move the local data of `workspace` to `storage.url`.

    The call can be repeated after a failure. Until it succeeds, the workspace still works without `storage.url`.

    Raises:
        UsageError: If `storage.url` is not set, or already contains a workspace.
    """
    settings = workspace.settings
    storage = settings.storage
    if not storage.url:
        raise UsageError("`storage.url` is not set.", "Set it to an `s3://` URL in dujour.toml.")
    local_workspace = Workspace(workspace.root, settings.replace(storage=storage.replace(url="")))
    if has_local_data(local_workspace):
        s3_store = get_s3_store(storage.url, local_workspace.root, storage.lease_seconds)
        local_paths = local_workspace.paths
        shared_paths = local_paths.list_paths(PathTrait.SHARED)
        marker_path = local_paths.upload_marker
        is_resumed = marker_path.exists() and marker_path.read_text() == storage.url
        if not is_resumed and any(s3_store.has_path(path) for path in shared_paths):
            raise UsageError(f"{storage.url} already contains a workspace.", "Set `storage.url` to an empty prefix.")
        write_text(marker_path, storage.url)
        ingest_sources(local_workspace, events=[], places=[], users=[])
        _copy_posted_data(local_workspace, workspace)
        for path in shared_paths:
            s3_store.push_path(path)
        marker_path.rename(local_paths.cache_marker)
        for database_path in local_paths.list_paths(PathTrait.SQLITE):
            for path in list(database_path.parent.glob(f"{database_path.name}*")):
                path.unlink()
    with lock_online_store(workspace):  # Taking the lock loads the new online store.
        pass
    apply_transition(workspace, lambda state: state)


def download_workspace(workspace: Workspace, *, include_features: bool) -> dict[str, Path]:
    """Download and verify the deployed releases, and return their local paths by version label.

    With `include_features`, the feature repository is downloaded too, and its path has the key "features".
    """
    registry = ReleaseRegistry(workspace)
    paths = {label: registry.fetch_verified(number) for label, number in read_state(workspace).version_labels.items()}
    if include_features:
        store = get_store(workspace)
        if store.shared:
            store.pull_path(workspace.paths.offline_features)
            apply_definitions(workspace)
        paths["features"] = workspace.paths.feature_repo
    return paths
