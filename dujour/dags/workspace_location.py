"""Opens the workspace of a DAG."""

import os
from pathlib import Path

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.pipeline.dag_validation import WORKSPACE_VARIABLE


def open_dag_workspace(directory: str | os.PathLike[str] | None = None) -> Workspace:
    """Open the workspace in `directory`, by default the value of the variable DUJOUR_WORKSPACE.

    Raises:
        UsageError: If neither is set, or the directory is not a valid workspace.
    """
    directory = directory or os.environ.get(WORKSPACE_VARIABLE)
    if not directory:
        raise UsageError(
            "The DAG has no workspace.", f"Pass `workspace`, or set {WORKSPACE_VARIABLE} in Airflow's environment."
        )
    return Workspace.open(Path(directory))
