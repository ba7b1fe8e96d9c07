"""The `validate` step: selects the days that a run may train on."""

import logging
from datetime import date

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DataValidationError
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.validation.results import get_data_docs_directory, read_validation_results, validate_days
from dujour.deployment.state_store import read_state
from dujour.pipeline.run import PipelineRun
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_OUTPUT_FILE = "admitted.json"


class AdmittedDays(FrozenModel):
    days: list[date]


def read_admitted_days(workspace: Workspace, run: PipelineRun) -> list[date]:
    """Return the days up to `run.day` that did not fail validation."""
    return get_store(workspace).read_record(run.get_directory(workspace) / _OUTPUT_FILE, AdmittedDays).days


def validate_log(workspace: Workspace, run: PipelineRun) -> None:
    """Validate the days up to `run.day`, and write the admitted days to the run's directory.

    Raises:
        DataValidationError: If `run.day` fails validation, and `run` is not a backfill.
        UsageError: If a suite in `checks/` is invalid.
    """
    output_path = run.get_directory(workspace) / _OUTPUT_FILE
    if get_store(workspace).has_path(output_path):
        return
    log = EventLog.open(workspace, run.batch)
    previous_results = read_validation_results(workspace).days
    results = validate_days(workspace, log, run.day, waive_failures=read_state(workspace).champion is None)
    failed_days = results.failed_days
    if run.day in failed_days and not run.backfill:
        docs_address = get_store(workspace).get_address(get_data_docs_directory(workspace, run.day))
        raise DataValidationError(
            f"{run.day} failed validation: {'; '.join(failed_days[run.day])}. "
            "Nothing was trained, and the champion keeps serving.",
            f"Correct the log and run again, or override the checks with `dujour accept {run.day}`. "
            f"The Data Docs are in {docs_address}/index.html.",
        )
    for day, result in sorted(results.days.items()):
        if day == run.day or result != previous_results.get(day):
            for text in (result.failed | result.warnings).values():
                logger.warning("Warning for %s: %s.", day, text)
    excluded_days = [str(day) for day in failed_days if day <= run.day and day in log.days]
    if excluded_days:
        logger.warning(
            "These days failed validation, and are excluded until `dujour accept`: %s.", ", ".join(excluded_days)
        )
    admitted_days = [day for day in log.days if day <= run.day and day not in failed_days]
    get_store(workspace).write_record(output_path, AdmittedDays(days=admitted_days))
