"""The factory of the weekly tuning DAG."""

import os
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, CronTriggerTimetable, task
from airflow.sdk.exceptions import AirflowSkipException

from dujour.core.errors import DataValidationError
from dujour.dags.workspace_location import open_dag_workspace


def build_tuning_dag(workspace: str | os.PathLike[str] | None = None, **dag_options: Any) -> DAG:
    """Build the DAG that tunes the champion and proposes the next challenger, as `dujour propose` does.

    Args:
        workspace: The workspace directory. Default: the value of the variable DUJOUR_WORKSPACE.
        **dag_options: Arguments of Airflow's `DAG`, which replace dujour's.

    Returns:
        The DAG, whose id is `dujour_tuning` by default. Its task is not retried, which would spend the budget again,
        and is skipped if the log is too short.

    Raises:
        UsageError: If the workspace is invalid.
    """
    opened_workspace = open_dag_workspace(workspace)
    cron = opened_workspace.settings.schedule.tuning
    timezone = opened_workspace.settings.logs.timezone
    defaults: dict[str, Any] = {
        "dag_id": "dujour_tuning",
        "description": "Tunes the champion within a budget, and proposes the next challenger.",
        "schedule": CronTriggerTimetable(cron, timezone=timezone, run_immediately=timedelta()) if cron else None,
        "catchup": False,
        "is_paused_upon_creation": False,
        "max_active_runs": 1,
    }

    @task
    def propose_challenger() -> str:
        from dujour.pipeline import challenger_tuning  # Parsing the DAG does not need Optuna.

        try:
            return challenger_tuning.propose_challenger(opened_workspace).text
        except DataValidationError as error:
            raise AirflowSkipException(str(error)) from None

    with DAG(**defaults | dag_options) as dag:
        propose_challenger()
    return dag
