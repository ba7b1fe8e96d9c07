"""Checks that the online store holds the day that was loaded into it. It does not import Feast, which takes seconds."""

from contextlib import closing
from datetime import date
from enum import StrEnum

from dujour.core.errors import UnavailableError
from dujour.core.workspace import Workspace
from dujour.features.feast.adapter.base import STORE_ERRORS
from dujour.features.feast.adapter.factory import open_online_store, select_active_store
from dujour.features.offline_store import open_offline_day

PROBE_TIMEOUT_SECONDS = 2
PROBED_VIEW = "users"


class StoreStatus(StrEnum):
    READY = "ready"
    EMPTY = "empty"  # This includes a partly loaded store, and one that was restored to an earlier day.
    UNREACHABLE = "unreachable"


ERROR_MESSAGES = {
    StoreStatus.EMPTY: (
        "The online feature store has lost the last run's features, so users get the fallback.",
        "A running `dujour serve` reloads it, and so does `dujour run`.",
    ),
    StoreStatus.UNREACHABLE: (
        "The online feature store cannot be read, so users get the fallback.",
        "Start Redis or correct `features.redis`. Without Redis, delete feature_repo/online.db to have it rebuilt.",
    ),
}


def get_store_status(workspace: Workspace, day: date) -> StoreStatus:
    """Return whether the online store in use holds the features of `day`, or of a later day."""
    try:
        with closing(open_online_store(select_active_store(workspace), PROBE_TIMEOUT_SECONDS)) as online_store:
            timestamp = online_store.read_timestamp(PROBED_VIEW)
    except STORE_ERRORS:
        return StoreStatus.UNREACHABLE
    if timestamp >= workspace.clock.get_day_end(day).timestamp():
        return StoreStatus.READY
    row_count = open_offline_day(workspace, PROBED_VIEW, day).stored_row_count
    return StoreStatus.EMPTY if row_count else StoreStatus.READY


def check_online_store(workspace: Workspace, day: date) -> None:
    """Raise UnavailableError if the online store responds but lacks the features of `day`.

    An unreachable store passes. It affects all hosts alike, so failing their readiness would disable the fallback.
    """
    if get_store_status(workspace, day) is StoreStatus.EMPTY:
        raise UnavailableError(*ERROR_MESSAGES[StoreStatus.EMPTY])
