"""Sends each new alert to the webhook once."""

import logging
from collections.abc import Mapping

from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.deployment.arm import Arm
from dujour.deployment.webhook import WebhookMessage, send_notifications
from dujour.monitoring.alert_text import render_alert
from dujour.monitoring.alerts import Alert, AlertCode
from dujour.monitoring.attention import find_alerts

logger = logging.getLogger(__name__)

_REFUSAL_CODES = {AlertCode.DAY_REJECTED, AlertCode.TABLE_HELD}
_UNSENT_CODES = {
    AlertCode.ROLLED_BACK,  # The webhook receives the state change that causes this one, and the next.
    AlertCode.APPROVAL_PENDING,
    AlertCode.DAY_NOT_RUN,  # An operator has just caused it.
    AlertCode.WEBHOOK_FAILING,
}


def _build_message(workspace: Workspace, alert: Alert) -> WebhookMessage:
    return WebhookMessage(
        id=f"refused-{alert.occurrence}" if alert.code is AlertCode.DAY_REJECTED else alert.id,
        kind="refused" if alert.code in _REFUSAL_CODES else "alert",
        at=workspace.clock.now(),
        text=" ".join(render_alert(alert, include_detail=False)),
        scenario=alert.scenario,
        code=alert.code,
    )


def send_alerts(workspace: Workspace, unloaded_arms: Mapping[str, Arm] | None = None) -> None:
    """Send the undelivered messages and the alerts that have not been sent. A failure is logged, and raises nothing."""
    if not workspace.settings.watch.webhook:
        return
    alerts = [alert for alert in find_alerts(workspace, unloaded_arms) if alert.code not in _UNSENT_CODES]
    try:
        send_notifications(workspace, [_build_message(workspace, alert) for alert in alerts])
    except (DujourError, OSError) as error:
        logger.warning("Cannot send alerts to the webhook. %s", error)
