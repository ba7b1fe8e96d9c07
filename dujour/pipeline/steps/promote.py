"""The `promote` step: applies a run's releases and A/B results to the deployment state."""

import logging

from dujour.core.experiment_results import OnlineEvaluation
from dujour.core.settings import Settings
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog, count_user_events
from dujour.deployment import promotion_policy
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.deployment.state_updates import apply_transition
from dujour.deployment.variant_transitions import apply_scenario_evaluations
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.steps.ab_gate import ONLINE_EVALUATION_FILE, read_holdout_lift
from dujour.pipeline.steps.release import read_run_manifests
from dujour.pipeline.steps.validate import read_admitted_days
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)


def _find_skip_reason(state: DeploymentState, run: PipelineRun) -> str | None:
    """Return the reason why `run` must not be applied to `state`, or None."""
    if state.run == run.id:
        return "this run has been applied already"
    if state.day and (run.day, run.batch) < (state.day, state.batch):
        return f"{state.day} has been run with newer data"
    if state.intervention_count != run.interventions:
        return "the champion was changed while it ran"
    if state.frozen_through and run.day <= state.frozen_through:
        return f"{state.frozen_through} was rolled back. `dujour promote RECIPE` deploys a release manually"
    return None


def _reload_scenarios(workspace: Workspace) -> Settings:
    """Return the settings with the file's current scenarios: a variant may have been deployed since the run began."""
    if not read_state(workspace).scenarios:
        return workspace.settings
    return workspace.settings.replace(scenarios=Workspace.open(workspace.root).settings.scenarios)


def promote_releases(workspace: Workspace, run: PipelineRun) -> None:
    """Apply the promotion policy to the outputs of `run`, unless the state has superseded it."""
    evaluation_path = run.get_directory(workspace) / ONLINE_EVALUATION_FILE
    log = EventLog.open(workspace, run.batch)
    context = promotion_policy.DailyRunContext(
        now=workspace.clock.now(),
        last_day=max(run.day, workspace.clock.get_yesterday()),
        settings=_reload_scenarios(workspace),
        configured_keys=set(run.configured),
        day=run.day,
        releases=read_run_manifests(workspace, run),
        online_evaluation=get_store(workspace).read_record(evaluation_path, OnlineEvaluation),
        event_counts={day: count_user_events(log.days[day]) for day in read_admitted_days(workspace, run)},
        holdout_lift=read_holdout_lift(workspace, run),
    )

    def apply_run(state: DeploymentState) -> DeploymentState:
        skip_reason = _find_skip_reason(state, run)
        if skip_reason:
            logger.info("Nothing is promoted: %s.", skip_reason)
            return apply_scenario_evaluations(state, {}, run.day, context)  # Edits of variants still apply.
        return promotion_policy.apply_daily_run(state, context).replace(day=run.day, batch=run.batch, run=run.id)

    apply_transition(workspace, apply_run)
