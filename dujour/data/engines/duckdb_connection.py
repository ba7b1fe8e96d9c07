"""Opens an in-memory DuckDB database with dujour's settings and macros."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dujour.core.errors import DujourError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@contextmanager
def open_duckdb(timezone: str = "UTC", *, limit_memory: bool = False) -> Iterator["DuckDBPyConnection"]:
    """Open a private in-memory database that spills to a temporary directory and downloads no extensions.

    Args:
        timezone: The IANA time zone of the session and of the local-time macros.
        limit_memory: If True, the database spills to disk above 2 GB.

    Raises:
        DujourError: If a query fails with an I/O error or runs out of memory.
    """
    import duckdb

    from dujour.core.timezones import install_timezone_macros

    with (
        tempfile.TemporaryDirectory(prefix="dujour-") as spill_directory,
        duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": spill_directory}) as db,
    ):
        db.execute("SET enable_progress_bar = false")
        db.execute("SET GLOBAL TimeZone = ?", [timezone])
        install_timezone_macros(db, timezone)
        if limit_memory:
            db.execute("SET memory_limit = '2GB'")
        try:
            yield db
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = str(error).splitlines()[0]
            raise DujourError(
                f"{cause}.", "Free disk space or memory, or restore that file. Then run the command again."
            ) from None
