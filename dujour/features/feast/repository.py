"""Publishes features to a workspace's Feast repository: writes the offline files, and loads the online store."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date

import pyarrow as pa

from dujour.core.errors import UnavailableError
from dujour.core.workspace import Workspace
from dujour.features.feast.adapter.base import STORE_ERRORS, WRITE_TIMEOUT_SECONDS, OnlineStore
from dujour.features.feast.adapter.batch_engine import materialize_days
from dujour.features.feast.adapter.factory import open_online_store, select_active_store
from dujour.features.feast.health import StoreStatus, get_store_status
from dujour.features.feast.registration import apply_definitions, compute_store_version
from dujour.features.offline_migration import migrate_offline_files
from dujour.features.offline_store import (
    ENTITY_COLUMNS,
    VECTOR_VIEWS,
    OnlineStoreState,
    PublishedSqlViews,
    get_offline_path,
    open_offline_day,
    read_online_state,
)
from dujour.features.offline_writer import write_offline_table
from dujour.features.sql_views.offline_files import migrate_view_files, write_view_file
from dujour.registry.releases import ReleaseRegistry
from dujour.storage.base import MANIFEST_FILE
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_NO_SQL_VIEWS = PublishedSqlViews()


@contextmanager
def _open_for_writing(workspace: Workspace) -> Iterator[OnlineStore]:
    try:
        with closing(open_online_store(workspace, WRITE_TIMEOUT_SECONDS)) as online_store:
            yield online_store
    except STORE_ERRORS as error:
        cause = str(error).rpartition("caused error: ")[2]  # The text before it quotes a command with a user id.
        raise UnavailableError(
            f"The online store cannot be written: {cause}",
            "Check the store and `features.redis`, then repeat the command.",
        ) from None


def materialize_views(workspace: Workspace, views: Iterable[str], day: date) -> None:
    """Load the offline files of `views` for `day` into the online store.

    Raises:
        UnavailableError: If the online store cannot be written.
    """
    offline_days = {view: open_offline_day(workspace, view, day) for view in views}
    with _open_for_writing(workspace) as online_store:
        materialize_days(workspace.paths.feature_repo, offline_days, online_store, workspace.clock.get_day_end(day))


def _reload_store(workspace: Workspace, state: OnlineStoreState) -> OnlineStoreState:
    """Load the offline files that `state` describes into the online store, and return the updated state."""
    store = get_store(workspace)
    version = compute_store_version(workspace)
    if state.version != version:
        migrate_offline_files(workspace)
    vectors_release = None
    if state.vectors is not None and store.has_path(ReleaseRegistry(workspace).get_path(state.vectors) / MANIFEST_FILE):
        vectors_day = ReleaseRegistry(workspace).read_manifest(state.vectors).day
        if all(store.has_path(get_offline_path(workspace, view, vectors_day)) for view in VECTOR_VIEWS):
            materialize_views(workspace, VECTOR_VIEWS, vectors_day)
            vectors_release = state.vectors
    if state.day:
        day = state.day
        sql_views = [view for view in state.sql_views.names if store.has_path(get_offline_path(workspace, view, day))]
        # The health check reads `users`, so it is last.
        materialize_views(workspace, [*sql_views, "places", "users"], day)
    state = state.replace(version=version, vectors=vectors_release, revision=state.revision + 1)
    store.write_record(workspace.paths.online_state, state)
    return state


def _is_store_empty(workspace: Workspace, day: date | None) -> bool:
    return day is not None and get_store_status(workspace, day) is StoreStatus.EMPTY


@contextmanager
def lock_online_store(workspace: Workspace) -> Iterator[OnlineStoreState]:
    """Lock the features and yield the online store's state. A new, changed or empty store is reloaded first."""
    with get_store(workspace).acquire_lock(workspace.paths.online_state):
        state = read_online_state(workspace)
        if state.attributes != workspace.settings.attributes:
            state = state.replace(attributes=workspace.settings.attributes)
            get_store(workspace).write_record(workspace.paths.online_state, state)
        is_empty = _is_store_empty(workspace, state.day)
        apply_definitions(workspace, force=is_empty and not workspace.settings.features.redis)
        if is_empty or state.version != compute_store_version(workspace):
            state = _reload_store(workspace, state)
        yield state


