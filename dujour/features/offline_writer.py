"""Writes a day of a view to the offline store, as a delta file if few of its rows have changed.

Each write replaces one file atomically, and changes no other day's rows, so a crash leaves every day readable.
Callers must hold the online state's lock.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.workspace import Workspace
from dujour.data.deleted_users import exclude_rows, read_deleted_users
from dujour.features.delta_files import mark_as_delta
from dujour.features.offline_store import (
    TIMESTAMP_COLUMN,
    VECTOR_VIEWS,
    MissingOfflineFileError,
    find_adjacent_days,
    get_offline_path,
    list_offline_days,
    open_offline_day,
    read_offline_table,
    write_offline_file,
)
from dujour.features.row_changes import select_changed_rows
from dujour.storage.factory import get_store

# A day that would exceed one of these limits is a full file. They bound the cost of reading a day.
MAX_CHANGED_FRACTION = 0.5
MAX_CHAIN_FILE_COUNT = 64
MAX_STORED_ROWS_PER_KEY = 4  # The mean over a chain.


def _build_delta(workspace: Workspace, view: str, day: date, table: pa.Table) -> pa.Table | None:
    """Return `table` as a delta on the latest stored day before `day`, or None if it must be a full file."""
    base_day, _ = find_adjacent_days(workspace, view, day)
    if base_day is None or view in VECTOR_VIEWS:  # Each release changes every embedding.
        return None
    try:
        base = open_offline_day(workspace, view, base_day)
    except MissingOfflineFileError:
        return None
    if len(base.files) >= MAX_CHAIN_FILE_COUNT:
        return None
    max_row_count = min(
        int(MAX_CHANGED_FRACTION * len(table)), MAX_STORED_ROWS_PER_KEY * len(table) - base.stored_row_count
    )
    changed_rows = select_changed_rows(base, table, max_row_count)
    return None if changed_rows is None else mark_as_delta(changed_rows, base_day)


def _write_rows(workspace: Workspace, view: str, day: date, rows: pa.Table) -> None:
    """Write `rows` as the file of `day`, with the end of `day` as their timestamp.

    Feast joins a row to events at or after its timestamp, and none of those events contributed to the row.
    """
    timestamp = pa.scalar(workspace.clock.get_day_end(day), pa.timestamp("us", "UTC"))
    timestamped_rows = rows.append_column(TIMESTAMP_COLUMN, pa.repeat(timestamp, len(rows)))
    write_offline_file(workspace, get_offline_path(workspace, view, day), timestamped_rows)


def _convert_to_full_file(workspace: Workspace, view: str, day: date) -> bool:
    """Rewrite the file of `day` as a full file if it is a readable delta file, and return whether it was."""
    with suppress(MissingOfflineFileError):
        offline_day = open_offline_day(workspace, view, day)
        if len(offline_day.files) > 1:
            _write_rows(workspace, view, day, offline_day.read_table())
            return True
    return False


@contextmanager
def _detach_days(workspace: Workspace, view: str, days: Iterable[date]) -> Iterator[None]:
    """Store `days` as full files during the block, so that it can change the files before them."""
    detached_days = [day for day in days if _convert_to_full_file(workspace, view, day)]
    yield
    for day in detached_days:
        delta = _build_delta(workspace, view, day, read_offline_table(workspace, view, day))
        if delta is not None:
            _write_rows(workspace, view, day, delta)


def write_offline_table(workspace: Workspace, view: str, day: date, table: pa.Table) -> None:
    """Store `table`, without deleted users, as the rows of `view` on `day`."""
    table = read_deleted_users(workspace).remove_rows(table)
    _, next_day = find_adjacent_days(workspace, view, day)
    with _detach_days(workspace, view, [next_day] if next_day else []):
        delta = _build_delta(workspace, view, day, table)
        _write_rows(workspace, view, day, table if delta is None else delta)


def erase_offline_rows(
    workspace: Workspace, view: str, key_column: str, ids_by_day: Mapping[date, Collection[str]]
) -> None:
    """Erase from each stored day of `view` the rows whose `key_column` is among that day's ids in `ids_by_day`."""
    files = list_offline_days(workspace, view)
    boundary_days = [
        day
        for previous_day, day in pairwise(files)
        if set(ids_by_day.get(previous_day, ())) != set(ids_by_day.get(day, ()))
    ]
    with _detach_days(workspace, view, boundary_days):
        for day in files:
            ids = list(ids_by_day.get(day, ()))
            if not ids:
                continue
            path = get_store(workspace).pull_path(get_offline_path(workspace, view, day))
            if len(pq.read_table(path, columns=[key_column], filters=[(key_column, "in", ids)])):
                write_offline_file(workspace, path, exclude_rows(pq.read_table(path), key_column, ids))


def remove_days_before(workspace: Workspace, view: str, first_day: date) -> int:
    """Remove the files of `view` before `first_day`, except its newest file, and return their number."""
    days = list(list_offline_days(workspace, view))
    expired_days = [day for day in days[:-1] if day < first_day]
    if expired_days:
        _convert_to_full_file(workspace, view, days[len(expired_days)])
    for day in reversed(expired_days):  # A delta file is removed before its base.
        get_store(workspace).remove_path(get_offline_path(workspace, view, day))
    return len(expired_days)
