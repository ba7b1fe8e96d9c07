"""The tasks of the daily DAG. They contain wiring only."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Asset, BaseOperator, PokeReturnValue, get_current_context, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, AirflowTaskTerminated

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.workspace import Workspace
from dujour.deployment.experiment import format_message
from dujour.deployment.state_store import read_state
from dujour.operations import manual_actions
from dujour.pipeline.daily_run import start_run
from dujour.pipeline.graph import PipelineStep
from dujour.pipeline.run import PipelineRun

INGEST_TASK_ID = "ingest"
WORKSPACE_XCOM_KEY = "workspace"

APPROVE_OPTION = "Approve"
REJECT_OPTION = "Reject"
DEFER_OPTION = "Ask again after the next run"

_POKE_INTERVAL_SECONDS = 300


@contextmanager
def _skip_retries_on_invalid_input() -> Iterator[None]:
    """Fail the task without retries on DataValidationError or UsageError."""
    try:
        yield
    except (DataValidationError, UsageError) as error:
        raise AirflowFailException(str(error)) from None


def add_ingest_task(workspace: Workspace, outlets: list[Asset]) -> Any:
    """Add the task `ingest` to the current DAG, and return its output: the planned run as JSON."""

    @task.sensor(
        task_id=INGEST_TASK_ID,
        mode="reschedule",
        poke_interval=_POKE_INTERVAL_SECONDS,
        timeout=workspace.settings.schedule.wait_hours * 3600,
        outlets=outlets,
    )
    def ingest_and_plan_run() -> PokeReturnValue:
        """Ingest new logs, and return the planned run as JSON. A scheduled run waits here for its day's logs."""
        context = get_current_context()
        dag_run = context["dag_run"]
        day_parameter = context["params"]["day"]
        is_scheduled = dag_run.run_type == "scheduled"
        is_backfill = dag_run.run_type == "backfill"
        wait_time = timedelta(hours=workspace.settings.schedule.wait_hours)
        with _skip_retries_on_invalid_input():
            run = start_run(
                workspace,
                date.fromisoformat(day_parameter) if day_parameter else None,
                scheduled_at=dag_run.logical_date if is_scheduled or is_backfill else None,
                deadline=(dag_run.start_date or dag_run.run_after) + wait_time if is_scheduled else None,
                backfill=is_backfill,
            )
        if run is None:
            return PokeReturnValue(False)
        context["ti"].xcom_push(WORKSPACE_XCOM_KEY, str(workspace.root))
        return PokeReturnValue(True, run.model_dump_json())

    return ingest_and_plan_run()


class StepOperator(BaseOperator):
    """Runs `step` in `workspace`, for the run that `run_json` describes."""

    template_fields = ("run_json",)

    def __init__(self, workspace: Workspace, step: PipelineStep, run_json: Any, **options: Any) -> None:
        if step.runs_after_failure:
            options["trigger_rule"] = "all_done"
        super().__init__(**options)
        self._workspace = workspace
        self._step = step
        self.run_json = run_json

    def execute(self, context: Any) -> None:
        if not self.run_json:  # Only a step with `runs_after_failure` gets here.
            raise AirflowSkipException("`ingest` has planned no run.")
        run = PipelineRun.model_validate_json(self.run_json)
        if run.backfill and not self._step.runs_in_backfill:
            # A skipped task updates no asset, and the team's tasks that follow it are skipped too.
            raise AirflowSkipException("A backfill only validates the day and stores its features.")
        with _skip_retries_on_invalid_input():
            self._step(self._workspace, run)

    def on_kill(self) -> None:
        """Raise inside Airflow's signal handler, which unwinds the step and so stops its training job."""
        raise AirflowTaskTerminated("The task was cancelled.")


def add_approval_tasks(workspace: Workspace, promote_task: BaseOperator) -> None:
    """Add the tasks that ask a person to approve the winner of an A/B test.

    They follow `promote_task`, so that waiting for approval does not delay the champion's refresh.
    """

    @task.short_circuit(task_id="winner")
    def find_pending_winner() -> dict[str, str] | None:
        """Return the id and summary of the experiment whose winner awaits approval, or None to skip the approval."""
        experiment = manual_actions.select_approval_request(read_state(workspace))
        if experiment is None:
            return None
        return {"id": experiment.id, "text": format_message(experiment.winner_summary, experiment.scenario)}

    @task(task_id="apply_answer")
    def apply_approval_response(pending_winner: Any, response: Any) -> None:
        [choice] = response["chosen_options"]
        if choice != DEFER_OPTION:
            actor = response["responded_by_user"]["name"]
            manual_actions.apply_approval_response(
                workspace, pending_winner["id"], actor, approved=choice == APPROVE_OPTION
            )

    pending_winner = find_pending_winner()
    approval = HITLOperator(
        task_id="approval",
        subject="Promote the winner of the A/B test?",
        body="{{ ti.xcom_pull('winner')['text'] }}",
        options=[APPROVE_OPTION, REJECT_OPTION, DEFER_OPTION],
        defaults=DEFER_OPTION,
        response_timeout=timedelta(hours=12),  # After the timeout, the next run requests approval again.
    )
    promote_task >> pending_winner >> approval
    apply_approval_response(pending_winner, approval.output)
