"""The `monitor` step: stores the day's serving metrics and drift."""

from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.monitoring.daily_update import update_daily_metrics
from dujour.pipeline.run import PipelineRun


def record_metrics(workspace: Workspace, run: PipelineRun) -> None:
    """Update the metrics up to `run.day`. It needs no output of another step, so it also follows a failed one."""
    update_daily_metrics(workspace, EventLog.open(workspace, run.batch), run.day)
