"""SQLite connection arguments that make the local Airflow's processes wait for each other instead of failing.

Airflow reads and then writes inside a savepoint, as when it creates a backfill. If another process commits between
the two, SQLite raises "database is locked" immediately, whatever the timeout. Each savepoint therefore acquires the
write lock first.
"""

import sqlite3
from typing import Any, Self


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        super().execute(sql, parameters)
        if sql.startswith("SAVEPOINT"):
            super().execute("PRAGMA user_version = 0")  # a write that needs no table
        return self


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


CONNECT_ARGS = {"factory": _Connection, "timeout": 60}
