"""Validates a workspace's views, for a run and for `dujour doctor`."""

from collections.abc import Sequence

from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.validation.results import read_validation_results
from dujour.features.compute import FeatureSource
from dujour.features.sql_views.compiler import SqlView, compile_views
from dujour.features.sql_views.files import SqlViewFile, read_view_files
from dujour.features.sql_views.runner import run_views


def compile_workspace_views(workspace: Workspace, files: Sequence[SqlViewFile]) -> tuple[SqlView, ...]:
    """Return `files` compiled for the schema of `workspace`.

    Raises:
        UsageError: If a view is invalid, or the team has applied a Feast view of the same name.
    """
    from dujour.features.feast.registration import list_team_views  # Importing Feast takes seconds.

    team_views = {name.lower() for name in list_team_views(workspace)}
    for file in files:
        if file.name in team_views:
            raise file.create_error("has the name of one of your own views in feature_repo/.", "Rename either.")
    return compile_views(files, workspace.settings.schema)


def check_sql_views(workspace: Workspace) -> str:
    """Run every view on the stored log as of the end of its last day, store nothing, and return a summary.

    Raises:
        UsageError: If a view is invalid or fails.
    """
    files = read_view_files(workspace.paths.sql_views)
    if not files:
        return "features/ has no .sql file."
    views = compile_workspace_views(workspace, files)
    log = EventLog.open(workspace)
    failed_days = read_validation_results(workspace).failed_days
    days = [day for day in log.days if day not in failed_days]
    end = workspace.clock.get_day_end(max(days, default=workspace.clock.get_yesterday()))
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, days, workspace.settings, views)
        tables = run_views(source, end, dimension_batch=log.number)
    return ", ".join(f"{name} ({len(table):,} rows)" for name, table in tables.items())
