"""The `features` step: publishes Feast's tables, and writes the snapshot that training reads."""

import logging
from contextlib import closing
from datetime import date

import pyarrow as pa

from dujour.core.base_model import FrozenModel
from dujour.core.deferred_imports import defer_imports
from dujour.core.errors import DataValidationError
from dujour.core.privacy import describe_private_places
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import read_deleted_users
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.evaluation.snapshot_writer import SnapshotWriter
from dujour.evaluation.splits import split_by_time
from dujour.features.compute import FeatureSource, FeatureTables
from dujour.features.offline_store import PublishedSqlViews, read_online_state
from dujour.features.posted_events import add_posted_events, archive_posted_events, read_posted_events
from dujour.features.sql_views.files import compute_views_digest
from dujour.features.sql_views.validation import compile_workspace_views
from dujour.pipeline.run import PipelineRun
from dujour.pipeline.steps.validate import read_admitted_days
from dujour.pipeline.user_deletion import erase_deleted_users
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_OUTPUT_FILE = "prepared.json"


class FeatureStepOutput(FrozenModel):
    cut: date | None  # The offline gate's cutoff date, or None if the run has no holdout split.


def read_cutoff_date(workspace: Workspace, run: PipelineRun) -> date | None:
    """Return the last day that the evaluation models of `run` train on, or None if it has no holdout split."""
    return get_store(workspace).read_record(run.get_directory(workspace) / _OUTPUT_FILE, FeatureStepOutput).cut


def _write_snapshot(
    workspace: Workspace, run: PipelineRun, source: FeatureSource, features: FeatureTables
) -> date | None:
    """Write the training snapshot of `run`, and return the offline gate's cutoff date."""
    store = get_store(workspace)
    snapshot_directory = run.get_snapshot_directory(workspace)
    cache_directory = workspace.paths.examples
    split = split_by_time(source, workspace, run.day, features)
    window_days, cutoff_date = (split.held_out_days, split.last_day) if split else (None, None)
    store.remove_path(snapshot_directory)
    with store.write_atomically(snapshot_directory) as staging_directory, store.acquire_lock(cache_directory):
        writer = SnapshotWriter(source, workspace, run.recipes, store.pull_path(cache_directory))
        windows = writer.write_current_files(staging_directory, features, run.day, window_days, split)
        del split
        pa.default_memory_pool().release_unused()
        writer.write_window_features(staging_directory, windows)
        store.push_path(cache_directory)
    return cutoff_date


def _find_dimension_batch(workspace: Workspace, run: PipelineRun, log: EventLog) -> int:
    """Return the batch whose places and users tables `run` reads. A backfill must not see later attributes."""
    if not run.backfill:
        return log.number
    batch_number = log.find_batch_number(workspace.clock.get_day_end(run.day))
    online_state = read_online_state(workspace)
    return max(batch_number, online_state.batch) if online_state.day == run.day else batch_number


def build_features(workspace: Workspace, run: PipelineRun) -> None:
    """Compute and publish the features of `run.day`. They are computed from the full log, so they include late rows.

    Raises:
        DataValidationError: If no user has a like, and `run` is not a backfill.
        UsageError: If a SQL view is invalid or fails. Nothing has been published then.
    """
    with defer_imports("feast.feature_server", "feast.ui_server"):
        from dujour.features.feast.repository import publish_day, restore_online_store

    output_path = run.get_directory(workspace) / _OUTPUT_FILE
    if get_store(workspace).has_path(output_path):
        restore_online_store(workspace, read_online_state(workspace).day)
        return
    deleted_users = read_deleted_users(workspace)
    if deleted_users.erased < len(deleted_users.marks):  # A `dujour forget` has not finished.
        erase_deleted_users(workspace, deleted_users)
    sql_views = compile_workspace_views(workspace, run.sql_views)
    log = EventLog.open(workspace, run.batch)
    end = workspace.clock.get_day_end(run.day)
    cutoff_date = None
    archive_posted_events(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, read_admitted_days(workspace, run), workspace.settings, sql_views)
        features = source.compute_features(end, dimension_batch=_find_dimension_batch(workspace, run, log))
        failed_days = {day for day in log.days if day <= run.day} - set(source.days)
        served_users = add_posted_events(source, features, read_posted_events(workspace, failed_days), end)
        if not run.backfill:
            if not features.users["like_count"].to_numpy().any():
                raise DataValidationError(
                    f"No user has liked or visited a place by {run.day}, so there is no training data.",
                    "Run a later day, or see `dujour quarantine` for the quarantined rows. "
                    "If the log has sessions and no users, map `user_id` to their column.",
                )
            cutoff_date = _write_snapshot(workspace, run, source, features)
    tables = features.view_tables | {"places": features.places, "users": served_users}
    published_views = PublishedSqlViews(digest=compute_views_digest(run.sql_views), features=features.info.sql_features)
    is_online = publish_day(
        workspace, tables, run.day, run.batch, run.id, online=not run.backfill, sql_views=published_views
    )
    if is_online:
        with closing(open_journal(workspace)) as journal:
            journal.prune_recent(log.journal_cursor, end)
            if not run.backfill:  # A backfill reads earlier versions of the places and users tables.
                journal.prune_rows(log.journal_cursor)
    logger.info(
        "Features as of %s: %s users, %s places.", run.day, f"{len(features.users):,}", f"{len(features.places):,}"
    )
    private_count = int(features.places["private"].to_numpy().sum())
    if private_count and not run.backfill:
        logger.info("%s", describe_private_places(private_count, workspace.settings.features.min_unlisted_users))
    get_store(workspace).write_record(output_path, FeatureStepOutput(cut=cutoff_date))
