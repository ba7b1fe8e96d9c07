"""Tests scenarios through the API, the commands and the event log, on a trained workspace."""

import asyncio
from dataclasses import replace

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import dujour
from dujour.core.answers import RecommendationQuery, RequestSubject
from dujour.core.errors import UsageError
from dujour.core.settings import parse_settings
from dujour.core.workspace import Workspace
from dujour.deployment.assignment import ArmAssignment
from dujour.operations.diagnostics import run_diagnostics
from dujour.operations.scenario_check import check_scenarios
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.recommend import service
from dujour.recommend.context_loader import ContextLoader
from dujour.recommend.list_requests import prepare_request
from dujour.recommend.recommender import Recommender
from dujour.recommend.release_loading import load_release
from dujour.registry.releases import ReleaseRegistry
from dujour_serving.app import create_app
from tests.support.helpers import get_group_index, query_event_log, run_cli, wait_until

pytestmark = pytest.mark.slow

BOOST = {"where": "place_id = 'p4-7'", "factor": 1e6}
SCENARIOS = {
    "south": {"filter": "region = 'south'"},
    "boosted": {"boosts": [BOOST] * 3},  # One may not outweigh the ranker's scores.
    "pinned": {
        "pins": [
            {"place_id": "p0-0", "position": 1},  # It is closed.
            {"place_id": "p5-1", "position": 2},
            {"place_id": "p5-3", "position": 5},
        ]
    },
    "capped": {"max_per_category": 4, "pins": [{"place_id": "p5-1", "position": 1}]},
    "tiring": {"fatigue": 1},
    "fading": {"filter": "region = 'south'", "fatigue": 0.9, "boosts": [BOOST]},
    "exploring": {"exploration": 1, "exploration_filter": "coalesce(visitors, 0) = 0"},
    "detail": {"pins": [{"place_id": "p1-1", "position": 1}]},
}


@pytest.fixture(scope="module")
def sample(trained_sample, tmp_path_factory):
    sample = trained_sample.copy(tmp_path_factory.mktemp("scenarios"))
    with (sample.root / "dujour.toml").open("a") as settings_file:
        settings_file.write("\n[scenarios.plain]\n")
    sample.update_settings("scenarios", **SCENARIOS)
    return sample


