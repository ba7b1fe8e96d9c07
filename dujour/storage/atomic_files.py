"""Atomic writes of files, directories and records, and locks between processes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from dujour.core.errors import DujourError, format_validation_errors

RecordT = TypeVar("RecordT", bound=BaseModel)

STAGING_PREFIX = ".draft-"


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_staging_path(target: Path) -> Path:
    """Return a unique hidden path in the directory of `target`."""
    return target.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}")


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging path for a file or a directory, and rename it to `target` if the block succeeds.

    A file replaces an existing file. A directory never replaces an existing one that has content.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    staging_path = make_staging_path(target)
    try:
        yield staging_path
        for path in (*staging_path.rglob("*"), staging_path):
            _fsync_path(path)
        staging_path.replace(target)
        _fsync_path(target.parent)
    finally:
        if staging_path.is_dir():
            shutil.rmtree(staging_path)
        staging_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as staging_path:
        staging_path.write_text(text, encoding="utf-8")


def serialize_record(record: BaseModel) -> str:
    return record.model_dump_json(indent=1, round_trip=True)


def write_record(path: Path, record: BaseModel) -> None:
    """Write `record` to `path` atomically, as JSON."""
    write_text(path, serialize_record(record))


def get_default_or_raise(address: Path | str, default: RecordT | None) -> RecordT:
    """Return `default` for the missing record at `address`.

    Raises:
        DujourError: If `default` is None.
    """
    if default is None:
        raise DujourError(f"{address} is missing.", "Restore it from a backup.") from None
    return default


def parse_record(content: bytes, record_type: type[RecordT], address: Path | str) -> RecordT:
    """Parse the JSON `content` as `record_type`. `address` names its file in errors.

    Raises:
        DujourError: If `content` is invalid or has a newer format.
    """
    try:
        return record_type.model_validate_json(content)
    except ValidationError as error:
        if any(detail["loc"] == ("format",) and isinstance(detail["input"], int) for detail in error.errors()):
            raise DujourError(
                f"{address} has a format from a newer dujour.", "Upgrade dujour. Nothing was changed."
            ) from None
        raise DujourError(
            f"{address} is corrupt, or was written by a newer dujour ({format_validation_errors(error.errors())}).",
            "Restore it from a backup, or upgrade dujour.",
        ) from None


def read_record(path: Path, record_type: type[RecordT], default: RecordT | None = None) -> RecordT:
    """Return the record in the local file `path`, or `default` if there is no such file.

    Raises:
        DujourError: If the file is invalid, or if it is missing and `default` is None.
    """
    try:
        return parse_record(path.read_bytes(), record_type, path)
    except FileNotFoundError:
        return get_default_or_raise(path, default)


def list_numeric_children(directory: Path) -> list[int]:
    """Return the names in `directory` that are integers, in ascending order."""
    return sorted(int(child.name) for child in directory.glob("[0-9]*") if child.name.isdecimal())


def get_lock_path(path: Path) -> Path:
    """Return the hidden file that stands for the lock on `path`."""
    return path.with_name(f".{path.name}.lock")


def create_file_lock(path: Path) -> FileLock:
    """Return an unacquired inter-process lock for `path`. The operating system releases it if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(get_lock_path(path))
