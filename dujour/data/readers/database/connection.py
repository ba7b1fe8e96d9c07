"""Opens a read-only connection to the configured database."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, ProgrammingError, SQLAlchemyError

from dujour.core.errors import DujourError, UsageError
from dujour.core.settings import DatabaseSettings
from dujour.data.readers.database.dialects import Dialect, get_dialect
from dujour.data.readers.database.url import parse_database_url, redact_credentials

_CONNECTION_HINT = "Check that the server is running, and `database.url` and `database.connect_timeout_seconds`."
_STATEMENT_HINT = (
    "Correct the `sql:` source in `logs`, and check that the user may read it. After a timeout, raise "
    "`database.statement_timeout_seconds`, or index the timestamp column and set `database.lookback_days`."
)


@contextmanager
def connect_database(settings: DatabaseSettings, label: str) -> Iterator[tuple[Connection, Dialect]]:
    """Yield a connection that runs statements verbatim, and its dialect. `label` names the source in errors.

    Raises:
        UsageError: If the URL or a statement is invalid.
        DujourError: If the connection fails or a statement times out. No message holds a credential.
    """
    url = parse_database_url(settings.url)
    dialect = get_dialect(url)
    hint = _CONNECTION_HINT
    try:
        with dialect.create_engine(url, settings).connect() as connection:
            connection.execution_options(no_parameters=True)  # A % in a query is not a placeholder.
            dialect.configure_session(connection, settings)
            hint = _STATEMENT_HINT
            yield connection, dialect
    except SQLAlchemyError as error:
        message = redact_credentials(str(error.orig if isinstance(error, DBAPIError) else error), settings.url)
        error_class = UsageError if isinstance(error, ProgrammingError) else DujourError
        first_line = message.partition("\n")[0].rstrip(".")
        raise error_class(f"{label} cannot be read: {first_line}.", hint) from None
