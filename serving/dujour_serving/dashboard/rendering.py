"""Renders the dashboard's templates as HTML responses, including the error page."""

from collections.abc import Mapping
from datetime import date
from http import HTTPStatus
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

PAGE_PATHS = {
    "today": "/",
    **{name: f"/dashboard/{name}" for name in ("monitoring", "experiments", "scenarios", "models", "data", "explorer")},
}
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
_ERROR_TITLES = {
    HTTPStatus.UNAUTHORIZED: "Login required",
    HTTPStatus.NOT_FOUND: "Page not found",
    HTTPStatus.INTERNAL_SERVER_ERROR: "Server error",
    HTTPStatus.SERVICE_UNAVAILABLE: "Page unavailable",
}


def _format_value(value: object, format_spec: str = ",") -> str:
    return "" if value is None else format(value, format_spec)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percentage(fraction: float) -> str:
    """Return `fraction` with at most three significant digits, such as "10%" or "2.5%"."""
    return f"{100 * fraction:.3g}%"


def _format_date(day: date) -> str:
    return f"{day:%b} {day.day}, {day.year}"


_templates = Environment(
    loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {
    "format_value": _format_value,
    "format_count": _format_count,
    "format_date": _format_date,
    "format_percentage": format_percentage,
}
_templates.globals["page_paths"] = PAGE_PATHS


def is_dashboard_path(path: str) -> bool:
    """Return whether `path` belongs to the dashboard. The router also matches a path with a trailing newline."""
    return path.rstrip("\n") in ("/", "/dashboard") or path.startswith("/dashboard/")


def render_template(name: str, variables: Mapping[str, Any], status_code: int = 200) -> HTMLResponse:
    """Render `templates/NAME.html` with `variables`, which must include `workspace_name`."""
    html = _templates.get_template(f"{name}.html").render({"page_name": name, **variables})
    return HTMLResponse(html.encode(errors="replace"), status_code, _RESPONSE_HEADERS)


def render_error_page(status_code: int, message: str, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    """Render `message` as a page. It omits the workspace's name, because the request may be unauthenticated."""
    title = _ERROR_TITLES.get(HTTPStatus(status_code), "Invalid request")
    variables = {"workspace_name": "", "title": title, "message": message, "status_code": status_code}
    response = render_template("error", variables, status_code)
    response.headers.update(headers or {})
    return response
