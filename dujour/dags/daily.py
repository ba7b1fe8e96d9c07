"""The factory of the daily DAG."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Asset, BaseOperator, CronTriggerTimetable, Param

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.dags.tasks import INGEST_TASK_ID, StepOperator, add_approval_tasks, add_ingest_task
from dujour.dags.workspace_location import open_dag_workspace
from dujour.local.airflow_instance import DAG_ID
from dujour.pipeline.graph import build_steps

# An operator, or a function of no arguments that creates tasks, such as one decorated with `@task` or `@task_group`.
TaskSource = BaseOperator | Callable[[], object]

_ASSET_BY_TASK_ID = {INGEST_TASK_ID: "events", "features": "features", "release": "releases", "promote": "deployment"}


def _list_outlets(dag: DAG, task_id: str) -> list[Asset]:
    """Return the assets that `task_id` updates. They have no URI, because hosts may mount a workspace differently."""
    return [Asset(f"{dag.dag_id}.{_ASSET_BY_TASK_ID[task_id]}")] if task_id in _ASSET_BY_TASK_ID else []


def _add_pipeline_tasks(dag: DAG, workspace: Workspace) -> None:
    run_json = add_ingest_task(workspace, _list_outlets(dag, INGEST_TASK_ID))
    steps = build_steps(workspace)
    tasks = {
        step.name: StepOperator(
            task_id=step.name, workspace=workspace, step=step, run_json=run_json, outlets=_list_outlets(dag, step.name)
        )
        for step in steps
    }
    for step in steps:
        tasks[step.name].set_upstream([tasks[name] for name in step.dependencies])
    if workspace.settings.experiment.approval:
        add_approval_tasks(workspace, tasks["promote"])


def _add_team_tasks(
    dag: DAG, parameter_name: str, sources: Sequence[TaskSource], upstream_ids: list[str], downstream_ids: list[str]
) -> None:
    """Create the tasks of each of `sources`, after the tasks `upstream_ids` and before the tasks `downstream_ids`."""
    for source in sources:
        earlier_ids = set(dag.task_ids)
        if isinstance(source, BaseOperator):
            dag.add_task(source)
        elif callable(source):
            source()
        new_tasks = [task for task in dag.tasks if task.task_id not in earlier_ids]
        if not new_tasks:
            raise UsageError(
                f"`{parameter_name}` has {getattr(source, '__name__', source)}, which creates no Airflow task.",
                "Pass an operator, or a function that is decorated with `@task`, without calling it.",
            )
        new_ids = {task.task_id for task in new_tasks}
        for task in new_tasks:
            if not task.upstream_task_ids & new_ids:
                task.set_upstream([dag.get_task(task_id) for task_id in upstream_ids])
            if not task.downstream_task_ids & new_ids:
                task.set_downstream([dag.get_task(task_id) for task_id in downstream_ids])


def _build_default_options(workspace: Workspace) -> dict[str, Any]:
    schedule = workspace.settings.schedule
    timezone = workspace.settings.logs.timezone
    day_parameter = Param(None, type=["null", "string"], format="date", description="Default: the last complete day.")
    return {
        "dag_id": DAG_ID,
        "description": "Ingests logs, trains and evaluates models, and promotes releases.",
        "schedule": CronTriggerTimetable(schedule.cron, timezone=timezone) if schedule.cron else None,
        "catchup": False,
        "is_paused_upon_creation": False,
        "max_active_runs": 2,  # A manual run does not queue behind a run that is waiting for logs.
        "default_args": {"retries": schedule.retries, "retry_delay": timedelta(seconds=schedule.retry_seconds)},
        "params": {"day": day_parameter},
    }


def build_daily_dag(
    workspace: str | os.PathLike[str] | None = None,
    *,
    before_ingest: Sequence[TaskSource] = (),
    before_release: Sequence[TaskSource] = (),
    before_promote: Sequence[TaskSource] = (),
    after_promote: Sequence[TaskSource] = (),
    **dag_options: Any,
) -> DAG:
    """Build the daily DAG, with one task for each pipeline step and the team's own tasks between them.

    Each list holds operators, or functions of no arguments that create tasks, such as those decorated with `@task` or
    `@task_group`. The items of one list run in parallel. Inside a task, `get_current_run` describes the run.

    Args:
        workspace: The workspace directory. Default: the value of the variable DUJOUR_WORKSPACE.
        before_ingest: Tasks that `ingest` waits for.
        before_release: Gates after `offline_gate`. If one fails or is skipped, nothing is released or promoted.
        before_promote: Gates after `release` and `ab_gate`. If one fails or is skipped, nothing is promoted.
        after_promote: Tasks that follow `promote`.
        **dag_options: Arguments of Airflow's `DAG`, such as `schedule` or `tags`. `default_args` and `params` are
            merged with dujour's, and the others replace them.

    Returns:
        The DAG. `ingest`, `features`, `release` and `promote` have the asset outlets `DAG_ID.events`,
        `DAG_ID.features`, `DAG_ID.releases` and `DAG_ID.deployment`.

    Raises:
        UsageError: If the workspace or a recipe is invalid, or an item of a list creates no task.
    """
    opened_workspace = open_dag_workspace(workspace)
    defaults = _build_default_options(opened_workspace)
    merged_options = {name: defaults[name] | dict(dag_options.get(name, {})) for name in ("default_args", "params")}
    with DAG(**defaults | dag_options | merged_options) as dag:
        _add_pipeline_tasks(dag, opened_workspace)
        _add_team_tasks(dag, "before_ingest", before_ingest, [], [INGEST_TASK_ID])
        _add_team_tasks(dag, "before_release", before_release, ["offline_gate"], ["release"])
        _add_team_tasks(dag, "before_promote", before_promote, ["release", "ab_gate"], ["promote"])
        _add_team_tasks(dag, "after_promote", after_promote, ["promote"], [])
    return dag
