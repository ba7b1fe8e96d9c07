"""Renders alerts for people. Commands and settings are in backticks."""

from typing import Any, NamedTuple

from dujour.features.feast.health import ERROR_MESSAGES, StoreStatus
from dujour.monitoring.alerts import Alert, AlertCode


class AlertText(NamedTuple):
    text: str
    remedy: str


_RERUN = "`dujour run{day_option}`"
_DISMISS = "If it is expected, run `dujour dismiss {code}`."
_CHECK_FILTERS = "Check the scenario's `filter`, the app's filters, and the places table for closures. " + _DISMISS

_TEMPLATES = {
    AlertCode.RECORD_UNREADABLE: ("The {check} check cannot read the workspace.", "Run `dujour doctor`."),
    AlertCode.ONLINE_STORE_EMPTY: ERROR_MESSAGES[StoreStatus.EMPTY],
    AlertCode.ONLINE_STORE_UNREACHABLE: ERROR_MESSAGES[StoreStatus.UNREACHABLE],
    AlertCode.RELEASE_NOT_LOADED: (
        "Release {release} of {recipe} does not load, so the role {role} serves the popularity fallback.",
        "Run `dujour doctor`, and see the server's log.",
    ),
    AlertCode.STALE_DAY: (
        "No run has finished for a day after {day}.",
        "Check that the logs arrive and that Airflow is up, or run `dujour run`. " + _DISMISS,
    ),
    AlertCode.RUN_TIMED_OUT: (
        "The scheduled run of {day} timed out: the day's log is missing, or far below its usual volume.",
        f"Once the log is there, run {_RERUN}. If it is complete as it is, first run `dujour accept {{day}}`.",
    ),
    AlertCode.RUN_KILLED: (
        "The run was killed in the step {step}.",
        f"Run {_RERUN}, which resumes it. If nobody stopped it, check the host's memory.",
    ),
    AlertCode.RUN_STALLED: (
        "The run of {day} stopped before the step {step}, and has made no progress for over an hour.",
        f"See the run's tasks in Airflow, or run {_RERUN}.",
    ),
    AlertCode.STEP_FAILED: ("The step {step} failed.", f"Correct the cause, and run {_RERUN}."),
    AlertCode.TUNING_FAILED: (
        "The last tuning run {outcome}, so it proposed no challenger.",
        "Correct the cause, and run `dujour propose`. " + _DISMISS,
    ),
    AlertCode.DAY_REJECTED: (
        "{day} failed validation: {findings}.",
        "Correct its log and run `dujour run`, or override the checks with `dujour accept {day}`. "
        "To leave the day excluded, run `dujour dismiss {code}`.",
    ),
    AlertCode.DAY_NOT_RUN: ("The failed checks of {day} are waived, but the day has not been run.", f"Run {_RERUN}."),
    AlertCode.TABLE_HELD: (
        "The update of the {table} table is held: {findings}.",
        "Correct the file and run `dujour ingest`, or override the checks with `dujour accept {table}`.",
    ),
    AlertCode.ROLLED_BACK: (
        "The champion was rolled back automatically. {change}",
        "Look for the cause in the server's log, the data and the recipe. The next day's run deploys a new release. "
        "To clear this alert before then, run `dujour dismiss {code}`.",
    ),
    AlertCode.REFRESH_BLOCKED: (
        "The offline gate has blocked {blocked_count} refreshes of {recipe} ({role}), "
        "so its release of {day} still serves. {reason}",
        "See `dujour releases`, and correct the data or the recipe. {override}" + _DISMISS,
    ),
    AlertCode.APPROVAL_PENDING: ("{summary}", "Run {approve_command}, or {stop_command}."),
    AlertCode.EXPERIMENT_SUSPENDED: (
        "The experiment enrolls no user, because an arm was edited or removed.",
        "Undo the edit, or let the next run stop that arm.",
    ),
    AlertCode.VARIANT_MISSING: (
        "The promoted variant {variant} is not in the settings, so the scenario's own rules serve.",
        "Restore the variant. " + _DISMISS,
    ),
    AlertCode.WEBHOOK_FAILING: (
        "{message_count} messages have not reached the webhook.",
        "Correct `watch.webhook` or start its receiver. The next run or a running server sends them.",
    ),
    AlertCode.CLICK_RATE_DROP: (
        "The click rate fell to {value:.1%} on {day}, where {expected:.1%} is usual.",
        "Check that clicks still arrive with their `request_id`. If the fall followed a promotion, run "
        "`dujour rollback`, and if it followed an edit of the scenario, undo that. " + _DISMISS,
    ),
    AlertCode.EMPTY_LISTS: ("{value:.0%} of lists were empty on {day}, where {expected:.0%} is usual.", _CHECK_FILTERS),
    AlertCode.SHORT_LISTS: (
        "{value:.0%} of lists were shorter than requested on {day}, where {expected:.0%} is usual.",
        _CHECK_FILTERS,
    ),
    AlertCode.FALLBACK_RISE: (
        "{value:.0%} of lists were cold-start fallbacks on {day}, where {expected:.0%} is usual.",
        "Check that requests use the same user ids as the logs. " + _DISMISS,
    ),
    AlertCode.FAILURE_FALLBACKS: (
        "{value:.0%} of lists on {day} were fallbacks that a failure of the model or the online store caused.",
        "Run `dujour doctor`, and see the server's log. If the outage is over, run `dujour dismiss {code}`.",
    ),
    AlertCode.COVERAGE_DROP: (
        "The lists of {day} had {value:,.0f} distinct places, where {expected:,.0f} is usual.",
        "Check the scenario's rules and the places table, or run `dujour rollback`. " + _DISMISS,
    ),
    AlertCode.SCORE_DRIFT: (
        "The distribution of scores drifted by {value:.2f} on {day}, where at most {expected:.2f} is usual.",
        "Check the scenario's boosts, and the release in `dujour releases`. " + _DISMISS,
    ),
    AlertCode.FEATURE_DRIFT: (
        "The distribution of these features drifted on {day}: {features}.",
        "Check their sources for a changed unit, encoding or query, and run `dujour run`. " + _DISMISS,
    ),
}


def render_alert(alert: Alert, *, include_detail: bool = True) -> AlertText:
    """Return what is wrong and what to do. Without `include_detail`, the text quotes no error message."""
    parameters = alert.parameters
    values = {name: "; ".join(value) if isinstance(value, list) else value for name, value in parameters.items()}
    values["code"] = alert.code
    values["day_option"] = f" --day {parameters['day']}" if parameters.get("day") else ""
    is_champion = parameters.get("role") == "champion"
    values["override"] = f"To override the gate, run `dujour promote {parameters['recipe']}`. " if is_champion else ""
    text_template, remedy_template = _TEMPLATES[alert.code]
    text = text_template.format_map(values)
    if alert.scenario:
        text = f"Scenario {alert.scenario}: {text}"
    if include_detail and alert.detail:
        text = f"{text} {alert.detail}"
    return AlertText(text, remedy_template.format_map(values))


def describe_alert(alert: Alert) -> dict[str, Any]:
    """Return the JSON object of `alert`, with its `text` and `remedy`."""
    return {
        "id": alert.id,
        "code": alert.code,
        "severity": alert.code.severity,
        "scenario": alert.scenario,
        "parameters": alert.parameters,
        **render_alert(alert)._asdict(),
    }
