"""The request models that the API, the client and the commands share."""

import uuid
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    model_validator,
)

from dujour.core.attributes import MAX_ATTRIBUTES
from dujour.core.base_model import FrozenModel
from dujour.core.ids import NULL_MARKERS, NULL_SESSION_IDS, EntityId, Name
from dujour.core.schema import MAX_ID_LENGTH, MAX_K

MAX_EVENTS = 10_000
MAX_LIST_LENGTH = 10_000
MAX_OBJECT_KEYS = MAX_ATTRIBUTES + 50
MAX_ATTRIBUTE_LENGTH = 10_000  # The characters of a posted value, and the labels in a posted list.
TIME_YEARS = range(1970, 9999)
CONTEXT_PREFIX = "context."  # of the query parameters that make up the option `context`

Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_ID_LENGTH)]
RawId = Text | StrictInt
RawNumber = Text | StrictInt | StrictFloat
RawAttribute = (
    Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_ATTRIBUTE_LENGTH)]
    | StrictBool
    | StrictInt
    | StrictFloat
    | Annotated[list[RawId], Field(max_length=MAX_ATTRIBUTE_LENGTH, fail_fast=True)]
)
NameList = Annotated[list[Name], Field(max_length=MAX_LIST_LENGTH, fail_fast=True)]
EntityIdList = Annotated[list[EntityId], Field(max_length=MAX_LIST_LENGTH, fail_fast=True)]
Money = Annotated[float, Field(ge=0, le=1e12)]


def _validate_year(timestamp: datetime) -> datetime:
    if timestamp.year not in TIME_YEARS:
        raise ValueError(f"the year must be from {TIME_YEARS[0]} to {TIME_YEARS[-1]}, but is {timestamp.year}")
    return timestamp