@pytest.fixture(scope="module")
def api(sample):
    with TestClient(create_app(sample.workspace, "127.0.0.1"), base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture(scope="module")
def contexts(api, sample):
    """Return, by recipe name, a context in which that recipe serves every user."""
    context = api.app.state.loader.context
    champion = context.roles["champion"]
    contexts = {}
    for manifest in ReleaseRegistry(sample.workspace).list_manifests():
        model = load_release(sample.workspace, manifest.number, with_user_index=False, warm_up=False).model
        deployed_model = replace(champion, recommender=Recommender(context.catalog, model))
        contexts[manifest.recipe.name] = replace(context, roles=dict.fromkeys(context.roles, deployed_model))
    return contexts


def get_place_ids(response):
    return [place["place_id"] for place in response["places"]]


def fetch_list(api, user_id, **options):
    return api.get(f"/v1/users/{user_id}/recommendations", params=options).raise_for_status().json()


def read_impressions(sample, response, columns):
    query = f"SELECT {columns} FROM stored_events WHERE request_id = '{response['request_id']}' ORDER BY position"
    wait_until(lambda: ingest_sources(sample.workspace) and query_event_log(sample.workspace, query))
    return query_event_log(sample.workspace, query)


def replace_scenarios(workspace, **scenarios):
    parsed_scenarios = parse_settings({"scenarios": scenarios}, "test").scenarios
    return Workspace(workspace.root, workspace.settings.replace(scenarios=parsed_scenarios))


@pytest.mark.parametrize("user_id", ["u1-1", "stranger"])
@pytest.mark.parametrize("recipe_name", ["bert", "popular", "ranker"])
def test_rules_apply_to_every_kind_of_model_and_to_the_fallback(contexts, recipe_name, user_id):
    def recommend_places(scenario, **options):
        query = RecommendationQuery(scenario=scenario, **options)
        response = service.recommend_places(contexts[recipe_name], RequestSubject(user_id=user_id), query).response
        assert response.reason_code != "model_failed"
        return response.model_dump()

    plain_ids = get_place_ids(recommend_places("default", deny=["p4-7", "p0-new"]))

    assert get_place_ids(recommend_places("plain", deny=["p4-7", "p0-new"])) == plain_ids
    filtered_places = recommend_places("south", k=5, filter="category LIKE '%kind 2'")["places"]
    assert [(place["region"], get_group_index(place["place_id"])) for place in filtered_places] == [("south", 2)] * 5
    assert get_place_ids(recommend_places("boosted"))[0] == "p4-7"
    assert "p4-7" not in get_place_ids(recommend_places("boosted", deny=["p4-7"]))
    assert len(recommend_places("capped", diversity=0.3)["places"]) == 4  # Every place has the category `food`.
    assert "p0-new" in get_place_ids(recommend_places("exploring"))


def test_pins_keep_their_positions_across_pages_and_are_explained(api):
    first_page = fetch_list(api, "u1-1", scenario="pinned", k=3)
    second_page = fetch_list(api, "u1-1", scenario="pinned", k=3, cursor=first_page["next"], explain=True)

    place_ids = get_place_ids(first_page) + get_place_ids(second_page)
    assert (place_ids[1], place_ids[4], len(set(place_ids))) == ("p5-1", "p5-3", 6)
    assert "p0-0" not in place_ids
    assert second_page["places"][1]["sources"] == ["pinned"]


def test_interleaved_list_obeys_cap_and_credits_pin_to_neither_arm(contexts):
    roles = contexts["bert"].roles | {"challenger": contexts["popular"].roles["champion"]}
    context = replace(contexts["bert"], roles=roles)
    request = prepare_request(context, RequestSubject(user_id="u1-1"), RecommendationQuery(scenario="capped"))

    result = service.complete_request(request._replace(assignment=ArmAssignment("challenger", "x", interleaved=True)))

    assert len(result.impressions) == 4
    assert (result.impressions[0]["place_id"], result.impressions[0]["arm"]) == ("p5-1", "both")
    assert {"champion", "challenger"} <= {row["arm"] for row in result.impressions}


def test_batched_requests_get_their_own_scenarios(api, contexts, sample):
    app = create_app(sample.workspace, "127.0.0.1")
    app.state.loader.current_context = contexts["ranker"]
    paths = [
        f"/v1/users/{user_id}/recommendations?time=2026-03-21T12:00:00Z&scenario={scenario}"
        for user_id in ("u1-1", "u2-2")
        for scenario in ("default", "south", "boosted", "pinned")
    ]

    async def fetch_all(batch_paths):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return [get_place_ids(response.json()) for response in await asyncio.gather(*map(client.get, batch_paths))]

    assert asyncio.run(fetch_all(paths)) == [asyncio.run(fetch_all([path]))[0] for path in paths]


def test_fatigue_counts_at_once_on_another_worker_and_after_an_ingest(api, sample):
    other_loader = ContextLoader(sample.workspace)
    other_loader.refresh_context()

    def recommend_on_other_worker(user_id, scenario):
        query = RecommendationQuery(scenario=scenario)
        result = service.recommend_places(other_loader.context, RequestSubject(user_id=user_id), query)
        return get_place_ids(result.response.model_dump())

    response = fetch_list(api, "u2-8", scenario="tiring")
    shown_ids = set(get_place_ids(response))

    assert shown_ids.isdisjoint(recommend_on_other_worker("u2-8", "tiring"))
    assert shown_ids == set(recommend_on_other_worker("u2-8", "default"))
    read_impressions(sample, response, "place_id")
    assert shown_ids.isdisjoint(get_place_ids(fetch_list(api, "u2-8", scenario="tiring")))


def test_click_resets_fatigue(api):
    body = {"session_id": "s1", "scenario": "tiring", "allow": ["p3-1", "p3-2"], "include_visited": True}
    assert len(api.post("/v1/recommendations", json=body).json()["places"]) == 2

    api.post("/v1/events", json={"events": [{"session_id": "s1", "place_id": "p3-2", "event": "click"}]})

    assert get_place_ids(api.post("/v1/recommendations", json=body).json()) == ["p3-2"]


def test_repeated_impressions_outweigh_a_boost(api):
    # For a user with a history, the ranker's score range may exceed the boost.
    first_ids = [get_place_ids(fetch_list(api, "unknown-user", scenario="fading", k=1))[0] for _ in range(12)]

    assert first_ids[0] == "p4-7"
    assert len(set(first_ids)) > 1


def test_impressions_reach_the_event_log_with_scenario_and_probability(api, sample):
    response = fetch_list(api, "u3-3", scenario="exploring", k=3)

    rows = read_impressions(
        sample, response, "place_id, served_score, scenario, variant, slot_probability, requested_count"
    )

    assert get_place_ids(response)[0] == "p0-new"  # It is the only new place, so the other slots are certain too.
    assert rows == [(place["place_id"], place["score"], "exploring", "base", 1, 3) for place in response["places"]]


def test_similar_places_are_personalized_and_logged(api, sample):
    def fetch_similar(**options):
        return api.get("/v1/places/p1-1/similar", params=options).raise_for_status().json()

    anonymous_ids = get_place_ids(fetch_similar(k=40))
    response = fetch_similar(k=40, user_id="u2-2", scenario="detail")

    place_ids = get_place_ids(response)
    assert "p1-1" not in place_ids
    group_counts = [list(map(get_group_index, ids)).count(2) for ids in (anonymous_ids, place_ids)]
    assert group_counts[0] < group_counts[1]
    rows = read_impressions(sample, response, "place_id, user_id, scenario, similar_to, arm, experiment")
    assert rows == [(place_id, "u2-2", "detail", "p1-1", "similar", None) for place_id in place_ids]


def test_rank_drops_candidates_that_fail_the_scenario_filter(api):
    body = {"user_id": "u1-1", "place_ids": ["p1-2", "p1-3", "nowhere"], "scenario": "south"}

    for options in ({}, {"by": "bid", "bids": {"p1-2": 2, "p1-3": 1}}):
        assert get_place_ids(api.post("/v1/rank", json=body | options).json()) == ["p1-3"]


def test_unknown_scenario_gets_422_on_every_route(api):
    responses = [
        api.get("/v1/users/u1-1/recommendations?scenario=nowhere"),
        api.get("/v1/places/p1-1/similar?scenario=nowhere"),
        api.post("/v1/recommendations", json={"scenario": "nowhere"}),
        api.post("/v1/rank", json={"place_ids": ["p1-1"], "scenario": "nowhere"}),
    ]

    for response in responses:
        assert response.status_code == 422
        assert "no scenario 'nowhere'" in response.text


def test_loader_applies_valid_edits_and_keeps_scenarios_after_invalid_ones(sample_workspace, caplog):
    settings_path = sample_workspace.root / "dujour.toml"
    original_text = settings_path.read_text()
    loader = ContextLoader(sample_workspace.workspace)
    loader.refresh_context()

    def list_regions_after_edit(table_text):
        settings_path.write_text(f"{original_text}\n[scenarios.home]\n{table_text}\n")
        loader.refresh_context()
        query = RecommendationQuery(scenario="home")
        response = service.recommend_places(loader.context, RequestSubject(), query).response
        return {place.region for place in response.places}

    assert list_regions_after_edit("filter = \"region = 'south'\"") == {"south"}
    assert list_regions_after_edit("filter = \"regoin = 'north'  \"") == {"south"}
    assert "scenarios.home.filter" in caplog.text
    assert list_regions_after_edit("filter = ") == {"south"}
    assert list_regions_after_edit("filter = \"region = 'north'\"") == {"north"}


@pytest.mark.parametrize(
    ("scenario", "expected_message"),
    [
        ({"boosts": [{"where": "is_sponsored", "factor": 2}]}, r"scenarios.home.boosts.0.where.*is_sponsored"),
        ({"variants": {"cheap": {"filter": "visitors"}}}, r"scenarios.home.variants.cheap.filter.*not boolean"),
        ({"filter": "visitors < 0"}, "matches no open place"),
        ({"pins": [{"place_id": "nowhere", "position": 1}]}, "'nowhere', which is not in the catalog"),
    ],
)
def test_check_scenarios_names_the_invalid_key(sample, scenario, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        check_scenarios(replace_scenarios(sample.workspace, home=scenario))


def test_doctor_reports_a_closed_pin(sample):
    result = next(result for result in run_diagnostics(sample.workspace) if result.check == "scenarios")

    assert result.ok
    assert "The pin 'p0-0' of `scenarios.pinned` is skipped" in result.found


def test_export_and_python_api_apply_the_scenario(sample, tmp_path):
    run_cli(sample.root, "export", "recommendations", tmp_path / "lists.parquet", "-k", 3, "--scenario", "pinned")
    frame = dujour.open(sample.root).recommend("u1-1", k=3, scenario="pinned")

    exported = pd.read_parquet(tmp_path / "lists.parquet")
    assert set(exported[exported.user_id.str.startswith("u1-") & (exported["rank"] == 2)].place_id) == {"p5-1"}
    assert frame.place_id[1] == "p5-1"


def test_exploration_lists_a_place_that_was_just_put(sample_workspace):
    app = create_app(replace_scenarios(sample_workspace.workspace, default={"exploration": 1}), "127.0.0.1")

    with TestClient(app, base_url="http://127.0.0.1") as client:
        client.put("/v1/places/fresh", json={"name": "Fresh", "category": "museum"}).raise_for_status()
        wait_until(lambda: "fresh" in app.state.loader.context.catalog.rows)
        response = fetch_list(client, "u3-3", k=5, explain=True)

    sources_by_id = {place["place_id"]: place["sources"] for place in response["places"]}
    assert sources_by_id["fresh"] == ["exploration"]
