"""The first page: what needs attention, which releases serve, the current tests and the latest run."""

from datetime import timedelta
from typing import Any

from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.deployment.run_status import read_latest_steps
from dujour.deployment.state_store import read_state
from dujour.monitoring.alert_text import render_alert
from dujour.monitoring.alerts import AlertCode
from dujour.monitoring.metrics import read_daily_metrics
from dujour.recommend.serving_context import ServingContext
from dujour_serving.alerts import find_server_alerts
from dujour_serving.dashboard.experiments_page import summarize_experiment
from dujour_serving.dashboard.monitoring_page import build_click_rate_chart
from dujour_serving.dashboard.roles import describe_traffic, get_role_title, get_serving_arms

CHANGE_COUNT = 6


def _read_overview(workspace: Workspace) -> dict[str, Any]:
    state = read_state(workspace)
    clock = workspace.clock
    champion_age = clock.now() - clock.get_day_end(state.champion.day) if state.champion else timedelta()
    click_rate_chart, color_order = build_click_rate_chart(read_daily_metrics(workspace))
    return {
        "state": state,
        "roles": [
            {"name": role, "title": get_role_title(role), "arm": arm, "traffic": describe_traffic(role, state)}
            for role, arm in get_serving_arms(state).items()
        ],
        "age_hours": max(0, int(champion_age / timedelta(hours=1))),
        "experiment_summaries": list(map(summarize_experiment, state.experiments)),
        "click_rate_chart": click_rate_chart,
        "color_order": color_order,
        "steps": read_latest_steps(workspace),
        "changes": state.changes[::-1][:CHANGE_COUNT],
    }


def build_today_page(workspace: Workspace, context: ServingContext | None) -> dict[str, Any]:
    """Return the variables of `today.html`. If a record is unreadable, `state` is None and an alert names it."""
    alerts = find_server_alerts(workspace, context)
    variables = {"alerts": [(alert.code, render_alert(alert)) for alert in alerts]}
    try:
        return variables | _read_overview(workspace)
    except DujourError:
        if all(alert.code is not AlertCode.RECORD_UNREADABLE for alert in alerts):
            raise
        return variables | {"state": None}
