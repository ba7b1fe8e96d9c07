"""Erases deleted users from Feast and from the training data."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.errors import UnavailableError
from dujour.core.process import import_tensorflow
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers, exclude_rows
from dujour.data.event_log import EventLog
from dujour.features.feast.adapter.base import STORE_ERRORS, WRITE_TIMEOUT_SECONDS, OnlineStore
from dujour.features.feast.adapter.encoding import encode_entity_key
from dujour.features.feast.adapter.factory import open_online_store, select_active_store
from dujour.features.feast.adapter.sqlite_store import SqliteOnlineStore
from dujour.features.offline_store import (
    ENTITY_COLUMNS,
    MissingOfflineFileError,
    fetch_offline_files,
    get_key_columns,
    list_offline_days,
    list_offline_views,
    open_offline_day,
    read_online_state,
    write_offline_file,
)
from dujour.features.offline_writer import erase_offline_rows
from dujour.features.private_places import count_place_users
from dujour.storage.factory import get_store


def _drop_rows(workspace: Workspace, path: Path, column: str, ids: Sequence[str]) -> None:
    """Rewrite the Parquet file `path`, if it exists, without the rows whose `column` is in `ids`."""
    if ids and path.exists():
        write_offline_file(workspace, path, exclude_rows(pq.read_table(path), column, ids))


def _find_deleted_ids(path: Path, deleted_users: DeletedUsers) -> list[str]:
    """Return the ids of the deleted users that have a row in the Parquet file `path`."""
    if "user_id" not in pq.read_schema(path).names:
        return []
    return deleted_users.filter_ids(pq.read_table(path, columns=["user_id"])["user_id"].unique().to_pylist())


def _find_deleted_keys(workspace: Workspace, view: str, deleted_users: DeletedUsers) -> list[dict[str, str]]:
    """Return the keys of the deleted users' rows in all offline files of `view`, with repeats."""
    keys = []
    for path in fetch_offline_files(workspace, view):
        ids = _find_deleted_ids(path, deleted_users)
        if ids:
            key_columns = list(get_key_columns(pq.read_schema(path)))
            keys += pq.read_table(path, columns=key_columns, filters=[("user_id", "in", ids)]).to_pylist()
    return keys


def _has_place_key(workspace: Workspace, view: str) -> bool:
    newest_file = list(list_offline_days(workspace, view).values())[-1]
    [path] = get_store(workspace).fetch_files([newest_file])
    return "place_id" in pq.read_schema(path).names


def _find_place_keys(workspace: Workspace, view: str, day: date, place_ids: Sequence[str]) -> list[dict[str, str]]:
    """Return the keys of the rows of `view` on `day` whose `place_id` is in `place_ids`."""
    try:
        offline_day = open_offline_day(workspace, view, day)
    except MissingOfflineFileError:
        return []
    return list(offline_day.read_matching_rows("place_id", place_ids, offline_day.key_columns).to_pylist())


def _erase_from_online_store(workspace: Workspace, keys_by_view: Mapping[str, list[dict[str, str]]]) -> None:
    """Erase the entities from the store in use, and from a SQLite store that Redis has replaced."""
    encoded_keys = {view: list(set(map(encode_entity_key, keys))) for view, keys in keys_by_view.items()}
    online_stores: list[OnlineStore] = [SqliteOnlineStore(workspace.paths.online_database, WRITE_TIMEOUT_SECONDS)]
    if workspace.settings.features.redis:
        online_stores.append(open_online_store(workspace, WRITE_TIMEOUT_SECONDS))
    for online_store in online_stores:
        with closing(online_store):
            online_store.erase_entities(encoded_keys)


def read_deleted_user_rows(workspace: Workspace, deleted_users: DeletedUsers) -> dict[Path, pa.Table]:
    """Return the deleted users' rows in each offline file of the `users` view that has any."""
    ids_by_path = {path: _find_deleted_ids(path, deleted_users) for path in fetch_offline_files(workspace, "users")}
    return {path: pq.read_table(path, filters=[("user_id", "in", ids)]) for path, ids in ids_by_path.items() if ids}


def _find_exclusive_places(workspace: Workspace, user_ids: list[str]) -> dict[date, list[str]]:
    """Return, for each day on which one of `user_ids` has a row, the unlisted places that no other user has visited."""
    place_ids_by_day = {}
    log = EventLog.open(workspace)
    for day in list_offline_days(workspace, "users") if user_ids else ():
        with suppress(MissingOfflineFileError):
            user_rows = open_offline_day(workspace, "users", day).read_matching_rows("user_id", user_ids, ["seen"])
            if not len(user_rows):
                continue
            seen_ids = pc.list_flatten(user_rows["seen"]).to_pylist()
            all_places = open_offline_day(workspace, "places", day)
            places = all_places.read_matching_rows("place_id", seen_ids, ["place_id", "lat"])
            counts = count_place_users(workspace, day, places, log, user_ids)
            is_exclusive = pc.and_(counts["private"], pc.equal(counts["user_count"], 0))
            place_ids_by_day[day] = places["place_id"].filter(is_exclusive).to_pylist()
    return place_ids_by_day


