"""The explorer page: each arm's list for one user, or the places similar to one place. It logs no impressions."""

from collections.abc import Collection
from typing import Any, NamedTuple

from dujour.core.answers import PlaceQuery, RecommendationQuery, RequestSubject, SimilarPlacesQuery
from dujour.core.errors import NotFoundError, UsageError
from dujour.core.ids import parse_id
from dujour.core.settings.scenarios import BASE_VARIANT, get_scenario, list_scenario_names
from dujour.deployment.assignment import CHAMPION, STANDBY, ArmAssignment
from dujour.deployment.holdout import HOLDOUT
from dujour.ranking.history import UserHistory
from dujour.recommend import service
from dujour.recommend.arm_routing import RankedList
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.catalog import Catalog
from dujour.recommend.catalog_lists import list_trending_places
from dujour.recommend.list_requests import ListRequest, prepare_request
from dujour.recommend.place_search import search_place_rows
from dujour.recommend.release_loading import is_similar_users_model
from dujour.recommend.serving_context import ServingContext
from dujour.recommend.trending import PostedVisitorCounter
from dujour_serving.dashboard.charts import project_onto_map
from dujour_serving.dashboard.roles import get_role_title, get_serving_arms

LIST_LENGTH = 10
SEARCH_RESULT_COUNT = 30
EXAMPLE_COUNT = 8
MAX_VARIANT_COLUMNS = 4


class PlaceColumn(NamedTuple):
    """One list on the page. `is_assigned` marks the list that the API gives this user."""

    title: str
    note: str
    places: list[dict[str, Any]]
    is_assigned: bool = False


def _format_attribute(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.15g}"
        case list():
            return ", ".join(value)
        case _:
            return str(value)


def _describe_places(catalog: Catalog, rows: Collection[int]) -> list[dict[str, Any]]:
    """Return the summary of each catalog row, with its `lat`, `lon` and `attribute_texts`."""
    latitudes = catalog.features["lat"]
    longitudes = catalog.features["lon"]
    places = [
        catalog.get_place_summaries([row])[0] | {"lat": latitudes[row].as_py(), "lon": longitudes[row].as_py()}
        for row in rows
    ]
    catalog.add_attributes(places, rows)
    for place in places:
        known_attributes = {name: value for name, value in place.get("attributes", {}).items() if value is not None}
        place["attribute_texts"] = [f"{name}: {_format_attribute(value)}" for name, value in known_attributes.items()]
    return places


def _build_list_column(catalog: Catalog, title: str, ranked_list: RankedList, *, is_assigned: bool) -> PlaceColumn:
    reason = ranked_list.fallback_reason
    note = f"popular places, since {reason.message}" if reason else str(ranked_list.deployed_model.arm)
    places = _describe_places(catalog, ranked_list.scores)
    for place, row in zip(places, ranked_list.scores, strict=True):
        place.update(ranked_list.explanations.get(row, {}))
    return PlaceColumn(title, note, places, is_assigned)


def _describe_arm(context: ServingContext, assignment: ArmAssignment) -> str:
    """Return a sentence that names the model that serves a user with `assignment`."""
    arm = context.roles[assignment.arm].arm or "popular places, since no release is loaded"
    if assignment.interleaved:
        return f"This user gets the champion's list interleaved with that of {arm}."
    if assignment.arm == STANDBY:
        return f"This user stays on the previous release until the next run: {arm}."
    if assignment.arm == HOLDOUT:
        return f"This user is in the holdout: {arm}."
    title = get_role_title(assignment.arm).lower()
    if assignment.experiment:
        return f"This user is in the {title} arm of the test {assignment.experiment}: {arm}."
    return f"This user gets the {title}, and is in no test of models: {arm}."


def _describe_variant(request: ListRequest) -> str:
    assignment = request.scenario.assignment
    test_text = f", as an arm of the test {assignment.experiment}" if assignment.experiment else ""
    return f"In the scenario {request.scenario.name}, they get the variant {assignment.variant}{test_text}."


def _is_known_user(request: ListRequest) -> bool:
    """Return whether the user has an event or a row in the users table. A deleted user has neither."""
    user_id = request.subject.user_id
    if user_id is None:
        return False
    context = request.context
    if request.user.request.history != UserHistory() or user_id in context.posted_rows.get_rows("users"):
        return True
    stored_features, _ = context.features.read_user(user_id, ["event_count"])
    return bool(stored_features)


