"""A typed client for the HTTP API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack
from urllib.parse import quote

import httpx
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from dujour.client.options import FilterOptions, RankOptions, RecommendationOptions, SimilarPlacesOptions
from dujour.core.answers import CONTEXT_PREFIX, Event
from dujour.core.catalog_messages import PlaceListResponse
from dujour.core.errors import DataValidationError, DujourError, format_validation_errors
from dujour.core.response_models import (
    FeatureResponse,
    IngestResponse,
    RecommendationResponse,
    SimilarPlacesResponse,
    SimilarUsersResponse,
)


class ApiError(DujourError):
    """The API responded with `status`, which is not a success."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"The API responded with status {status}: {text}")
        self.status = status


def _quote_path_segment(identifier: str) -> str:
    """Percent-encode `identifier` as one path segment. Dots are encoded too, so that `..` is not the parent path."""
    return quote(identifier, safe="").replace(".", "%2E")


def _build_query_parameters(k: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the query parameters of a GET request for `k` places with `options`."""
    context = {CONTEXT_PREFIX + name: value for name, value in (options.get("context") or {}).items()}
    values = {"k": k, **options, "context": None, **context}
    parameters = {name: value for name, value in values.items() if value is not None}
    # A query string cannot encode an empty list, and omitting `allow` would allow every place.
    if not parameters.get("allow", True):
        parameters["allow"] = parameters["deny"] = ["none"]
    return parameters


def _serialize_event(event: Event | dict[str, Any], index: int) -> dict[str, Any]:
    """Return the JSON object for `event`, with a generated `event_id` if nothing else would identify a retry."""
    try:
        validated_event = event if isinstance(event, Event) else Event.model_validate(event)
    except ValidationError as error:
        cause = f"events.{index} is not a valid event: {format_validation_errors(error.errors())}."
        raise DataValidationError(cause, "No event was sent. Correct it, and resend the whole batch.") from None
    row = validated_event.model_dump(exclude_none=True)
    if row.get("event_id", "") == "" and row.get("timestamp", "") == "":
        row["event_id"] = validated_event.derive_event_id()
        if isinstance(event, dict):
            event["event_id"] = row["event_id"]
    return row


class Client:
    """A client of the HTTP API. As a context manager, it closes its connections on exit.

    Each method raises `ApiError` if the API responds with an error or a redirect. Request options are keyword
    arguments, whose types are in `dujour.client.options`. The API validates them.

    Args:
        url: The base URL of the API.
        timeout: The timeout of each request, in seconds.
        key: An API key, if the server requires one.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", timeout: float = 30, key: str | None = None) -> None:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(base_url=url, timeout=timeout, headers=headers, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._http.close()

    def _send_request(self, method: str, path: str, **request_options: Any) -> Any:
        response = self._http.request(method, path, **to_jsonable_python(request_options))
        if response.is_redirect:  # It is not followed, because the key and the body would go to another address.
            location = response.headers.get("location", "another address")
            raise ApiError(response.status_code, f"a redirect to {location}. Pass the API's own address as `url`.")
        if not response.is_success:
            raise ApiError(response.status_code, response.text)
        return response.json()

    def recommendations(
        self, user_id: str | None = None, k: int = 10, **options: Unpack[RecommendationOptions]
    ) -> RecommendationResponse:
        """Return the top `k` places for `user_id`, or for the `session_id` or `history` in `options`."""
        body = {"user_id": user_id, "k": k, **options}
        return RecommendationResponse(**self._send_request("POST", "/v1/recommendations", json=body))

    def rank(
        self, place_ids: Sequence[str], user_id: str | None = None, **options: Unpack[RankOptions]
    ) -> RecommendationResponse:
        """Return `place_ids` ordered by score for `user_id`, or for the `session_id` or `history` in `options`."""
        body = {"place_ids": place_ids, "user_id": user_id, **options}
        return RecommendationResponse(**self._send_request("POST", "/v1/rank", json=body))

    def auction(
        self,
        place_ids: Sequence[str],
        user_id: str | None = None,
        bids: Mapping[str, float] | None = None,
        reserve: float = 0,
        **options: Unpack[RankOptions],
    ) -> RecommendationResponse:
        """Rank `place_ids` by click probability times bid, and return each place with its price per click.

        Args:
            place_ids: The candidates.
            user_id: The user to rank for.
            bids: Bids per click by place id, which override those in the places file.
            reserve: The minimum price per click.
            **options: A `session_id` or a `history` to rank for, and the request options.
        """
        auction_options = {"by": "bid", "bids": bids or {}, "reserve": reserve}
        body = {"place_ids": place_ids, "user_id": user_id, **auction_options, **options}
        return RecommendationResponse(**self._send_request("POST", "/v1/rank", json=body))

    def similar_users(self, user_id: str, k: int = 10, *, explain: bool = False) -> SimilarUsersResponse:
        """Return the `k` users most similar to `user_id`. With `explain`, each has the liked places in common."""
        path = f"/v1/users/{_quote_path_segment(user_id)}/similar"
        return SimilarUsersResponse(**self._send_request("GET", path, params={"k": k, "explain": explain}))

    def similar_places(
        self, place_id: str, k: int = 10, **options: Unpack[SimilarPlacesOptions]
    ) -> SimilarPlacesResponse:
        """Return the `k` places most similar to `place_id`. `options` has filters, and any `user_id`."""
        path = f"/v1/places/{_quote_path_segment(place_id)}/similar"
        return SimilarPlacesResponse(**self._send_request("GET", path, params=_build_query_parameters(k, options)))

    def trending_places(self, k: int = 10, **options: Unpack[FilterOptions]) -> PlaceListResponse:
        """Return the `k` places with the most recent new visitors that pass the filters in `options`."""
        parameters = _build_query_parameters(k, options)
        return PlaceListResponse(**self._send_request("GET", "/v1/places/trending", params=parameters))

    def search_places(self, name: str, k: int = 10, **options: Unpack[FilterOptions]) -> PlaceListResponse:
        """Return the `k` places whose names best match `name`, among those that pass the filters in `options`."""
        parameters = {"q": name, **_build_query_parameters(k, options)}
        return PlaceListResponse(**self._send_request("GET", "/v1/places", params=parameters))

    def put_place(self, place_id: str, row: Mapping[str, Any]) -> IngestResponse:
        """Add or replace a place. `row` has columns of the places table and declared attributes, without the id."""
        path = f"/v1/places/{_quote_path_segment(place_id)}"
        return IngestResponse(**self._send_request("PUT", path, json=dict(row)))

    def put_user(self, user_id: str, row: Mapping[str, Any]) -> IngestResponse:
        """Add or replace a user. `row` has columns of the users table and declared attributes, without the id."""
        path = f"/v1/users/{_quote_path_segment(user_id)}"
        return IngestResponse(**self._send_request("PUT", path, json=dict(row)))

    def send(self, events: Iterable[Event | dict[str, Any]]) -> IngestResponse:
        """Post `events`. Sending the same objects again is a retry, and each counts once.

        An event with neither `timestamp` nor `event_id` gets a generated `event_id`, which is written into a dict.

        Raises:
            DataValidationError: If an event is invalid. No event is sent in that case.
        """
        rows = [_serialize_event(event, index) for index, event in enumerate(events)]
        return IngestResponse(**self._send_request("POST", "/v1/events", json={"events": rows}))

    def features(self, features: Sequence[str], entities: Mapping[str, Sequence[str]]) -> dict[str, list[Any]]:
        """Return online feature values by name, with one value per entity.

        Args:
            features: Feature references, such as `users:liked`.
            entities: Lists of ids, under the key `user_id` or `place_id`.
        """
        body = {"features": features, "entities": entities}
        return FeatureResponse(**self._send_request("POST", "/v1/features", json=body)).features

    def releases(self) -> dict[str, int | None]:
        """Return the number of the release that the server has loaded for each role."""
        return dict(self._send_request("GET", "/health/ready"))
