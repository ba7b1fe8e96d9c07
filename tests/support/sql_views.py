"""Computes and publishes SQL feature views in a small workspace, with no training."""

from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.features.compute import FeatureSource
from dujour.features.sql_views.compiler import compile_views
from dujour.features.sql_views.files import read_view_files
from dujour.features.sql_views.runner import run_views
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.features import build_features
from dujour.pipeline.steps.validate import validate_log


def write_views(workspace, **queries):
    """Replace the workspace's views with `queries`, which are by name."""
    directory = workspace.paths.sql_views
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():
        path.unlink()
    for name, query in queries.items():
        (directory / f"{name}.sql").write_text(query)


def compute_views(workspace, end):
    """Return the rows of each of the workspace's views as of `end`, by name."""
    views = compile_views(read_view_files(workspace.paths.sql_views), workspace.settings.schema)
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        tables = run_views(FeatureSource(engine, log, list(log.days), workspace.settings, views), end)
    return {name: table.to_pylist() for name, table in tables.items()}


def run_features_step(workspace, day, *, backfill=False):
    """Run the pipeline's steps `validate` and `features` for `day`, and return the run."""
    run = plan_run(workspace, EventLog.open(workspace), day, backfill=backfill)
    validate_log(workspace, run)
    build_features(workspace, run)
    return run
