"""Compiles the rules of scenarios against a catalog, and resolves a request's scenario to one variant of it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dujour.core.answers import PlaceFilters
from dujour.core.errors import UsageError
from dujour.core.settings.scenarios import (
    BASE_VARIANT,
    DEFAULT_SCENARIO,
    EMPTY_SCENARIO,
    ScenarioRules,
    ScenarioSettings,
    get_scenario,
    get_table_name,
)
from dujour.deployment.assignment import VariantAssignment
from dujour.recommend.catalog import Catalog
from dujour.recommend.row_sets import RowSet

if TYPE_CHECKING:
    from dujour.recommend.serving_context import ServingContext


class CompiledRules(NamedTuple):
    """The rules of one variant of a scenario, with their SQL conditions evaluated on one catalog."""

    rules: ScenarioRules
    allowed_rows: RowSet | None = None  # None if there is no `filter`
    boost_factors: np.ndarray | None = None  # the product of the matching boosts, by catalog row
    boosted_rows: RowSet | None = None  # the rows whose product exceeds 1
    new_rows: RowSet | None = None  # None if there is no `exploration`


NO_RULES = CompiledRules(EMPTY_SCENARIO)


class ResolvedScenario(NamedTuple):
    """The scenario of one request, and the variant of it that serves the request's subject."""

    name: str = DEFAULT_SCENARIO
    assignment: VariantAssignment = VariantAssignment()
    compiled: CompiledRules = NO_RULES


_PLAIN_SCENARIO = ResolvedScenario()


def compile_rules(catalog: Catalog, rules: ScenarioRules, table_name: str) -> CompiledRules:
    """Evaluate the conditions of `rules` on `catalog`.

    Raises:
        UsageError: If a condition is invalid. The message names its key in the settings table `table_name`.
    """
    rows_by_expression: dict[str, RowSet] = {}
    for key, expression in rules.list_expressions():
        try:
            matching_rows = catalog.filter_cache.find_rows(PlaceFilters(filter=expression))
        except UsageError as error:
            raise UsageError(f"Invalid `{table_name}.{key}` in dujour.toml: {error.cause}", error.hint) from None
        assert matching_rows is not None
        rows_by_expression[expression] = matching_rows
    new_rows = rows_by_expression[rules.exploration_filter] if rules.exploration else None
    compiled = CompiledRules(rules, rows_by_expression.get(rules.filter), new_rows=new_rows)
    if not rules.boosts:
        return compiled
    boost_factors = np.ones(len(catalog.features))
    for boost in rules.boosts:
        boost_factors[rows_by_expression[boost.where].rows] *= boost.factor
    boosted_rows = RowSet(np.flatnonzero(boost_factors > 1), len(boost_factors))
    return compiled._replace(boost_factors=boost_factors, boosted_rows=boosted_rows)


class ScenarioIndex:
    """Compiles each variant of `scenarios` on `catalog` once, when it is first used."""

    def __init__(self, catalog: Catalog, scenarios: Mapping[str, ScenarioSettings]) -> None:
        self._catalog = catalog
        self._scenarios = scenarios
        self._results: dict[tuple[str, str], CompiledRules | UsageError] = {}

    def _get_result(self, name: str, variant: str) -> CompiledRules | UsageError:
        key = (name, variant)
        if key not in self._results:
            # An unknown name raises here, so that requests cannot grow the cache.
            rules = get_scenario(self._scenarios, name).resolve_variant(variant)
            try:
                self._results[key] = compile_rules(self._catalog, rules, get_table_name(name, variant))
            except UsageError as error:
                self._results[key] = error
        return self._results[key]

    def get_rules(self, name: str, variant: str = BASE_VARIANT) -> CompiledRules:
        """Return the rules of `variant`, which must be BASE_VARIANT or a variant of the scenario `name`.

        Raises:
            UsageError: If `name` is unknown, or a condition is invalid.
        """
        result = self._get_result(name, variant)
        if isinstance(result, UsageError):
            raise UsageError(result.cause, result.hint)  # Raising the cached error would extend its traceback.
        return result

    def compile_all(self) -> list[UsageError]:
        """Compile every scenario and variant, and return the errors. An invalid scenario's variants are skipped."""
        results = []
        for name, scenario in self._scenarios.items():
            results.append(self._get_result(name, BASE_VARIANT))
            if not isinstance(results[-1], UsageError):
                results += [self._get_result(name, variant) for variant in scenario.variants]
        return [result for result in results if isinstance(result, UsageError)]


def resolve_scenario(
    context: "ServingContext", name: str, subject_id: str | None, variant: str | None = None
) -> ResolvedScenario:
    """Return the scenario `name`, with the variant that `subject_id` is assigned to, or else with `variant`.

    If that variant is invalid or is not in the settings, the scenario's own rules serve, outside any experiment.

    Raises:
        UsageError: If `name` is unknown, or a condition of the scenario is invalid.
    """
    scenarios = context.settings.scenarios
    if name == DEFAULT_SCENARIO and name not in scenarios:
        return _PLAIN_SCENARIO
    variant_names = get_scenario(scenarios, name).variants
    assignment = VariantAssignment(variant) if variant else context.assign_variant(name, subject_id)
    if assignment.variant == BASE_VARIANT or assignment.variant in variant_names:
        with suppress(UsageError):
            return ResolvedScenario(name, assignment, context.scenario_index.get_rules(name, assignment.variant))
    return ResolvedScenario(name, VariantAssignment(), context.scenario_index.get_rules(name))
