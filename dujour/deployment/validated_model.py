"""The base class of the deployment state and its parts."""

from typing import Any, Self

from dujour.core.base_model import FrozenModel


class ValidatedModel(FrozenModel):
    """A frozen model whose copies are validated, so that no transition can break its invariants."""

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the values of `fields`.

        Raises:
            ValidationError: If a name in `fields` is unknown, a value is invalid, or the copy breaks an invariant.
        """
        return self.model_validate(dict(self) | fields)
