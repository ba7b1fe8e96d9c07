"""Builds small workspaces that declare attributes."""

from dujour.core.settings import parse_settings
from dujour.core.workspace import Workspace
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.features.compute import FeatureSource


def declare_attributes(root, *, logs=None, **attributes):
    """Return a workspace that reads `root/logs`, and `places.csv` and `users.csv` if they exist."""
    (root / "logs").mkdir(parents=True, exist_ok=True)
    sources = {name: f"{name}.csv" for name in ("places", "users") if (root / f"{name}.csv").exists()}
    values = {"logs": {"events": "logs", **sources, **(logs or {})}, "attributes": attributes}
    return Workspace(root, parse_settings(values, "the test"))


def compute_features(workspace, day, **options):
    """Return the features at the end of `day`, from all days of the log."""
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        return source.compute_features(workspace.clock.get_day_end(day), **options)


def read_column(table, name):
    """Return the column `name` of a feature table by the id in its first column."""
    return dict(zip(table.column(0).to_pylist(), table[name].to_pylist(), strict=True))
