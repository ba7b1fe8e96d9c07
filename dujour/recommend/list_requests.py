"""Prepares requests for lists, and builds the lists, alone or in a batch, with the popularity fallback."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.errors import UnavailableError
from dujour.core.fallback import FallbackReason
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.deployment.assignment import STANDBY, ArmAssignment, assign_arm
from dujour.recommend.arm_routing import RankedList
from dujour.recommend.candidates import Candidates, RequestContext
from dujour.recommend.deployed_model import DeployedModel
from dujour.recommend.explanations import explain_list
from dujour.recommend.fatigue import compute_fatigue_factors, count_ignored_impressions, get_fatigue_key
from dujour.recommend.list_plan import plan_list
from dujour.recommend.pagination import decode_cursor
from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import build_lists
from dujour.recommend.reranking import AuctionTerms, ListRules
from dujour.recommend.scenarios import NO_RULES, ResolvedScenario, resolve_scenario
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.slots import SlotPlan
from dujour.recommend.user_context import LoadedUserContext, load_user_context, sanitize_subject


class ListRequest(NamedTuple):
    """A request whose user context is loaded, whose arm is assigned, and whose scenario is applied."""

    context: ServingContext
    subject: RequestSubject
    subject_key: str  # identifies the subject in the model's recorded calls
    query: RecommendationQuery
    previous_hashes: Sequence[int]  # of the places on earlier pages
    user: LoadedUserContext
    assignment: ArmAssignment
    rules: ListRules
    scenario: ResolvedScenario
    slot_plan: SlotPlan | None


def _assign_subject(context: ServingContext, subject_id: str | None, *, is_auction: bool) -> ArmAssignment:
    """Return the subject's arm, or the champion if that arm cannot serve the request."""
    assignment = assign_arm(subject_id, context.state) if subject_id else ArmAssignment()
    is_standby_missing = assignment.arm == STANDBY and context.roles[STANDBY].arm is None
    return ArmAssignment() if is_standby_missing or (is_auction and assignment.interleaved) else assignment


def _read_fatigue_factors(
    context: ServingContext, subject_key: str, scenario: ResolvedScenario, request: RequestContext, *, is_past: bool
) -> dict[int, float]:
    """Return the fatigue factors by catalog row. If `is_past`, impressions after the request's time are ignored."""
    assert request.time is not None
    rules = scenario.compiled.rules
    shown_lists = context.journal.read_shown_lists(subject_key, scenario.name)
    start_time = request.time - rules.fatigue_days * SECONDS_PER_DAY
    counts = count_ignored_impressions(shown_lists, request.history, start_time, request.time if is_past else math.inf)
    return compute_fatigue_factors(context.catalog, counts, rules)


def prepare_request(
    context: ServingContext,
    subject: RequestSubject,
    query: RecommendationQuery,
    auction_terms: AuctionTerms | None = None,
    *,
    variant: str | None = None,
) -> ListRequest:
    """Run stage 1, assign the arm, and apply the scenario, with `variant` in place of the assigned one if it is given.

    The other arguments and the errors are those of `service.recommend_places`.
    """
    subject = sanitize_subject(context, subject)
    subject_id = subject.user_id or subject.session_id
    scenario = resolve_scenario(context, query.scenario, subject_id, variant)
    fatigue_key = get_fatigue_key(subject, scenario.compiled.rules)
    previous_hashes = decode_cursor(query.cursor)
    # A visit resets a place's fatigue, which matters only if the list may have visited places.
    with_visits = bool(fatigue_key and (query.include_visited or query.only_visited))
    user = load_user_context(context, subject, query, previous_hashes, with_visits=with_visits)
    assignment = _assign_subject(context, subject_id, is_auction=auction_terms is not None)
    subject_key = subject_id or str(user.request.history.liked)
    rules = ListRules(query.k, query.diversity, auction_terms)
    slot_plan = None
    if scenario.compiled is not NO_RULES:
        fatigue_factors = None
        if fatigue_key and user.journal_available:
            try:
                fatigue_factors = _read_fatigue_factors(
                    context, fatigue_key, scenario, user.request, is_past=query.time is not None
                )
            except UnavailableError:
                user = user._replace(journal_available=False)
        request, rules, slot_plan = plan_list(
            context.catalog, scenario.compiled, user.request, rules, len(previous_hashes), fatigue_factors
        )
        user = user._replace(request=request)
    return ListRequest(
        context, subject, subject_key, query, previous_hashes, user, assignment, rules, scenario, slot_plan
    )


