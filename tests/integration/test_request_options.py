"""Tests the request options, such as `time`, `lat` and `filter`, on a real server, for each kind of release."""

from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pandas as pd
import pytest

from dujour.core.answers import Event
from dujour.operations import manual_actions
from tests.support.helpers import RUN_DAY, run_api_server, run_cli, run_cli_json, wait_until
from tests.support.located_sample import KM_PER_PLACE, UNLOCATED_NUMBER, get_position

pytestmark = pytest.mark.slow

RUN_DAY_END = datetime(RUN_DAY.year, RUN_DAY.month, RUN_DAY.day, tzinfo=UTC) + timedelta(days=1)


@pytest.fixture(scope="module")
def server(located_sample, tmp_path_factory):
    sample = located_sample.copy(tmp_path_factory.mktemp("options"))
    with run_api_server(sample.root) as client:
        client.sample = sample
        yield client


@pytest.fixture(scope="module", params=["ranker", "bert", "popular"])
def api(server, request):
    """Return the server, with the recipe `request.param` as its champion and no challenger."""
    if server.recommendations(history=["p1-1"]).recipe != request.param:
        manual_actions.promote_recipe(server.sample.workspace, request.param)
        wait_until(lambda: server.recommendations(history=["p1-1"]).recipe == request.param)
    server.recipe = request.param
    return server


def get_place_ids(response):
    return [place.place_id for place in response.places]


def read_visits(sample, user_id):
    """Return the logged events of `user_id`, oldest first."""
    events = pd.concat(pd.read_csv(path) for path in (sample.root / "logs").iterdir())
    events["timestamp"] = pd.to_datetime(events["timestamp"], format="ISO8601", utc=True)
    return events[events["user_id"] == user_id].sort_values("timestamp")


@pytest.mark.parametrize("user_id", ["u1-1", "stranger"])
def test_position_adds_distances_and_favors_nearby_places(api, user_id):
    for number in (2, 25):
        places = api.recommendations(user_id, 5, **get_position(number)).places
        offsets = np.array([abs(int(place.place_id.partition("-")[2]) - number) for place in places])
        assert [place.distance_km for place in places] == pytest.approx(offsets * KM_PER_PLACE, abs=0.01)
        assert np.median(offsets) <= 3
        assert [place.score for place in places] == sorted((place.score for place in places), reverse=True)
    assert {place.distance_km for place in api.recommendations(user_id).places} == {None}


@pytest.mark.parametrize("options", [{}, get_position(2)])
def test_selective_filter_gives_full_list_from_model(api, options):
    response = api.recommendations("u1-1", 5, filter="place_id LIKE 'p_-7'", include_visited=True, **options)
    assert response.source == "model"
    assert [place_id[-2:] for place_id in get_place_ids(response)] == ["-7"] * 5
    assert "attributes" not in response.places[0].model_dump()


def test_position_applies_to_rank_and_similar_places(api):
    unlocated_id = f"p1-{UNLOCATED_NUMBER}"
    for nearest_id, position in (("p1-2", get_position(2)), ("p1-25", get_position(25))):
        distances = {
            place.place_id: place.distance_km
            for place in api.rank([unlocated_id, "p1-2", "p1-25"], history=["p1-10", "p1-11"], **position).places
        }
        assert next(iter(distances.items())) == (nearest_id, 0)
        assert distances[unlocated_id] is None
        assert api.similar_places("p1-10", 1, time=RUN_DAY_END, **position).places[0].distance_km < 4 * KM_PER_PLACE


def test_position_adds_log_prior_to_log_probabilities(server):
    place_ids = ["p1-2", "p1-12", "p1-25"]
    manual_actions.promote_recipe(server.sample.workspace, "youtube")
    wait_until(lambda: server.recommendations(history=["p1-1"]).recipe == "youtube")
    scores = {place.place_id: place.score for place in server.rank(place_ids, history=["p1-1"]).places}
    for place in server.rank(place_ids, history=["p1-1"], **get_position(0)).places:
        assert place.score == pytest.approx(scores[place.place_id] - 2 * np.log1p(place.distance_km), abs=1e-3)


def test_only_visited_lists_stored_and_posted_visits_without_backfill(api):
    visited_ids = set(read_visits(api.sample, "u0-0")["place_id"])
    assert "p0-home" in visited_ids
    assert set(get_place_ids(api.recommendations("u0-0", 100, only_visited=True))) == visited_ids - {"p0-home", "p0-0"}

    user_id = f"reorder-{api.recipe}"
    assert api.recommendations(user_id, only_visited=True).places == []
    api.send([Event(user_id=user_id, place_id=place_id) for place_id in ("p2-1", "p3-1", "p4-1", "p0-home")])
    api.send([Event(user_id=user_id, place_id="p4-1", event="dislike")])
    assert set(get_place_ids(api.recommendations(user_id, only_visited=True))) == {"p2-1", "p3-1"}
    assert get_place_ids(api.recommendations(user_id, only_visited=True, category=["kind 2"])) == ["p2-1"]
    assert get_place_ids(api.rank(["p2-2", "p3-1"], user_id, only_visited=True)) == ["p3-1", "p2-2"]
    assert get_place_ids(api.rank(["p3-1", "p5-2"], user_id, include_visited=False)) == ["p5-2", "p3-1"]


