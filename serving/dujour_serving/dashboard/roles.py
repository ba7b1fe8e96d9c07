"""The roles that serve users, with their titles and their shares of the traffic."""

from dujour.deployment.arm import Arm
from dujour.deployment.assignment import CHAMPION, STANDBY
from dujour.deployment.holdout import HOLDOUT
from dujour.deployment.rollout import Canary, Holdback
from dujour.deployment.state import DeploymentState
from dujour_serving.dashboard.rendering import format_percentage

SIMILAR = "similar"

_ROLE_TITLES = {STANDBY: "Previous release", SIMILAR: "Similar users and places"}


def get_serving_arms(state: DeploymentState) -> dict[str, Arm]:
    """Return the arm of each role that has traffic, including the previous release during a refresh's rollout."""
    if isinstance(state.rollout, Holdback | Canary):
        return {CHAMPION: state.arms[CHAMPION], STANDBY: state.rollout.previous} | state.arms
    return state.arms


def get_role_title(role: str) -> str:
    """Return a title such as "Champion" or "Challenger 2"."""
    return _ROLE_TITLES.get(role) or role.replace("challenger", "Challenger ").strip().capitalize()


def describe_traffic(role: str, state: DeploymentState) -> str:
    """Return a sentence that says which users `role` serves, or "" if it serves all those that no other role does."""
    experiment = state.experiment
    if experiment and role in experiment.active_challengers:
        percentage = format_percentage(experiment.get_user_fraction(role))
        if experiment.kind == "interleaving":
            return f"Interleaved with the champion for {percentage} of users."
        return f"Serves {'similar users to ' if experiment.role == SIMILAR else ''}{percentage} of users."
    if role == STANDBY:
        percentage = format_percentage(state.rollout.holdback_fraction)
        return f"Serves {percentage} of the champion's users until the next run, to check the refresh."
    if role == HOLDOUT and state.holdout:
        return f"Serves {format_percentage(state.holdout.fraction)} of users, to measure the total lift."
    return ""
