"""Opens the journal, which stores the posted events and served lists, and the interactions since the last features."""

from dujour.core.workspace import Workspace
from dujour.data.journal.base import Journal


def open_journal(workspace: Workspace, *, durable: bool = True, timeout_seconds: float = 10) -> Journal:
    """Open the workspace's journal: in Redis if `storage.url` shares it among hosts, and in SQLite otherwise.

    Args:
        workspace: The workspace whose settings select the backend.
        durable: If True, a SQLite write is synced to disk. If False, errors of the backend open a circuit breaker.
        timeout_seconds: The timeout of each operation.
    """
    if workspace.settings.storage.url:
        from dujour.data.journal.redis_journal import RedisJournal

        return RedisJournal(workspace.settings.features.redis, durable, timeout_seconds)
    from dujour.data.journal.sqlite_journal import SqliteJournal

    return SqliteJournal(workspace.paths.journal, durable, timeout_seconds)
