"""Checks the SQL conditions and the pins of scenarios against the places that the API serves."""

from collections.abc import Mapping

from dujour.core.errors import UsageError
from dujour.core.settings.scenarios import ScenarioRules, iter_scenario_rules
from dujour.core.workspace import Workspace
from dujour.features.offline_store import read_online_state
from dujour.recommend.catalog import Catalog
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.scenarios import compile_rules


def _load_catalog(workspace: Workspace) -> Catalog | None:
    """Return the served catalog, or None before the first run."""
    if read_online_state(workspace).day is None:
        return None
    loader = ContextLoader(workspace, lambda state: [])
    loader.refresh_context()
    return loader.context.catalog


def _check_rules(catalog: Catalog, rules: ScenarioRules, table_name: str) -> list[str]:
    """Return notes on the valid parts of `rules` that have no effect at present."""
    compiled = compile_rules(catalog, rules, table_name)
    if compiled.allowed_rows is not None and not len(compiled.allowed_rows):
        raise UsageError(
            f"`{table_name}.filter` in dujour.toml matches no open place, so its lists are empty.",
            "Correct the condition, or the columns that it reads.",
        )
    notes = []
    for pin in rules.pins:
        rows = catalog.find_rows([pin.place_id])
        if not rows:
            raise UsageError(
                f"`{table_name}.pins` in dujour.toml has {pin.place_id!r}, which is not in the catalog.",
                "Correct the id, or add the place.",
            )
        if not catalog.is_eligible[rows[0]]:
            notes.append(f"The pin {pin.place_id!r} of `{table_name}` is skipped: it is closed, private or barred.")
    if compiled.new_rows is not None and not len(compiled.new_rows):
        notes.append(f"No place matches `{table_name}.exploration_filter` now.")
    return notes


def validate_rules(workspace: Workspace, rules_by_table: Mapping[str, ScenarioRules]) -> list[str]:
    """Check resolved rules, which are keyed by the dotted name of their table, and return notes for the user.

    Raises:
        UsageError: If a condition is invalid, a filter matches no place, or a pinned place is unknown.
    """
    catalog = _load_catalog(workspace)
    if catalog is None:
        return ["Conditions and pins are checked after the first run."]
    return [note for name, rules in rules_by_table.items() for note in _check_rules(catalog, rules, name)]


def check_scenarios(workspace: Workspace) -> str:
    """Return the summary of `dujour doctor` for every scenario and variant. It raises as `validate_rules` does."""
    scenarios = workspace.settings.scenarios
    notes = validate_rules(workspace, dict(iter_scenario_rules(scenarios)))
    return " ".join([f"{', '.join(scenarios)}.", *notes])
