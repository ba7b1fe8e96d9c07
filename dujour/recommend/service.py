"""Handles the API's recommendation requests against a ServingContext, independently of HTTP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dujour.core.answers import (
    ExpressionOptions,
    HistoryOptions,
    RankRequest,
    RecommendationQuery,
    RequestSubject,
    SimilarPlacesQuery,
)
from dujour.core.errors import NotFoundError
from dujour.core.fallback import FallbackReason
from dujour.core.response_models import RecommendationResponse, ScoredPlace, SimilarPlacesResponse, SimilarUsersResponse
from dujour.core.settings.scenarios import DEFAULT_SCENARIO
from dujour.deployment.assignment import CHAMPION, ArmAssignment, assign_arm
from dujour.recommend.arm_routing import RankedList, route_request
from dujour.recommend.candidates import Candidates
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.fatigue import get_fatigue_key
from dujour.recommend.impressions import build_impression_rows, build_place_impressions
from dujour.recommend.list_requests import ListRequest, build_list_with_fallback, build_user_list, prepare_request
from dujour.recommend.pagination import paginate_list
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import build_similar_list
from dujour.recommend.reranking import AuctionTerms
from dujour.recommend.response_fields import build_response_fields, describe_reason, list_warnings
from dujour.recommend.row_sets import intersect_row_sets
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.slots import FilledPage, apply_slot_plan
from dujour.recommend.user_context import load_user_context, sanitize_subject

SIMILAR_ROLE = "similar"  # It is also the `arm` of the impressions of similar places.
MAX_SHARED_PLACES = 10

ResponseT = TypeVar("ResponseT")


class ServiceResult(NamedTuple, Generic[ResponseT]):
    """A response, and the impressions that the caller may log for it."""

    response: ResponseT
    impressions: list[dict[str, Any]]  # journal rows without a timestamp
    scenario: str = DEFAULT_SCENARIO
    fatigue_key: str | None = None  # the subject key under which the caller stores the list, if it counts for fatigue
    is_empty_list: bool = False  # whether it is a first page that would have been logged, but has no place


def recommend_places(
    context: ServingContext,
    subject: RequestSubject,
    query: RecommendationQuery,
    auction_terms: AuctionTerms | None = None,
) -> ServiceResult[RecommendationResponse]:
    """Run the seven stages with the subject's assigned arm, or by popularity if its model cannot serve the request.

    Args:
        context: The loaded catalog, features and models.
        subject: The user, session or explicit history to recommend for.
        query: The list length, the filters and the other request options.
        auction_terms: If it is set, the places are ordered by an auction with its bids and reserve price.

    Raises:
        DataValidationError: If `query.cursor` is malformed.
        UsageError: If `query.filter`, `query.scenario` or `query.context` is invalid.
    """
    return complete_request(prepare_request(context, subject, query, auction_terms))


def _fill_page(
    request: ListRequest, assignment: ArmAssignment, rank_for_arm: Callable[[str], RankedList]
) -> FilledPage:
    """Return the list of `assignment`, with the pins and the exploration of the request's scenario."""
    slot_plan = request.slot_plan
    if slot_plan is None:
        return FilledPage(route_request(assignment, rank_for_arm, request.rules.k))
    # An interleaving may exceed the category cap, so all the places of both arms are drafted.
    routed_result = route_request(assignment, rank_for_arm, 2 * request.rules.k)
    return apply_slot_plan(request.context.catalog, routed_result, slot_plan, explain=request.query.explain)


def _build_result(
    request: ListRequest, response: ResponseT, impressions: list[dict[str, Any]]
) -> ServiceResult[ResponseT]:
    scenario = request.scenario
    subject = request.subject
    if impressions:
        return ServiceResult(response, impressions, scenario.name, get_fatigue_key(subject, scenario.compiled.rules))
    is_empty_list = bool(subject.user_id or subject.session_id) and not request.previous_hashes
    return ServiceResult(response, impressions, scenario.name, is_empty_list=is_empty_list)


