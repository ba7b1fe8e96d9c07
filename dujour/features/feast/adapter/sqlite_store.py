"""Feast's SQLite format: a table for each view, with a row for each entity and feature."""

import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from dujour.core.circuit_breaker import acquire_with_timeout
from dujour.features.feast.adapter.base import EncodedBatch
from dujour.features.offline_store import PROJECT


def create_database(path: Path) -> None:
    """Create the database in WAL mode, so that loading a day does not block readers. Feast creates the tables."""
    if not path.exists():
        for orphaned_path in path.parent.glob(f"{path.name}-*"):  # A server may still have the old WAL files open.
            orphaned_path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")


def _get_table_name(view: str) -> str:
    return f"{PROJECT}_{view}"


def _build_insert(table: str, features: Sequence[str], timestamp: int) -> str:
    """Return a statement for all the rows of one entity. Its parameters are the key and the value of each feature."""
    quoted_names = (name.replace("'", "''") for name in features)
    rows = ", ".join(f"(?1, '{name}', ?{number}, {timestamp})" for number, name in enumerate(quoted_names, 2))
    return f"INSERT INTO {table} (entity_key, feature_name, value, event_ts) VALUES {rows}"


class SqliteOnlineStore:
    """An `OnlineStore` in the database `path`, which it opens on first use and never creates."""

    def __init__(self, path: Path, timeout_seconds: float) -> None:
        self._path = path
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            uri = f"{self._path.absolute().as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, self._timeout_seconds, check_same_thread=False, uri=True)
        return self._connection

    def _has_table(self, view: str) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = ?"
        return bool(self._get_connection().execute(query, [_get_table_name(view)]).fetchall())

    def read_rows(self, view: str, entity_keys: Sequence[bytes], features: Sequence[str]) -> list[dict[str, bytes]]:
        query = f"""SELECT feature_name, value FROM {_get_table_name(view)}
            WHERE entity_key = ? AND feature_name IN ({",".join("?" * len(features))})"""
        with acquire_with_timeout(self._lock, self._timeout_seconds):
            db = self._get_connection()
            return [dict(db.execute(query, [entity_key, *features]).fetchall()) for entity_key in entity_keys]

    def read_timestamp(self, view: str) -> int:
        if not self._path.exists() or not self._has_table(view):
            return 0
        query = f"SELECT CAST(event_ts AS INTEGER) FROM {_get_table_name(view)} LIMIT 1"
        rows = self._get_connection().execute(query).fetchall()
        return int(rows[0][0]) if rows else 0

    def replace_view(self, view: str, batches: Iterable[EncodedBatch], timestamp: int) -> None:
        """Replace the rows of `view` in one transaction."""
        table = _get_table_name(view)
        with self._get_connection() as db:
            db.execute("PRAGMA cache_size = -50000")
            db.execute(f"DROP INDEX IF EXISTS {table}_ek")  # The primary key starts with the same column.
            db.execute(f"DELETE FROM {table}")
            for entity_keys, values_by_feature in batches:
                features = sorted(values_by_feature)  # The order of the primary key makes each insert an append.
                columns = [values_by_feature[name] for name in features]
                db.executemany(_build_insert(table, features, timestamp), zip(entity_keys, *columns, strict=True))

    def erase_entities(self, keys_by_view: dict[str, list[bytes]]) -> None:
        if not self._path.exists():
            return
        with self._get_connection() as db:
            for view in filter(self._has_table, keys_by_view):
                statement = f"DELETE FROM {_get_table_name(view)} WHERE entity_key = ?"
                db.executemany(statement, ([entity_key] for entity_key in keys_by_view[view]))
        db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")  # Free pages still hold earlier days' rows.

    def close(self) -> None:
        if self._connection:
            self._connection.close()
