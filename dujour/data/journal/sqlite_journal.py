"""The journal in SQLite, for one host."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from dujour.core.circuit_breaker import CircuitBreaker, acquire_with_timeout
from dujour.core.errors import UnavailableError
from dujour.core.schema import MAX_VISITS
from dujour.core.time_units import SECONDS_PER_HOUR
from dujour.data.journal.base import USER_PREFIX, Journal, JournalEntry, RecentInteractions
from dujour.data.journal.interactions import Interaction
from dujour.data.journal.posted_rows import PostedRow, RowValues
from dujour.data.journal.shown_lists import MAX_SHOWN_LISTS, SHOWN_LIST_TTL_SECONDS, ShownList
from dujour.storage.atomic_files import create_file_lock

# `asker` is the subject key, `moment` the timestamp, and `opinion` marks explicit feedback.
_SCHEMA_SQL = """
    CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY AUTOINCREMENT, rows TEXT);
    CREATE TABLE IF NOT EXISTS recent (asker TEXT, place_id TEXT, opinion INTEGER, event TEXT, rating REAL,
        moment REAL, entry INTEGER, row INTEGER, PRIMARY KEY (asker, place_id, opinion)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS recent_by_entry ON recent (asker, entry);
    CREATE TABLE IF NOT EXISTS visits (subject_key TEXT, place_id TEXT, event TEXT, rating REAL, timestamp REAL,
        entry INTEGER, row INTEGER, PRIMARY KEY (subject_key, timestamp, place_id, event)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS shown_lists (subject_key TEXT, number INTEGER, scenario TEXT, timestamp REAL,
        place_ids BLOB, PRIMARY KEY (subject_key, number)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS posted_rows (entry INTEGER PRIMARY KEY, table_name TEXT, row_values BLOB);
    CREATE TABLE IF NOT EXISTS visitor_counts (hour INTEGER, place_id TEXT, visitor_count INTEGER,
        PRIMARY KEY (hour, place_id)) WITHOUT ROWID"""
_COUNT_VISITOR_SQL = """
    INSERT INTO visitor_counts SELECT ?1, ?2, 1
    WHERE NOT EXISTS (SELECT 1 FROM recent WHERE asker = ?3 AND place_id = ?2)
    ON CONFLICT DO UPDATE SET visitor_count = visitor_count + 1"""
_UPSERT_RECENT_SQL = """
    INSERT INTO recent VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET (event, rating, moment, entry, row) =
        (excluded.event, excluded.rating, excluded.moment, excluded.entry, excluded.row)
    WHERE excluded.moment >= moment"""
_TRIM_VISITS_SQL = f"""
    DELETE FROM visits WHERE subject_key = ?1 AND (timestamp, place_id, event) <= (
        SELECT timestamp, place_id, event FROM visits WHERE subject_key = ?1
        ORDER BY timestamp DESC, place_id DESC, event DESC LIMIT 1 OFFSET {MAX_VISITS})"""
_LAST_SHOWN_NUMBER_SQL = "(SELECT coalesce(max(number), 0) FROM shown_lists WHERE subject_key = ?1)"
_INSERT_SHOWN_SQL = f"INSERT INTO shown_lists VALUES (?1, {_LAST_SHOWN_NUMBER_SQL} + 1, ?2, ?3, ?4)"
_TRIM_SHOWN_SQL = f"""
    DELETE FROM shown_lists WHERE subject_key = ?1 AND number <= {_LAST_SHOWN_NUMBER_SQL} - {MAX_SHOWN_LISTS}"""
_DELETE_BATCH_SIZE = 2000
_DELETE_PAUSE_SECONDS = 0.02
_VACUUM_BATCH_PAGES = 8192


def _store_interactions(
    db: sqlite3.Connection, interactions: Sequence[tuple[str, Interaction]], entry_number: int | None
) -> None:
    recent_rows = []
    visit_rows = []
    first_interactions: dict[tuple[str, str], Interaction] = {}
    for index, (key, interaction) in enumerate(interactions):
        first_interactions.setdefault((key, interaction.place_id), interaction)
        values = (*interaction[1:], entry_number, index)
        recent_rows.append((key, interaction.place_id, interaction.is_explicit_feedback, *values))
        if interaction.is_visit:
            visit_rows.append((key, interaction.place_id, *values))
    visitor_rows = [
        (int(interaction.timestamp // SECONDS_PER_HOUR), place_id, key)
        for (key, place_id), interaction in first_interactions.items()
        if interaction.is_visit
    ]
    db.executemany(_COUNT_VISITOR_SQL, visitor_rows)
    db.executemany(_UPSERT_RECENT_SQL, recent_rows)
    db.executemany("REPLACE INTO visits VALUES (?, ?, ?, ?, ?, ?, ?)", visit_rows)
    db.executemany(_TRIM_VISITS_SQL, {(key,) for key, *_ in visit_rows})


class SqliteJournal(Journal):
    """Every entry survives a killed process. With `durable`, writes are synced to disk and survive a power failure."""

    def __init__(self, path: Path, durable: bool, timeout_seconds: float) -> None:
        self._path = path
        self._durable = durable
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        failure_types = () if durable else (sqlite3.Error, OSError)
        self._breaker = CircuitBreaker("The journal", *failure_types)
        self._db: sqlite3.Connection | None = None

    def _open_connection(self) -> sqlite3.Connection:
        with create_file_lock(self._path):  # SQLite does not wait for another process that is switching to WAL.
            db = sqlite3.connect(self._path, self._timeout_seconds, check_same_thread=False)
            synchronous = "FULL" if self._durable else "NORMAL"
            db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous}; {_SCHEMA_SQL}")
            with db:
                if not db.execute("SELECT 1 FROM sqlite_sequence").fetchone():
                    # A journal that replaces a lost one must number its entries past the old one's cursor.
                    db.execute("INSERT INTO sqlite_sequence VALUES ('entries', ?)", [time.time_ns() // 1000])
        return db

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._breaker.guard_call(), acquire_with_timeout(self._lock, self._timeout_seconds):
                self._db = self._db or self._open_connection()
                with self._db:
                    yield self._db
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(
                f"The journal cannot be used: {error}.", "Check the workspace's disk, and try again."
            ) from error

    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        texts = [to_json(entry.rows).decode() for entry in entries]
        with self._open_transaction() as db:
            for entry, text in zip(entries, texts, strict=True):
                entry_number = db.execute("INSERT INTO entries (rows) VALUES (?)", [text]).lastrowid
                if entry.interactions:
                    _store_interactions(db, entry.interactions, entry_number)

    def append_row(self, table: str, values: RowValues) -> None:
        with self._open_transaction() as db:
            entry_number = db.execute("INSERT INTO entries (rows) VALUES ('[]')").lastrowid
            db.execute("INSERT INTO posted_rows VALUES (?, ?, ?)", [entry_number, table, to_json(values)])

    def read_rows_after(self, cursor: int) -> list[PostedRow]:
        with self._open_transaction() as db:
            rows = db.execute("SELECT * FROM posted_rows WHERE entry > ? ORDER BY entry", [cursor]).fetchall()
        return [PostedRow(entry_number, table, from_json(values)) for entry_number, table, values in rows]

    def delete_rows(self, entry_numbers: Sequence[int]) -> None:
        with self._open_transaction() as db:
            db.executemany("DELETE FROM posted_rows WHERE entry = ?", zip(entry_numbers))

    def read_visitor_counts(self) -> list[tuple[int, str, int]]:
        with self._open_transaction() as db:
            return db.execute("SELECT * FROM visitor_counts").fetchall()

    def _select_interactions(self, key_condition: str, parameters: Sequence[object]) -> list[Any]:
        """Return (subject key, *interaction, entry number, row index), oldest first, under the SQL `key_condition`."""
        query = f"""SELECT subject_key, place_id, event, rating, timestamp, entry, row
            FROM visits WHERE subject_key {key_condition}
            UNION SELECT asker, place_id, event, rating, moment, entry, row FROM recent WHERE asker {key_condition}
            ORDER BY timestamp, entry, row"""
        with self._open_transaction() as db:
            return db.execute(query, [*parameters, *parameters]).fetchall()

    def read_recent(self, subject_keys: Sequence[str]) -> list[Interaction]:
        placeholders = ",".join("?" * len(subject_keys))
        return [Interaction(*row[1:5]) for row in self._select_interactions(f"IN ({placeholders})", subject_keys)]

    def read_recent_after(self, subject_key: str, cursor: int) -> RecentInteractions:
        if cursor:
            rows = self._select_interactions("= ? AND entry > ?", [subject_key, cursor])
        else:  # The primary key reads all of a subject's rows faster than the index on `entry` does.
            rows = self._select_interactions("= ?", [subject_key])
        last_entry_number = max((row[5] for row in rows), default=cursor)
        return RecentInteractions([Interaction(*row[1:5]) for row in rows], last_entry_number)

    def add_shown_list(self, subject_key: str, shown_list: ShownList) -> None:
        scenario, timestamp, place_ids = shown_list
        with self._open_transaction() as db:
            db.execute(_INSERT_SHOWN_SQL, [subject_key, scenario, timestamp, to_json(place_ids)])
            db.execute(_TRIM_SHOWN_SQL, [subject_key])

    def read_shown_lists(self, subject_key: str, scenario: str) -> list[ShownList]:
        query = "SELECT timestamp, place_ids FROM shown_lists WHERE subject_key = ? AND scenario = ?"
        with self._open_transaction() as db:
            rows = db.execute(query, [subject_key, scenario]).fetchall()
        return [ShownList(scenario, timestamp, from_json(place_ids)) for timestamp, place_ids in rows]

    def list_shown_user_ids(self) -> set[str]:
        query = "SELECT DISTINCT subject_key FROM shown_lists WHERE subject_key GLOB ?"
        with self._open_transaction() as db:
            return {key.removeprefix(USER_PREFIX) for (key,) in db.execute(query, [f"{USER_PREFIX}*"])}

    def list_user_interactions(self) -> list[tuple[str, Interaction]]:
        rows = self._select_interactions("GLOB ?", [f"{USER_PREFIX}*"])
        return [(row[0].removeprefix(USER_PREFIX), Interaction(*row[1:5])) for row in rows]

    def read_entries_after(self, cursor: int) -> list[tuple[int, str]]:
        with self._open_transaction() as db:
            return db.execute("SELECT id, rows FROM entries WHERE id > ? ORDER BY id", [cursor]).fetchall()

    def discard_entries(self, cursor: int) -> None:
        """Delete in batches of _DELETE_BATCH_SIZE, so that the API's writes can take the lock between them."""
        statement = f"DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE id <= ? LIMIT {_DELETE_BATCH_SIZE})"
        while True:
            with self._open_transaction() as db:
                if not db.execute(statement, [cursor]).rowcount:
                    break
            time.sleep(_DELETE_PAUSE_SECONDS)
        self._release_free_pages()

    def _release_free_pages(self) -> None:
        """Shrink the database and its write-ahead log, in batches between which the API's writes can take the lock."""
        with self._open_transaction() as db:
            if db.execute("PRAGMA auto_vacuum").fetchall() == [(0,)]:  # The mode changes only with a full VACUUM.
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
            [(free_page_count,)] = db.execute("PRAGMA freelist_count").fetchall()
        for _ in range(0, free_page_count, _VACUUM_BATCH_PAGES):
            with self._open_transaction() as db:
                db.executescript(f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})")
            time.sleep(_DELETE_PAUSE_SECONDS)
        with self._open_transaction() as db:
            db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")

    def prune_recent(self, cursor: int, end: datetime) -> None:
        with self._open_transaction() as db:
            db.execute("DELETE FROM recent WHERE entry <= ? AND moment < ?", [cursor, end.timestamp()])
            db.execute("DELETE FROM visits WHERE entry <= ? AND timestamp < ?", [cursor, end.timestamp()])
            db.execute("DELETE FROM visitor_counts WHERE hour < ?", [end.timestamp() // SECONDS_PER_HOUR])
            db.execute("DELETE FROM shown_lists WHERE timestamp < ?", [end.timestamp() - SHOWN_LIST_TTL_SECONDS])
        self._release_free_pages()

    def erase_subjects(self, subject_keys: Sequence[str]) -> None:
        with self._open_transaction() as db:
            db.executemany("DELETE FROM recent WHERE asker = ?", zip(subject_keys))
            db.executemany("DELETE FROM visits WHERE subject_key = ?", zip(subject_keys))
            db.executemany("DELETE FROM shown_lists WHERE subject_key = ?", zip(subject_keys))

    def purge_deleted_data(self) -> None:
        with self._open_transaction() as db:
            db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db.close()
                self._db = None
