"""The scenarios page: each scenario's rules in words, with its variants and the one that serves."""

from collections.abc import Iterator
from typing import Any

from dujour.core.settings.scenarios import BASE_VARIANT, ScenarioRules, get_scenario, list_scenario_names
from dujour.core.workspace import Workspace
from dujour.deployment.state import ScenarioDeployment
from dujour.deployment.state_store import read_state
from dujour.recommend.catalog import Catalog
from dujour.recommend.serving_context import ServingContext
from dujour_serving.dashboard.rendering import format_percentage

# A rule is its title, a sentence, and the SQL condition that completes the sentence or "".
Rule = tuple[str, str, str]


def _get_place_name(catalog: Catalog | None, place_id: str) -> str:
    summaries = catalog.get_place_summaries(catalog.find_public_rows([place_id])) if catalog else []
    return f"{summaries[0]['name']} ({place_id})" if summaries and summaries[0]["name"] else place_id


def _iter_rules(rules: ScenarioRules, catalog: Catalog | None) -> Iterator[Rule]:
    if rules.filter:
        yield "Filter", "Only places where", rules.filter
    for boost in rules.boosts:
        yield "Boost" if boost.factor >= 1 else "Demotion", f"{boost.factor:g} times the weight where", boost.where
    for pin in rules.pins:
        yield "Pin", f"Position {pin.position}: {_get_place_name(catalog, pin.place_id)}", ""
    if rules.max_per_category:
        yield "Category cap", f"At most {rules.max_per_category} of one category on a page", ""
    if rules.diversity:
        yield "Diversity", f"{rules.diversity:g}, from 0 (none) to 1 (most varied)", ""
    if rules.fatigue:
        effect = (
            "is hidden" if rules.fatigue == 1 else f"loses {format_percentage(rules.fatigue)} of its weight each time"
        )
        count_text = "once" if rules.fatigue_after == 1 else f"{rules.fatigue_after} times"
        yield "Fatigue", f"After it is ignored {count_text} in {rules.fatigue_days:g} days, a place {effect}", ""
    if rules.exploration:
        slots_text = f"{format_percentage(rules.exploration)} of slots go to"
        if "exploration_filter" in rules.model_dump(exclude_defaults=True):
            yield "Exploration", f"{slots_text} places where", rules.exploration_filter
        else:
            yield "Exploration", f"{slots_text} new places", ""


def _describe_variant_status(name: str, deployment: ScenarioDeployment, serving_name: str) -> tuple[str, str]:
    """Return the badge of the variant `name`: a class of style.css, and a label."""
    experiment = deployment.experiment
    if experiment:
        for role, challenger in experiment.active_challengers.items():
            if challenger.name == name:
                return "running", f"Tested on {format_percentage(experiment.get_user_fraction(role))} of users"
    return ("good", "Serving") if name == serving_name else ("neutral", "Not serving")


def build_scenarios_page(workspace: Workspace, context: ServingContext | None) -> dict[str, Any]:
    """Return the variables of `scenarios.html`, from the settings that `context` serves if there is one."""
    scenarios = (context or workspace).settings.scenarios
    catalog = context.catalog if context else None
    state = read_state(workspace)
    summaries = []
    for name in list_scenario_names(scenarios):
        scenario = get_scenario(scenarios, name)
        deployment = state.get_scenario(name)
        serving_name = deployment.variant if deployment.variant in scenario.variants else BASE_VARIANT
        variants = [
            {
                "name": variant_name,
                "status": _describe_variant_status(variant_name, deployment, serving_name),
                "rules": list(_iter_rules(scenario.resolve_variant(variant_name), catalog)),
            }
            for variant_name in (BASE_VARIANT, *scenario.variants)
        ]
        summaries.append({"name": name, "variants": variants, "experiment": deployment.experiment})
    return {"scenarios": summaries}
