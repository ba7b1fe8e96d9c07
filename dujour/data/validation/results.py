"""Validates days and stores the results, which determine the days that may be used for training."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from dujour.core.base_model import FrozenModel, compute_digest
from dujour.core.errors import UsageError
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.validation.daily_statistics import compute_daily_statistics
from dujour.storage.factory import get_store

if TYPE_CHECKING:
    from dujour.data.validation.suite_runner import SuiteRunner


class DayValidationResult(FrozenModel):
    """One day's findings, by check. A waived check does not fail its day, even after late rows arrive."""

    counts: str  # The digest of the day's counts when it was validated.
    failed: dict[str, str] = {}
    warnings: dict[str, str] = {}
    waived: list[str] = []

    @property
    def blocking_failures(self) -> list[str]:
        """The text of each failed check that is not waived."""
        return [text for check, text in self.failed.items() if check not in self.waived]


class ValidationResults(FrozenModel):
    """The result of each validated day, and the days that `dujour accept` has accepted."""

    days: dict[date, DayValidationResult] = {}
    accepted: list[date] = []

    @property
    def failed_days(self) -> dict[date, list[str]]:
        """The blocking failures of each day that has any, oldest day first."""
        return {day: result.blocking_failures for day, result in sorted(self.days.items()) if result.blocking_failures}


def read_validation_results(workspace: Workspace) -> ValidationResults:
    return get_store(workspace).read_record(workspace.paths.validation_results, ValidationResults, ValidationResults())


def get_data_docs_directory(workspace: Workspace, day: date) -> Path:
    return workspace.paths.data_docs / str(day)


def _publish_data_docs(runner: "SuiteRunner", workspace: Workspace, day: date) -> None:
    store = get_store(workspace)
    directory = get_data_docs_directory(workspace, day)
    store.remove_path(directory)
    runner.build_data_docs(directory, run_name=str(day))
    store.push_path(directory)


def validate_days(workspace: Workspace, log: EventLog, day: date, *, waive_failures: bool) -> ValidationResults:
    """Validate `day` and each earlier day that is new, has changed or is failing, and return the stored results.

    With `waive_failures`, the checks that fail are recorded as waived. The Data Docs of `day` are rebuilt.

    Raises:
        UsageError: If a suite in `checks/` is invalid. No result is stored in that case.
    """
    from dujour.data.validation.custom_checks import validate_custom_suites
    from dujour.data.validation.expectations import validate_rows, validate_statistics
    from dujour.data.validation.suite_runner import SuiteRunner

    settings = workspace.settings
    runner = SuiteRunner()
    with get_store(workspace).acquire_lock(workspace.paths.validation_results):
        stored = read_validation_results(workspace)
        # The result of a day whose rows have all been retracted is dropped.
        results = {
            other_day: result
            for other_day, result in stored.days.items()
            if other_day in log.days or result.counts == compute_digest(None)
        }
        count_digests = {
            other_day: compute_digest(log.days.get(other_day)) for other_day in (*log.days, day) if other_day <= day
        }
        pending_days = [
            other_day
            for other_day, digest in count_digests.items()
            if other_day == day
            or other_day not in results
            or results[other_day].counts != digest
            or results[other_day].blocking_failures
        ]
        attributes = settings.schema.events.declared_columns.use_stored_names().names
        statistics_by_day = {
            other_day: compute_daily_statistics(other_day, log.days, settings.checks.volume_ratio, attributes)
            for other_day in pending_days
        }
        findings = validate_statistics(runner, statistics_by_day, settings)
        # An earlier day's rows are read again only if its statistics no longer explain why it was rejected.
        recheck_days = [
            other_day
            for other_day in pending_days
            if other_day != day
            and other_day in results
            and results[other_day].blocking_failures
            and all(item.check in results[other_day].waived for item in findings[other_day] if item.critical)
        ]
        with open_engine(settings) as engine:
            for row_day, row_runner in [(day, runner), *((other_day, SuiteRunner()) for other_day in recheck_days)]:
                log.register_tables(engine, [row_day], ["events"], settings.schema.events.names)
                findings[row_day] += validate_rows(row_runner, engine.get_dataframe("stored_events"), settings)
        # A waived failure excludes no day, so a first run need not read years of history.
        earlier_days = [] if waive_failures else [other_day for other_day in pending_days if other_day != day]
        for other_day, finding in validate_custom_suites(runner, workspace, log, day, earlier_days):
            findings[other_day].append(finding)
        _publish_data_docs(runner, workspace, day)
        for other_day, day_findings in findings.items():
            failed = {finding.check: finding.text for finding in day_findings if finding.critical}
            waived_checks = set(results[other_day].waived) if other_day in results else set()
            if waive_failures:
                waived_checks.update(failed)
            results[other_day] = DayValidationResult(
                counts=count_digests[other_day],
                failed=failed,
                warnings={finding.check: finding.text for finding in day_findings if not finding.critical},
                waived=sorted(waived_checks),
            )
        stored = ValidationResults(days=results, accepted=stored.accepted)
        get_store(workspace).write_record(workspace.paths.validation_results, stored)
    return stored


def waive_day_failures(workspace: Workspace, day: date) -> list[str]:
    """Waive the failed checks of `day`, and return the text of those that were blocking it.

    Raises:
        UsageError: If `day` has not been validated.
    """
    with get_store(workspace).acquire_lock(workspace.paths.validation_results):
        stored = read_validation_results(workspace)
        if day not in stored.days:
            raise UsageError(
                f"{day} has not been validated, so there is nothing to accept.", f"Run `dujour run --day {day}`."
            )
        result = stored.days[day]
        if result.blocking_failures:
            waived_result = result.replace(waived=sorted({*result.waived, *result.failed}))
            get_store(workspace).write_record(
                workspace.paths.validation_results,
                ValidationResults(days=stored.days | {day: waived_result}, accepted=[*stored.accepted, day]),
            )
    return result.blocking_failures
