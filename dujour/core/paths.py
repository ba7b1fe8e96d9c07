"""Declares every path in a workspace, with the traits from which upload, cache eviction and retention are derived."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import Literal

SETTINGS_FILE = "dujour.toml"


class PathTrait(Flag):
    """Determines how the operations on a whole workspace treat a path."""

    NONE = 0
    SHARED = auto()  # It is stored at `storage.url`, and `dujour upload` transfers it. Other paths are host-local.
    EVICTABLE = auto()  # A host removes its cached copies of files that have changed or been deleted on S3.
    EXPIRING = auto()  # Maintenance removes its children after `retention.days`.
    PRIMARY = auto()  # It cannot be recomputed, so a workspace that has it must be uploaded before it uses S3.
    SQLITE = auto()  # It is a SQLite database, with `-wal` and `-shm` files, that Redis replaces on S3.
    STAGED = auto()  # Steps write staging files in it that may contain user ids, without a lock of their own.


_NONE = PathTrait.NONE
_SHARED = PathTrait.SHARED
_CACHED = PathTrait.SHARED | PathTrait.EVICTABLE


@dataclass
class _Entry:
    """A descriptor for the path `name` in the directory that the attribute `parent` of `WorkspacePaths` names."""

    parent: Literal["root", "home", "data", "dags", "feature_repo", "sagemaker", "monitoring"]
    name: str
    traits: PathTrait = _NONE

    def __set_name__(self, owner: type, attribute_name: str) -> None:
        self._attribute_name = attribute_name

    def __get__(self, paths: "WorkspacePaths", owner: type | None = None) -> Path:
        path: Path = getattr(paths, self.parent) / self.name
        vars(paths)[self._attribute_name] = path  # Later reads bypass the descriptor, as with `cached_property`.
        return path


class WorkspacePaths:
    """The paths of one workspace. Shared paths are uploaded in the order of declaration, so `state` is the last.

    Args:
        root: The directory of the settings file. The user owns all of it but `data` and `feature_repo`.
        home: The parent of `data` and `feature_repo`: `storage.cache` on S3, and by default `root`.
    """

    def __init__(self, root: Path, home: Path | None = None) -> None:
        self.root = root
        self.home = home or root

    settings = _Entry("root", SETTINGS_FILE)
    recipes = _Entry("root", "recipes")
    checks = _Entry("root", "checks")
    dags = _Entry("root", "dags")
    daily_dag = _Entry("dags", "dujour_daily.py")
    sql_views = _Entry("root", "features")
    simulated_time = _Entry("root", "simulated-time")

    feature_repo = _Entry("home", "feature_repo")
    feast_config = _Entry("feature_repo", "feature_store.yaml")
    feast_definitions = _Entry("feature_repo", "dujour_definitions.py")
    feast_views = _Entry("feature_repo", "dujour_views.json")
    feast_registry = _Entry("feature_repo", "registry.db")
    feast_registry_version = _Entry("feature_repo", "registry.version")
    online_database = _Entry("feature_repo", "online.db", PathTrait.SQLITE)
    offline_features = _Entry("feature_repo", "offline", _CACHED)
    online_state = _Entry("feature_repo", "online.json", _SHARED)

    data = _Entry("home", "store")
    log_batches = _Entry("data", "logs", _CACHED | PathTrait.PRIMARY)
    frames = _Entry("data", "frames", _CACHED | PathTrait.PRIMARY)  # The DataFrames of the Python API.
    posted_events = _Entry("data", "posted", _CACHED)
    releases = _Entry("data", "releases", _CACHED | PathTrait.STAGED)
    runs = _Entry("data", "runs", _CACHED | PathTrait.EXPIRING | PathTrait.STAGED)
    examples = _Entry("data", "examples", _CACHED)
    ended_experiments = _Entry("data", "experiments", _SHARED)
    tensorboard = _Entry("data", "tensorboard", _CACHED | PathTrait.EXPIRING)
    data_docs = _Entry("data", "data-docs", _CACHED | PathTrait.EXPIRING)
    sagemaker = _Entry("data", "sagemaker", _CACHED | PathTrait.EXPIRING)
    sagemaker_heartbeats = _Entry("sagemaker", "watched", PathTrait.EXPIRING)
    step_statuses = _Entry("data", "steps", _SHARED | PathTrait.STAGED)
    monitoring = _Entry("data", "monitoring", _SHARED)
    daily_metrics = _Entry("monitoring", "metrics.json")
    empty_list_counts = _Entry("monitoring", "empty-lists.json")
    dismissed_alerts = _Entry("monitoring", "dismissed.json")
    replicas = _Entry("data", "replicas", _SHARED)
    release_counter = _Entry("data", "last-release", _SHARED)
    log_head = _Entry("data", "log-head.json", _SHARED)
    deleted_users = _Entry("data", "forgotten.json", _SHARED | PathTrait.PRIMARY)
    validation_results = _Entry("data", "checks.json", _SHARED)
    api_keys = _Entry("data", "keys.json", _SHARED | PathTrait.PRIMARY)
    webhook_outbox = _Entry("data", "webhook.json", _SHARED)
    state = _Entry("data", "state.json", _SHARED)

    journal = _Entry("data", "journal.db", PathTrait.PRIMARY | PathTrait.SQLITE)
    tf_serving_config = _Entry("data", "models.config")
    tf_serving_batching_config = _Entry("data", "batching.config")
    airflow_home = _Entry("data", "airflow")
    server_logs = _Entry("data", "server-logs")
    cache_marker = _Entry("data", "copy-of")  # It marks `data` as a cache, and holds the URL of the bucket.
    upload_marker = _Entry("data", "uploading-to")  # It holds the URL of an unfinished upload.
    write_probe = _Entry("data", ".doctor")
    steps_lock = _Entry("data", ".steps.lock")
    derived_files_lock = _Entry("data", "derived")  # It is only ever an argument of `Store.acquire_lock`.

    def list_paths(self, traits: PathTrait = _NONE) -> list[Path]:
        """Return the paths that have all of `traits`, in the order of declaration."""
        return [getattr(self, name) for name, entry in _ENTRIES.items() if traits in entry.traits]


_ENTRIES: Mapping[str, _Entry] = {
    name: entry for name, entry in vars(WorkspacePaths).items() if isinstance(entry, _Entry)
}
TOP_LEVEL_NAMES = frozenset(entry.name for entry in _ENTRIES.values() if entry.parent in ("root", "home"))
