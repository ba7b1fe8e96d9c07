"""The Python API for notebooks and scripts. The package `dujour` exports these names."""

from dujour.core.errors import DataValidationError, DujourError, NotFoundError, UnavailableError, UsageError
from dujour.notebook.entry_points import evaluate, init, open
from dujour.notebook.workspace import Workspace

__all__ = [
    "DataValidationError",
    "DujourError",
    "NotFoundError",
    "UnavailableError",
    "UsageError",
    "Workspace",
    "evaluate",
    "init",
    "open",
]
