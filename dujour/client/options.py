"""The static types of the client's keyword arguments. They mirror the request models of `dujour.core.answers`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TypedDict


class CommonOptions(TypedDict, total=False):
    """The options of every route that lists places."""

    time: datetime | str | None
    lat: float | None
    lon: float | None
    filter: str | None
    scenario: str
    context: Mapping[str, str | float | bool | datetime | Sequence[str] | None]


class FilterOptions(CommonOptions, total=False):
    """The options of `Client.trending_places` and `Client.search_places`, which other lists have too."""

    category: Sequence[str]
    region: Sequence[str]
    kind: Sequence[str]
    radius_km: float | None
    allow: Sequence[str] | None
    deny: Sequence[str]


class SimilarPlacesOptions(FilterOptions, total=False):
    """The options of `Client.similar_places`."""

    user_id: str | None
    session_id: str | None
    include_visited: bool


class RankOptions(CommonOptions, total=False):
    """The options of `Client.rank` and `Client.auction`."""

    session_id: str | None
    history: Sequence[str]
    include_visited: bool
    only_visited: bool
    explain: bool


class RecommendationOptions(FilterOptions, RankOptions, total=False):
    """The options of `Client.recommendations`."""

    diversity: float
    cursor: str | None
