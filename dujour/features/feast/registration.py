"""Writes dujour's part of a workspace's Feast repository, and applies it to the registry beside the team's objects."""

import hashlib
import json
import logging
import runpy
from pathlib import Path
from typing import Any

import yaml
from feast import Entity, FeatureService, FeatureStore, FeatureView
from feast.protos.feast.core.Registry_pb2 import Registry
from feast.repo_config import load_repo_config
from google.protobuf.message import DecodeError

from dujour.core.base_model import compute_digest
from dujour.core.workspace import Workspace, get_resource_path
from dujour.features.feast.adapter.batch_engine import BATCH_ENGINE_CONFIG
from dujour.features.feast.adapter.encoding import KEY_SERIALIZATION_VERSION
from dujour.features.feast.adapter.factory import read_feast_config, select_active_store
from dujour.features.feast.adapter.import_cleanup import release_import_frames
from dujour.features.feast.adapter.sqlite_store import create_database
from dujour.features.feast.view_specs import build_view_specs, is_managed_view
from dujour.features.offline_store import PROJECT, read_online_state
from dujour.storage.atomic_files import create_file_lock, write_atomically, write_text

logger = logging.getLogger(__name__)

_DEFINITIONS = "feature_repo/definitions.py"

release_import_frames()


def _build_managed_config(workspace: Workspace) -> dict[str, Any]:
    """Return the keys of `feature_store.yaml` that dujour sets. The others are the team's."""
    address = workspace.settings.features.redis
    online_store = (
        {"type": "redis", "connection_string": address}
        if address
        else {"type": "sqlite", "path": workspace.paths.online_database.name}
    )
    return {
        "project": PROJECT,
        "provider": "local",
        "registry": {"path": workspace.paths.feast_registry.name, "cache_ttl_seconds": 0},
        "online_store": online_store,
        "batch_engine": BATCH_ENGINE_CONFIG,
        "entity_key_serialization_version": KEY_SERIALIZATION_VERSION,
    }


def compute_store_version(workspace: Workspace) -> str:
    """Return a digest of the online store's address and of dujour's own views. A change requires a reload."""
    return compute_digest([build_view_specs(workspace.settings.schema), _build_managed_config(workspace)])


def _read_registry(path: Path) -> Registry:
    """Return the registry in `path`, which is empty if the file is missing or corrupt."""
    try:
        return Registry.FromString(path.read_bytes() if path.exists() else b"")
    except DecodeError:  # Feast does not write it atomically.
        logger.warning("%s is corrupt, and is being rebuilt. Run `feast apply` to add your own views to it.", path)
        return Registry()


def list_team_views(workspace: Workspace) -> list[str]:
    """Return the names of the views in this host's registry that are not dujour's."""
    registry = _read_registry(workspace.paths.feast_registry)
    views = [
        *registry.feature_views,
        *registry.on_demand_feature_views,
        *registry.stream_feature_views,
        *registry.label_views,
    ]
    return [view.spec.name for view in views if not is_managed_view(view.spec.name, view.spec.tags)]


def _apply_objects(store: FeatureStore, feast_objects: list[Entity | FeatureView | FeatureService]) -> None:
    """Apply `feast_objects`, and unregister dujour's views that are not among them."""
    view_names = {item.name for item in feast_objects if isinstance(item, FeatureView)}
    store.apply([*feast_objects])
    removed_views = [
        view
        for view in store.list_feature_views()
        if is_managed_view(view.name, view.tags) and view.name not in view_names
    ]
    for view in removed_views:
        store.registry.delete_feature_view(view.name, PROJECT)
        store.registry.delete_data_source(view.batch_source.name, PROJECT)  # type: ignore[union-attr]
    # On SQLite, `feast plan` compares the tables with this record, which `FeatureStore.apply` does not write.
    infra = store.provider.plan_infra(store.config, store.registry.proto())
    for table in infra.infra_objects:
        table.update()  # It creates the team's tables too, if the database is new.
    store.registry.update_infra(infra, PROJECT)


def _update_registry(workspace: Workspace) -> None:
    """Apply the definitions to a copy of the registry, and then replace it, so that no failure loses an object."""
    paths = workspace.paths
    module_values = runpy.run_path(str(paths.feast_definitions)).values()
    feast_objects = [value for value in module_values if isinstance(value, Entity | FeatureView | FeatureService)]
    config = load_repo_config(paths.feature_repo, paths.feast_config)
    with write_atomically(paths.feast_registry) as staging_path:
        staging_path.write_bytes(_read_registry(paths.feast_registry).SerializeToString())
        config.registry.path = str(staging_path)
        _apply_objects(FeatureStore(str(paths.feature_repo), config), feast_objects)


def _hash_files(paths: list[Path]) -> list[str | None]:
    return [hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None for path in paths]


def apply_definitions(workspace: Workspace, *, keep_store: bool = False, force: bool = False) -> None:
    """Update this host's config, definitions and registry if they or their inputs have changed, or if `force` is set.

    The SQL views are those of the last published day, so a host needs no `features` directory. With `keep_store` the
    config keeps naming the online store in use, even if `features.redis` has changed.
    """
    paths = workspace.paths
    version_path = paths.feast_registry_version
    with create_file_lock(version_path):  # Feast does not lock its registry.
        if keep_store:
            workspace = select_active_store(workspace)
        stored_config = read_feast_config(workspace)
        config = {"offline_store": {"type": "file"}} | stored_config | _build_managed_config(workspace)
        view_specs = build_view_specs(workspace.settings.schema, read_online_state(workspace).sql_views.features)
        definitions = get_resource_path(_DEFINITIONS).read_text()

        def compute_version() -> str:
            output_paths = [paths.feast_config, paths.feast_definitions, paths.feast_views, paths.feast_registry]
            return compute_digest([config, view_specs, definitions, paths.feature_repo, _hash_files(output_paths)])

        uses_sqlite = not workspace.settings.features.redis
        database_path = paths.online_database
        lacks_database = uses_sqlite and not (database_path.exists() and database_path.stat().st_size)
        if not (force or lacks_database) and version_path.exists() and version_path.read_text() == compute_version():
            return
        version_path.unlink(missing_ok=True)
        if config != stored_config:
            write_text(paths.feast_config, yaml.safe_dump(config))
        # `feast apply` deletes every view that no file in the repository defines.
        write_text(paths.feast_views, json.dumps(view_specs, indent=1))
        write_text(paths.feast_definitions, definitions)
        if uses_sqlite:
            create_database(database_path)
        _update_registry(workspace)
        write_text(version_path, compute_version())
