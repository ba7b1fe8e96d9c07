"""Handles the requests for lists that need no model and no user: trending places, and the search by name."""

import math

import numpy as np

from dujour.core.answers import PlaceQuery
from dujour.core.catalog_messages import PlaceListResponse, PlaceSearchQuery
from dujour.core.context_values import parse_context
from dujour.core.errors import UnavailableError
from dujour.core.exact_search import SearchResult
from dujour.core.response_models import WarningCode
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.filtering import build_scope
from dujour.recommend.place_search import search_place_rows
from dujour.recommend.response_fields import describe_places
from dujour.recommend.row_sets import intersect_row_sets
from dujour.recommend.scenarios import resolve_scenario
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.trending import PostedVisitorCounter, rank_trending_places


def _build_query_scope(context: ServingContext, query: PlaceQuery) -> CandidateScope:
    """Return the scope of the filters of `query` and of its scenario. `query.context` is only validated."""
    parse_context(query.context, context.settings.attributes, context.clock.zone)
    scope = build_scope(context.catalog, query)
    scenario_rows = resolve_scenario(context, query.scenario, None).compiled.allowed_rows
    if scenario_rows is None:
        return scope
    return scope._replace(allowed_rows=intersect_row_sets(scope.allowed_rows, scenario_rows))


def _build_response(
    context: ServingContext, result: SearchResult, query: PlaceQuery, warnings: list[WarningCode] | None = None
) -> PlaceListResponse:
    scores = dict(zip(result.rows.tolist(), result.scores.tolist(), strict=True))
    places = describe_places(context.catalog, scores, query.point)
    return PlaceListResponse.model_validate({"places": places, "warnings": warnings})


def list_trending_places(
    context: ServingContext, visitor_counter: PostedVisitorCounter, query: PlaceQuery
) -> PlaceListResponse:
    """Return the top `query.k` trending places. If the journal fails, the list has a warning and no posted events.

    Raises:
        UsageError: If `query.filter`, `query.scenario` or `query.context` is invalid.
    """
    catalog = context.catalog
    scope = _build_query_scope(context, query)
    end_time = math.inf
    if query.time:
        end_time = query.time.replace(tzinfo=query.time.tzinfo or context.clock.zone).timestamp()
    warnings = None
    try:
        posted_counts = visitor_counter.count_visitors(catalog, end_time)
    except UnavailableError:
        posted_counts = np.zeros(len(catalog.features))
        warnings = [WarningCode.JOURNAL_UNAVAILABLE]
    result = rank_trending_places(catalog, posted_counts, query.k, scope, query.point)
    return _build_response(context, result, query, warnings)


def search_places(context: ServingContext, query: PlaceSearchQuery) -> PlaceListResponse:
    """Return the top `query.k` places that match `query.q`. The errors are those of `list_trending_places`."""
    result = search_place_rows(context.catalog, query.q, query.k, _build_query_scope(context, query), query.point)
    return _build_response(context, result, query)
