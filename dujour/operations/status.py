"""Reads what is in production, for `dujour status`, `dujour releases` and the Python API."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from dujour.core.workspace import Workspace
from dujour.data.validation.results import read_validation_results
from dujour.deployment.arm import Arm
from dujour.deployment.scenario_status import describe_scenarios
from dujour.deployment.state import DeploymentState
from dujour.deployment.state_store import read_state
from dujour.monitoring.alert_text import describe_alert
from dujour.monitoring.alerts import Alert
from dujour.monitoring.attention import find_alerts
from dujour.registry.releases import Manifest, OfflineGateResult, ReleaseRegistry

RECENT_ITEM_COUNT = 5


def _describe_arm(arm: Arm) -> dict[str, Any]:
    return {"recipe": arm.recipe.name, "release": arm.release, "day": arm.day}


def describe_holdout(state: DeploymentState) -> dict[str, Any] | None:
    """Return the `holdout` object of `dujour status --json` and `dujour experiment show --json`."""
    holdout = state.holdout
    if holdout is None:
        return None
    return _describe_arm(holdout.arm) | {
        "share": holdout.fraction,
        "start_day": holdout.start_day,
        "lift": holdout.lift,
    }


@dataclass(frozen=True)
class WorkspaceStatus:
    """The deployment state, and what needs attention."""

    state: DeploymentState
    failed_days: dict[date, list[str]]
    alerts: list[Alert]
    scenarios: dict[str, dict[str, Any]]  # the result of `describe_scenarios`

    @property
    def challenger_fractions(self) -> dict[str, float]:
        """The fraction of users of each active challenger, by role."""
        experiment = self.state.experiment
        return (
            {role: experiment.get_user_fraction(role) for role in experiment.active_challengers} if experiment else {}
        )

    @property
    def holdback_arm(self) -> Arm | None:
        """The previous release, while a gradual rollout leaves some users on it."""
        rollout = self.state.rollout
        return rollout.previous if rollout.holdback_fraction else None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `dujour status --json`."""
        state = self.state
        held_back = None
        if self.holdback_arm:
            held_back = _describe_arm(self.holdback_arm) | {"share": state.rollout.holdback_fraction}
        return {
            "day": state.day,
            "champion": _describe_arm(state.champion) if state.champion else None,
            "challengers": [
                _describe_arm(state.arms[role]) | {"share": fraction, "testing": bool(state.running_experiment)}
                for role, fraction in self.challenger_fractions.items()
            ],
            "held_back": held_back,
            "similar": _describe_arm(state.similar) if state.similar else None,
            "scenarios": self.scenarios,
            "basis": state.promotion_rule_text,
            "barred": state.denylist,
            "refused_days": self.failed_days,
            "holdout": describe_holdout(state),
            "proposals": [proposal.to_dict() for proposal in state.proposals],
            "alerts": list(map(describe_alert, self.alerts)),
            "changes": state.changes[-RECENT_ITEM_COUNT:],
        }


def read_status(workspace: Workspace) -> WorkspaceStatus:
    """Return the status of `workspace`. An unreadable event log is one of its alerts, and raises nothing."""
    state = read_state(workspace)
    failed_days = read_validation_results(workspace).failed_days
    scenarios = describe_scenarios(state, workspace.settings)
    return WorkspaceStatus(state, failed_days, find_alerts(workspace), scenarios)


def describe_offline_result(result: OfflineGateResult) -> dict[str, Any]:
    return result.model_dump() | {"passed": result.passed, "reasons": result.reasons}


def describe_releases(workspace: Workspace) -> list[dict[str, Any]]:
    """Return the records of `dujour releases --json`."""
    registry = ReleaseRegistry(workspace)
    arms = read_state(workspace).arms

    def describe_release(manifest: Manifest) -> dict[str, Any]:
        return {
            "release": manifest.number,
            "recipe": manifest.recipe.name,
            "day": manifest.day,
            "roles": [role for role, arm in arms.items() if arm.release == manifest.number],
            "path": registry.get_path(manifest.number),
            "train_seconds": manifest.train_seconds,
            "training": manifest.training,
            "recall": manifest.recall,
            "drift": manifest.drift,
            "offline": describe_offline_result(manifest.offline),
        }

    return [describe_release(manifest) for manifest in registry.list_manifests()]
