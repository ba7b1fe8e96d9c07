"""Errors that a user can fix. Any other exception is a bug, and is reported with a traceback."""

import errno
import os
from collections.abc import Iterable, Mapping
from typing import Any


class DujourError(Exception):
    """An error with a known `cause`, and a `hint` that says how to fix it."""

    exit_code = 1

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint)
        self.cause = cause
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.cause} {self.hint}".strip()


class UsageError(DujourError):
    """An argument or a setting is invalid."""

    exit_code = 2


class DataValidationError(DujourError):
    """An input file or a day's data failed validation."""

    exit_code = 3


class NotFoundError(DujourError):
    """The requested entity does not exist."""


class UnavailableError(DujourError):
    """The request is valid, but cannot be served at present."""


class QueryError(DujourError):
    """A query that the user wrote has failed. `cause` is the engine's message."""


def detect_disk_full_error(error_text: str) -> DujourError | None:
    """Return an error for a full disk if `error_text` has the message of ENOSPC or EFBIG, or else None.

    Libraries wrap the `OSError` in their own long errors, which keep only its message.
    """
    if os.strerror(errno.ENOSPC) in error_text:
        return DujourError("No space is left on the disk.", "Free disk space, and retry the command.")
    if os.strerror(errno.EFBIG) in error_text:
        return DujourError("A file exceeds the size limit of the disk.", "Raise `ulimit -f`, and retry the command.")
    return None


def _format_validation_error(error: Mapping[str, Any]) -> str:
    prefix = f"{'.'.join(map(str, error['loc']))}: " if error["loc"] else ""
    message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return prefix + message


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's `errors` as one line, each prefixed with the dotted path of its field."""
    return "; ".join(map(_format_validation_error, errors))
