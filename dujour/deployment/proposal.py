"""The record of a challenger that automatic tuning has proposed."""

import json
from datetime import date
from typing import Any

from dujour.deployment.validated_model import ValidatedModel
from dujour.registry.recipes import StoredRecipe


class Proposal(ValidatedModel):
    """A recipe that has no file, and that the daily run trains for as long as the state lists it."""

    recipe: StoredRecipe
    day: date
    tuned_name: str  # the recipe to which `overrides` were applied: the original, or one of its sources
    overrides: dict[str, Any]
    metric_name: str
    baseline_score: float  # on the validation days, without `overrides`
    score: float
    trial_count: int

    @property
    def summary(self) -> str:
        """A message with the changed settings and the validation scores."""
        changes = ", ".join(f"{key} = {json.dumps(value, default=str)}" for key, value in self.overrides.items())
        return (
            f"{self.recipe.name} changes {self.tuned_name} to {changes}. In the search of {self.day} "
            f"(trials: {self.trial_count}), its validation {self.metric_name} is {self.score:.4f}, "
            f"against {self.baseline_score:.4f}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields for JSON output, in which the recipe is only its name."""
        return {"recipe": self.recipe.name, **self.model_dump(exclude={"recipe"})}
