"""Decides what needs attention, for `dujour status`, the dashboard, the webhook and Prometheus."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from dujour.core.base_model import FrozenModel
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.deployment.arm import Arm
from dujour.monitoring import deployment_checks, metric_checks, run_checks
from dujour.monitoring.alerts import Alert, AlertCode, create_alert
from dujour.storage.factory import get_store

_MAX_DISMISSED_COUNT = 500


class _DismissedAlerts(FrozenModel):
    ids: list[str] = []


def find_alerts(workspace: Workspace, unloaded_arms: Mapping[str, Arm] | None = None) -> list[Alert]:
    """Return the problems that need an operator's action, in the order of `AlertCode`, except the dismissed ones.

    A check that cannot read its input yields RECORD_UNREADABLE, and the other checks still run.

    Args:
        workspace: The workspace to check.
        unloaded_arms: By role, the deployed arms that the calling server has failed to load.
    """
    checks: dict[str, Callable[[Workspace], Iterable[Alert]]] = {
        "online store": deployment_checks.check_online_store,
        "deployment": partial(deployment_checks.check_deployment, unloaded_arms=unloaded_arms or {}),
        "run": run_checks.check_runs,
        "stored log": run_checks.check_held_tables,
        "webhook": deployment_checks.check_webhook,
        "metrics": metric_checks.check_metrics,
    }
    alerts: list[Alert] = []
    dismissed_ids: list[str] = []

    def report_error(check_name: str, error: Exception) -> None:
        if str(error) not in (alert.detail for alert in alerts):  # An outage of the store fails every check alike.
            occurrence = f"{check_name} {workspace.clock.get_yesterday()}"
            alerts.append(create_alert(AlertCode.RECORD_UNREADABLE, occurrence, detail=str(error), check=check_name))

    for name, run_check in checks.items():
        try:
            alerts.extend(run_check(workspace))
        except (DujourError, OSError) as error:
            report_error(name, error)
    try:
        path = workspace.paths.dismissed_alerts
        dismissed_ids = get_store(workspace).read_record(path, _DismissedAlerts, _DismissedAlerts()).ids
    except (DujourError, OSError) as error:
        report_error("dismissal", error)
    active_alerts = [alert for alert in alerts if alert.id not in dismissed_ids]
    return sorted(active_alerts, key=lambda alert: list(AlertCode).index(alert.code))


def dismiss_alerts(workspace: Workspace, selector: str) -> list[Alert]:
    """Hide and return the current alerts whose code or id is `selector`. A new occurrence is shown again."""
    alerts = [alert for alert in find_alerts(workspace) if selector in (alert.code, alert.id)]

    def add_ids(dismissed: _DismissedAlerts) -> _DismissedAlerts:
        return _DismissedAlerts(ids=[*dismissed.ids, *(alert.id for alert in alerts)][-_MAX_DISMISSED_COUNT:])

    get_store(workspace).update_record(workspace.paths.dismissed_alerts, _DismissedAlerts(), add_ids)
    return alerts
