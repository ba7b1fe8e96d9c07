"""The factory of the maintenance DAG."""

import os
from typing import Any

from airflow.sdk import DAG, task

from dujour.dags.workspace_location import open_dag_workspace
from dujour.operations.maintenance import MAINTENANCE_TASKS


def build_maintenance_dag(workspace: str | os.PathLike[str] | None = None, **dag_options: Any) -> DAG:
    """Build the DAG that runs the maintenance tasks.

    Args:
        workspace: The workspace directory. Default: the value of the variable DUJOUR_WORKSPACE.
        **dag_options: Arguments of Airflow's `DAG`, which replace dujour's.

    Returns:
        The DAG, whose id is `dujour_maintenance` by default.

    Raises:
        UsageError: If the workspace is invalid.
    """
    opened_workspace = open_dag_workspace(workspace)
    defaults: dict[str, Any] = {
        "dag_id": "dujour_maintenance",
        "description": "Removes expired releases and files, compacts the log, and stops orphaned jobs.",
        "schedule": opened_workspace.settings.schedule.maintenance or None,
        "catchup": False,
        "is_paused_upon_creation": False,
        "max_active_runs": 1,
        "max_active_tasks": 1,  # This leaves the other workers to the daily run.
    }

    @task
    def run_maintenance_task(name: str) -> str:
        return MAINTENANCE_TASKS[name](opened_workspace)

    with DAG(**defaults | dag_options) as dag:
        for name in MAINTENANCE_TASKS:
            run_maintenance_task.override(task_id=name)(name)
    return dag
