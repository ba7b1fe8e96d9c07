"""The files of Feast's offline store, and the record of the online store's contents. Neither imports Feast."""

from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from dujour.core.base_model import FrozenModel
from dujour.core.errors import UnavailableError
from dujour.core.paths import WorkspacePaths
from dujour.core.settings import AttributeSettings
from dujour.core.sql_features import SqlFeature
from dujour.core.workspace import Workspace
from dujour.storage.base import FileInfo
from dujour.storage.factory import get_store

if TYPE_CHECKING:
    import pyarrow as pa  # `dujour status` imports this module, and must start quickly.

    from dujour.features.delta_files import OfflineDay, OfflineFile

TIMESTAMP_COLUMN = "event_timestamp"
PROJECT = "dujour"
ENTITY_COLUMNS = {"users": "user_id", "user_vectors": "user_id", "places": "place_id", "place_vectors": "place_id"}
VECTOR_VIEWS = ("user_vectors", "place_vectors")
ROW_GROUP_SIZE = 2000  # The offline lookup decodes one row group to read one user.
_FILE_PATTERN = "????-??-??.parquet"


class MissingOfflineFileError(UnavailableError):
    """A day's offline file, or a file that it is a delta on, is not stored."""


class PublishedSqlViews(FrozenModel):
    """The SQL feature views of the last published day."""

    digest: str = ""  # Of their names and texts. It is empty if there is no view.
    features: tuple[SqlFeature, ...] = ()
    revision: int = 0  # The number of times that `digest` has changed.

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(feature.view for feature in self.features))

    def get_next_revision(self, digest: str) -> int:
        """Return what `revision` will be once the views with `digest` are published."""
        return self.revision + (digest != self.digest)


class OnlineStoreState(FrozenModel):
    """Describes the data that has been loaded into the online store."""

    day: date | None = None
    batch: int = 0
    run: str | None = None
    vectors: int | None = None  # The number of the release whose embeddings are loaded.
    version: str | None = None  # The digest of the applied Feast definitions and config.
    min_unlisted_users: int | None = None  # The threshold behind the day's `private`. None after a user deletion.
    revision: int = 0  # Incremented when the day's features are reloaded or edited, so that servers reopen them.
    # Every host derives its Feast registry from these two, whatever its own settings and files are.
    attributes: AttributeSettings = AttributeSettings()
    sql_views: PublishedSqlViews = PublishedSqlViews()


def get_offline_directory(view: str) -> Path:
    """Return the directory of the offline files of `view`, relative to the feature repository."""
    paths = WorkspacePaths(Path())
    return paths.offline_features.relative_to(paths.feature_repo) / view


def read_online_state(workspace: Workspace) -> OnlineStoreState:
    """Return the stored state, or the default state if nothing has been loaded."""
    return get_store(workspace).read_record(workspace.paths.online_state, OnlineStoreState, OnlineStoreState())


def get_offline_path(workspace: Workspace, view: str, day: date) -> Path:
    return workspace.paths.offline_features / view / f"{day}.parquet"


def list_offline_views(workspace: Workspace) -> list[str]:
    """Return the names of the views that have an offline file, including removed SQL views."""
    files = get_store(workspace).list_files(workspace.paths.offline_features, f"*/{_FILE_PATTERN}")
    return list(dict.fromkeys(file.path.parent.name for file in files))


def list_offline_days(workspace: Workspace, view: str) -> dict[date, FileInfo]:
    """Return the file of each stored day of `view`, oldest first."""
    files = get_store(workspace).list_files(workspace.paths.offline_features / view, _FILE_PATTERN)
    return {date.fromisoformat(file.path.stem): file for file in files}


def fetch_offline_files(workspace: Workspace, view: str) -> list[Path]:
    """Make every file of `view` available on this host, and return their paths, newest first."""
    return get_store(workspace).fetch_files(list(reversed(list_offline_days(workspace, view).values())))


def find_adjacent_days(workspace: Workspace, view: str, day: date) -> tuple[date | None, date | None]:
    """Return the latest stored day of `view` before `day` and the earliest after it, each None if there is none."""
    stored_days = list_offline_days(workspace, view)
    previous_day = max((stored_day for stored_day in stored_days if stored_day < day), default=None)
    next_day = min((stored_day for stored_day in stored_days if stored_day > day), default=None)
    return previous_day, next_day


def get_key_columns(view_schema: "pa.Schema") -> tuple[str, ...]:
    """Return the key columns of a view's table or offline file."""
    return tuple(name for name in ("user_id", "place_id") if name in view_schema.names)


def write_offline_file(workspace: Workspace, path: Path, table: "pa.Table") -> None:
    """Replace the Parquet file `path` atomically, in the row groups that the offline lookup reads."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    dictionary_columns = []
    encoding_by_column = {}
    for field in table.schema:
        is_list = pa.types.is_list(field.type)
        column_path = f"{field.name}.list.element" if is_list else field.name
        value_type = field.type.value_type if is_list else field.type
        if is_list and pa.types.is_int64(value_type):  # Most are ascending times, which a dictionary enlarges.
            encoding_by_column[column_path] = "DELTA_BINARY_PACKED"
        elif not pa.types.is_floating(value_type):
            dictionary_columns.append(column_path)
    with get_store(workspace).write_atomically(path) as staging_path:
        pq.write_table(
            table,
            staging_path,
            ROW_GROUP_SIZE,
            compression="zstd",
            use_dictionary=dictionary_columns,
            column_encoding=encoding_by_column,
        )


def _open_chain(workspace: Workspace, view: str, day: date) -> "list[OfflineFile]":
    """Open the file of `day` and its bases, newest first. This repeats if a writer replaces one of them meanwhile."""
    from dujour.features.delta_files import OfflineFile

    store = get_store(workspace)
    while True:
        listed_files = list_offline_days(workspace, view)
        chain: dict[date, OfflineFile] = {}
        required_day: date | None = day
        while required_day is not None and required_day in listed_files and required_day not in chain:
            [path] = store.fetch_files([listed_files[required_day]])
            chain[required_day] = OfflineFile(path)
            required_day = chain[required_day].base_day
        has_delta = any(file.base_day for file in chain.values())
        current_files = list_offline_days(workspace, view) if has_delta else listed_files
        if all(current_files.get(chain_day) == listed_files[chain_day] for chain_day in chain):
            break
    if required_day is not None:
        address = store.get_address(get_offline_path(workspace, view, required_day))
        raise MissingOfflineFileError(
            f"The view {view} cannot be read for {day}, because {address} is missing.",
            "Restore that file, or run a later day. To delete old features, set `retention.feature_days`.",
        )
    return list(chain.values())


def open_offline_day(workspace: Workspace, view: str, day: date) -> "OfflineDay":
    """Return a reader of the rows of `view` on `day`, without their timestamp. Later writes do not affect it.

    Raises:
        MissingOfflineFileError: If the file of `day`, or one of its bases, is not stored.
    """
    import pyarrow as pa

    from dujour.features.delta_files import OfflineDay

    files = _open_chain(workspace, view, day)
    schema = pa.schema(field for field in files[0].parquet.schema_arrow if field.name != TIMESTAMP_COLUMN)
    return OfflineDay(files, schema, get_key_columns(schema))


def read_offline_table(
    workspace: Workspace, view: str, day: date, excluded_columns: Collection[str] = ()
) -> "pa.Table":
    """Return the rows of `view` on `day`: the result of a point-in-time join at its end, for each of its entities."""
    offline_day = open_offline_day(workspace, view, day)
    return offline_day.read_table([name for name in offline_day.schema.names if name not in excluded_columns])
