"""Commands that diagnose and maintain a workspace and its services."""

from typing import Annotated

import typer

from dujour.cli.deployment import show_status
from dujour.cli.options import JsonOption, app, get_workspace
from dujour.cli.output import format_table, print_result
from dujour.core.errors import UsageError


@app.command("doctor")
def diagnose_workspace(context: typer.Context, as_json: JsonOption = False) -> None:
    """Check each configured service, and print a hint for each failure."""
    from dujour.operations.diagnostics import run_diagnostics

    results = list(run_diagnostics(get_workspace(context)))
    rows = (("ok" if result.ok else "FAILED", result.check, f"{result.found} {result.remedy}") for result in results)
    print_result([result._asdict() for result in results], as_json, format_table(rows))
    raise typer.Exit(not all(result.ok for result in results))


@app.command("forget", context_settings={"ignore_unknown_options": True})  # An id may be a negative number.
def delete_users(
    context: typer.Context,
    user_ids: Annotated[list[str], typer.Argument(metavar="USER...")],
    as_json: JsonOption = False,
) -> None:
    """Permanently remove users from every response and every stored copy. Later runs do not train on them."""
    from dujour.pipeline import user_deletion

    for user_id in user_ids:
        if user_id.startswith("--"):
            raise UsageError(f"Unknown option {user_id}.", "See `dujour forget --help`.")
    event_count = user_deletion.delete_users(get_workspace(context), user_ids)
    report = {"users": len(user_ids), "events": event_count}
    print_result(report, as_json, [f"Deleted {len(user_ids):,} users and {event_count:,} stored events."])


@app.command("maintain")
def run_maintenance(context: typer.Context, as_json: JsonOption = False) -> None:
    """Remove old releases and files, merge small batches, and stop orphaned jobs."""
    from dujour.operations import maintenance

    summaries = maintenance.run_maintenance(get_workspace(context))
    print_result(summaries, as_json, summaries.values())


@app.command("upload")
def upload_workspace(context: typer.Context, as_json: JsonOption = False) -> None:
    """Move this workspace's local data to `storage.url`. Stop its servers first."""
    from dujour.operations import workspace_transfer

    workspace_transfer.upload_workspace(get_workspace(context))
    show_status(context, as_json)


@app.command("download")
def download_workspace(
    context: typer.Context,
    include_features: Annotated[
        bool, typer.Option("--features", help="Also download the Feast repository, with every day.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy the releases in use from `storage.url` to this host, and verify them."""
    from dujour.operations import workspace_transfer

    paths = workspace_transfer.download_workspace(get_workspace(context), include_features=include_features)
    print_result(paths, as_json, format_table(paths.items()))


@app.command("dags")
def print_dag_directory(as_json: JsonOption = False) -> None:
    """Print the directory of the DAGs, for an external Airflow installation."""
    from dujour.core.workspace import get_resource_path

    directory = get_resource_path("dags")
    print_result(directory, as_json, [str(directory)])
