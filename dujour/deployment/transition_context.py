"""The inputs that the pure transitions of the deployment state share."""

from collections.abc import Set
from dataclasses import dataclass
from datetime import date, datetime

from dujour.core.settings import Settings
from dujour.deployment.variant import get_variant_keys, list_variants


@dataclass(frozen=True)
class TransitionContext:
    """The inputs of a state transition, other than the state."""

    now: datetime
    last_day: date  # An experiment that starts now has the following day as its first.
    settings: Settings
    configured_keys: Set[str]  # the keys of the recipes, according to their current files

    def get_configured_keys(self, scenario: str | None) -> Set[str]:
        """Return the current keys of the variants of `scenario`, or of the recipes if it is None."""
        return get_variant_keys(list_variants(self.settings, scenario)) if scenario else self.configured_keys
