"""Reads one user's row from a day's offline files, for requests that the online store cannot serve."""

import bisect
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from dujour.features.delta_files import OfflineDay, OfflineFile

CACHED_ROW_GROUPS = 8


def _read_row_group(file: OfflineFile, group_index: int, columns: tuple[str, ...]) -> pa.Table:
    return file.parquet.read_row_group(group_index, columns, use_threads=False)


class OfflineUserLookup:
    """Holds each file's sorted ids in memory. A lookup is a binary search in each, and a read of one row group."""

    def __init__(self, users: OfflineDay) -> None:
        self._lock = threading.Lock()
        self._user_ids = {file: file.parquet.read(["user_id"])["user_id"].combine_chunks() for file in users.files}
        self._get_row_group = lru_cache(CACHED_ROW_GROUPS)(_read_row_group)

    def _find_newest_row(self, user_id: str) -> tuple[OfflineFile, int] | None:
        """Return the newest file that has a row for `user_id` and the row's index, or None if no file has one."""
        for file, user_ids in self._user_ids.items():
            row_index = bisect.bisect_left(user_ids, user_id, key=lambda scalar: scalar.as_py())
            if row_index < len(user_ids) and user_ids[row_index].as_py() == user_id:
                return file, row_index
        return None

    def read_user(self, user_id: str, features: Sequence[str]) -> dict[str, Any]:
        """Return the non-null values of `features`, or an empty dict if the day has no row for `user_id`."""
        location = self._find_newest_row(user_id)
        if location is None:
            return {}
        file, row_index = location
        [group_index], [group_row] = file.locate_rows(np.array([row_index]))
        with self._lock:
            row_group = self._get_row_group(file, int(group_index), tuple(features))
        [row] = row_group.slice(group_row, 1).to_pylist()
        return {name: value for name, value in row.items() if value is not None}
