"""Routes a request to the user's assigned arm, and interleaves two arms' lists during an interleaving pre-test."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from dujour.core.fallback import FallbackReason
from dujour.core.response_models import ArmName
from dujour.deployment.assignment import BOTH, CHAMPION, STANDBY, ArmAssignment
from dujour.deployment.holdout import HOLDOUT
from dujour.recommend.candidates import NO_CANDIDATES, Candidates
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.interleaving import interleave_team_draft

_ARM_NAMES: dict[str, ArmName] = {CHAMPION: "champion", STANDBY: "champion", HOLDOUT: "holdout"}
_interleaving_rng = Random()


class RankedList(NamedTuple):
    """The list that one deployed model returned."""

    deployed_model: DeployedModel
    scores: dict[Any, float]  # by catalog row for places and by id for users, in rank order
    fallback_reason: FallbackReason | None  # None if the list is from the model
    candidates: Candidates = NO_CANDIDATES  # the places of `scores`, with their sources
    explanations: Mapping[int, dict[str, Any]] = {}  # the response fields of `explain`, by catalog row


class RoutedResult(NamedTuple):
    """The list to return for a request, and what is needed to attribute feedback to it."""

    ranked_list: RankedList
    assignment: ArmAssignment
    origins: Sequence[tuple[str, int | None]]  # the arm and the release that produced each item
    request_id: str

    @property
    def attribution_fields(self) -> dict[str, Any]:
        """The `request_id` and `arm` fields of the response."""
        arm = _ARM_NAMES.get(self.assignment.arm, "challenger")
        return {"request_id": self.request_id, "arm": "interleaved" if self.assignment.interleaved else arm}


def route_request(assignment: ArmAssignment, rank_for_arm: Callable[[str], RankedList], k: int) -> RoutedResult:
    """Return the list of the assigned arm, interleaved with the champion's to `k` items if `assignment` says so."""
    arm_list = rank_for_arm(assignment.arm)
    arm_origin = (assignment.arm, arm_list.deployed_model.release)
    request_id = uuid.uuid4().hex
    if not assignment.interleaved:
        return RoutedResult(arm_list, assignment, [arm_origin] * len(arm_list.scores), request_id)
    champion_list = rank_for_arm(CHAMPION)
    origin_by_team = {0: (CHAMPION, champion_list.deployed_model.release), 1: arm_origin, None: (BOTH, None)}
    team_by_item = interleave_team_draft((list(champion_list.scores), list(arm_list.scores)), k, _interleaving_rng)
    # The scores of two models are not comparable, so the reciprocal rank replaces them.
    scores = {item: 1 / position for position, item in enumerate(team_by_item, 1)}
    origins = [origin_by_team[team] for team in team_by_item.values()]
    explanations = {**arm_list.explanations, **champion_list.explanations}
    interleaved_list = champion_list._replace(scores=scores, explanations=explanations)
    return RoutedResult(interleaved_list, assignment, origins, request_id)
