"""The store on S3. Records are always read from S3, and other files are cached on this host on demand."""

import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from fsspec.utils import glob_translate
from pydantic import BaseModel
from tenacity import retry, retry_if_exception_type, wait_random

from dujour.core.errors import UnavailableError
from dujour.storage import aws
from dujour.storage.atomic_files import get_lock_path, serialize_record, write_atomically
from dujour.storage.base import MANIFEST_FILE, FileInfo, Store, is_hidden
from dujour.storage.local_store import LocalStore
from dujour.storage.s3_lease import Lease
from dujour.storage.s3_object import S3Object, list_objects, split_url

T = TypeVar("T")

# Readers treat a directory that has one of these files as complete, so they are uploaded last and deleted first.
_COMMIT_MARKERS = (MANIFEST_FILE, "result.json")
_THREAD_COUNT = 8
_MAX_BACKOFF_SECONDS = 0.1
_LOCAL_STORE = LocalStore()
_held_leases: ContextVar[tuple[Lease, ...]] = ContextVar("leases", default=())


class _WriteConflictError(Exception):
    """Another writer changed an object between a read and the conditional write."""


def _run_in_parallel(function: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(function, items))


def _compute_mtime_ns(file: FileInfo) -> int:
    """Return the modification time for a local copy of `file`, in nanoseconds.

    Its microseconds are a hash of the ETag, which distinguishes versions that were written in the same second.
    """
    microseconds = zlib.crc32(file.version.encode()) % 10**6
    return int(file.modified) * 10**9 + microseconds * 1000


def _set_mtime(local_path: Path, file: FileInfo) -> None:
    """Mark `local_path` as a copy of the stored `file`."""
    mtime_ns = _compute_mtime_ns(file)
    os.utime(local_path, ns=(mtime_ns, mtime_ns))


def is_current(file: FileInfo) -> bool:
    """Return whether this host has an up-to-date copy of the stored `file`."""
    with suppress(FileNotFoundError):
        stat = file.path.stat()
        return stat.st_size == file.size and stat.st_mtime_ns == _compute_mtime_ns(file)
    return False


def _list_local_paths(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file.path for file in _LOCAL_STORE.list_files(path)]


