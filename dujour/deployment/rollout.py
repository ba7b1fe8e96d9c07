"""The rollout of the champion's latest refresh, as a state machine.

| From | Event | To |
|---|---|---|
| Any but `CanaryPending` | A refresh | `Holdback` |
| `CanaryPending` | A refresh | `Canary` |
| `Canary` | A rerun of its day | `Canary` |
| `Holdback`, `Canary` | A later day's run finds a collapse | `CanaryPending` |
| `Holdback`, `Canary` | A later day's run finds no collapse | `Steady`, before that run's refresh |
| `Steady`, `Holdback` | A rollback, or a challenger's promotion | `Steady` |
| `CanaryPending`, `Canary` | A rollback, or a challenger's promotion | `CanaryPending` |
| Any | `dujour promote` | `Steady` |

Before the first feedback, or with `watch.holdback = 0`, every refresh leads to `Steady`.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dujour.deployment.arm import Arm
from dujour.deployment.validated_model import ValidatedModel


class Steady(ValidatedModel):
    """The champion's release serves all of the champion's users."""

    name: Literal["steady"] = "steady"
    previous: Arm | None = None  # the release that the refresh replaced, or None if there has been no refresh
    holdback_fraction: ClassVar[float] = 0


class Holdback(ValidatedModel):
    """A control group, `holdback_fraction` of the users, stays on the `previous` release for a day."""

    name: Literal["holdback"] = "holdback"
    previous: Arm
    holdback_fraction: float = Field(gt=0, le=0.5)


class CanaryPending(ValidatedModel):
    """A refresh has collapsed and was rolled back. The next refresh is a canary."""

    name: Literal["canary_pending"] = "canary_pending"
    previous: ClassVar[None] = None
    holdback_fraction: ClassVar[float] = 0


class Canary(ValidatedModel):
    """The champion's release serves a small group for a day, and `holdback_fraction` of the users get `previous`."""

    name: Literal["canary"] = "canary"
    previous: Arm
    holdback_fraction: float = Field(ge=0.5, le=1)


Rollout = Annotated[Steady | Holdback | CanaryPending | Canary, Field(discriminator="name")]


def is_in_canary_mode(rollout: Rollout) -> bool:
    """Return whether a refresh has collapsed, and no later one has yet served for a day."""
    return isinstance(rollout, CanaryPending | Canary)


def start_rollout(rollout: Rollout, previous: Arm, holdback_fraction: float) -> Rollout:
    """Return the state after a refresh whose control is `previous`. A canary swaps the sizes of the two groups."""
    if holdback_fraction == 0:
        return Steady(previous=previous)
    if is_in_canary_mode(rollout):
        return Canary(previous=previous, holdback_fraction=1 - holdback_fraction)
    return Holdback(previous=previous, holdback_fraction=holdback_fraction)


def complete_rollout(rollout: Rollout) -> Rollout:
    """Return the state after the champion's release has served for a day without a collapse."""
    return Steady(previous=rollout.previous) if isinstance(rollout, Holdback | Canary) else rollout


def abort_rollout(rollout: Rollout) -> Rollout:
    """Return the state after a rollback or a challenger's promotion has replaced the champion's release."""
    return CanaryPending() if is_in_canary_mode(rollout) else Steady()
