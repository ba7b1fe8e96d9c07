"""Commands that train one recipe many times: tune, propose and ablate."""

from typing import Annotated

import typer

from dujour.cli.options import JsonOption, app, get_workspace, parse_seconds
from dujour.cli.output import format_table, print_result

TotalBudgetOption = Annotated[
    float, typer.Option(parser=parse_seconds, metavar="SECONDS", help="The total time for all trials.")
]


@app.command("tune")
def tune_recipe(
    context: typer.Context, recipe: str, budget: TotalBudgetOption = 1800, as_json: JsonOption = False
) -> None:
    """Search a recipe's hyperparameters, and write the best as a new recipe."""
    from dujour.pipeline import tuning

    report = tuning.tune_recipe(get_workspace(context), recipe, budget)
    rows = [
        *report["changes"].items(),
        (f"{report['measure']} of {recipe}", report["before"]),
        (f"{report['measure']} of {report['recipe']}", report["after"]),
    ]
    hint = (
        f'To make it a candidate, add "{report["recipe"]}" to `training.recipes`.'
        if report["after"] > report["before"]
        else f"No trial scored higher than {recipe}."
    )
    print_result(report, as_json, [*format_table(rows), f"Wrote {report['file']}. {hint}"])


@app.command("propose")
def propose_challenger(
    context: typer.Context,
    budget: Annotated[
        float | None,
        typer.Option(
            parser=parse_seconds,
            metavar="SECONDS",
            help="The total time for all trials. Default: `improvement.tuning_budget`.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tune the champion, and queue the best trial as the next challenger, as the weekly DAG does."""
    from dujour.pipeline import challenger_tuning

    report = challenger_tuning.propose_challenger(get_workspace(context), budget)
    print_result(report.to_dict(), as_json, [report.text])


@app.command("ablate")
def ablate_inputs(
    context: typer.Context, recipe: str, budget: TotalBudgetOption = 1800, as_json: JsonOption = False
) -> None:
    """Measure the contribution of each of a recipe's inputs, by training without it."""
    from dujour.pipeline import tuning

    report = tuning.ablate_inputs(get_workspace(context), recipe, budget)
    baseline_rows = [("none", report["whole"], None), ("none, with another seed", report["another_seed"], None)]
    input_rows = [row.values() for row in report["inputs"]]
    lines = format_table([*baseline_rows, *input_rows], "removed input", report["measure"], "contribution")
    if report["not_tried"]:
        lines.append(f"Not tried within the budget: {', '.join(report['not_tried'])}.")
    print_result(report, as_json, lines)