def _collect_online_keys(
    workspace: Workspace,
    user_ids: Sequence[str],
    user_keys_by_view: Mapping[str, list[dict[str, str]]],
    place_ids_by_day: Mapping[date, list[str]],
    sql_place_views: Sequence[str],
) -> dict[str, list[dict[str, str]]]:
    """Return the keys to erase from each view of the online store.

    Other users may have visited an earlier day's exclusive place since, so only the latest day's places are included.
    """
    stored_user_keys = user_keys_by_view["users"] + user_keys_by_view["user_vectors"]
    ids_by_column = {
        "user_id": {*user_ids, *(key["user_id"] for key in stored_user_keys)},
        "place_id": set(place_ids_by_day[max(place_ids_by_day)] if place_ids_by_day else ()),
    }
    keys_by_view = dict(user_keys_by_view)
    for view, column in ENTITY_COLUMNS.items():
        keys_by_view[view] = [{column: entity_id} for entity_id in ids_by_column[column]]
    online_day = read_online_state(workspace).day
    if online_day and place_ids_by_day.get(online_day):
        for view in sql_place_views:
            place_keys = _find_place_keys(workspace, view, online_day, place_ids_by_day[online_day])
            keys_by_view[view] = user_keys_by_view[view] + place_keys
    return keys_by_view


def erase_from_feast(workspace: Workspace, deleted_users: DeletedUsers, user_ids: Sequence[str]) -> None:
    """Erase the users' rows, and the unlisted places that only they visited.

    Servers then count each place's users again, and hide the places that have fallen below the privacy threshold.

    Raises:
        UnavailableError: If the online store cannot be written.
    """
    store = get_store(workspace)
    with store.acquire_lock(workspace.paths.online_state):
        sql_views = [view for view in list_offline_views(workspace) if view not in ENTITY_COLUMNS]
        sql_place_views = [view for view in sql_views if _has_place_key(workspace, view)]
        user_keys_by_view = {
            view: _find_deleted_keys(workspace, view, deleted_users) for view in (*sql_views, "user_vectors", "users")
        }
        place_ids_by_day = _find_exclusive_places(
            workspace, list({key["user_id"] for key in user_keys_by_view["users"]})
        )
        online_keys = _collect_online_keys(workspace, user_ids, user_keys_by_view, place_ids_by_day, sql_place_views)
        try:
            _erase_from_online_store(select_active_store(workspace), online_keys)
        except STORE_ERRORS as error:
            raise UnavailableError(
                f"The online store cannot be written ({type(error).__name__}).",
                "Check the store, then repeat `dujour forget`.",
            ) from None
        # After a crash, the places are found again through `places` and `users`, so those views are erased last.
        for view in (*sql_place_views, "place_vectors", "places"):
            erase_offline_rows(workspace, view, "place_id", place_ids_by_day)
        for view, keys in user_keys_by_view.items():
            stored_ids = frozenset(key["user_id"] for key in keys)
            user_ids_by_day = dict.fromkeys(list_offline_days(workspace, view), stored_ids)
            erase_offline_rows(workspace, view, "user_id", user_ids_by_day)
        online_state = read_online_state(workspace)
        if online_state.day:
            new_state = online_state.replace(min_unlisted_users=None, revision=online_state.revision + 1)
            store.write_record(workspace.paths.online_state, new_state)


def erase_from_posted_events(workspace: Workspace, deleted_users: DeletedUsers) -> None:
    """Erase the deleted users' rows from the archive of posted events."""
    store = get_store(workspace)
    directory = workspace.paths.posted_events
    with store.acquire_lock(directory):
        for path in store.fetch_files(store.list_files(directory)):
            _drop_rows(workspace, path, "user_id", _find_deleted_ids(path, deleted_users))


def _drop_examples(workspace: Workspace, path: Path, deleted_users: DeletedUsers) -> None:
    """Rewrite the TFRecord file `path` without the deleted users' records, if it has any."""
    tf = import_tensorflow()

    def parse_user_id(record: bytes) -> str:
        return tf.train.Example.FromString(record).features.feature["user_id"].bytes_list.value[0].decode()

    records = list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    remaining_records = [record for record in records if not deleted_users.has_user(parse_user_id(record))]
    if len(remaining_records) < len(records):
        with (
            get_store(workspace).write_atomically(path) as staging_path,
            tf.io.TFRecordWriter(str(staging_path)) as writer,
        ):
            for record in remaining_records:
                writer.write(record)


def erase_from_training_data(workspace: Workspace, deleted_users: DeletedUsers) -> None:
    """Erase the deleted users from the example cache and from the snapshots. Runs continue on the remaining rows."""
    store = get_store(workspace)
    examples_directory = workspace.paths.examples
    with store.acquire_lock(examples_directory):
        example_files = store.list_files(examples_directory)
        snapshot_files = store.list_files(workspace.paths.runs, "*/snapshot/**/*")
        for path in store.fetch_files([*example_files, *snapshot_files]):
            with suppress(FileNotFoundError):  # A run that finishes meanwhile removes its snapshot.
                if path.suffix == ".tfrecord":
                    _drop_examples(workspace, path, deleted_users)
                elif path.suffix == ".parquet":
                    _drop_rows(workspace, path, "user_id", _find_deleted_ids(path, deleted_users))