def complete_request(
    request: ListRequest, batched_list: Candidates | None = None
) -> ServiceResult[RecommendationResponse]:
    """Run stages 2 to 7. `batched_list` is the assigned arm's result of `build_batched_lists`, if it has one."""

    def rank_for_arm(role: str) -> RankedList:
        return build_user_list(request, role, batched_list if role == request.assignment.arm else None)

    filled_page = _fill_page(request, request.assignment, rank_for_arm)
    routed_result = filled_page.routed_result
    fields = build_response_fields(request.context, routed_result.ranked_list, request.user.request.point)
    page = paginate_list([place["place_id"] for place in fields["places"]], request.rules.k, request.previous_hashes)
    response = RecommendationResponse(
        **routed_result.attribution_fields, **fields, next=page.next_cursor, warnings=list_warnings(request.user)
    )
    return _build_result(request, response, build_place_impressions(request, filled_page, page.place_ids))


def preview_list(
    context: ServingContext, subject: RequestSubject, query: RecommendationQuery, role: str, variant: str | None = None
) -> RankedList:
    """Return the list from the model of `role`, whatever the assignment is. `variant` replaces the assigned variant."""
    request = prepare_request(context, subject, query, variant=variant)
    return _fill_page(request, ArmAssignment(role), partial(build_user_list, request)).routed_result.ranked_list


def rank_candidates(context: ServingContext, request: RankRequest) -> ServiceResult[RecommendationResponse]:
    """Order `request.place_ids` by score or by auction.

    Candidates that would never be recommended come last in request order, and have no impression rows. Places in a
    barred category are omitted, and so are those that `request.filter` or the scenario's filter does not select,
    which includes every unknown, closed and private place.
    """
    catalog = context.catalog
    place_ids = list(dict.fromkeys(request.place_ids))
    options = {name: getattr(request, name) for name in (*ExpressionOptions.model_fields, *HistoryOptions.model_fields)}
    query = RecommendationQuery(k=len(place_ids), allow=place_ids, **options)
    auction_terms = AuctionTerms(context.bids, request.bids, request.reserve) if request.by == "bid" else None
    list_request = prepare_request(context, request, query, auction_terms)
    result = complete_request(list_request)
    response = result.response
    ranked_ids = {place.place_id for place in response.places}
    rows = np.array(catalog.find_rows(place_ids), np.int64)
    matching_rows = catalog.filter_cache.find_rows(query)
    scenario_rows = list_request.scenario.compiled.allowed_rows
    if scenario_rows is not None:
        matching_rows = intersect_row_sets(matching_rows, scenario_rows)
    if matching_rows is None:
        omitted_ids = {catalog.ids[row] for row in rows[catalog.exclusions.is_barred[rows]]}
    else:
        omitted_ids = set(place_ids) - {catalog.ids[row] for row in rows[matching_rows.contains_rows(rows)]}
    unranked_score = min((place.score for place in response.places), default=1) - 1
    unranked_places = [
        ScoredPlace(place_id=place_id, score=unranked_score)
        for place_id in place_ids
        if place_id not in ranked_ids and place_id not in omitted_ids
    ]
    response = response.model_copy(update={"places": response.places + unranked_places, "next": None})
    return result._replace(response=response)


def find_similar_places(
    context: ServingContext, place_id: str, query: SimilarPlacesQuery
) -> ServiceResult[SimilarPlacesResponse]:
    """Return the `query.k` eligible places that are most similar to `place_id` and pass the filters of `query`.

    With a `user_id` or a `session_id`, the list is personalized, and has impressions. They count in no test of models.

    Raises:
        NotFoundError: If `place_id` is unknown, private or in a barred category.
        UsageError: If `query.filter`, `query.scenario` or `query.context` is invalid.
    """
    catalog = context.catalog
    if not catalog.find_public_rows([place_id]):
        raise NotFoundError(  # The three causes share one message, so that it does not reveal a private place.
            "There is no such place: `place_id` is unknown, or the place is private or in a barred category.",
            "Check the id, that a places file or a PUT has listed it, and `serving.barred_categories`.",
        )
    subject = RequestSubject(user_id=query.user_id, session_id=query.session_id)
    options = {name: value for name, value in query if name in RecommendationQuery.model_fields}
    options["deny"] = [*query.deny, place_id]
    request = prepare_request(context, subject, RecommendationQuery.model_construct(**options))
    # If the model does not know the place, the fallback lists the popular places of its region.
    [region] = catalog.get_regions([place_id])
    user_request = request.user.request
    user_request = user_request._replace(history=user_request.history._replace(home_region=region))

    def build_list(recommender: Recommender) -> Candidates:
        return build_similar_list(recommender, user_request, place_id, request.rules)

    deployed_model = context.roles[SIMILAR_ROLE]
    ranked_list = build_list_with_fallback(context, deployed_model, place_id, build_list, FallbackReason.NEW_PLACES)
    filled_page = _fill_page(request, ArmAssignment(), lambda role: ranked_list)
    routed_result = filled_page.routed_result
    fields = build_response_fields(context, routed_result.ranked_list, query.point)
    response = SimilarPlacesResponse(**routed_result.attribution_fields, **fields, warnings=list_warnings(request.user))
    impressions = build_place_impressions(request, filled_page, [place.place_id for place in response.places])
    for row in impressions:
        row.update(arm=SIMILAR_ROLE, similar_to=place_id)
    return _build_result(request, response, impressions)


