"""The request and response models of the catalog's routes, which the API and the client share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StringConstraints

from dujour.core.answers import MAX_ATTRIBUTE_LENGTH, PlaceQuery, RawAttribute, RawId, RawNumber, RequestModel, Text
from dujour.core.response_models import ScoredPlace, WarningCode
from dujour.core.schema import MAX_ID_LENGTH

MAX_VECTOR_CHARACTERS = 30 * MAX_ATTRIBUTE_LENGTH

RawText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_ATTRIBUTE_LENGTH)] | StrictInt
RawLabels = RawText | Annotated[list[RawId], Field(max_length=MAX_ATTRIBUTE_LENGTH, fail_fast=True)]
RawVector = (
    Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_VECTOR_CHARACTERS)]
    | Annotated[list[StrictFloat], Field(max_length=MAX_ATTRIBUTE_LENGTH, fail_fast=True)]
)


class PostedRowModel(RequestModel):
    model_config = ConfigDict(extra="allow")  # The server checks the keys against its settings.
    __pydantic_extra__: dict[str, RawAttribute | None] = Field(init=False)


class PlaceRow(PostedRowModel):
    """A row of the places table, without its id. Any other key is a declared place attribute."""

    name: RawText | None = None
    category: RawLabels | None = None
    region: RawText | None = None
    lat: RawNumber | None = None
    lon: RawNumber | None = None
    kind: RawText | None = None
    provider: RawText | None = None
    description: RawText | None = None
    bid: RawNumber | None = None
    vector: RawVector | None = None
    opened_at: RawNumber | None = None
    closed_at: RawNumber | None = Field(None, description="The place is not recommended from this time on.")


class UserRow(PostedRowModel):
    """A row of the users table, without its id. Any other key is a declared user attribute."""

    age: RawNumber | None = None
    gender: RawText | None = None
    region: RawText | None = None
    discoverable: StrictBool | StrictInt | Text | None = Field(None, description="If omitted, it keeps its value.")


class PlaceSearchQuery(PlaceQuery):
    q: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_LENGTH)] = Field(
        description="A name or a part of one, optionally with a region, or a place id."
    )


class PlaceListResponse(BaseModel):
    """A list of places that no model has ranked."""

    places: list[ScoredPlace]
    warnings: list[WarningCode] | None = Field(
        None, description="The degradations that affected this list.", exclude_if=lambda warnings: not warnings
    )
