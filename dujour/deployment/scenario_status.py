"""Describes the variant that each scenario serves and its experiment, for `dujour status` and `GET /v1/status`."""

from typing import Any

from dujour.core.settings import Settings
from dujour.deployment.assignment import assign_variant
from dujour.deployment.experiment import Experiment
from dujour.deployment.state import DeploymentState
from dujour.deployment.variant import list_variants


def _describe_challengers(experiment: Experiment) -> list[dict[str, Any]]:
    return [
        {"variant": challenger.name, "share": experiment.get_user_fraction(role)}
        for role, challenger in experiment.active_challengers.items()
    ]


def describe_scenarios(state: DeploymentState, settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the field `scenarios` of `dujour status --json`: those that have variants or an experiment, by name."""
    descriptions = {}
    for scenario in dict.fromkeys([*settings.scenarios, *state.scenarios]):
        deployment = state.get_scenario(scenario)
        experiment = deployment.experiment
        variants = list_variants(settings, scenario)
        if len(variants) <= 1 and not experiment:
            continue
        descriptions[scenario] = {
            "variant": assign_variant(None, state, scenario, variants).variant,
            "experiment": experiment.id if experiment else None,
            "challengers": _describe_challengers(experiment) if experiment else [],
            "winner": experiment.challengers[experiment.winner].name if experiment and experiment.winner else None,
        }
    return descriptions
