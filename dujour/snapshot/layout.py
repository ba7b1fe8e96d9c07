"""The files of a snapshot, which is the input of a training job.

    SNAPSHOT/                  the feature tables at the end of the training data
    SNAPSHOT/probe/            the same at the offline gate's cutoff, if there is one; its events are the held-out ones
    SNAPSHOT/windows/0, 1, ... the same at earlier cutoffs, newest first, if a recipe has `sources`
    SNAPSHOT/examples/, SNAPSHOT/probe/examples/   DAY.tfrecord, if a recipe trains on impressions

Each of these directories has INFO_FILE, USERS_FILE and PLACES_FILE. All but windows 1 and later have the tables of
TRAINING_ONLY_TABLES. EVENTS_FILE holds the events that follow the directory's cutoff, at least up to the next later
one. No window ends after the cutoff of `probe`, or after that of SNAPSHOT if there is no `probe`.
"""

from pathlib import Path

from dujour.core.base_model import FrozenModel
from dujour.core.settings import AttributeSettings
from dujour.core.sql_features import SqlFeature

PROBE_DIRECTORY = "probe"
WINDOWS_DIRECTORY = "windows"

INFO_FILE = "info.json"
USERS_FILE = "users.parquet"
PLACES_FILE = "places.parquet"
# Columns: user_id, place_id, event, rating, occurred_at (float epoch seconds) and is_organic, then the event
# attributes. The rows are those of a sample of users, without impressions and follows, sorted by user, time and
# ingestion order.
EVENTS_FILE = "events.parquet"
HELD_OUT_FILE = "held_out.parquet"  # The users that the offline gate scores, with their `targets`. Only in `probe`.
TRAINING_ONLY_TABLES = ("sessions", "actions", "images")  # The tables that training reads and Feast does not store.


class SnapshotInfo(FrozenModel):
    """The cutoff and the settings with which one directory's feature tables were computed."""

    as_of: float  # Epoch seconds. The tables include exactly the events before this time.
    timezone: str
    rating_scale: tuple[float, float]
    max_likes: int
    attributes: AttributeSettings = AttributeSettings()
    sql_features: tuple[SqlFeature, ...] = ()


def read_snapshot_info(directory: Path) -> SnapshotInfo:
    """Return the description of the feature tables in `directory`."""
    return SnapshotInfo.model_validate_json((directory / INFO_FILE).read_text())


def get_window_directory(snapshot_directory: Path, window_index: int) -> Path:
    return snapshot_directory / WINDOWS_DIRECTORY / str(window_index)


def list_window_directories(snapshot_directory: Path) -> list[Path]:
    """Return the directories of the windows of a snapshot, newest first. The list is empty if it has none."""
    directories = (snapshot_directory / WINDOWS_DIRECTORY).glob("[0-9]*")
    return sorted(directories, key=lambda directory: int(directory.name))
