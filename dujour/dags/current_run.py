"""Describes the run of the daily DAG to a team's own tasks."""

from datetime import date
from pathlib import Path
from typing import Any

from airflow.sdk import get_current_context
from pydantic_core import to_jsonable_python

from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.dags.tasks import INGEST_TASK_ID, WORKSPACE_XCOM_KEY
from dujour.operations.status import describe_offline_result
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.steps.offline_gate import OFFLINE_GATE_FILE, OfflineGateOutput
from dujour.pipeline.steps.release import read_run_manifests
from dujour.storage.factory import get_store


class DailyRun:
    """One run of the daily DAG.

    Attributes:
        id: The id of the pipeline run, which is the same when a day is rerun with the same data and settings.
        day: The day whose events the run processes.
        workspace_directory: The directory of the workspace, for `dujour.open`.
    """

    def __init__(self, workspace: Workspace, run: PipelineRun) -> None:
        self._workspace = workspace
        self._run = run
        self.id: str = run.id
        self.day: date = run.day
        self.workspace_directory: Path = workspace.root

    def _index_by_recipe_name(self, values_by_key: dict[str, Any]) -> dict[str, Any]:
        """Rekey `values_by_key` by recipe name. The champion's earlier settings yield to the recipe's current ones."""
        recipes = reversed(self._run.recipes)
        return {recipe.name: values_by_key[recipe.key] for recipe in recipes if recipe.key in values_by_key}

    def read_offline_results(self) -> dict[str, dict[str, Any]]:
        """Return the offline gate's result for each model of this run.

        Returns:
            By recipe name, the `offline` object of `dujour releases --json`, which has `passed`, `reason` and
            `scores`. It is empty until `offline_gate` has run.
        """
        store = get_store(self._workspace)
        path = self._run.get_directory(self._workspace) / OFFLINE_GATE_FILE
        results = store.read_record(path, OfflineGateOutput).verdicts if store.has_path(path) else {}
        return self._index_by_recipe_name(
            {key: to_jsonable_python(describe_offline_result(result)) for key, result in results.items()}
        )

    def read_releases(self) -> dict[str, int]:
        """Return the releases that this run has published.

        Returns:
            The release number by recipe name. It is empty until `release` has run.
        """
        manifests = read_run_manifests(self._workspace, self._run)
        return self._index_by_recipe_name({key: manifest.number for key, manifest in manifests.items()})


def get_current_run() -> DailyRun:
    """Return the run that the calling task belongs to. Call it inside a task that follows `ingest`.

    Returns:
        The run, with its day, workspace, offline results and releases.

    Raises:
        UsageError: If `ingest` has not completed in this DAG run.
    """
    task_instance = get_current_context()["ti"]
    run_json = task_instance.xcom_pull(INGEST_TASK_ID)
    if run_json is None:
        raise UsageError(
            f"The task {task_instance.task_id} calls `get_current_run` before `ingest` has chosen the day.",
            "Run it after `ingest`, or take the date from Airflow's context.",
        )
    workspace = Workspace.open(Path(task_instance.xcom_pull(INGEST_TASK_ID, key=WORKSPACE_XCOM_KEY)))
    return DailyRun(workspace, PipelineRun.model_validate_json(run_json))
