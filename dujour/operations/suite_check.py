"""The check of `dujour doctor` for a team's own Great Expectations suites."""

from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.validation.custom_checks import run_custom_suite
from dujour.data.validation.suite_files import load_suites
from dujour.data.validation.suite_runner import SuiteRunner


def check_suites(workspace: Workspace) -> str:
    """Run each suite on the latest complete day, and return a summary with examples of the unexpected values.

    Nothing is stored. Data that fails a valid suite is reported in the summary.

    Raises:
        UsageError: If a suite is invalid.
    """
    runner = SuiteRunner()
    suites = load_suites(workspace)
    summary = ", ".join(f"{suite.origin} ({len(suite.expectations):,} on {suite.table.name})" for suite in suites)
    log = EventLog.open(workspace)
    yesterday = workspace.clock.get_yesterday()
    day = max((log_day for log_day in log.days if log_day <= yesterday), default=None)
    if day is None:
        return f"{summary}. No day has been ingested, so they were not run."
    failures = [
        f"{finding.text}, such as {', '.join(repr(example[:80]) for example in examples)}" if examples else finding.text
        for suite in suites
        for finding, examples in run_custom_suite(runner, workspace, log, suite, day)
    ]
    return f"{summary}. On {day}, {'; '.join(failures) or 'every expectation holds'}."
