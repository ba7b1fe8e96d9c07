"""The global holdout: users who always get `popular`, as the control group for the total lift."""

from datetime import date

from dujour.core.experiment_results import ArmStatistics, LiftInterval, format_lift
from dujour.deployment.arm import Arm
from dujour.deployment.validated_model import ValidatedModel

HOLDOUT = "holdout"  # the role, and the `arm` of its impressions


class HoldoutLift(ValidatedModel):
    """The comparison of all other users with the holdout, from `first_day` to `last_day`."""

    metric: str  # the metric's label, such as "click rate"
    first_day: date
    last_day: date
    holdout: ArmStatistics
    others: ArmStatistics
    lift: float | None = None  # None if there are too few users or responses
    interval: LiftInterval | None = None  # at the level `experiment.alpha`


class Holdout(ValidatedModel):
    """`fraction` of the users get `arm`, a release of `popular`, and are in no experiment."""

    arm: Arm
    fraction: float
    start_day: date  # the first day with this `fraction`
    lift: HoldoutLift | None = None

    @property
    def summary(self) -> str:
        """A message with the total lift and its interval, or the reason why there is none."""
        result = self.lift
        if result is None or result.lift is None:
            return (
                f"The total lift over {self.arm.name} is not known yet: the holdout of {self.fraction * 100:g}% of "
                f"users, which began on {self.start_day}, has too few users or responses."
            )
        return (
            f"The total lift in {result.metric} over {self.arm.name} is {format_lift(result)}, from {result.first_day} "
            f"to {result.last_day}: {result.others.users:,} users against {result.holdout.users:,} in the holdout."
        )
