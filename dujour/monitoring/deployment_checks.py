"""Finds the alerts about what serves: the releases, the online store and the webhook."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from dujour.core.workspace import Workspace
from dujour.deployment.arm import Arm
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.deployment.variant import get_variant_keys, list_variants
from dujour.deployment.webhook import count_undelivered_messages
from dujour.features.feast.health import StoreStatus, get_store_status
from dujour.features.offline_store import read_online_state
from dujour.monitoring.alerts import Alert, AlertCode, create_alert
from dujour.registry.releases import ReleaseRegistry

STALE_AFTER = timedelta(hours=36)  # A run starts 2 hours after its day, and may wait 6 more for the logs.
CATCH_UP_PERIOD = timedelta(hours=24)
MIN_BLOCKED_REFRESHES = 2  # The offline gate is a statistical test, so it blocks a single healthy release by chance.

_CODE_BY_STORE_STATUS = {
    StoreStatus.EMPTY: AlertCode.ONLINE_STORE_EMPTY,
    StoreStatus.UNREACHABLE: AlertCode.ONLINE_STORE_UNREACHABLE,
}


def check_online_store(workspace: Workspace) -> Iterator[Alert]:
    online_state = read_online_state(workspace)
    code = _CODE_BY_STORE_STATUS.get(get_store_status(workspace, online_state.day)) if online_state.day else None
    if code:
        yield create_alert(code, f"{online_state.day} {online_state.revision}")


def check_webhook(workspace: Workspace) -> Iterator[Alert]:
    message_count = count_undelivered_messages(workspace) if workspace.settings.watch.webhook else 0
    if message_count:
        yield create_alert(AlertCode.WEBHOOK_FAILING, workspace.clock.get_yesterday(), message_count=message_count)


def _check_staleness(workspace: Workspace, state: DeploymentState) -> Iterator[Alert]:
    """Yield STALE_DAY, unless the champion has just been trained, as it is while past days are being run."""
    now = workspace.clock.now()
    if state.day is None or state.champion is None or now - workspace.clock.get_day_end(state.day) <= STALE_AFTER:
        return
    trained_at = ReleaseRegistry(workspace).read_manifest(state.champion.release).created
    if abs(now - trained_at) > CATCH_UP_PERIOD:
        yield create_alert(AlertCode.STALE_DAY, state.day, day=state.day)


def _check_rollback(state: DeploymentState) -> Iterator[Alert]:
    """Yield ROLLED_BACK if the champion's last replacement was an automatic rollback, and no later day has been run."""
    replacements = [
        change for change in state.changes if change.notice in ("promotion", "rollback") and not change.scenario
    ]
    if replacements and replacements[-1].is_automatic_rollback and state.frozen_through == state.day:
        yield create_alert(AlertCode.ROLLED_BACK, replacements[-1].at, change=replacements[-1].text)


def _check_refresh(workspace: Workspace, state: DeploymentState, role: str) -> Iterator[Alert]:
    """Yield REFRESH_BLOCKED if the recipe of `role` has undeployed releases of at least MIN_BLOCKED_REFRESHES days."""
    arm = state.arms.get(role)
    if arm is None or state.day is None or state.frozen_through == state.day:
        return
    if (state.day - arm.day).days < MIN_BLOCKED_REFRESHES:
        return
    releases_by_day = {
        manifest.day: manifest
        for manifest in ReleaseRegistry(workspace).list_manifests()
        if manifest.recipe.key == arm.recipe.key and arm.day < manifest.day <= state.day
    }
    if len(releases_by_day) < MIN_BLOCKED_REFRESHES:
        return
    gate_result = releases_by_day[max(releases_by_day)].offline
    if role == "champion":
        reason = (
            "A challenger is blocked, and arms are refreshed together." if gate_result.passed else gate_result.reason
        )
    else:
        reason = gate_result.reasons
    yield create_alert(
        AlertCode.REFRESH_BLOCKED,
        f"{role} {arm.release}",
        role=role,
        recipe=arm.recipe.name,
        day=arm.day,
        blocked_count=len(releases_by_day),
        reason=reason,
    )


def _check_scenarios(workspace: Workspace, state: DeploymentState) -> Iterator[Alert]:
    """Yield an alert for each scenario whose settings conflict with its deployment."""
    for scenario, deployment in state.scenarios.items():
        variants = list_variants(workspace.settings, scenario)
        if deployment.experiment and not deployment.experiment.is_configured(get_variant_keys(variants)):
            yield create_alert(AlertCode.EXPERIMENT_SUSPENDED, deployment.experiment.id, scenario)
        elif variants and deployment.variant not in variants:
            yield create_alert(AlertCode.VARIANT_MISSING, deployment.variant, scenario, variant=deployment.variant)


def check_deployment(workspace: Workspace, unloaded_arms: Mapping[str, Arm]) -> Iterator[Alert]:
    """Yield the alerts about the deployment state, and one for each of `unloaded_arms`."""
    for role, arm in unloaded_arms.items():
        occurrence = f"{role} {arm.release}"
        yield create_alert(
            AlertCode.RELEASE_NOT_LOADED, occurrence, role=role, recipe=arm.recipe.name, release=arm.release
        )
    state = read_state(workspace)
    yield from _check_rollback(state)
    yield from _check_scenarios(workspace, state)
    for experiment in state.experiments:
        if experiment.winner:
            yield create_alert(
                AlertCode.APPROVAL_PENDING,
                experiment.id,
                experiment.scenario,
                summary=experiment.winner_summary,
                approve_command=experiment.format_command("approve"),
                stop_command=experiment.format_command("stop"),
            )
    yield from _check_refresh(workspace, state, "champion")
    if state.similar != state.champion:
        yield from _check_refresh(workspace, state, "similar")
    yield from _check_staleness(workspace, state)
