"""Loads a workspace's own DAG file, which replaces the default daily DAG. As a program, it validates that file."""

import importlib.util
import json
import sys
import traceback
from pathlib import Path

from airflow.sdk import DAG

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace, get_resource_path
from dujour.dags.daily import build_daily_dag
from dujour.dags.workspace_location import open_dag_workspace
from dujour.local.airflow_instance import DAG_ID

_MODULE_NAME = "dujour_workspace_dags"
_HINT = "Correct the file, or remove it to use the default DAG."


def _describe_import_error(path: Path, error: BaseException) -> str:
    """Return `error` with the last line of `path` that was running when it was raised."""
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    location = f"{path}, line {line_numbers[-1]}," if line_numbers else path
    return f"{location} cannot be imported: {type(error).__name__}: {str(error).rstrip('.')}."


def _import_dags(workspace: Workspace) -> list[DAG]:
    """Import the DAG file of `workspace`, and return the DAGs in its variables."""
    path = workspace.paths.daily_dag
    if str(workspace.root) not in sys.path:
        sys.path.append(str(workspace.root))  # The file and its tasks may import the team's modules.
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    assert spec and spec.loader
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(_describe_import_error(path, error), _HINT) from error
    return [value for value in vars(module).values() if isinstance(value, DAG)]


def load_daily_dags() -> dict[str, DAG]:
    """Return, by id, the DAGs of the workspace's `dags/dujour_daily.py`, or the default DAG if it has no such file.

    Raises:
        UsageError: If the file cannot be imported, or does not define the daily DAG.
    """
    workspace = open_dag_workspace()
    path = workspace.paths.daily_dag
    dags = {dag.dag_id: dag for dag in (_import_dags(workspace) if path.is_file() else [build_daily_dag()])}
    if DAG_ID not in dags:
        raise UsageError(
            f"{path} defines no DAG with the id {DAG_ID}.",
            "Assign it to a variable: `dag = dujour.dags.build_daily_dag(...)`.",
        )
    return dags


def _validate_dags() -> None:
    """Load the DAGs as Airflow does, which also detects cycles and duplicate ids."""
    from airflow.dag_processing.dagbag import DagBag

    load_daily_dags()  # Its errors name the line, whereas those of a DagBag are tracebacks.
    errors = DagBag(get_resource_path("dags")).import_errors
    if errors:
        path = open_dag_workspace().paths.daily_dag
        raise UsageError(f"Airflow rejects {path}: {' '.join(errors.values()).rstrip('.')}.", _HINT)


if __name__ == "__main__":
    try:
        _validate_dags()
    except UsageError as usage_error:
        Path(sys.argv[1]).write_text(json.dumps(usage_error.args))
        sys.exit(UsageError.exit_code)
