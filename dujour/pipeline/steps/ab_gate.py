"""The `ab_gate` step: analyzes the running A/B tests and the global holdout."""

import logging

from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.deployment.holdout import HoldoutLift
from dujour.deployment.state_store import read_state
from dujour.experiments.analyzer import ExperimentAnalyzer
from dujour.experiments.holdout_lift import compute_holdout_lift
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.steps.validate import read_admitted_days
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

ONLINE_EVALUATION_FILE = "looks.json"
_HOLDOUT_FILE = "holdout.json"


def read_holdout_lift(workspace: Workspace, run: PipelineRun) -> HoldoutLift | None:
    """Return the total lift as of `run.day`, or None if the run has not measured one."""
    store = get_store(workspace)
    path = run.get_directory(workspace) / _HOLDOUT_FILE
    return store.read_record(path, HoldoutLift) if store.has_path(path) else None


def analyze_experiment(workspace: Workspace, run: PipelineRun) -> None:
    """Write the online evaluation of `run.day` to the run's directory, for the `promote` step."""
    output_path = run.get_directory(workspace) / ONLINE_EVALUATION_FILE
    if get_store(workspace).has_path(output_path):
        return
    state = read_state(workspace)
    config = workspace.settings.experiment
    log = EventLog.open(workspace, run.batch)
    days = read_admitted_days(workspace, run)
    with open_duckdb(workspace.settings.logs.timezone, limit_memory=True) as db:
        evaluation = ExperimentAnalyzer(db, log, days).compute_online_evaluation(state, config, run.day)
        holdout_lift = compute_holdout_lift(db, log, days, state.holdout, config) if state.holdout else None
    if holdout_lift:
        get_store(workspace).write_record(run.get_directory(workspace) / _HOLDOUT_FILE, holdout_lift)
    for analysis in evaluation.interim_analyses:
        logger.info("A/B gate, %s: %s. %s", analysis.arm, analysis.decision, analysis.reason)
    get_store(workspace).write_record(output_path, evaluation)