class S3Store(Store):
    """A store in which the local path `cache_directory/NAME` stands for the object `url/NAME`."""

    shared = True
    poll_seconds = 5  # S3 charges for each request.

    def __init__(self, url: str, cache_directory: Path, lease_seconds: float) -> None:
        self.url = url
        self._cache_directory = cache_directory
        self._lease_seconds = lease_seconds
        self._bucket, self._prefix = split_url(f"{url}/")

    def _get_key(self, path: Path) -> str:
        return self._prefix + path.relative_to(self._cache_directory).as_posix()

    def _get_object(self, path: Path) -> S3Object:
        return S3Object(self._bucket, self._get_key(path))

    def get_address(self, path: Path) -> str:
        return f"s3://{self._bucket}/{self._get_key(path)}"

    @contextmanager
    def _guard_write(self) -> Iterator[Callable[[], None]]:
        """Verify that this thread still holds its leases, and yield a function that repeats the check."""
        leases = _held_leases.get()

        def verify_leases() -> None:
            for lease in leases:
                lease.verify_held()

        with aws.translate_aws_errors(self.url):
            verify_leases()
            yield verify_leases

    def read_bytes(self, path: Path) -> bytes | None:
        with aws.translate_aws_errors(self.url):
            version = self._get_object(path).get()
        return version.body if version else None

    def write_record(self, path: Path, record: BaseModel) -> None:
        with self._guard_write():
            aws.get_aws_client("s3").put_object(
                Bucket=self._bucket, Key=self._get_key(path), Body=serialize_record(record).encode()
            )

    @retry(retry=retry_if_exception_type(_WriteConflictError), wait=wait_random(0, _MAX_BACKOFF_SECONDS))
    def update_bytes(self, path: Path, transform: Callable[[bytes | None], bytes | None]) -> bytes | None:
        s3_object = self._get_object(path)
        with aws.translate_aws_errors(self.url):
            version = s3_object.get()
        old_content = version.body if version else None
        new_content = transform(old_content)
        with self._guard_write():
            if new_content is None or new_content == old_content:
                return new_content
            if not s3_object.compare_and_swap(version, new_content):
                raise _WriteConflictError
        return new_content

    @contextmanager
    def acquire_lock(self, path: Path) -> Iterator[None]:
        lease = Lease(self._get_object(get_lock_path(path)), self._lease_seconds)
        with aws.translate_aws_errors(self.url):
            lease.acquire()
        reset_token = _held_leases.set((*_held_leases.get(), lease))
        try:
            yield
        finally:
            _held_leases.reset(reset_token)
            lease.release()

    def is_locked(self, path: Path) -> bool:
        oldest_renewal = time.time() - self._lease_seconds - 1  # S3 truncates modification times to seconds.
        return any(file.modified > oldest_renewal for file in self._list_remote_files(get_lock_path(path)))

    def _list_remote_files(self, path: Path, *, include_hidden: bool = False) -> list[FileInfo]:
        """Return the stored file `path`, or all stored files in the directory `path`, sorted by path."""
        with aws.translate_aws_errors(self.url):
            entries = list(list_objects(self._bucket, self._get_key(path)))
        files = []
        for entry in entries:
            if entry["Key"].endswith("/"):
                continue
            local_path = self._cache_directory / entry["Key"][len(self._prefix) :]
            # A ".." component counts as hidden too, so a key cannot traverse out of the directory.
            if local_path.is_relative_to(path) and (include_hidden or not is_hidden(local_path, path)):
                files.append(FileInfo(local_path, entry["Size"], entry["LastModified"].timestamp(), entry["ETag"]))
        return sorted(files)

    def has_path(self, path: Path) -> bool:
        return bool(self._list_remote_files(path))

    def get_latest_number(self, directory: Path) -> int:
        with aws.translate_aws_errors(self.url):
            entries = list_objects(self._bucket, f"{self._get_key(directory)}/", "CommonPrefixes", Delimiter="/")
            child_names = [entry["Prefix"].split("/")[-2] for entry in entries]
        numeric_names = sorted(filter(str.isdecimal, child_names), key=int)
        for name in reversed(numeric_names):
            if self.has_path(directory / name / MANIFEST_FILE):
                return int(name)
        return 0

    def list_files(self, directory: Path, pattern: str = "**/*") -> list[FileInfo]:
        path_regex = re.compile(glob_translate(pattern))
        files = self._list_remote_files(directory)
        return [file for file in files if path_regex.match(file.path.relative_to(directory).as_posix())]

    def _download_file(self, file: FileInfo) -> None:
        with write_atomically(file.path) as staging_path:
            aws.get_aws_client("s3").download_file(self._bucket, self._get_key(file.path), str(staging_path))
            _set_mtime(staging_path, file)

    def fetch_files(self, files: Sequence[FileInfo]) -> list[Path]:
        try:
            with aws.translate_aws_errors(self.url):
                _run_in_parallel(self._download_file, (file for file in files if not is_current(file)))
        except OSError as error:  # A failure of this host must not be attributed to a release.
            raise UnavailableError(
                f"Cannot write the local copies of {self.url}: {error}.", "Check the disk of `storage.cache`."
            ) from error
        return [file.path for file in files]

    def read_uncached(self, file: FileInfo) -> bytes:
        with aws.translate_aws_errors(self.url):
            response = aws.get_aws_client("s3").get_object(Bucket=self._bucket, Key=self._get_key(file.path))
            return bytes(response["Body"].read())

    def pull_path(self, path: Path) -> Path:
        local_paths = set(_list_local_paths(path))
        fetched_paths = set(self.fetch_files(self._list_remote_files(path)))
        for stale_path in local_paths - fetched_paths:
            stale_path.unlink(missing_ok=True)
        return path

    def _upload_files(self, source: Path, target: Path, paths: Sequence[Path], *, exclusive: bool = False) -> None:
        """Upload `paths` from under `source` to under `target`. If `exclusive`, the manifest must not exist yet."""
        with self._guard_write() as verify_leases:

            def upload_file(path: Path) -> None:
                verify_leases()
                s3_object = self._get_object(target / path.relative_to(source))
                if not (exclusive and path == source / MANIFEST_FILE):
                    aws.get_aws_client("s3").upload_file(str(path), s3_object.bucket, s3_object.key)
                elif not s3_object.compare_and_swap(None, path.read_bytes()):
                    raise self._create_conflict_error(target)

            _run_in_parallel(upload_file, (path for path in paths if path.name not in _COMMIT_MARKERS))
            _run_in_parallel(upload_file, (path for path in paths if path.name in _COMMIT_MARKERS))

    def _create_conflict_error(self, target: Path) -> UnavailableError:
        return UnavailableError(f"Another host wrote {self.get_address(target)} concurrently.", "Retry the command.")

    def _mark_copies_current(self, source: Path, target: Path) -> None:
        """Mark the local files under `source` as copies of the stored files under `target`."""
        for file in self._list_remote_files(target):
            with suppress(FileNotFoundError):
                _set_mtime(source / file.path.relative_to(target), file)

    def _delete_files(self, files: Iterable[FileInfo]) -> None:
        """Delete `files` with one request each, since a batch request reports success even if deletions fail."""

        def delete_file(file: FileInfo) -> None:
            aws.get_aws_client("s3").delete_object(Bucket=self._bucket, Key=self._get_key(file.path))

        with self._guard_write():
            _run_in_parallel(delete_file, files)

    def push_path(self, path: Path) -> None:
        remote_files = self._list_remote_files(path)
        current_paths = {file.path for file in remote_files if is_current(file)}
        self._delete_files(file for file in remote_files if not file.path.exists())
        changed_paths = [local_path for local_path in _list_local_paths(path) if local_path not in current_paths]
        self._upload_files(path, path, changed_paths)
        self._mark_copies_current(path, path)

    @contextmanager
    def write_atomically(self, target: Path) -> Iterator[Path]:
        existing_files = [file for file in self._list_remote_files(target) if file.path != target]
        if any(file.path == target / MANIFEST_FILE for file in existing_files):
            raise self._create_conflict_error(target)
        self._delete_files(existing_files)  # Without a manifest, they are from a writer that was killed.
        with write_atomically(target) as staging_path:
            yield staging_path
            self._upload_files(staging_path, target, _list_local_paths(staging_path), exclusive=True)
            self._mark_copies_current(staging_path, target)
            if staging_path.is_dir():
                _LOCAL_STORE.remove_path(target)

    @contextmanager
    def add_staged_files(self, target: Path, staging_path: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="dujour-") as directory_name:
            temp_directory = Path(directory_name)
            yield temp_directory
            self._upload_files(temp_directory, target, _list_local_paths(temp_directory))

    def remove_path(self, path: Path) -> None:
        files = self._list_remote_files(path, include_hidden=True)
        self._delete_files(file for file in files if file.path.name in _COMMIT_MARKERS)
        self._delete_files(file for file in files if file.path.name not in _COMMIT_MARKERS)
        _LOCAL_STORE.remove_path(path)
