"""State transitions that exclude a recipe from automatic selection, and record the result that excluded it."""

from datetime import date

from dujour.deployment.last_result import LastResult, NonWinOutcome
from dujour.deployment.state import DeploymentState
from dujour.registry.recipes import Recipe


def get_denylist_key(recipe: Recipe, role: str) -> str:
    """Return the key in `state.denylist`. It depends on `role`, since a recipe can lose one role and win the other."""
    return recipe.key if role == "champion" else f"{recipe.key} for similar users"


def denylist_recipe(state: DeploymentState, recipe: Recipe, role: str, reason: str | None) -> DeploymentState:
    """Exclude `recipe` from automatic selection for `role`, or allow it again if `reason` is None.

    The entry expires only if `record_result` follows.
    """
    recipe_key = get_denylist_key(recipe, role)
    reasons_by_key = state.denylist | {recipe_key: reason}
    return state.replace(
        denylist={key: text for key, text in reasons_by_key.items() if text},
        last_results={key: result for key, result in state.last_results.items() if key != recipe_key},
    )


def record_result(
    state: DeploymentState, recipe: Recipe, role: str, outcome: NonWinOutcome, day: date
) -> DeploymentState:
    """Record that `recipe` tied or lost for `role`, in a test that read the log up to `day`."""
    result = LastResult(outcome=outcome, day=day)
    return state.replace(last_results=state.last_results | {get_denylist_key(recipe, role): result})
