"""Arranges the responses of the request path as DataFrames."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from dujour.core.fallback import FallbackReason
from dujour.core.response_models import PlacesResponse, PlaceSummary, SimilarUsersResponse

logger = logging.getLogger(__name__)

_FAILURE_REASONS = (FallbackReason.NO_RELEASE, FallbackReason.FEATURE_STORE_UNAVAILABLE, FallbackReason.MODEL_FAILED)
_RESPONSE_FIELDS = ("source", "reason", "recipe", "release")
_SUMMARY_FIELDS = tuple(name for name in PlaceSummary.model_fields if name != "place_id")


def _warn_of_failures(responses: Mapping[str, PlacesResponse] | Mapping[str, SimilarUsersResponse]) -> None:
    """Log the lists that a failure kept from the model, since the default columns do not show the source."""
    reason_counts = Counter(response.reason_code for response in responses.values())
    for reason in _FAILURE_REASONS:
        if reason_counts[reason]:
            logger.warning("%d lists are not from the model: %s.", reason_counts[reason], reason.message)


def _build_frame(rows: list[tuple[str, int, str, float]], subject_column: str, item_column: str) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=[subject_column, "rank", item_column, "score"])
    return frame.astype({"rank": "int64", "score": "float64"})


def _build_detail_frame(responses: Mapping[str, PlacesResponse], id_columns: pd.Index) -> pd.DataFrame:
    """Return the other fields of each listed place. An attribute whose name is taken gets the prefix `attributes.`."""
    rows: list[dict[str, Any]] = []
    for response in responses.values():
        response_fields = response.model_dump(include=set(_RESPONSE_FIELDS))
        for place in response.places:
            fields = response_fields | place.model_dump(exclude={"place_id", "score"})
            for name, value in (fields.pop("attributes", None) or {}).items():
                fields[f"attributes.{name}" if name in fields or name in id_columns else name] = value
            rows.append(fields)
    leading_columns = [*_SUMMARY_FIELDS, *_RESPONSE_FIELDS]
    details = pd.DataFrame(rows)
    return details.reindex(columns=list(dict.fromkeys([*leading_columns, *details.columns])))


def build_place_frame(
    responses: Mapping[str, PlacesResponse], subject_column: str, place_column: str, *, details: bool
) -> pd.DataFrame:
    """Return one row for each place of `responses`, whose keys are the values of `subject_column`."""
    _warn_of_failures(responses)
    rows = [
        (subject_id, rank, place.place_id, place.score)
        for subject_id, response in responses.items()
        for rank, place in enumerate(response.places, 1)
    ]
    frame = _build_frame(rows, subject_column, place_column)
    return frame.join(_build_detail_frame(responses, frame.columns)) if details else frame


def build_similar_user_frame(responses: Mapping[str, SimilarUsersResponse]) -> pd.DataFrame:
    """Return one row for each similar user of `responses`, whose keys are user ids."""
    _warn_of_failures(responses)
    rows = [
        (user_id, rank, neighbor.user_id, neighbor.score)
        for user_id, response in responses.items()
        for rank, neighbor in enumerate(response.users, 1)
    ]
    return _build_frame(rows, "user_id", "similar_user_id")
