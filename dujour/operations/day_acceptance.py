"""`dujour accept DAY`."""

from datetime import date

from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.validation.results import read_validation_results, validate_days, waive_day_failures
from dujour.deployment.run_status import read_run_statuses


def accept_day(workspace: Workspace, day: date) -> list[str]:
    """Waive the failed checks of `day`, and return the text of those that were blocking it.

    A complete day that no run has reached, such as one that a scheduled run waits for, is validated first.

    Raises:
        UsageError: If `day` has not been validated, and has neither rows nor a scheduled run that waits for it.
    """
    if day not in read_validation_results(workspace).days and day <= workspace.clock.get_yesterday():
        log = EventLog.open(workspace)
        if day in log.days or any(status.day == day for status in read_run_statuses(workspace).starts):
            validate_days(workspace, log, day, waive_failures=False)
    return waive_day_failures(workspace, day)
