"""`dujour evaluate`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dujour.cli.log_options import (
    AttributeOption,
    CategorySeparatorOption,
    ColumnMappingOption,
    DatabaseOption,
    DateOrderOption,
    DelimiterOption,
    EncodingOption,
    EventMappingOption,
    FormatOption,
    NoHeaderOption,
    RatingScaleOption,
    SourceOption,
    SourceTimezoneOption,
    TimeFormatOption,
    TimezoneOption,
    build_attribute_settings,
    build_log_settings,
)
from dujour.cli.options import BudgetOption, JsonOption, app
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError
from dujour.core.paths import WorkspacePaths

if TYPE_CHECKING:
    from dujour.pipeline.evaluate import EvaluationReport
    from dujour.pipeline.evaluation_summary import EvaluationSummary


class SplitName(StrEnum):
    time = "time"
    last = "last"


class TaskName(StrEnum):
    DISCOVERY = "discovery"
    NEXT_VISIT = "next-visit"


def _write_lists(path: Path, report: "EvaluationReport") -> None:
    import pyarrow as pa

    from dujour.cli.table_export import write_tables

    list_rows = [
        {"user_id": user_id, "rank": rank, "place_id": place_id}
        for user_id, recommended_ids in zip(report.user_ids, report.scores.lists, strict=True)
        for rank, place_id in enumerate(recommended_ids, 1)
    ]
    schema = pa.schema({"user_id": "string", "rank": "int64", "place_id": "string"})
    write_tables(path, [pa.Table.from_pylist(list_rows, schema)])


def _print_summary(summary: "EvaluationSummary", as_json: bool) -> None:
    """Print the metrics of `summary`. The JSON form also has the details of ingest and training."""
    neighbor_metrics = summary.details.get("similar_users", {})
    neighbor_rows = [(f"similar users' {name}", value) for name, value in neighbor_metrics.items()]
    print_result(summary.to_dict(), as_json, format_table([*summary.metrics.items(), *neighbor_rows]))


@app.command("evaluate")
def evaluate_model(
    context: typer.Context,
    events: Annotated[str, typer.Argument(help="A file, a directory or a glob.")],
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A model, or a recipe in the workspace's `recipes` directory.")
    ],
    places: SourceOption = "",
    users: SourceOption = "",
    database: DatabaseOption = "",
    split: Annotated[
        SplitName, typer.Option(help="Hold out the last days, or each user's last event.")
    ] = SplitName.time,
    task: Annotated[
        TaskName, typer.Option(help="Score the new places that users like, or each next visit, to any place.")
    ] = TaskName.DISCOVERY,
    budget: BudgetOption = None,
    seed: int = 0,
    lists_path: Annotated[
        Path | None, typer.Option("--lists", metavar="OUT.csv", dir_okay=False, help="Write each user's top 10 places.")
    ] = None,
    column: ColumnMappingOption = None,
    attribute: AttributeOption = None,
    event: EventMappingOption = None,
    timezone: TimezoneOption = "UTC",
    source_timezone: SourceTimezoneOption = "",
    time_format: TimeFormatOption = "",
    date_order: DateOrderOption = "",
    file_format: FormatOption = "",
    no_header: NoHeaderOption = False,
    delimiter: DelimiterOption = "",
    encoding: EncodingOption = "utf-8",
    category_separator: CategorySeparatorOption = "",
    rating_scale: RatingScaleOption = (1, 5),
    as_json: JsonOption = False,
) -> None:
    """Train one model on a file and score it on held-out events. Needs no workspace."""
    from dujour.core.settings import parse_settings
    from dujour.pipeline.evaluate import evaluate_next_visits, evaluate_recipe
    from dujour.pipeline.evaluation_summary import summarize_report
    from dujour.registry.recipes import load_recipe

    values = {
        "logs": build_log_settings(context),
        "attributes": build_attribute_settings(attribute),
        "database": {"url": database},
        "training": {"budget": budget or 0, "seed": seed},
    }
    if lists_path and str(lists_path.absolute()) in values["logs"].values():
        raise UsageError(f"`--lists {lists_path}` would overwrite an input.", "Pass a different path.")
    if lists_path and task is TaskName.NEXT_VISIT:
        raise UsageError(
            "`--lists` writes one list per user, and `--task next-visit` builds one per event.", "Omit `--lists`."
        )
    settings = parse_settings(values, "the options")
    recipe = load_recipe(model, WorkspacePaths(context.obj).recipes)
    if task is TaskName.NEXT_VISIT:
        next_visit_report = evaluate_next_visits(settings, recipe, split.value, context.obj)
        _print_summary(summarize_report(model, split.value, next_visit_report), as_json)
        return
    report = evaluate_recipe(settings, recipe, split.value, context.obj)
    if lists_path:
        _write_lists(lists_path, report)
    _print_summary(summarize_report(model, split.value, report), as_json)
