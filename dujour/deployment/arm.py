"""An arm: a recipe with the release that serves it."""

from datetime import date

from dujour.deployment.validated_model import ValidatedModel
from dujour.registry.recipes import StoredRecipe


class Arm(ValidatedModel):
    """A recipe and its deployed release. It stores the user's values, so edits to the recipe file do not affect it."""

    recipe: StoredRecipe
    release: int
    day: date

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def key(self) -> str:
        return self.recipe.key

    def __str__(self) -> str:
        return f"{self.recipe.name}, release {self.release}"


def get_challenger_roles(count: int) -> list[str]:
    """Return the first `count` of the roles `challenger`, `challenger2`, and so on."""
    return [f"challenger{number if number > 1 else ''}" for number in range(1, count + 1)]
