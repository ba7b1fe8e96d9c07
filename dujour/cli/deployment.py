"""Commands that show or change the deployment."""

from typing import Annotated, Any

import typer

from dujour.cli.options import JsonOption, VariantScenarioOption, app, get_workspace
from dujour.cli.output import format_table, print_result


def _format_scenario(scenario: str, description: dict[str, Any]) -> list[tuple[str, object]]:
    """Return the rows of `dujour status` for an entry of `describe_scenarios`."""
    texts = [f"{scenario} serves {description['variant']}"]
    texts += [
        f"{scenario} tests {challenger['variant']}, for {challenger['share']:.0%} of users"
        for challenger in description["challengers"]
    ]
    return [("scenario", text) for text in texts]


@app.command("status")
def show_status(context: typer.Context, as_json: JsonOption = False) -> None:
    """Show the champion, the challengers, the scenarios' variants, and what needs attention."""
    from dujour.monitoring.alert_text import render_alert
    from dujour.operations.status import read_status

    status = read_status(get_workspace(context))
    state = status.state
    arms = state.arms | ({"standby": status.holdback_arm} if status.holdback_arm else {})
    traffic_fractions = status.challenger_fractions | {"standby": state.rollout.holdback_fraction}
    rows: list[tuple[str, object]] = [("day", state.day or "none")]
    for role, arm in arms.items():
        traffic_text = f", for {traffic_fractions[role]:.0%} of users" if role in traffic_fractions else ""
        rows.append((role, f"{arm} of {arm.day}{traffic_text}"))
    for scenario, description in status.scenarios.items():
        rows += _format_scenario(scenario, description)
    rows += [("barred", f"{recipe_key}: {reason}") for recipe_key, reason in state.denylist.items()]
    if state.holdout:
        rows.append(("total lift", state.holdout.summary))
    rows += [("proposal", proposal.summary) for proposal in state.proposals]
    if state.changes:
        rows.append(("latest", state.changes[-1].text))
    for text, remedy in map(render_alert, status.alerts):
        rows += [("attention", text), ("remedy", remedy)]
    print_result(status.to_dict(), as_json, [*format_table(rows), state.promotion_rule_text])


@app.command("releases")
def list_releases(context: typer.Context, as_json: JsonOption = False) -> None:
    """List every release, with its offline gate result."""
    from dujour.operations.status import describe_releases

    releases = describe_releases(get_workspace(context))
    rows = [
        (
            release["release"],
            release["recipe"],
            release["day"],
            ", ".join(release["roles"]),
            release["drift"].get("user_vectors"),
            release["offline"]["reasons"],
        )
        for release in releases
    ]
    lines = format_table(rows, "release", "recipe", "day", "roles", "user drift", "offline gate")
    print_result(releases, as_json, lines)


@app.command("promote")
def promote_recipe(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="The recipe's name, or with --scenario, the variant's.")],
    scenario: VariantScenarioOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a recipe's newest release the champion, or deploy a scenario's variant, without an A/B test."""
    from dujour.operations import manual_actions

    manual_actions.promote_by_name(get_workspace(context), recipe, scenario)
    show_status(context, as_json)


@app.command("rollback")
def roll_back_champion(
    context: typer.Context, scenario: VariantScenarioOption = None, as_json: JsonOption = False
) -> None:
    """Restore the release that served before the champion's, or a scenario's previous variant."""
    from dujour.operations import manual_actions

    manual_actions.roll_back(get_workspace(context), scenario)
    show_status(context, as_json)