def _find_shared_places(
    context: ServingContext, liked_ids: Sequence[str], neighbor_ids: Sequence[str]
) -> list[list[dict[str, str | None]]]:
    """Return, per neighbor, the summaries of their most recent likes that are public and in `liked_ids`."""
    catalog = context.catalog
    liked_rows = set(catalog.find_public_rows(liked_ids))
    summaries_by_neighbor = []
    for features in context.features.read_features("users", neighbor_ids, ["liked"]):
        neighbor_rows = catalog.find_rows(reversed(features.get("liked", [])))
        shared_rows = [row for row in neighbor_rows if row in liked_rows][:MAX_SHARED_PLACES]
        summaries_by_neighbor.append(catalog.get_place_summaries(shared_rows))
    return summaries_by_neighbor


def find_similar_users(
    context: ServingContext, user_id: str, k: int, *, explain: bool = False
) -> ServiceResult[SimilarUsersResponse]:
    """Return the `k` users most similar to `user_id`, or an empty list with the reason.

    With `explain`, each neighbor includes up to MAX_SHARED_PLACES places that both users like.
    """
    subject = RequestSubject.from_user_id(user_id)
    user = load_user_context(context, sanitize_subject(context, subject))

    def rank_neighbors(deployed_model: DeployedModel) -> RankedList:
        if not user.features_available:
            return RankedList(deployed_model, {}, FallbackReason.FEATURE_STORE_UNAVAILABLE)
        user_index = deployed_model.user_index
        if user_index is None:
            return RankedList(deployed_model, {}, FallbackReason.NO_RELEASE)
        [result] = user_index.find_nearest([user_id], [user.request.model_inputs], k)
        if result is None:
            return RankedList(deployed_model, {}, FallbackReason.NO_KNOWN_LIKES)
        scores = {user_index.ids[row]: float(score) for row, score in zip(result.rows, result.scores, strict=True)}
        return RankedList(deployed_model, scores, None if scores else FallbackReason.NO_ELIGIBLE_USERS)

    def rank_for_arm(arm: str) -> RankedList:
        deployed_model = context.roles[SIMILAR_ROLE if arm == CHAMPION else arm]
        model_result = deployed_model.try_call(user_id, rank_neighbors)
        return model_result or RankedList(deployed_model, {}, FallbackReason.MODEL_FAILED)

    routed_result = route_request(assign_arm(user_id, context.state, "similar"), rank_for_arm, k)
    ranked_list = routed_result.ranked_list
    neighbor_ids = list(ranked_list.scores)
    shared_places_by_neighbor: Sequence[object] = [None] * len(neighbor_ids)
    if explain and neighbor_ids:
        shared_places_by_neighbor = _find_shared_places(context, user.request.history.liked, neighbor_ids)
    neighbors = [
        {"user_id": neighbor_id, "score": ranked_list.scores[neighbor_id], "shared": shared_places}
        for neighbor_id, shared_places in zip(neighbor_ids, shared_places_by_neighbor, strict=True)
    ]
    response = SimilarUsersResponse.model_validate(
        routed_result.attribution_fields
        | {"release": ranked_list.deployed_model.release, "users": neighbors, "warnings": list_warnings(user)}
        | describe_reason(None if neighbors else ranked_list.fallback_reason)
    )
    impressions = build_impression_rows(routed_result, subject, "target_user_id", neighbor_ids)
    return ServiceResult(response, impressions)
