"""One process's copy of the posted places and users that the last run's features lack."""

import threading
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.columns import DataType
from dujour.core.schema import SCHEMA
from dujour.core.settings import Settings
from dujour.data.event_log import EventLog
from dujour.data.journal.base import Journal
from dujour.data.journal.posted_rows import KEY_BY_TABLE, RowValues, apply_posted_row

_MICROS_PER_SECOND = 1_000_000


def _read_stored_rows(log: EventLog, table: str, entity_ids: Collection[str]) -> dict[str, RowValues]:
    """Return the rows of `entity_ids` in the latest version of the places or users `table`."""
    paths = log.fetch_table_files(table) if entity_ids else []
    if not paths:
        return {}
    key = KEY_BY_TABLE[table]
    rows = pq.read_table(paths[-1], filters=pc.field(key).isin(list(entity_ids)))
    fields = [field.with_type(pa.int64()) if pa.types.is_timestamp(field.type) else field for field in rows.schema]
    return {
        row[key]: {name: value for name, value in row.items() if value is not None}
        for row in rows.cast(pa.schema(fields)).to_pylist()
    }


class PostedRowCache:
    """Follows the posted rows in `journal`. Any thread may call its methods."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._cursor = 0
        self._rows_by_table: dict[str, dict[str, RowValues]] = {table: {} for table in KEY_BY_TABLE}
        self._changed_ids: dict[str, set[str]] = {table: set() for table in KEY_BY_TABLE}

    def get_rows(self, table: str) -> Mapping[str, RowValues]:
        """Return the rows of `table` by id, for lookups only: another thread may add to it."""
        return self._rows_by_table[table]

    def reload_rows(self, log: EventLog) -> None:
        """Read all rows again. One that `log` has ingested is taken from there, since a file may have changed it."""
        with self._lock:
            posted_rows = self._journal.read_rows_after(0)
            rows_by_table = {}
            for table in KEY_BY_TABLE:
                table_rows = [row for row in posted_rows if row.table == table]
                ingested_ids = {row.entity_id for row in table_rows if row.entry_number <= log.journal_cursor}
                rows_by_table[table] = _read_stored_rows(log, table, ingested_ids)
                for row in table_rows:
                    if row.entry_number > log.journal_cursor:
                        apply_posted_row(rows_by_table[table], row)
            self._rows_by_table = rows_by_table
            self._cursor = posted_rows[-1].entry_number if posted_rows else 0

    def read_new_rows(self) -> None:
        """Read the rows that were posted since the last call."""
        with self._lock:
            for row in self._journal.read_rows_after(self._cursor):
                apply_posted_row(self._rows_by_table[row.table], row)
                self._changed_ids[row.table].add(row.entity_id)
                self._cursor = row.entry_number

    def pop_changed_rows(self, table: str, *, include_unchanged: bool) -> dict[str, RowValues]:
        """Return, by id, the rows of `table` that have changed since the last call, or all of them."""
        with self._lock:
            rows = self._rows_by_table[table]
            entity_ids = list(rows) if include_unchanged else sorted(rows.keys() & self._changed_ids[table])
            self._changed_ids[table] = set()
            return {entity_id: rows[entity_id] for entity_id in entity_ids}

    def update_user_features(self, user_id: str, features: dict[str, Any], settings: Settings) -> dict[str, Any]:
        """Return the stored `features` of `user_id`, with the values of the user's posted row if there is one."""
        values = self._rows_by_table[SCHEMA.users.name].get(user_id)
        if values is None:
            return features
        features = dict(features)
        for column in settings.schema.user_attributes:
            value = values.get(column.stored_name)
            is_timestamp = value is not None and column.data_type is DataType.TIMESTAMP
            features[column.name] = values[column.stored_name] // _MICROS_PER_SECOND if is_timestamp else value
        if not (features.get("liked") and features.get("home_region")):  # The region of the likes has precedence.
            features["home_region"] = values.get("region")
        return features
