"""The FastAPI application: its components, and the background tasks that keep them current."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

from fastapi import FastAPI

from dujour import __version__
from dujour.core.workspace import Workspace
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.ingest.api_rows import PostedRowValidator
from dujour.data.journal.factory import open_journal
from dujour.features.feast.repository import restore_online_store
from dujour.monitoring.empty_lists import EmptyListCounter
from dujour.recommend.context_loader import ContextLoader
from dujour.storage.cache_eviction import evict_stale_copies
from dujour.storage.factory import get_store
from dujour_serving import routes
from dujour_serving.alerts import send_server_alerts
from dujour_serving.auth import AccessControl
from dujour_serving.background_tasks import PeriodicTask, run_periodic_tasks
from dujour_serving.catalog_routes import add_catalog_routes
from dujour_serving.dashboard.router import create_dashboard_router
from dujour_serving.event_committer import EventCommitter
from dujour_serving.impression_buffer import FLUSH_INTERVAL_SECONDS, ImpressionBuffer
from dujour_serving.metrics import ServerMetrics
from dujour_serving.middleware import Problem, install_middleware
from dujour_serving.tf_serving_sync import TfServingSync
from dujour_serving.watchdog import Watchdog

RESTORE_POLL_SECONDS = 2
ALERT_POLL_SECONDS = 60
POSTED_ROWS_POLL_SECONDS = 0.25

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": Problem} for status_code in (400, 401, 403, 404, 413, 422, 503)
}


def create_app(workspace: Workspace, address: str, worker_count: int = 1) -> FastAPI:
    """Create the API for `workspace`.

    Args:
        workspace: The workspace to serve.
        address: The host that the server binds to. Unless it is a loopback address, requests need an API key.
        worker_count: The number of worker processes. With more than one, metrics are aggregated across them.
    """
    loader = ContextLoader(workspace)
    watchdog = Watchdog(workspace)
    access_control = AccessControl(workspace, address)
    metrics = ServerMetrics(is_multiprocess=worker_count > 1)
    event_validator = PostedEventValidator(workspace)
    row_validator = PostedRowValidator(workspace)
    journal = open_journal(workspace)
    impression_buffer = ImpressionBuffer(workspace, metrics)
    empty_list_counter = EmptyListCounter(workspace)

    def refresh_context() -> None:
        if loader.refresh_context():
            gc.unfreeze()
            gc.collect()  # An unloaded release is large, and reference cycles keep it alive.
            gc.freeze()  # Otherwise a full collection would traverse every loaded id during a request.
            evict_stale_copies(workspace)

    def restore_features() -> None:
        if loader.current_context:
            restore_online_store(workspace, loader.current_context.day)

    def check_releases() -> None:
        watchdog.remove_failing_releases(loader.current_context)

    def send_alerts() -> None:
        send_server_alerts(workspace, loader.current_context)

    poll_seconds = get_store(workspace).poll_seconds
    sync_task = PeriodicTask(
        TfServingSync(workspace).sync_config, "Cannot update the model server's config.", poll_seconds
    )
    tasks = (
        *([sync_task] if workspace.settings.serving.model_server else []),
        PeriodicTask(
            refresh_context, "Cannot reload the workspace, so the loaded releases keep serving.", poll_seconds
        ),
        PeriodicTask(
            restore_features, "Cannot restore the online store, so the fallback serves users.", RESTORE_POLL_SECONDS
        ),
        PeriodicTask(
            loader.apply_posted_rows,
            "Cannot apply the posted places and users, so the loaded catalog keeps serving.",
            POSTED_ROWS_POLL_SECONDS,
        ),
        PeriodicTask(check_releases, "Cannot remove a failing release, so the fallback serves its requests."),
        PeriodicTask(
            impression_buffer.flush_rows,
            "Cannot write impressions to the journal, so they stay buffered.",
            FLUSH_INTERVAL_SECONDS,
        ),
        PeriodicTask(
            access_control.reload_keys, "Cannot read the API keys, so the loaded keys stay in effect.", poll_seconds
        ),
        PeriodicTask(
            empty_list_counter.flush_counts, "Cannot store the empty list counts, so they stay buffered.", poll_seconds
        ),
        PeriodicTask(send_alerts, "Cannot send alerts to the webhook.", ALERT_POLL_SECONDS, blocks_startup=False),
    )

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with event_validator, row_validator, closing(journal), closing(impression_buffer), run_periodic_tasks(*tasks):
            yield

    app = FastAPI(
        title="dujour",
        version=__version__,
        lifespan=manage_lifespan,
        responses=_ERROR_RESPONSES,
        redirect_slashes=False,
        docs_url=None,  # The default documentation pages load their scripts from another host.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},  # Paths contain ids.
    )
    install_middleware(app, access_control, metrics)
    app.state.has_remote_backends = bool(workspace.settings.features.redis or workspace.settings.serving.model_server)

    routes.add_recommendation_routes(app, loader, access_control, impression_buffer, empty_list_counter, metrics)
    routes.add_data_routes(app, loader, EventCommitter(event_validator, journal, loader), metrics)
    add_catalog_routes(app, loader, row_validator, journal)
    routes.add_monitoring_routes(app, workspace, loader, metrics)
    app.include_router(create_dashboard_router(workspace, loader, access_control))
    return app
