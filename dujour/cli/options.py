"""The Typer application, and the options and argument types that the commands share."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dujour import __version__
from dujour.core.time_units import MAX_DURATION_SECONDS, MIN_YEAR

if TYPE_CHECKING:
    from dujour.core.workspace import Workspace

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def parse_day(text: str) -> date:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a date such as 2026-03-31.") from None
    if day.year < MIN_YEAR:
        raise typer.BadParameter(f"the year must be at least {MIN_YEAR}, got {day.year}.")
    return day


def parse_seconds(text: str) -> float:
    if not 0 < float(text) < MAX_DURATION_SECONDS:
        raise typer.BadParameter(f"expected seconds above 0 and below {MAX_DURATION_SECONDS:,.0f}, got {text}.")
    return float(text)


def parse_scenario_name(text: str) -> str:
    if not text:  # An unset shell variable must not turn a scenario's command into one for the models.
        raise typer.BadParameter("expected the name of a scenario, got an empty string.")
    return text


JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
VariantScenarioOption = Annotated[
    str | None,
    typer.Option(
        "--scenario",
        parser=parse_scenario_name,
        metavar="NAME",
        help="Apply to this scenario's variants, not to recipes.",
    ),
]
DayArgument = Annotated[date, typer.Argument(parser=parse_day, help="YYYY-MM-DD")]
BudgetOption = Annotated[
    float | None, typer.Option(parser=parse_seconds, metavar="SECONDS", help="The maximum training time of a model.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def apply_global_options(
    context: typer.Context,
    workspace_directory: Annotated[Path, typer.Option("-C", metavar="DIR", help="The workspace.")] = Path(),
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Daily logs in, recommendations out. Exit codes: 0 success, 1 failure, 2 usage error, 3 invalid data."""
    context.obj = workspace_directory


def get_workspace(context: typer.Context) -> "Workspace":
    """Open the workspace that `-C` names."""
    from dujour.core.workspace import Workspace

    return Workspace.open(context.obj)
