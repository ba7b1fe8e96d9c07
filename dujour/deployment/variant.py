"""A variant of a scenario, as an arm. The state stores its name, and the settings remain the source of its rules."""

from collections.abc import Mapping

from dujour.core.base_model import compute_digest
from dujour.core.settings import Settings
from dujour.core.settings.scenarios import BASE_VARIANT
from dujour.deployment.validated_model import ValidatedModel


class Variant(ValidatedModel):
    """The name of a variant, and a digest of its name and rules that changes when the team edits them."""

    name: str
    key: str


def list_variants(settings: Settings, scenario: str) -> dict[str, Variant]:
    """Return the variants of `scenario` by name, BASE_VARIANT included, or none if `settings` lack the scenario."""
    if scenario not in settings.scenarios:
        return {}
    scenario_settings = settings.scenarios[scenario]
    variants = {}
    for name in (BASE_VARIANT, *scenario_settings.variants):
        rules = scenario_settings.resolve_variant(name).model_dump(mode="json", exclude_defaults=True)
        variants[name] = Variant(name=name, key=f"{name}-{compute_digest(rules)}")
    return variants


def get_variant_keys(variants: Mapping[str, Variant]) -> set[str]:
    return {variant.key for variant in variants.values()}