class RequestModel(FrozenModel):
    """An object in a request. Its collections set `fail_fast`, so that the number of validation errors is bounded."""

    @model_validator(mode="before")
    @classmethod
    def _check_key_count(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > MAX_OBJECT_KEYS:
            raise ValueError(f"{len(value):,} keys were sent, but the valid keys are {', '.join(cls.model_fields)}")
        return value


def find_list_fields(model: type[BaseModel]) -> set[str]:
    """Return the fields of `model` that take a list, which a query string or a command passes by repeating the name."""
    properties = model.model_json_schema()["properties"]
    return {
        name
        for name, schema in properties.items()
        if any(variant.get("type") == "array" for variant in schema.get("anyOf", [schema]))
    }


class Event(RequestModel):
    """A row of the events table. `timestamp` defaults to the current time. Any other key is an event attribute."""

    model_config = ConfigDict(extra="allow")  # The server checks the keys against its settings.
    __pydantic_extra__: dict[str, RawAttribute | None] = Field(init=False)

    user_id: RawId | None = None
    place_id: RawId | None = None
    timestamp: RawNumber | None = None
    event: Text | None = None
    rating: RawNumber | None = None
    dwell_seconds: RawNumber | None = None
    session_id: RawId | None = None
    request_id: RawId | None = None
    position: RawNumber | None = None
    event_id: RawId | None = None
    target_user_id: RawId | None = None

    @cached_property
    def _random_namespace(self) -> uuid.UUID:
        return uuid.uuid4()

    def derive_event_id(self) -> str:
        """Return an id that is constant for this object, and differs for an equal object or a modified copy."""
        return uuid.uuid5(self._random_namespace, self.model_dump_json()).hex


class IngestRequest(RequestModel):
    events: list[Event] = Field(max_length=MAX_EVENTS, fail_fast=True)


class ContextOptions(RequestModel):
    """When and where a list is for. The request options are declared only here and in the subclasses."""

    time: Annotated[datetime, AfterValidator(_validate_year)] | None = Field(
        None, description="The time of the request in ISO 8601, by default now. Events after it are ignored."
    )
    lat: float | None = Field(None, ge=-90, le=90, description="The user's latitude. Nearer places score higher.")
    lon: float | None = Field(None, ge=-180, le=180, description="The user's longitude.")
    context: dict[Name, Any] = Field(
        default_factory=dict,
        max_length=MAX_ATTRIBUTES,
        fail_fast=True,
        description="Values of event attributes for this request. In a query string, write `context.NAME=VALUE`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _nest_context_parameters(cls, options: Any) -> Any:
        """Move each `context.NAME` of a query string into `context`."""
        if not isinstance(options, dict):
            return options
        context_keys = [key for key in options if key.startswith(CONTEXT_PREFIX)]
        if not context_keys or options.get("context"):
            return options
        context = {key.removeprefix(CONTEXT_PREFIX): options[key] for key in context_keys}
        return {key: value for key, value in options.items() if not key.startswith(CONTEXT_PREFIX)} | {
            "context": context
        }

    @model_validator(mode="after")
    def _validate_coordinates(self) -> Self:
        if (self.lat is None) != (self.lon is None):
            raise ValueError("`lat` and `lon` must be given together")
        return self

    @property
    def point(self) -> tuple[float, float] | None:
        return None if self.lat is None or self.lon is None else (self.lat, self.lon)


class ExpressionOptions(ContextOptions):
    """The options of every route that lists places."""

    filter: Annotated[str, StringConstraints(strip_whitespace=True)] | None = Field(
        None, description="Return only places for which this SQL expression is true, such as `price_level <= 2`."
    )
    scenario: Name = Field("default", description="The name of the scenario whose rules apply to the list.")


class PlaceFilters(ExpressionOptions):
    """A place must pass every filter. It passes a list of values if it matches any of them."""

    category: NameList = Field(default_factory=list, description="Return only places in these categories.")
    region: NameList = Field(default_factory=list, description="Return only places in these regions.")
    kind: NameList = Field(default_factory=list, description="Return only places of these kinds.")
    radius_km: float | None = Field(
        None, gt=0, le=20_100, description="Return only places within this distance of `lat` and `lon`."
    )
    allow: EntityIdList | None = Field(None, description="Return only these places.")
    deny: EntityIdList = Field(default_factory=list, description="Exclude these places.")

    @model_validator(mode="after")
    def _validate_radius(self) -> Self:
        if self.radius_km and self.lat is None:
            raise ValueError("`radius_km` requires `lat` and `lon`")
        return self


class PlaceQuery(PlaceFilters):
    k: int = Field(10, ge=1, le=MAX_K, description="The number of places.")


class SimilarPlacesQuery(PlaceQuery):
    user_id: EntityId | None = Field(None, description="Personalize the list for this user, and log it.")
    session_id: EntityId | None = Field(None, description="Personalize the list for this session, and log it.")
    include_visited: bool = Field(False, description="Allow visited places. Disliked places are still excluded.")


class HistoryOptions(RequestModel):
    """The options that depend on the user's history."""

    include_visited: bool = Field(False, description="Allow visited places. Disliked places are still excluded.")
    only_visited: bool = Field(
        False, description="Return only places that the user has visited and not disliked. Needs the history scope."
    )
    explain: bool = Field(
        False,
        description="Add to each place the most similar liked places, its sources and its main features. "
        "Needs the history scope.",
    )

    @property
    def reveals_history(self) -> bool:
        return self.only_visited or self.explain


class RecommendationQuery(HistoryOptions, PlaceQuery):
    diversity: float = Field(
        0, ge=0, le=1, description="The weight of the penalty for similarity to higher-ranked places."
    )
    cursor: str | None = Field(None, max_length=6 * MAX_K, description="The `next` value of the previous page.")


class RequestSubject(RequestModel):
    """Identifies whom a request is for. Each field is optional, and the histories of those given are combined."""

    user_id: EntityId | None = None
    session_id: EntityId | None = None
    history: EntityIdList = Field([], description="Liked places, oldest first.")

    @classmethod
    def from_user_id(cls, user_id: str) -> "RequestSubject":
        """Create a subject without validation, for a `user_id` that the caller has validated."""
        return cls.model_construct(user_id=user_id, session_id=None, history=[])

    def clear_null_markers(self) -> "RequestSubject":
        """Apply ingest's rule that a null marker means no user, or no session."""
        subject = self.replace(user_id=None) if self.user_id in NULL_MARKERS else self
        return subject.replace(session_id=None) if self.session_id in NULL_SESSION_IDS else subject


class RecommendationRequest(RecommendationQuery, RequestSubject):
    pass


class RankRequest(HistoryOptions, ExpressionOptions, RequestSubject):
    place_ids: list[EntityId] = Field(min_length=1, max_length=MAX_K, fail_fast=True)
    include_visited: bool = Field(True, description="If false, visited places come last.")
    by: Literal["score", "bid"] = Field(
        "score", description="`bid` runs an auction, which ranks by click probability times bid."
    )
    bids: dict[EntityId, Money] = Field(
        {}, max_length=MAX_K, fail_fast=True, description="Bids per click, which override those in the places file."
    )
    reserve: Money = Field(0, description="The minimum price per click.")

    @model_validator(mode="after")
    def _validate_bids(self) -> Self:
        if self.by != "bid" and (self.bids or self.reserve):
            raise ValueError('`bids` and `reserve` require `"by": "bid"`')
        if not self.bids.keys() <= set(self.place_ids):
            raise ValueError("`bids` has a key that is not in `place_ids`")
        return self


class FeatureRequest(RequestModel):
    """A request for online features, in the format of Feast's feature server."""

    features: list[Name] = Field([], max_length=100, fail_fast=True, description="Such as `users:liked`.")
    feature_service: Name | None = None
    entities: dict[Literal["user_id", "place_id"], Annotated[EntityIdList, Field(max_length=MAX_K)]] = Field(
        fail_fast=True
    )
