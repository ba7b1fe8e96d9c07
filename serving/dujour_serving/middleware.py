"""Middleware that checks the host, key and size of each request, records its latency, and formats its errors."""

import logging
import time
import traceback
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dujour.core.answers import MAX_OBJECT_KEYS
from dujour.core.errors import DataValidationError, DujourError, NotFoundError, UsageError, format_validation_errors
from dujour.deployment import api_keys
from dujour_serving.auth import AccessControl
from dujour_serving.dashboard.rendering import is_dashboard_path, render_error_page
from dujour_serving.metrics import ServerMetrics

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 << 20
MAX_JSON_VALUES = 250_000  # twice the count in the largest valid body, 10,000 events with every field
MAX_REPORTED_ERRORS = 10
MAX_ERROR_TEXT_LENGTH = 2000
PUBLIC_PATHS = {"/health/live", "/health/ready", "/openapi.json"}
# A PUT requires the scope "ingest", and every other API request requires "serve".
SCOPE_BY_PATH: dict[str, api_keys.Scope] = {"/v1/events": "ingest", "/v1/features": "admin", "/v1/status": "admin"}

_STATUS_CODE_BY_ERROR: dict[type[Exception], int] = {NotFoundError: 404, DataValidationError: 422, UsageError: 422}


class Problem(BaseModel):
    """The body of every error response."""

    error: str


def _build_error_response(
    scope: Scope, status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an HTML page for a request to the dashboard, and a Problem body for any other."""
    if is_dashboard_path(scope["path"]):
        return render_error_page(status_code, message, headers)
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status_code, headers)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it into several requests.")


def _count_json_values(chunk: bytes) -> int:
    """Return an upper bound without parsing, which blocks the event loop for a time proportional to that count."""
    return chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")


def _check_value_count(value_count: int) -> None:
    if value_count > MAX_JSON_VALUES:
        raise HTTPException(413, f"The body has over {MAX_JSON_VALUES:,} JSON values. Split it into several requests.")


def _check_parameter_count(query_string: bytes) -> None:
    """Limit the number of distinct parameter names, because FastAPI scans all query parameters once for each name."""
    if query_string.count(b"&") < MAX_OBJECT_KEYS:
        return
    names = {parameter.partition(b"=")[0] for parameter in query_string.split(b"&")}
    if len(names) > MAX_OBJECT_KEYS:
        raise HTTPException(422, f"The query has over {MAX_OBJECT_KEYS} parameter names. Remove the unknown ones.")


class _RequestValidationMiddleware:
    """Rejects an unauthorized or oversized request before its body is read, or as soon as the body exceeds a limit."""

    def __init__(self, app: ASGIApp, access_control: AccessControl, metrics: ServerMetrics) -> None:
        self._app = app
        self._access_control = access_control
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        headers = Headers(scope=scope)
        byte_count = 0
        value_count = 0
        status_code = 0

        async def receive_with_limits() -> Message:
            nonlocal byte_count, value_count
            message = await receive()
            chunk = message.get("body", b"")
            byte_count += len(chunk)
            value_count += _count_json_values(chunk)
            _check_body_size(byte_count)
            _check_value_count(value_count)
            return message

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            self._access_control.check_host(headers.get("host", ""))
            path = scope["path"]
            route_path = path.rstrip("\n")  # The router also matches a path with a trailing newline.
            if is_dashboard_path(path):
                self._access_control.check_login(headers)
            elif path not in PUBLIC_PATHS:
                required_scope = "ingest" if scope["method"] == "PUT" else SCOPE_BY_PATH.get(route_path, "serve")
                self._access_control.check_key(headers, required_scope)
            _check_body_size(int(headers.get("content-length", 0)))
            _check_parameter_count(scope["query_string"])
            await self._app(scope, receive_with_limits, send_and_record_status)
        except HTTPException as error:
            response = _build_error_response(scope, error.status_code, error.detail, error.headers)
            await response(scope, receive, send_and_record_status)
        except Exception as error:
            # Log the traceback without the message, which may contain an id.
            logger.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            response = _build_error_response(scope, 500, "Internal server error. The traceback is in the server's log.")
            await response(scope, receive, send_and_record_status)
        route_pattern = getattr(scope.get("route"), "path_format", "none")
        return self._metrics.observe_request(route_pattern, status_code, start_time)


def install_middleware(app: FastAPI, access_control: AccessControl, metrics: ServerMetrics) -> None:
    """Add the request checks to `app`, and the exception handlers that format every error."""
    app.add_middleware(_RequestValidationMiddleware, access_control=access_control, metrics=metrics)

    @app.exception_handler(DujourError)
    async def handle_dujour_error(request: Request, error: DujourError) -> Response:
        return _build_error_response(request.scope, _STATUS_CODE_BY_ERROR.get(type(error), 503), str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        hint = " Send JSON, with `Content-Type: application/json`." if isinstance(error.body, bytes) else ""
        details = format_validation_errors(error.errors()[:MAX_REPORTED_ERRORS])[:MAX_ERROR_TEXT_LENGTH]
        return _build_error_response(request.scope, 422, f"{details}.{hint}")

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> Response:
        return _build_error_response(request.scope, error.status_code, error.detail, error.headers)
