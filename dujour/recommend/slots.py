"""The end of stage 5: puts pinned and explored places among the ranked ones.

It runs once for a request, after interleaving, so that no arm gets credit for those places.
"""

from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from dujour.deployment.assignment import BOTH
from dujour.recommend.arm_routing import RoutedResult
from dujour.recommend.candidates import SourceName
from dujour.recommend.catalog import Catalog
from dujour.recommend.category_cap import CategoryCap
from dujour.recommend.exploration import ExplorationPool, explore_slots
from dujour.recommend.row_sets import unite_rows

_exploration_rng = Random()


class SlotPlan(NamedTuple):
    """How the `k` slots of one page are filled."""

    k: int
    pinned_rows: Mapping[int, int]  # by index on the page, in ascending order of index
    max_per_category: int
    exploration: float
    new_rows: np.ndarray  # ascending; those that the request's filters allow
    excluded_rows: np.ndarray  # ascending; they include `pinned_rows`


class Slot(NamedTuple):
    row: int
    score: float
    probability: float | None  # None in a list with no exploration


class FilledPage(NamedTuple):
    """The list to return, and the probability of each of its slots if it has exploration."""

    routed_result: RoutedResult
    probabilities: Sequence[float | None] = ()


def fill_slots(catalog: Catalog, scores: Mapping[int, float], plan: SlotPlan) -> list[Slot]:
    """Return the page for the ranked places of `scores`, which is keyed by catalog row.

    A pinned or explored place gets the score of the slot before it, or the first ranked place's score.
    """
    ranked_rows = list(scores)
    ranked_count = plan.k - len(plan.pinned_rows)
    if plan.max_per_category:  # Each arm's list obeys the cap, but an interleaving of two may not.
        cap = CategoryCap(catalog, plan.max_per_category, plan.pinned_rows.values())
        ranked_rows = [ranked_rows[index] for index in cap.select_indices(ranked_rows, ranked_count)]
    del ranked_rows[ranked_count:]
    placements: list[tuple[int, float | None]] = [(row, None) for row in ranked_rows]
    if plan.exploration:
        pool = ExplorationPool(plan.new_rows, unite_rows([plan.excluded_rows, np.array(ranked_rows, np.int64)]))
        placements[:] = explore_slots(ranked_rows, pool, plan.exploration, _exploration_rng)
    for index, row in plan.pinned_rows.items():
        placements.insert(index, (row, 1.0 if plan.exploration else None))
    ranked_scores = {row: scores[row] for row in ranked_rows}
    score = next(iter(scores.values()), 0.0)
    slots = []
    for row, probability in placements:
        score = ranked_scores.get(row, score)
        slots.append(Slot(row, score, probability))
    return slots


def apply_slot_plan(catalog: Catalog, routed_result: RoutedResult, plan: SlotPlan, *, explain: bool) -> FilledPage:
    """Return `routed_result` with the page of `fill_slots`."""
    ranked_list = routed_result.ranked_list
    assignment = routed_result.assignment
    slots = fill_slots(catalog, ranked_list.scores, plan)
    origin_by_row = dict(zip(ranked_list.scores, routed_result.origins, strict=True))
    default_origin = (BOTH, None) if assignment.interleaved else (assignment.arm, ranked_list.deployed_model.release)
    explanations = dict(ranked_list.explanations)
    if explain:
        pinned_rows = set(plan.pinned_rows.values())
        for slot in slots:
            source_name = SourceName.PINNED if slot.row in pinned_rows else SourceName.EXPLORATION
            explanations.setdefault(slot.row, {"because": [], "sources": [source_name.value]})
    routed_result = routed_result._replace(
        ranked_list=ranked_list._replace(scores={slot.row: slot.score for slot in slots}, explanations=explanations),
        origins=[origin_by_row.get(slot.row, default_origin) for slot in slots],
    )
    return FilledPage(routed_result, [slot.probability for slot in slots] if plan.exploration else ())