def test_time_ignores_later_stored_and_posted_events(api):
    visits = read_visits(api.sample, "u2-2")
    cutoff = visits["timestamp"].iloc[len(visits) // 2]
    earlier_ids = set(visits[visits["timestamp"] <= cutoff]["place_id"])
    assert earlier_ids < set(visits["place_id"])
    assert set(get_place_ids(api.recommendations("u2-2", 100, only_visited=True, time=cutoff))) == earlier_ids

    user_id = f"timed-{api.recipe}"
    times = [RUN_DAY_END + timedelta(hours=hours) for hours in (1, 3)]
    api.send(
        Event(user_id=user_id, place_id=place_id, timestamp=time.isoformat())
        for place_id, time in zip(("p2-1", "p3-1"), times, strict=True)
    )
    between = RUN_DAY_END + timedelta(hours=2)
    for time in (between.isoformat(), between.replace(tzinfo=None).isoformat()):
        parameters = {"time": time, "only_visited": True}
        places = httpx.get(f"{api.url}/v1/users/{user_id}/recommendations", params=parameters).json()["places"]
        assert [place["place_id"] for place in places] == ["p2-1"]
    new_ids = get_place_ids(api.recommendations(user_id, 1000, time=between))
    assert ("p2-1" in new_ids, "p3-1" in new_ids) == (False, True)


def test_explain_names_sources_and_ranker_features(api):
    places = api.recommendations("u3-3", 5, explain=True, include_visited=True).places
    source_names = {name for place in places for name in place.sources}
    assert all(place.sources for place in places)
    if api.recipe == "ranker":
        assert source_names & {"bert", "youtube", "visited"}
        assert all(place.features and place.features[0].contribution > 0 for place in places)
    else:
        assert source_names == {"model"}
        assert [place.features for place in places] == [None] * 5
    assert {place.sources for place in api.recommendations("u3-3").places} == {None}


def test_filters_and_pages_fill_the_list_for_a_new_user(api):
    response = api.recommendations("stranger", 14, category=["kind 4"], region=["south"])
    assert response.source == ("model" if api.recipe == "ranker" else "fallback")
    assert len(response.places) == 14
    next_page = api.recommendations("stranger", 14, category=["kind 4"], region=["south"], cursor=response.next)
    assert len({*get_place_ids(response), *get_place_ids(next_page)}) == 15


def test_pages_list_every_eligible_place_once(api):
    place_ids = []
    cursor = None
    for diversity in (0, 0.5, 0, 0.5):
        response = api.recommendations("u4-4", 50, cursor=cursor, include_visited=True, diversity=diversity)
        place_ids += get_place_ids(response)
        cursor = response.next
    assert cursor is None
    assert sorted(place_ids) == sorted(set(api.sample.generate_places()["place_id"]) - {"p0-0"})


def test_auction_prices_places_with_a_position(api):
    bids = {"p1-2": 1, "p1-3": 1, "p0-new": 1}
    places = api.auction([*bids, "p0-home"], "u1-1", bids, **get_position(2)).places
    assert sum(place.chance for place in places[:3]) == pytest.approx(1)
    assert (places[3].place_id, places[3].chance, places[3].distance_km) == ("p0-home", None, None)


@pytest.mark.parametrize("query", ["time=yesterday", "time=0001-01-01T00:00:00", "lat=1", "only_visited=2"])
def test_invalid_option_returns_422(server, query):
    assert httpx.get(f"{server.url}/v1/users/u1-1/recommendations?{query}").status_code == 422


def test_commands_accept_request_options(server):
    root = server.sample.root
    options = {"time": RUN_DAY_END.isoformat(), "only_visited": True, "explain": True, "deny": ["p5-1", "p5-2"]}
    arguments = ["--time", options["time"], "--only-visited", "--explain", "--deny", "p5-1", "--deny", "p5-2"]
    output = run_cli_json(root, "recommend", "u5-5", "-k", 3, "--lat", 37.5, "--lon", -73, *arguments)
    response = server.recommendations("u5-5", 3, lat=37.5, lon=-73, **options)
    assert [(place["place_id"], place["distance_km"]) for place in output["places"]] == [
        (place.place_id, place.distance_km) for place in response.places
    ]
    assert "`lat` and `lon`" in run_cli(root, "recommend", "u5-5", "--lat", 1, exit_code=2).stderr

    run_cli(root, "export", "recommendations", root / "again.csv", "--only-visited", "-k", 100)
    exported_ids = pd.read_csv(root / "again.csv").query("user_id == 'u5-5'")["place_id"]
    assert set(exported_ids) == set(read_visits(server.sample, "u5-5")["place_id"])
