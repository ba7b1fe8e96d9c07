"""The response models that the API, the client and the commands share."""

import operator
from enum import StrEnum
from functools import partial
from typing import Any, Literal

from pydantic import (
    BaseModel,
    Field,
)

from dujour.core.fallback import FallbackReason

ArmName = Literal["champion", "challenger", "interleaved", "holdout"]


def _create_optional_field(description: str | None = None) -> Any:
    """Return a field that is omitted from the response if its value is None."""
    return Field(None, description=description, exclude_if=partial(operator.is_, None))  # faster than a lambda


class IngestResponse(BaseModel):
    accepted: int


class FeatureResponse(BaseModel):
    features: dict[str, list[Any]]


class PlaceSummary(BaseModel):
    place_id: str
    name: str | None = None
    category: str | None = None
    region: str | None = None


class MainFeature(BaseModel):
    name: str
    value: float
    contribution: float = Field(description="The decrease of the score if the feature had the candidates' median.")


class ScoredPlace(PlaceSummary):
    score: float
    attributes: dict[str, Any] | None = _create_optional_field("The values of the declared place attributes.")
    distance_km: float | None = _create_optional_field("The distance from `lat` and `lon`.")
    because: list[PlaceSummary] | None = _create_optional_field("The most similar places that the user likes.")
    sources: list[str] | None = _create_optional_field("The candidate sources that proposed the place.")
    features: list[MainFeature] | None = _create_optional_field("The ranker's features that raise the score most.")
    bid: float | None = _create_optional_field()
    chance: float | None = _create_optional_field("The click probability, in an auction.")
    price: float | None = _create_optional_field("The price per click: the lowest bid that keeps this position.")


class PlacesResponse(BaseModel):
    release: int | None
    recipe: str | None
    source: Literal["model", "fallback"]
    reason: str | None = Field(description="Why the fallback served the request.")
    reason_code: FallbackReason | None = Field(None, description="`reason` as a stable code.")
    places: list[ScoredPlace]


class WarningCode(StrEnum):
    """A degradation that does not prevent the model from serving a request."""

    JOURNAL_UNAVAILABLE = "journal_unavailable"  # The events posted since the last run are not applied.


class AttributableResponse(BaseModel):
    request_id: str = Field(description="Include it in the events that result from this list, for attribution.")
    arm: ArmName
    warnings: list[WarningCode] | None = _create_optional_field("The degradations that affected this list.")


class RecommendationResponse(AttributableResponse, PlacesResponse):
    next: str | None = Field(None, description="The `cursor` of the next page, if there may be one.")
    chances: Literal["calibrated", "relative", "equal"] | None = _create_optional_field(
        "The type of the `chance` values in an auction."
    )


class SimilarPlacesResponse(AttributableResponse, PlacesResponse):
    pass


class ScoredUser(BaseModel):
    user_id: str
    score: float
    shared: list[PlaceSummary] | None = _create_optional_field()


class SimilarUsersResponse(AttributableResponse):
    release: int | None
    reason: str | None = Field(description="Why `users` is empty.")
    reason_code: FallbackReason | None = Field(None, description="`reason` as a stable code.")
    users: list[ScoredUser]
