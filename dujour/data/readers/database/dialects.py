"""What differs between the supported databases: session settings, timeouts, and a row's JSON and checksum."""

import sqlite3
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine
from sqlglot import exp

from dujour.core.errors import UsageError
from dujour.core.settings import DatabaseSettings

SOURCE_ALIAS = "dujour_source"  # The alias of the user's table or query in each statement.


class Dialect(Protocol):
    name: str  # SQLGlot's name of the dialect.
    checksum_sql: str  # An integer hash of the text `{}`.
    bound_sql: str  # The value `{}` in a form whose literal compares equal to it.

    def create_engine(self, url: URL, settings: DatabaseSettings) -> Engine:
        """Return an engine with no pool, whose connections have the connection timeout of `settings`."""

    def configure_session(self, connection: Connection, settings: DatabaseSettings) -> None:
        """Make the transaction read-only, and apply the statement timeout of `settings`."""

    def format_row_json(self, columns: Sequence[str]) -> str:
        """Return SQL for the text of a JSON object with the `columns` of SOURCE_ALIAS."""


class PostgresDialect:
    name = "postgres"
    checksum_sql = "hashtextextended({}, 0)"
    bound_sql = "CAST({} AS TEXT)"  # Python's datetime cannot hold values such as 'infinity'.

    def create_engine(self, url: URL, settings: DatabaseSettings) -> Engine:
        connect_args = {
            "connect_timeout": settings.connect_timeout_seconds,
            "keepalives_idle": 60,  # The server's statement timeout does not cover a lost connection.
            "keepalives_interval": 10,
            "client_encoding": "utf8",
            "fallback_application_name": "dujour",
        }
        return create_engine(url.set(drivername="postgresql+psycopg"), poolclass=NullPool, connect_args=connect_args)

    def configure_session(self, connection: Connection, settings: DatabaseSettings) -> None:
        # SET LOCAL also works behind a transaction pooler, such as PgBouncer.
        connection.exec_driver_sql(
            f"""SET TRANSACTION READ ONLY;
            SET LOCAL statement_timeout = '{settings.statement_timeout_seconds}s';
            SET LOCAL TimeZone = 'UTC';
            SET LOCAL DateStyle = 'ISO';
            SET LOCAL standard_conforming_strings = on"""
        )

    def format_row_json(self, columns: Sequence[str]) -> str:
        return f"CAST(row_to_json({SOURCE_ALIAS}) AS TEXT)"


class SQLiteDialect:
    name = "sqlite"
    checksum_sql = "crc32(CAST({} AS BLOB))"
    bound_sql = "{}"

    def create_engine(self, url: URL, settings: DatabaseSettings) -> Engine:
        path = Path(url.database or "")
        if not path.is_absolute():
            raise UsageError("`database.url` has a relative path.", "Write it as sqlite:////absolute/path.db.")

        def connect() -> sqlite3.Connection:
            return sqlite3.connect(f"{path.as_uri()}?mode=ro", settings.connect_timeout_seconds, uri=True)

        return create_engine("sqlite://", poolclass=NullPool, creator=connect)

    def configure_session(self, connection: Connection, settings: DatabaseSettings) -> None:
        deadline = time.monotonic() + settings.statement_timeout_seconds
        driver_connection = connection.connection.driver_connection
        assert isinstance(driver_connection, sqlite3.Connection)
        driver_connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        driver_connection.create_function("crc32", 1, zlib.crc32, deterministic=True)

    def format_row_json(self, columns: Sequence[str]) -> str:
        pairs = []
        for name in columns:
            column = exp.to_identifier(name, quoted=True).sql(self.name)
            pairs.append(f"""{exp.Literal.string(name).sql(self.name)}, CASE
                WHEN typeof({column}) = 'blob' THEN hex({column})
                WHEN substr({column}, 1, 1) IN ('{{', '[') AND json_valid({column}) THEN json({column})
                ELSE {column} END""")
        return f"json_object({', '.join(pairs)})"


_DIALECTS: dict[str, Dialect] = {
    "postgresql": PostgresDialect(),
    "postgres": PostgresDialect(),
    "sqlite": SQLiteDialect(),
}


def get_dialect(url: URL) -> Dialect:
    """Return the dialect of `url`, or raise UsageError if it is not supported."""
    backend_name = url.drivername.partition("+")[0]
    if backend_name not in _DIALECTS:
        raise UsageError(
            f"`database.url` names {backend_name}, and dujour reads PostgreSQL and SQLite.",
            "Export the rows to files.",
        )
    return _DIALECTS[backend_name]
