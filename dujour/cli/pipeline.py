"""Commands that ingest the log and run the daily pipeline."""

from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dujour.cli.deployment import show_status
from dujour.cli.options import BudgetOption, DayArgument, JsonOption, app, get_workspace, parse_day
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError

if TYPE_CHECKING:
    from dujour.core.workspace import Workspace

ExtraSourcesOption = Annotated[list[str] | None, typer.Option(metavar="PATH", help="Also read these files.")]


def _print_records(records: list[dict[str, object]], columns: Sequence[str], as_json: bool) -> None:
    """Print `records` as JSON, or their `columns` as a table."""
    rows = ([record[name] for name in columns] for record in records)
    print_result(records, as_json, [] if as_json else format_table(rows, *columns))


@app.command("ingest")
def ingest_logs(
    context: typer.Context,
    paths: Annotated[
        list[str] | None, typer.Argument(help="Event files. Default: the configured files that have changed.")
    ] = None,
    places: ExtraSourcesOption = None,
    users: ExtraSourcesOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Each named file replaces all of its earlier rows, whatever their time.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Store the new rows of the logs and the journal, and retract the rows that a rewritten file no longer has."""
    from dujour.pipeline.steps.ingest import format_ingest_report, ingest_sources

    report = ingest_sources(
        get_workspace(context), events=paths or None, places=places or None, users=users or None, replace=replace
    )
    print_result(report, as_json, format_ingest_report(report))


@app.command("run")
def run_pipeline(
    context: typer.Context,
    day: Annotated[
        date | None, typer.Option(parser=parse_day, metavar="YYYY-MM-DD", help="Default: the latest complete day.")
    ] = None,
    budget: BudgetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ingest new rows, then run the day's steps: validate, features, train, gates, promote."""
    from dujour.pipeline.daily_run import run_day

    run_day(get_workspace(context), day, budget)
    show_status(context, as_json)


@app.command("backfill")
def backfill_features(
    context: typer.Context, first: DayArgument, last: DayArgument, as_json: JsonOption = False
) -> None:
    """Validate past days and store their features for point-in-time joins. Trains and promotes nothing."""
    from dujour.pipeline.daily_run import ingest_and_open_log
    from dujour.pipeline.graph import run_steps
    from dujour.pipeline.run import choose_day, plan_run

    if first > last:
        raise UsageError(f"FIRST ({first}) is after LAST ({last}).", "Pass the earlier day first.")
    workspace = get_workspace(context)
    log = ingest_and_open_log(workspace)
    first_day = max(first, min(log.days, default=date.max))
    last_day = choose_day(workspace, log, last)
    days = [first_day + timedelta(days=offset) for offset in range((last_day - first_day).days + 1)]
    for day in days:
        run_steps(workspace, plan_run(workspace, log, day, backfill=True))
    print_result({"days": days}, as_json, [f"Stored the features of {len(days):,} days."])


def _accept_table(workspace: "Workspace", table_name: str, as_json: bool) -> None:
    from dujour.data.event_log import EventLog
    from dujour.pipeline.steps.ingest import ingest_sources

    change = EventLog.open(workspace).held_changes.get(table_name)
    if change:
        sources = {name: change.files if name == table_name else [] for name in ("events", "places", "users")}
        ingest_sources(workspace, **sources, accepted_tables=[table_name])
        waived_failures = change.findings
        message = f"Applied the update of the {table_name} table. Waived checks: {'; '.join(waived_failures)}."
    else:
        waived_failures = []
        message = f"No update of the {table_name} table is held."
    print_result({"table": table_name, "waived": waived_failures}, as_json, [message])


@app.command("accept")
def accept_failed_data(
    context: typer.Context,
    day: Annotated[str, typer.Argument(help="YYYY-MM-DD, or `places` or `users`.")],
    as_json: JsonOption = False,
) -> None:
    """Waive the failed checks of a day, or of a held update of the places or users table."""
    from dujour.operations.day_acceptance import accept_day

    if day in ("places", "users"):
        _accept_table(get_workspace(context), day, as_json)
        return
    waived_failures = accept_day(get_workspace(context), parse_day(day))
    if waived_failures:
        message = f"{day} is accepted. Waived checks: {'; '.join(waived_failures)}. Run the day again."
    else:
        message = f"{day} has no failed check to waive."
    print_result({"day": day, "waived": waived_failures}, as_json, [message])


@app.command("quarantine")
def list_quarantined_rows(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=0, help="The maximum row count, newest first. 0 prints all.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List the quarantined rows, with file, row number and reason."""
    from dujour.data.engines.duckdb_connection import open_duckdb
    from dujour.data.event_log import EventLog

    with open_duckdb() as db:
        EventLog.open(get_workspace(context)).register_in_duckdb(db, [], ["quarantine"])
        relation = db.table("stored_quarantine").order("day DESC, file, row")
        rows = (relation.limit(limit) if limit else relation).to_arrow_table().to_pylist()
    _print_records(rows, ("file", "row", "reason", "text"), as_json)


@app.command("retracted")
def list_retracted_events(
    context: typer.Context,
    batch: Annotated[int | None, typer.Option(min=1, help="List only the events that this batch retracted.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The maximum event count, newest batch first. 0 prints all.")] = 50,
    output: Annotated[
        Path | None,
        typer.Option(metavar="OUT.parquet", dir_okay=False, help="Write them all to a new file, for `dujour ingest`."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the events that rewritten files have retracted, or export them in order to restore them."""
    from dujour.cli.table_export import write_tables
    from dujour.data.engines.duckdb_connection import open_duckdb
    from dujour.data.event_log import EventLog

    if output and (output.suffix.lower() != ".parquet" or output.exists()):
        raise UsageError(f"`--output {output}` exists, or is not a .parquet file.", "Pass a new .parquet path.")
    with open_duckdb() as db:
        log = EventLog.open(get_workspace(context))
        log.register_in_duckdb(db, [], ["retracted"])
        columns = ", ".join(f'"{name}"' for name in log.schema.events.names)
        events = db.table("stored_retracted").filter(f"batch = {batch}" if batch else "true").order("batch DESC, seq")
        if output:
            row_count = write_tables(output, [events.select(columns).to_arrow_table()])
            print_result({"file": output, "rows": row_count}, as_json, [f"Wrote {row_count:,} rows to {output}."])
            return
        events = events.select(f"batch, file, {columns}")
        rows = (events.limit(limit) if limit else events).to_arrow_table().to_pylist()
    _print_records(rows, ("batch", "file", "timestamp", "user_id", "place_id", "event"), as_json)