def build_list_with_fallback(
    context: ServingContext,
    deployed_model: DeployedModel,
    subject_key: str,
    build_list: Callable[[Recommender], Candidates],
    default_reason: FallbackReason,
    model_result: Candidates | None = None,
) -> RankedList:
    """Call `build_list` with the model's recommender, or with the popularity fallback if that call fails.

    `default_reason` is reported if the call succeeds with a list that is not from the model. `model_result` is the
    call's result, if a batch has computed it already.
    """
    model_result = model_result or deployed_model.try_call(subject_key, lambda target: build_list(target.recommender))
    places = model_result or build_list(Recommender(context.catalog, None))
    if places.from_model:
        fallback_reason = None
    elif model_result:
        fallback_reason = default_reason
    else:
        fallback_reason = FallbackReason.MODEL_FAILED
    scores = dict(zip(places.rows.tolist(), places.scores.tolist(), strict=True))
    return RankedList(deployed_model, scores, fallback_reason, places)


def build_user_list(list_request: ListRequest, role: str, batched_list: Candidates | None = None) -> RankedList:
    """Run stages 2 to 5 with the model of `role`, or with the popularity fallback if it cannot serve the request."""
    context = list_request.context
    user = list_request.user
    request = user.request
    if not user.features_available:
        default_reason = FallbackReason.FEATURE_STORE_UNAVAILABLE
    elif request.history.liked and request.scope.allowed_rows is not None:
        default_reason = FallbackReason.NEW_PLACES
    else:
        default_reason = FallbackReason.NO_KNOWN_LIKES

    def build_list(recommender: Recommender) -> Candidates:
        if not user.features_available:
            recommender = Recommender(context.catalog, None)
        return build_lists(recommender, [request], list_request.rules)[0]

    deployed_model = context.roles[role]
    ranked_list = build_list_with_fallback(
        context, deployed_model, list_request.subject_key, build_list, default_reason, batched_list
    )
    if not list_request.query.explain:
        return ranked_list
    return ranked_list._replace(explanations=explain_list(deployed_model.recommender, request, ranked_list.candidates))


def _build_model_lists(requests: Sequence[ListRequest], model: DeployedModel) -> list[Candidates]:
    return build_lists(model.recommender, [request.user.request for request in requests], requests[0].rules)


def build_batched_lists(requests: Sequence[ListRequest]) -> list[Candidates | None]:
    """Run stages 2 to 5 once for the `requests` that have the same assigned ranker and rules, and no auction.

    Each stage then runs for all of them in a row, while its code and data are in the CPU's cache.

    The result is None for a request that has no such peer, or whose batch raised an error. `build_user_list` then
    builds its list alone, so that one request cannot send the others to the fallback.
    """
    batches = defaultdict(list)
    for index, request in enumerate(requests):
        is_ranker = request.context.roles[request.assignment.arm].recommender.ranking_index is not None
        if is_ranker and request.user.features_available and not request.rules.auction_terms:
            batches[id(request.context), request.assignment.arm, request.rules].append(index)
    lists: dict[int, Candidates] = {}
    for indices in batches.values():
        if len(indices) > 1:
            batch = [requests[index] for index in indices]
            model = batch[0].context.roles[batch[0].assignment.arm]
            results = model.try_batch([request.subject_key for request in batch], batch, _build_model_lists)
            lists.update(zip(indices, results, strict=False))
    return [lists.get(index) for index in range(len(requests))]
