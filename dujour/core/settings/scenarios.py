"""The tables `[scenarios.NAME]`, which hold the list rules of one screen, and their variants."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StringConstraints, field_serializer, model_validator

from dujour.core.base_model import FrozenModel
from dujour.core.errors import UsageError
from dujour.core.ids import EntityId
from dujour.core.schema import MAX_K

DEFAULT_SCENARIO = "default"
BASE_VARIANT = "base"  # stands for a scenario's own rules
MAX_BOOSTS = 50
MAX_FATIGUE_DAYS = 30
MAX_NAME_LENGTH = 40

Expression = Annotated[str, StringConstraints(strip_whitespace=True)]
Condition = Annotated[Expression, Field(min_length=1)]


def _validate_name(name: str) -> str:
    is_valid = len(name) <= MAX_NAME_LENGTH and name[:1].isalpha() and name.isascii() and name.islower()
    if not (is_valid and name.replace("_", "").replace("-", "").isalnum()):
        raise ValueError(
            f"a name has at most {MAX_NAME_LENGTH} lowercase ASCII letters, digits, `_` and `-`, and starts with a "
            "letter"
        )
    return name


ScenarioName = Annotated[str, AfterValidator(_validate_name)]


class Boost(FrozenModel):
    """Multiplies by `factor` the probability that the score of each place matching `where` stands for."""

    where: Condition
    factor: float = Field(gt=0, le=1e6)


class Pin(FrozenModel):
    """Lists a place at a 1-based `position`, which counts across pages."""

    place_id: EntityId
    position: int = Field(ge=1, le=MAX_K)


def _validate_pins(pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
    for key in Pin.model_fields:
        values = [getattr(pin, key) for pin in pins]
        duplicates = [value for value in values if values.count(value) > 1]
        if duplicates:
            raise ValueError(f"two pins have the {key} {duplicates[0]!r}; remove or change one")
    return tuple(sorted(pins, key=lambda pin: pin.position))


class ScenarioRules(FrozenModel):
    """The rules of one list. With the defaults, none applies."""

    filter: Expression = Field("", description="A SQL condition that every listed place meets.")
    boosts: tuple[Boost, ...] = Field(
        (),
        max_length=MAX_BOOSTS,
        description='The factors for places that meet a SQL condition, such as [{where = "is_sponsored", factor = '
        "1.5}]. A factor below 1 demotes.",
    )
    pins: Annotated[tuple[Pin, ...], Field(max_length=MAX_K), AfterValidator(_validate_pins)] = Field(
        (), description='The places at fixed positions, such as [{place_id = "p1", position = 1}].'
    )
    max_per_category: int = Field(
        0, ge=0, description="The maximum number of places of one category on a page. 0 means no limit."
    )
    diversity: float = Field(
        0, ge=0, le=1, description="The weight of the penalty for similarity to higher-ranked places."
    )
    fatigue: float = Field(
        0,
        ge=0,
        le=1,
        description="The fraction of its probability that a place loses each time it is shown and ignored. 1 hides it.",
    )
    fatigue_after: int = Field(1, ge=1, description="The number of ignored impressions from which `fatigue` applies.")
    fatigue_days: float = Field(
        7, gt=0, le=MAX_FATIGUE_DAYS, description="The number of days for which an ignored impression counts."
    )
    exploration: float = Field(0, ge=0, le=1, description="The share of slots that go to new places.")
    exploration_filter: Condition = Field(
        "coalesce(days_since_first_visit, 0) < 7 AND coalesce(visitors, 0) < 10",
        description="The SQL condition that defines the new places.",
    )

    def list_expressions(self) -> list[tuple[str, str]]:
        """Return (key, SQL condition) for each condition that these rules evaluate."""
        expressions = [("filter", self.filter)] if self.filter else []
        expressions += [(f"boosts.{index}.where", boost.where) for index, boost in enumerate(self.boosts)]
        return [*expressions, ("exploration_filter", self.exploration_filter)] if self.exploration else expressions


class ScenarioSettings(ScenarioRules):
    """One scenario: its rules, and the variants that override some of them."""

    variants: dict[ScenarioName, ScenarioRules] = Field(
        {}, description="The alternatives to test. Each replaces the keys that it sets, and inherits the others."
    )

    @model_validator(mode="after")
    def _validate_variant_names(self) -> Self:
        if BASE_VARIANT in self.variants:
            raise ValueError(f"{BASE_VARIANT!r} stands for the scenario's own rules; give the variant another name")
        return self

    @field_serializer("variants")
    def _serialize_variants(self, variants: dict[str, ScenarioRules]) -> dict[str, Any]:
        """Omit the inherited keys, which would override the scenario's if the result were parsed again."""
        return {name: variant.model_dump(mode="json", exclude_unset=True) for name, variant in variants.items()}

    def resolve_variant(self, variant_name: str) -> ScenarioRules:
        """Return the rules with the overrides of `variant_name`, which is BASE_VARIANT or a key of `variants`."""
        values = {key: getattr(self, key) for key in ScenarioRules.model_fields}
        if variant_name != BASE_VARIANT:
            variant = self.variants[variant_name]
            values |= {key: getattr(variant, key) for key in variant.model_fields_set}
        return ScenarioRules.model_construct(**values)


Scenarios = dict[ScenarioName, ScenarioSettings]
EMPTY_SCENARIO = ScenarioSettings()


def list_scenario_names(scenarios: Mapping[str, ScenarioSettings]) -> list[str]:
    """Return the names that a request may pass. DEFAULT_SCENARIO exists even if it has no table."""
    return list(dict.fromkeys([DEFAULT_SCENARIO, *scenarios]))


def get_scenario(scenarios: Mapping[str, ScenarioSettings], name: str) -> ScenarioSettings:
    """Return the scenario `name`.

    Raises:
        UsageError: If `name` is unknown.
    """
    if name in scenarios:
        return scenarios[name]
    if name == DEFAULT_SCENARIO:
        return EMPTY_SCENARIO
    raise UsageError(
        f"There is no scenario {name!r}. The scenarios are {', '.join(list_scenario_names(scenarios))}.",
        "Pass one of those as `scenario`, or add a table under [scenarios] in dujour.toml.",
    )


def get_table_name(scenario_name: str, variant_name: str) -> str:
    """Return the dotted name of the table that defines a variant in the settings file."""
    suffix = "" if variant_name == BASE_VARIANT else f".variants.{variant_name}"
    return f"scenarios.{scenario_name}{suffix}"


def iter_scenario_rules(scenarios: Mapping[str, ScenarioSettings]) -> Iterator[tuple[str, ScenarioRules]]:
    """Yield the resolved rules of every scenario and variant, each with the dotted name of its table."""
    for name, scenario in scenarios.items():
        yield get_table_name(name, BASE_VARIANT), scenario
        for variant_name in scenario.variants:
            yield get_table_name(name, variant_name), scenario.resolve_variant(variant_name)
