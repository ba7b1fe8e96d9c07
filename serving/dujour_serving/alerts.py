"""Evaluates the alerts in an API worker, which also knows the releases that it has failed to load."""

from dataclasses import replace

from dujour.core.workspace import Workspace
from dujour.deployment.arm import Arm
from dujour.monitoring.alerts import Alert
from dujour.monitoring.attention import find_alerts
from dujour.monitoring.notifications import send_alerts
from dujour.recommend.serving_context import ServingContext


def _find_unloaded_arms(context: ServingContext | None) -> dict[str, Arm]:
    """Return the deployed arms that `context` has failed to load, by role."""
    if context is None:
        return {}
    return {role: arm for role, arm in context.state.arms.items() if context.roles[role].arm is None}


def _use_served_settings(workspace: Workspace, context: ServingContext | None) -> Workspace:
    """Return `workspace` with the scenarios that the worker has reloaded since it started."""
    return replace(workspace, settings=context.settings) if context else workspace


def find_server_alerts(workspace: Workspace, context: ServingContext | None) -> list[Alert]:
    return find_alerts(_use_served_settings(workspace, context), _find_unloaded_arms(context))


def send_server_alerts(workspace: Workspace, context: ServingContext | None) -> None:
    send_alerts(_use_served_settings(workspace, context), _find_unloaded_arms(context))