def restore_online_store(workspace: Workspace, day: date | None) -> None:
    """Reload the online store in use from the offline files if it has lost the features of `day`."""
    if not _is_store_empty(workspace, day):
        return
    with get_store(workspace).acquire_lock(workspace.paths.online_state):
        workspace = select_active_store(workspace)
        state = read_online_state(workspace)
        # A server's settings may be older than those of the last run.
        workspace = replace(workspace, settings=workspace.settings.replace(attributes=state.attributes))
        if _is_store_empty(workspace, state.day):  # Another process may have reloaded it meanwhile.
            logger.warning("The online store has lost the features of %s, and is being reloaded.", state.day)
            apply_definitions(workspace, force=not workspace.settings.features.redis)
            _reload_store(workspace, state)


def _register_sql_views(
    workspace: Workspace, state: OnlineStoreState, sql_views: PublishedSqlViews, tables: Mapping[str, pa.Table]
) -> OnlineStoreState:
    """Replace the SQL views of `state` with `sql_views`, whose results are in `tables`, and return the new state.

    A removed view is deleted from the online store and the registry. Its offline files are kept.
    """
    previous_views = state.sql_views
    sql_views = sql_views.replace(revision=previous_views.get_next_revision(sql_views.digest))
    if sql_views == previous_views:
        return state
    if sql_views.features != previous_views.features:
        migrate_view_files(workspace, tables)
    with _open_for_writing(workspace) as online_store:
        for view in set(previous_views.names).difference(sql_views.names):
            online_store.replace_view(view, [], 0)
    state = state.replace(sql_views=sql_views)
    get_store(workspace).write_record(workspace.paths.online_state, state)
    apply_definitions(workspace)
    return state


def publish_day(
    workspace: Workspace,
    tables: Mapping[str, pa.Table],
    day: date,
    batch: int,
    run: str,
    *,
    online: bool,
    sql_views: PublishedSqlViews = _NO_SQL_VIEWS,
) -> bool:
    """Write `tables`, by view, as the offline files of `day`, and return whether they were also loaded online.

    They are loaded if the online store holds `day`, or if `online` is set and it holds no later day. Nothing is
    written if it holds `day` from a later batch than `batch`. `sql_views` describes the SQL views among `tables`.
    """
    with lock_online_store(workspace) as state:
        if state.day == day and state.batch > batch:
            return False
        state = _register_sql_views(workspace, state, sql_views, tables)
        for view, table in tables.items():
            write_table = write_offline_table if view in ENTITY_COLUMNS else write_view_file
            write_table(workspace, view, day, table)
        is_newer_day = state.day is None or state.day < day
        should_materialize = state.day == day or (online and is_newer_day)
        if should_materialize:
            materialize_views(workspace, tables, day)
            min_unlisted_users = workspace.settings.features.min_unlisted_users
            new_state = state.replace(day=day, batch=batch, run=run, min_unlisted_users=min_unlisted_users)
            get_store(workspace).write_record(workspace.paths.online_state, new_state)
        return should_materialize


def publish_vectors(workspace: Workspace, tables: Mapping[str, pa.Table], day: date, release: int) -> None:
    """Write the embeddings of `release` in `tables`, by view, as the offline files of `day`, and load them online."""
    with lock_online_store(workspace) as state:
        for view, table in tables.items():
            write_offline_table(workspace, view, day, table)
        materialize_views(workspace, tables, day)
        get_store(workspace).write_record(workspace.paths.online_state, state.replace(vectors=release))