def _explore_user(context: ServingContext, user_id: str, scenario: str) -> dict[str, Any]:
    """List each arm's places with the user's variant, and then each other variant's with the user's arm."""
    catalog = context.catalog
    subject = RequestSubject.from_user_id(user_id)
    query = RecommendationQuery(k=LIST_LENGTH, explain=True, scenario=scenario)
    request = prepare_request(context, subject, query)
    if not _is_known_user(request):
        raise NotFoundError(
            f"No such user: {user_id} has no events and is not in the users table.",
            "The API gives an unknown user popular places.",
        )
    liked_ids = request.user.request.history.liked
    liked_places = _describe_places(catalog, catalog.find_public_rows(reversed(liked_ids))[:LIST_LENGTH])
    columns = [PlaceColumn("Latest likes", f"{len(liked_ids):,} in all", liked_places)]

    assignment = request.assignment
    assigned_roles = {assignment.arm, CHAMPION} if assignment.interleaved else {assignment.arm}
    assigned_variant = request.scenario.assignment.variant
    for role in dict.fromkeys([CHAMPION, *get_serving_arms(context.state)]):
        if role in assigned_roles or not (role == HOLDOUT or is_similar_users_model(context.state, role)):
            ranked_list = service.preview_list(context, subject, query, role, assigned_variant)
            columns.append(
                _build_list_column(catalog, get_role_title(role), ranked_list, is_assigned=role in assigned_roles)
            )
    variants = [BASE_VARIANT, *get_scenario(context.settings.scenarios, scenario).variants]
    other_variants = [variant for variant in variants if variant != assigned_variant]
    for variant in other_variants[:MAX_VARIANT_COLUMNS]:
        ranked_list = service.preview_list(context, subject, query, assignment.arm, variant)
        columns.append(_build_list_column(catalog, f"Variant {variant}", ranked_list, is_assigned=False))

    return {
        "assignment_texts": [
            _describe_arm(context, assignment),
            *([_describe_variant(request)] if other_variants else []),
        ],
        "columns": columns,
        "similar_users": service.find_similar_users(context, user_id, LIST_LENGTH, explain=True).response,
    }


def _explore_place(context: ServingContext, text: str, scenario: str) -> dict[str, Any]:
    """List the places similar to the one whose id is `text`, or else the places whose name matches `text`."""
    catalog = context.catalog
    rows = catalog.find_public_rows([text])
    if not rows:
        rows = search_place_rows(catalog, text, SEARCH_RESULT_COUNT).rows.tolist()
        if not rows:  # A private or barred place gets the same message, which therefore does not reveal it.
            raise NotFoundError(f"No such place: no id or open place's name matches {text}.", "Try a part of the name.")
        if len(rows) > 1:
            return {"matches": _describe_places(catalog, rows), "has_more_matches": len(rows) == SEARCH_RESULT_COUNT}
    place_id = catalog.ids[rows[0]]
    query = SimilarPlacesQuery(k=LIST_LENGTH, scenario=scenario)
    response = service.find_similar_places(context, place_id, query).response
    if response.reason:
        note = f"popular places, since {response.reason}"
    else:
        note = f"{response.recipe}, release {response.release}"
    similar_places = _describe_places(catalog, catalog.find_rows(place.place_id for place in response.places))
    return {
        "columns": [
            PlaceColumn("This place", place_id, _describe_places(catalog, rows)),
            PlaceColumn("Similar places", note, similar_places),
        ]
    }


def _list_examples(context: ServingContext, scenario: str) -> dict[str, Any]:
    catalog = context.catalog
    user_index = context.roles["similar"].user_index
    popular_rows = catalog.popularity.rank_places(EXAMPLE_COUNT, CandidateScope()).rows
    query = PlaceQuery(k=EXAMPLE_COUNT, scenario=scenario)
    trending_places = list_trending_places(context, PostedVisitorCounter(context.journal), query).places
    return {
        "trending_places": _describe_places(catalog, catalog.find_rows(place.place_id for place in trending_places)),
        "example_user_ids": user_index.sample_user_ids(EXAMPLE_COUNT) if user_index else [],
        "popular_places": _describe_places(catalog, popular_rows.tolist()),
    }


def build_explorer_page(context: ServingContext, user_id: str, place_text: str, scenario: str) -> dict[str, Any]:
    """Return the variables of `explorer.html` for `user_id`, or else for `place_text`, which is an id or a name."""
    variables: dict[str, Any] = {
        "user_id": user_id,
        "place_text": place_text,
        "scenario": scenario,
        "scenario_options": {name: name for name in list_scenario_names(context.settings.scenarios)},
        "columns": [],
    }
    try:
        if user_id:
            variables |= _explore_user(context, parse_id(user_id, "User"), scenario)
        elif place_text:
            variables |= _explore_place(context, place_text, scenario)
        else:
            variables |= _list_examples(context, scenario)
    except (NotFoundError, UsageError) as error:
        variables["error_message"] = str(error)
    map_layers, map_width_km = project_onto_map({column.title: column.places for column in variables["columns"]})
    return variables | {"map_layers": map_layers, "map_width_km": map_width_km}
