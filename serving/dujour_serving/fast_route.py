"""A fast path for the busiest route. FastAPI's default request handling costs about as much as building the list."""

import time
from collections.abc import Callable, Coroutine
from functools import lru_cache
from typing import Annotated, Any

from fastapi import Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.datastructures import QueryParams

from dujour.core.answers import CONTEXT_PREFIX, RecommendationQuery, find_list_fields
from dujour.core.circuit_breaker import CircuitBreaker
from dujour.core.ids import ID_ADAPTER, EntityId
from dujour.recommend.attribute_index import FILTER_COLUMNS

FAILURE_COOLDOWN_SECONDS = 60
MAX_EVENT_LOOP_K = 100
_MAX_CACHED_QUERY_BYTES = 32
_EVENT_LOOP_OPTIONS = {"k", "time", "include_visited", "context", "scenario"}  # They add little to a list's time.
_CACHED_OPTIONS = {"filter", *FILTER_COLUMNS}  # So do these, once the catalog has cached their rows.

PathId = Annotated[EntityId, Path()]

_LIST_PARAMETERS = find_list_fields(RecommendationQuery)


def _parse_query(query_string: bytes) -> RecommendationQuery:
    parameters = QueryParams(query_string)
    options = {}
    for name in parameters:
        values = parameters.getlist(name)
        is_list = name in _LIST_PARAMETERS or (name.startswith(CONTEXT_PREFIX) and len(values) > 1)
        options[name] = values if is_list else values[-1]
    return RecommendationQuery.model_validate(options)


_parse_short_query = lru_cache(_parse_query)  # Most requests repeat a few short query strings, such as `k=10`.


def _has_inexpensive_options(request: Request, query: RecommendationQuery) -> bool:
    other_options = query.model_fields_set - _EVENT_LOOP_OPTIONS
    if not other_options:
        return True
    context = request.app.state.loader.current_context
    return bool(other_options <= _CACHED_OPTIONS and context and context.catalog.filter_cache.is_cached(query))


class RecommendationRoute(APIRoute):
    """A route whose endpoint takes the request, a user id and a RecommendationQuery.

    The endpoint's signature still generates the OpenAPI document. A request with a small `k` and only inexpensive
    options runs on the event loop, unless it could block on a remote backend or a dependency that has failed recently.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle_request(request: Request) -> Response:
            query_string = request.scope["query_string"]
            parse_query = _parse_short_query if len(query_string) <= _MAX_CACHED_QUERY_BYTES else _parse_query
            try:
                user_id = ID_ADAPTER.validate_python(request.path_params["user_id"])
                query = parse_query(query_string)
            except ValidationError as error:
                details = [detail | {"loc": detail["loc"] or ("request",)} for detail in error.errors()]
                raise RequestValidationError(details) from None
            can_run_on_event_loop = (
                _has_inexpensive_options(request, query)
                and query.k <= MAX_EVENT_LOOP_K
                and not request.app.state.has_remote_backends
                and time.monotonic() > CircuitBreaker.last_failure + FAILURE_COOLDOWN_SECONDS
            )
            if can_run_on_event_loop:
                response = await request.app.state.recommend_on_event_loop(request, user_id, query)
            else:
                response = await run_in_threadpool(self.endpoint, request, user_id, query)
            return Response(response.model_dump_json(), media_type="application/json")

        return handle_request
