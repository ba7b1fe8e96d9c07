"""Converts a ranked list to the fields of a response."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dujour.core.fallback import FallbackReason
from dujour.core.geography import Point
from dujour.core.response_models import WarningCode
from dujour.recommend.arm_routing import RankedList
from dujour.recommend.catalog import Catalog
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.user_context import LoadedUserContext

DISTANCE_DECIMALS = 3


def list_warnings(user: LoadedUserContext) -> list[WarningCode] | None:
    return None if user.journal_available else [WarningCode.JOURNAL_UNAVAILABLE]


def describe_reason(reason: FallbackReason | None) -> dict[str, Any]:
    return {"reason": reason.message if reason else None, "reason_code": reason}


def describe_places(catalog: Catalog, scores: Mapping[int, float], point: Point | None) -> list[dict[str, Any]]:
    """Return the fields of a ScoredPlace for each catalog row in `scores`, with its distance from `point` if given."""
    places = catalog.get_place_summaries(scores)
    for place, score in zip(places, scores.values(), strict=True):
        place["score"] = score
    catalog.add_attributes(places, scores)
    if point:
        distances_km = catalog.positions.compute_distances_km(np.fromiter(scores, np.int64), point)
        for place, distance_km in zip(places, distances_km.round(DISTANCE_DECIMALS).tolist(), strict=True):
            place["distance_km"] = None if math.isnan(distance_km) else distance_km
    return places


def build_response_fields(context: ServingContext, ranked_list: RankedList, point: Point | None) -> dict[str, Any]:
    """Return the fields of a PlacesResponse. Distances are measured from `point`, if it is given."""
    arm = ranked_list.deployed_model.arm
    places = describe_places(context.catalog, ranked_list.scores, point)
    if ranked_list.explanations:
        for place, row in zip(places, ranked_list.scores, strict=True):
            place.update(ranked_list.explanations[row])
    fields = {
        "release": ranked_list.deployed_model.release,
        "recipe": arm.recipe.name if arm else None,
        "source": "fallback" if ranked_list.fallback_reason else "model",
        **describe_reason(ranked_list.fallback_reason if arm else FallbackReason.NO_RELEASE),
        "places": places,
    }
    auction = ranked_list.candidates.auction
    if auction:
        for place, terms in zip(places, auction.get_terms(), strict=True):
            place.update(terms)
        fields["chances"] = "equal" if auction.score_type == "order" else auction.score_type
    return fields
