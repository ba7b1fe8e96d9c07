"""`dujour init`."""

import shlex
from pathlib import Path
from typing import Annotated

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
from dujour.cli.options import JsonOption, app
from dujour.cli.output import format_table, print_result


@app.command("init")
def create_workspace(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new workspace.")],
    events: SourceOption,
    places: SourceOption = "",
    users: SourceOption = "",
    database: DatabaseOption = "",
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
    """Create a workspace that reads your logs from their current location."""
    from dujour.data.ingest.preview_text import describe_preview
    from dujour.operations import workspace_creation

    root = (context.obj / directory).resolve()
    values = {
        "logs": build_log_settings(context),
        "attributes": build_attribute_settings(attribute),
        "database": {"url": database},
    }
    previews = workspace_creation.create_workspace(root, values, "the options")
    rows = [
        (table_name if index == 0 else "", line)
        for table_name, preview in previews.items()
        for index, line in enumerate(describe_preview(preview))
    ]
    lines = [*format_table(rows), f"Next: dujour -C {shlex.quote(str(directory))} run"]
    print_result({"workspace": root, **previews}, as_json, lines)
