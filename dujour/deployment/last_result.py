"""The record of a recipe's last test that it did not win."""

from datetime import date
from typing import Literal

from dujour.deployment.validated_model import ValidatedModel

NonWinOutcome = Literal["tie", "loss"]


class LastResult(ValidatedModel):
    """It orders the queue of challengers, and marks the recipe's entry in the denylist as one that expires."""

    outcome: NonWinOutcome
    day: date  # the last day of the log that the test read
    has_trailed_offline: bool = False  # whether on some day since, it has not significantly beaten the champion offline
