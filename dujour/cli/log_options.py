"""The options that describe log files, which `init` and `evaluate` share."""

import re
from typing import Annotated, Any

import typer

from dujour.core.errors import UsageError
from dujour.data.readers.sources import resolve_source

SourceOption = Annotated[
    str, typer.Option(metavar="PATH", help="A file, a directory or a glob, or sql:TABLE or sql:QUERY.")
]
DatabaseOption = Annotated[
    str, typer.Option(metavar="URL", help="The database of sql: sources. Write a password as ${VARIABLE}.")
]
ColumnMappingOption = Annotated[
    list[str] | None, typer.Option("--column", metavar="OURS=THEIRS", help="Map a column. Repeatable.")
]
AttributeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--attribute",
        metavar="TABLE.NAME=TYPE",
        help="Read one of your own columns of places, users or events, such as places.price_level=number. Repeatable.",
    ),
]
EventMappingOption = Annotated[
    list[str] | None, typer.Option("--event", metavar="OURS=THEIRS", help="Map an event name. Repeatable.")
]
TimezoneOption = Annotated[
    str, typer.Option(metavar="ZONE", help="The time zone of days, and of timestamps with no offset.")
]
SourceTimezoneOption = Annotated[
    str, typer.Option(metavar="ZONE", help="The time zone of timestamps with no offset, if it is not --timezone.")
]
FormatOption = Annotated[
    str, typer.Option("--format", metavar="csv|jsonl|parquet|xlsx", help="The format of files with no extension.")
]
NoHeaderOption = Annotated[
    bool, typer.Option("--no-header", help="Delimited files have no header row. Columns are named 1, 2 and so on.")
]
DelimiterOption = Annotated[str, typer.Option(help='The delimiter of text files, such as "::".')]
TimeFormatOption = Annotated[
    str, typer.Option(help='The format of non-ISO, non-epoch timestamps, such as "%d/%m/%Y %H:%M".')
]
DateOrderOption = Annotated[
    str, typer.Option(metavar="day|month|year", help="The first field of a date such as 01/02/26.")
]
EncodingOption = Annotated[str, typer.Option(help="The encoding of text files.")]
CategorySeparatorOption = Annotated[
    str, typer.Option(help='The separator of categories in one cell, such as ",". "|" keeps commas in names.')
]
RatingScaleOption = Annotated[tuple[float, float], typer.Option(metavar="LOW HIGH", help="The range of ratings.")]


def _parse_mappings(option_name: str, pairs: list[str] | None) -> dict[str, list[str]]:
    """Parse the `CANONICAL=SOURCE` values of the option `option_name` into source names by canonical name."""
    mapping: dict[str, list[str]] = {}
    for pair in pairs or ():
        canonical_name, _, source_name = pair.partition("=")
        if not (canonical_name and source_name):
            raise UsageError(
                f"`{option_name} {pair}` is not OURS=THEIRS.", "For example: --column place_id=venue --event click=tap"
            )
        mapping.setdefault(canonical_name.strip(), []).append(source_name)
    return mapping


def build_attribute_settings(declarations: list[str] | None) -> dict[str, dict[str, str]]:
    """Parse the `TABLE.NAME=TYPE` values of `--attribute` into the `attributes` settings."""
    types_by_table: dict[str, dict[str, str]] = {}
    for declaration in declarations or ():
        match = re.fullmatch(r"(places|users|events)\.(.+)=(.+)", declaration.strip())
        if not match:
            raise UsageError(
                f"`--attribute {declaration}` is not TABLE.NAME=TYPE, where TABLE is places, users or events.",
                "For example: --attribute places.price_level=number",
            )
        table, name, attribute_type = match.groups()
        types_by_table.setdefault(table, {})[name] = attribute_type
    return types_by_table


def build_log_settings(context: typer.Context) -> dict[str, Any]:
    """Return the `logs` settings from the parameters that the `init` and `evaluate` commands share."""
    params = context.params
    return {
        **{name: resolve_source(params[name]) for name in ("events", "places", "users") if params.get(name)},
        **{name: params[name] for name in ("timezone", "time_format", "date_order", "encoding", "rating_scale")},
        **{name: params[name] for name in ("source_timezone", "delimiter", "category_separator")},
        "format": params["file_format"],
        "header": not params["no_header"],
        "columns": _parse_mappings("--column", params["column"]),
        "event_words": _parse_mappings("--event", params["event"]),
    }
