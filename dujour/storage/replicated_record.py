"""Records that cannot be recomputed. Each has a replica, from which a missing or truncated file is restored."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from pydantic_core import from_json

from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.storage.atomic_files import RecordT, parse_record, serialize_record
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

# A process checks each replica at its first read, so that a record which rarely changes has one too.
_checked_addresses: set[str] = set()


class RecordLostError(DujourError):
    """A record's file and its replica are both unusable."""


def _is_intact(content: bytes | None) -> bool:
    """Return whether `content` is complete JSON. A record in a newer format is intact, and is never overwritten."""
    try:
        from_json(content or b"")
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class ReplicatedRecord(Generic[RecordT]):
    """The record at `path`, with a replica of the same name in `paths.replicas`. It is `default` until the first write.

    `update` writes both files before it returns, so a restore never undoes a change that was acknowledged.
    """

    workspace: Workspace
    path: Path
    default: RecordT

    @property
    def _replica_path(self) -> Path:
        return self.workspace.paths.replicas / self.path.name

    @property
    def _address(self) -> str:
        return get_store(self.workspace).get_address(self.path)

    def read_record(self) -> RecordT:
        """Return the record, after restoring its file from the replica if necessary.

        Raises:
            RecordLostError: If either file exists and neither is intact.
        """
        store = get_store(self.workspace)
        content = store.read_bytes(self.path)
        if not _is_intact(content):
            content = self._recover_content(content)
            if content is not None:
                with suppress(DujourError, OSError):  # A host with read-only access uses the replica.
                    store.update_bytes(self.path, lambda current: current if _is_intact(current) else content)
        elif self._address not in _checked_addresses:
            _checked_addresses.add(self._address)
            with suppress(DujourError, OSError):  # A host with write access will create the replica.
                self._synchronize_replica()
        return self._parse_content(content)

    def update_record(self, transform: Callable[[RecordT], RecordT]) -> RecordT:
        """Apply `transform` by compare-and-swap, as `Store.update_record` does, and return the new record."""

        def transform_content(content: bytes | None) -> bytes | None:
            if not _is_intact(content):
                content = self._recover_content(content)
            old_record = self._parse_content(content)
            new_record = transform(old_record)
            return content if new_record == old_record else serialize_record(new_record).encode()

        return self._parse_content(self._update_content(transform_content))

    def create_record(self, record: RecordT) -> None:
        """Write `record`, unless the file or its replica is intact."""

        def choose_content(content: bytes | None) -> bytes:
            if not _is_intact(content):
                content = get_store(self.workspace).read_bytes(self._replica_path)
            return content if content and _is_intact(content) else serialize_record(record).encode()

        self._update_content(choose_content)

    def _parse_content(self, content: bytes | None) -> RecordT:
        return self.default if content is None else parse_record(content, type(self.default), self._address)

    def _update_content(self, transform: Callable[[bytes | None], bytes | None]) -> bytes | None:
        content = get_store(self.workspace).update_bytes(self.path, transform)
        try:
            self._synchronize_replica()
        except (DujourError, OSError) as error:  # The change has taken effect, so its caller must continue.
            logger.error("The replica of %s is out of date until the next command: %s", self._address, error)
        return content

    def _synchronize_replica(self) -> None:
        """Copy the file to the replica. It is read inside the swap, so a slow writer cannot store an old revision."""
        store = get_store(self.workspace)

        def read_original(replica_content: bytes | None) -> bytes | None:
            content = store.read_bytes(self.path)
            return content if _is_intact(content) else replica_content

        store.update_bytes(self._replica_path, read_original)

    def _recover_content(self, content: bytes | None) -> bytes | None:
        """Return the replica's content in place of the unusable `content`, or None if the record was never written."""
        store = get_store(self.workspace)
        replica_content = store.read_bytes(self._replica_path)
        if content is None and replica_content is None:
            return None
        current_content = store.read_bytes(self.path)
        if _is_intact(current_content):  # Another process has created or restored it meanwhile.
            return current_content
        problem = "missing" if content is None else "truncated or corrupt"
        if not _is_intact(replica_content):
            raise RecordLostError(
                f"{self._address} is {problem}, and has no intact replica.", "Restore it from a backup."
            )
        logger.error(
            "%s was %s. It is recovered from %s.", self._address, problem, store.get_address(self._replica_path)
        )
        return replica_content
