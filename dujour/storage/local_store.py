"""The store on a local directory."""

import fcntl
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from dujour.storage.atomic_files import (
    create_file_lock,
    get_lock_path,
    list_numeric_children,
    make_staging_path,
    write_atomically,
    write_record,
)
from dujour.storage.base import FileInfo, Store, is_hidden


class LocalStore(Store):
    """A store whose files are those on this host's disk."""

    shared = False
    poll_seconds = 0.5

    def write_record(self, path: Path, record: BaseModel) -> None:
        write_record(path, record)

    def get_address(self, path: Path) -> str:
        return str(path)

    def read_bytes(self, path: Path) -> bytes | None:
        with suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def update_bytes(self, path: Path, transform: Callable[[bytes | None], bytes | None]) -> bytes | None:
        with create_file_lock(path):
            old_content = self.read_bytes(path)
            new_content = transform(old_content)
            if new_content is not None and new_content != old_content:
                with write_atomically(path) as staging_path:
                    staging_path.write_bytes(new_content)
            return new_content

    def has_path(self, path: Path) -> bool:
        return path.exists()

    def acquire_lock(self, path: Path) -> AbstractContextManager[object]:
        return create_file_lock(path)

    def is_locked(self, path: Path) -> bool:
        try:
            with suppress(FileNotFoundError), get_lock_path(path).open() as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Shared, so that two probes do not conflict.
        except BlockingIOError:
            return True
        return False

    def get_latest_number(self, directory: Path) -> int:
        return max(list_numeric_children(directory), default=0)

    def list_files(self, directory: Path, pattern: str = "**/*") -> list[FileInfo]:
        files = []
        for path in sorted(directory.glob(pattern)):
            with suppress(FileNotFoundError):
                if not is_hidden(path, directory) and path.is_file():
                    stat = path.stat()
                    files.append(FileInfo(path, stat.st_size, stat.st_mtime))
        return files

    def fetch_files(self, files: Sequence[FileInfo]) -> list[Path]:
        return [file.path for file in files]

    def read_uncached(self, file: FileInfo) -> bytes:
        return file.path.read_bytes()

    def pull_path(self, path: Path) -> Path:
        return path

    def push_path(self, path: Path) -> None:
        """Do nothing, because the local files are the stored files."""

    def write_atomically(self, target: Path) -> AbstractContextManager[Path]:
        return write_atomically(target)

    @contextmanager
    def add_staged_files(self, target: Path, staging_path: Path) -> Iterator[Path]:
        yield staging_path

    def remove_path(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path.rename(make_staging_path(path)))
        path.unlink(missing_ok=True)
