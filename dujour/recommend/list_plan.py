"""Turns a scenario's rules into the inputs of the stages for one request."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.schema import MAX_K
from dujour.recommend.candidates import CandidateScope, ListAdjustments, RequestContext
from dujour.recommend.catalog import Catalog
from dujour.recommend.reranking import MIN_POOL_SIZE, ListRules
from dujour.recommend.row_sets import intersect_row_sets
from dujour.recommend.scenarios import CompiledRules
from dujour.recommend.slots import SlotPlan


class ListPlan(NamedTuple):
    """A request with its scenario applied."""

    request: RequestContext
    rules: ListRules
    slot_plan: SlotPlan | None = None  # None if the ranked list is the page


def _find_pinned_rows(
    catalog: Catalog, compiled: CompiledRules, scope: CandidateScope, k: int, offset: int
) -> dict[int, int]:
    """Return the rows of the eligible pins in `scope`, by index on the page of `k` places after the first `offset`."""
    return {
        pin.position - offset - 1: row
        for pin in compiled.rules.pins
        if offset < pin.position <= offset + k
        for row in catalog.find_rows([pin.place_id])
        if scope.build_mask(np.array([row]), catalog.is_eligible)[0]
    }


def plan_list(
    catalog: Catalog,
    compiled: CompiledRules,
    request: RequestContext,
    rules: ListRules,
    offset: int = 0,
    fatigue_factors: Mapping[int, float] | None = None,
) -> ListPlan:
    """Add a scenario to `request` and `rules`. In an auction only its filter applies, since prices depend on order.

    Args:
        catalog: The catalog on which `compiled` was evaluated.
        compiled: The scenario's rules.
        request: The user and the scope of the request's own options.
        rules: The request's own rules. Its `diversity` overrides the scenario's, unless it is 0.
        offset: The number of places on earlier pages.
        fatigue_factors: The factors of the places that the user has ignored, by catalog row.
    """
    settings = compiled.rules
    scope = request.scope
    if compiled.allowed_rows is not None:
        scope = scope._replace(allowed_rows=intersect_row_sets(scope.allowed_rows, compiled.allowed_rows))
    if rules.auction_terms:
        return ListPlan(request._replace(scope=scope), rules)

    pinned_rows = _find_pinned_rows(catalog, compiled, scope, rules.k, offset)
    removed_rows = list(pinned_rows.values())
    fatigue_factors = fatigue_factors or {}
    if settings.fatigue == 1:
        removed_rows += fatigue_factors
        fatigue_factors = {}
    if removed_rows:
        scope = scope.exclude_rows(np.array(removed_rows, np.int64))

    rescoring_pool_size = 0
    if compiled.boost_factors is not None or fatigue_factors:
        # The pool has `k` places without fatigue. It is rounded up, so that requests can share a batch.
        rescoring_pool_size = min(MAX_K, ((rules.k + len(fatigue_factors)) // MIN_POOL_SIZE + 1) * MIN_POOL_SIZE)
    rules = ListRules(
        rules.k, rules.diversity or settings.diversity, None, settings.max_per_category, rescoring_pool_size
    )
    boosted_rows = intersect_row_sets(scope.allowed_rows, compiled.boosted_rows) if compiled.boosted_rows else None
    adjustments = ListAdjustments(compiled.boost_factors, boosted_rows, fatigue_factors, list(pinned_rows.values()))
    request = request._replace(scope=scope, adjustments=adjustments)

    if not (pinned_rows or settings.exploration or settings.max_per_category):
        return ListPlan(request, rules)
    new_rows = intersect_row_sets(scope.allowed_rows, compiled.new_rows).rows if compiled.new_rows else EMPTY_INDICES
    slot_plan = SlotPlan(
        rules.k, pinned_rows, settings.max_per_category, settings.exploration, new_rows, scope.excluded_rows
    )
    return ListPlan(request, rules, slot_plan)
