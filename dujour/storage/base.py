"""The protocol that the local store and the S3 store implement."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from dujour.storage.atomic_files import RecordT, get_default_or_raise, parse_record, serialize_record

MANIFEST_FILE = "manifest.json"


class FileInfo(NamedTuple):
    """The metadata of a stored file."""

    path: Path
    size: int  # in bytes
    modified: float  # in seconds since the epoch
    version: str = ""  # the ETag, on S3


def is_hidden(path: Path, directory: Path) -> bool:
    """Return whether a component of `path` below `directory` starts with a dot, as staging paths and locks do."""
    return any(part.startswith(".") for part in path.parts[len(directory.parts) :])


class Store(Protocol):
    """Reads and writes a workspace's records and files, which every backend names by their local paths."""

    shared: bool  # whether several hosts use the store
    poll_seconds: float  # the interval at which a server polls the store for changes

    def read_record(self, path: Path, record_type: type[RecordT], default: RecordT | None = None) -> RecordT:
        """Return the record at `path`, or `default` if there is none.

        Raises:
            DujourError: If the record is invalid, or if it is missing and `default` is None.
        """
        content = self.read_bytes(path)
        address = self.get_address(path)
        if content is None:
            return get_default_or_raise(address, default)
        return parse_record(content, record_type, address)

    @abstractmethod
    def write_record(self, path: Path, record: BaseModel) -> None:
        """Write `record` to `path` atomically."""

    @abstractmethod
    def get_address(self, path: Path) -> str:
        """Return the name of `path` for messages."""

    @abstractmethod
    def read_bytes(self, path: Path) -> bytes | None:
        """Return the stored content of `path`, or None if there is no such file."""

    @abstractmethod
    def update_bytes(self, path: Path, transform: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Compare and swap the content of `path`. Nothing is written if `transform` returns None or its argument."""

    def update_record(self, path: Path, default: RecordT, transform: Callable[[RecordT], RecordT]) -> RecordT:
        """Compare and swap the record at `path`, and return the new record.

        `transform` receives `default` if there is no record, and is called again after a concurrent write.
        """
        new_record = default

        def transform_content(content: bytes | None) -> bytes | None:
            nonlocal new_record
            old_record = default if content is None else parse_record(content, type(default), self.get_address(path))
            new_record = transform(old_record)
            return content if new_record == old_record else serialize_record(new_record).encode()

        self.update_bytes(path, transform_content)
        return new_record

    @abstractmethod
    def has_path(self, path: Path) -> bool:
        """Return whether `path` is a stored file or directory."""

    @abstractmethod
    def acquire_lock(self, path: Path) -> AbstractContextManager[object]:
        """Return a context manager that holds an exclusive lock on `path`, among all processes that use the store."""

    @abstractmethod
    def is_locked(self, path: Path) -> bool:
        """Return whether a live process holds the lock on `path`. On S3, a dead holder counts until its lease ends."""

    @abstractmethod
    def get_latest_number(self, directory: Path) -> int:
        """Return the highest number among the subdirectories of `directory` that have a manifest, or 0."""

    @abstractmethod
    def list_files(self, directory: Path, pattern: str = "**/*") -> list[FileInfo]:
        """Return the non-hidden files in `directory` that match the glob `pattern`, sorted by path."""

    @abstractmethod
    def fetch_files(self, files: Sequence[FileInfo]) -> list[Path]:
        """Make `files` available on this host, and return their local paths."""

    @abstractmethod
    def read_uncached(self, file: FileInfo) -> bytes:
        """Return the content of `file` without writing a local copy, for a host that has no cache."""

    @abstractmethod
    def pull_path(self, path: Path) -> Path:
        """Synchronize the local file or directory `path` from the store, and return `path`."""

    @abstractmethod
    def push_path(self, path: Path) -> None:
        """Synchronize the stored file or directory `path` from this host."""

    @abstractmethod
    def write_atomically(self, target: Path) -> AbstractContextManager[Path]:
        """Return a context manager that yields a staging path and stores it, as `atomic_files.write_atomically` does.

        A directory is complete once it has its manifest, and is never replaced after that.
        """

    @abstractmethod
    def add_staged_files(self, target: Path, staging_path: Path) -> AbstractContextManager[Path]:
        """Yield a directory whose files become part of `target`, for another host during `write_atomically(target)`."""

    @abstractmethod
    def remove_path(self, path: Path) -> None:
        """Remove the file or directory `path`. Readers never see a partially removed directory."""
