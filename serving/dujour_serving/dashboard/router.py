"""Routes of the read-only dashboard. Pages are rendered on the server, with no scripts or external resources."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from dujour.core.schema import MAX_ID_LENGTH
from dujour.core.settings.scenarios import DEFAULT_SCENARIO
from dujour.core.workspace import Workspace
from dujour.recommend.context_loader import ContextLoader
from dujour_serving.auth import AccessControl
from dujour_serving.dashboard.data_page import build_data_page, build_quarantine_page
from dujour_serving.dashboard.experiments_page import build_experiments_page
from dujour_serving.dashboard.explorer import build_explorer_page
from dujour_serving.dashboard.models_page import build_models_page
from dujour_serving.dashboard.monitoring_page import build_monitoring_page
from dujour_serving.dashboard.release_page import build_release_page
from dujour_serving.dashboard.rendering import PAGE_PATHS, render_template
from dujour_serving.dashboard.scenarios_page import build_scenarios_page
from dujour_serving.dashboard.today_page import build_today_page

QueryText = Annotated[str, Query(max_length=MAX_ID_LENGTH)]
PageNumber = Annotated[int, Query(ge=1)]


def create_dashboard_router(workspace: Workspace, loader: ContextLoader, access_control: AccessControl) -> APIRouter:
    """Create the routes in PAGE_PATHS, and that of a release's page. They are not part of the OpenAPI document.

    The middleware renders their errors.
    """
    router = APIRouter(include_in_schema=False)

    def render_page(name: str, variables: dict[str, Any]) -> HTMLResponse:
        return render_template(name, variables | {"workspace_name": workspace.root.name})

    @router.get("/dashboard")
    @router.get("/dashboard/")
    def redirect_to_today_page() -> RedirectResponse:
        return RedirectResponse(PAGE_PATHS["today"])

    @router.get(PAGE_PATHS["today"])
    def get_today_page() -> HTMLResponse:
        return render_page("today", build_today_page(workspace, loader.current_context))

    @router.get(PAGE_PATHS["monitoring"])
    def get_monitoring_page(scenario: QueryText = "") -> HTMLResponse:
        return render_page("monitoring", build_monitoring_page(workspace, scenario))

    @router.get(PAGE_PATHS["experiments"])
    def get_experiments_page(page: PageNumber = 1) -> HTMLResponse:
        return render_page("experiments", build_experiments_page(workspace, page))

    @router.get(PAGE_PATHS["scenarios"])
    def get_scenarios_page() -> HTMLResponse:
        return render_page("scenarios", build_scenarios_page(workspace, loader.current_context))

    @router.get(PAGE_PATHS["models"])
    def get_models_page(page: PageNumber = 1) -> HTMLResponse:
        return render_page("models", build_models_page(workspace, page))

    @router.get(PAGE_PATHS["models"] + "/{number:int}")
    def get_release_page(number: int) -> HTMLResponse:
        return render_page("release", build_release_page(workspace, number))

    @router.get(PAGE_PATHS["data"])
    def get_data_page(
        request: Request, rows: bool = False, file: str = "", reason: str = "", page: PageNumber = 1
    ) -> HTMLResponse:
        """Require a login for `rows`, because a quarantined row may reveal a place that a user visited."""
        if not rows:
            return render_page("data", build_data_page(workspace, page))
        access_control.check_login(request.headers, has_personal_data=True)
        return render_page("quarantine", build_quarantine_page(workspace, file, reason, page))

    @router.get(PAGE_PATHS["explorer"])
    def get_explorer_page(
        request: Request, user: QueryText = "", place: QueryText = "", scenario: QueryText = DEFAULT_SCENARIO
    ) -> HTMLResponse:
        access_control.check_login(request.headers, has_personal_data=True)
        return render_page("explorer", build_explorer_page(loader.context, user.strip(), place.strip(), scenario))

    return router
