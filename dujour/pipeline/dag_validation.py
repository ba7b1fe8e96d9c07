"""Validates a workspace's own DAG file in a subprocess, because only `dujour.dags` imports Airflow."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from dujour.core.errors import DujourError, UsageError
from dujour.core.process import build_module_command
from dujour.core.workspace import Workspace

WORKSPACE_VARIABLE = "DUJOUR_WORKSPACE"
DAG_LOAD_TIMEOUT_SECONDS = 120
_ERROR_TAIL_LENGTH = 2000


def _reject_unused_files(workspace: Workspace) -> None:
    """Raise UsageError if the daily DAG's file is missing, and another file in its directory calls the factory."""
    for path in sorted(workspace.paths.dags.glob("*.py")):
        if b"build_daily_dag" in path.read_bytes():
            raise UsageError(f"{path} is not loaded.", f"Rename it to {workspace.paths.daily_dag.name}.")


def validate_dag_file(workspace: Workspace) -> str:
    """Load the workspace's `dags/dujour_daily.py` as Airflow does, and return a summary.

    Raises:
        UsageError: If the file cannot be imported in time, does not define the daily DAG, or has an invalid DAG.
    """
    path = workspace.paths.daily_dag
    if not path.is_file():
        _reject_unused_files(workspace)
        return f"{path} does not exist, so the default DAG is used."
    with tempfile.TemporaryDirectory(prefix="dujour-") as airflow_home:
        error_path = Path(airflow_home) / "error.json"
        try:
            process = subprocess.run(
                build_module_command("dujour.dags.dag_file", error_path),
                env=os.environ | {"AIRFLOW_HOME": airflow_home, WORKSPACE_VARIABLE: str(workspace.root)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=DAG_LOAD_TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            cause = f"{path} takes over {DAG_LOAD_TIMEOUT_SECONDS} s to import."
            raise UsageError(cause, "Move slow code from the top level of the file into tasks.") from None
        if error_path.exists():
            raise UsageError(*json.loads(error_path.read_text()))
    if process.returncode:
        raise DujourError(
            f"Loading {path} exited with code {process.returncode}:", process.stderr[-_ERROR_TAIL_LENGTH:]
        )
    return f"Airflow loads {path}."
