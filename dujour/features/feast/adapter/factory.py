"""Selects a workspace's online store."""

from dataclasses import replace
from typing import Any

import yaml

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.features.feast.adapter.base import OnlineStore
from dujour.features.feast.adapter.redis_store import RedisOnlineStore
from dujour.features.feast.adapter.sqlite_store import SqliteOnlineStore


def read_feast_config(workspace: Workspace) -> dict[str, Any]:
    """Return the contents of `feature_store.yaml`, which are empty if it is missing.

    Raises:
        UsageError: If the file is not a YAML mapping.
    """
    path = workspace.paths.feast_config
    try:
        return dict(yaml.safe_load(path.read_bytes()) or {}) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise UsageError(f"{path} is not a YAML mapping.", "Correct it, or delete it to have it rewritten.") from None


def select_active_store(workspace: Workspace) -> Workspace:
    """Return `workspace` with `features.redis` set to the store in use. A changed setting waits for the next run."""
    online_store = None if workspace.settings.storage.url else read_feast_config(workspace).get("online_store")
    if not online_store:
        return workspace
    address = online_store.get("connection_string", "")
    settings = workspace.settings
    return replace(workspace, settings=settings.replace(features=settings.features.replace(redis=address)))


def open_online_store(workspace: Workspace, timeout_seconds: float) -> OnlineStore:
    """Return the store that `features.redis` selects. It connects on first use."""
    if workspace.settings.features.redis:
        return RedisOnlineStore(workspace.settings.features.redis, timeout_seconds)
    return SqliteOnlineStore(workspace.paths.online_database, timeout_seconds)
