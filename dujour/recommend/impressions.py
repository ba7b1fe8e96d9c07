"""Stage 7, log impressions: builds the journal rows of a served list. The API buffers them, and commands drop them."""

from collections.abc import Mapping, Sequence
from typing import Any

from dujour.core.answers import RequestSubject
from dujour.recommend.arm_routing import RoutedResult
from dujour.recommend.list_requests import ListRequest
from dujour.recommend.slots import FilledPage


def build_impression_rows(
    routed_result: RoutedResult,
    subject: RequestSubject,
    item_column: str,
    item_ids: Sequence[str],
    offset: int = 0,
    list_fields: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Return one journal row per item, without a timestamp.

    Args:
        routed_result: The list, with the arm and the release of each item.
        subject: Whom the list is for. With neither a `user_id` nor a `session_id`, the result is empty.
        item_column: The column that holds `item_ids`.
        item_ids: The ids of the listed places or users, in rank order.
        offset: The number of items on earlier pages.
        list_fields: The further values that every row has.
    """
    id_fields = (("user_id", subject.user_id), ("session_id", subject.session_id))
    subject_ids = {name: value for name, value in id_fields if value}
    if not subject_ids:
        return []
    common_fields = {
        **(list_fields or {}),
        **subject_ids,
        "event": "impression",
        "request_id": routed_result.request_id,
        "experiment": routed_result.assignment.experiment,
    }
    items = zip(item_ids, routed_result.origins, strict=True)
    return [
        common_fields | {item_column: item_id, "position": position, "arm": arm, "release": release}
        for position, (item_id, (arm, release)) in enumerate(items, offset + 1)
    ]


def build_place_impressions(request: ListRequest, page: FilledPage, place_ids: Sequence[str]) -> list[dict[str, Any]]:
    """Return the journal rows of `place_ids`, the places of `page`, with the request's context and scenario."""
    routed_result = page.routed_result
    ranked_list = routed_result.ranked_list
    user_request = request.user.request
    assignment = request.scenario.assignment
    offset = len(request.previous_hashes)
    list_fields: dict[str, Any] = {
        **user_request.context,
        "scenario": request.scenario.name,
        "variant": assignment.variant,
    }
    if assignment.experiment:
        list_fields.update(variant_experiment=assignment.experiment, variant_arm=assignment.arm)
    if ranked_list.fallback_reason:
        list_fields["fallback_reason"] = ranked_list.fallback_reason.value
    if not offset:  # A later page may be short, and so may a list that is chosen from given places.
        list_fields["requested_count"] = len(place_ids) if user_request.scope.source_name else request.rules.k
    rows = build_impression_rows(routed_result, request.subject, "place_id", place_ids, offset, list_fields)
    if not routed_result.assignment.interleaved:
        for row, score in zip(rows, ranked_list.scores.values(), strict=False):
            row["served_score"] = score
    for row, probability in zip(rows, page.probabilities, strict=False):
        row["slot_probability"] = probability
    return rows
