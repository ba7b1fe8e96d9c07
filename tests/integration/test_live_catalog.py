"""Tests posted places and users, trending and search through two instances of the API on one workspace."""

from contextlib import closing, contextmanager

import pytest
from fastapi.testclient import TestClient

from dujour.client import ApiError, Client
from dujour.core.answers import RequestSubject
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.deployment.api_keys import add_key
from dujour.operations.manual_actions import promote_recipe
from dujour.operations.workspace_transfer import upload_workspace
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.features import build_features
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.pipeline.steps.validate import validate_log
from dujour.pipeline.user_deletion import delete_users
from dujour.recommend.user_context import load_user_context
from dujour_serving import catalog_routes
from dujour_serving.app import create_app
from tests.support.helpers import RUN_DAY, get_day, query_event_log, wait_until
from tests.support.located_sample import get_position

pytestmark = pytest.mark.slow

FAN_ID = "u2-2"
OTHER_ID = "u3-3"
NEW_PLACE = {"name": "Udon House", "category": ["food", "kind 2"], "region": "north", "kind": "van", **get_position(5)}


@contextmanager
def run_app(sample):
    """Yield the product's client, connected to a new instance of the API. Its `loader` is that instance's."""
    app = create_app(sample.workspace, "127.0.0.1")
    client = Client()
    client.loader = app.state.loader
    with TestClient(app, "http://127.0.0.1") as client._http:
        yield client


def list_ids(response):
    return [place.place_id for place in response.places]


def wait_for_place(client, place_id, *, is_listed=True):
    wait_until(lambda: (place_id in list_ids(client.search_places(place_id))) == is_listed)


@pytest.fixture(scope="module")
def sample(located_sample, tmp_path_factory):
    return located_sample.copy(tmp_path_factory.mktemp("live"))


@pytest.fixture(scope="module")
def clients(sample):
    """Yield a client of the instance that stores rows, and one of an instance that only reads them."""
    with run_app(sample) as writer, run_app(sample) as reader:
        writer.put_place("udon/1", NEW_PLACE)
        wait_for_place(reader, "udon/1")
        yield writer, reader


@pytest.mark.parametrize("recipe", ["popular", "bert", "ranker"])
def test_new_place_is_recommended_after_release_switch(sample, clients, recipe):
    _, reader = clients
    promote_recipe(sample.workspace, recipe)
    wait_until(lambda: reader.loader.context.state.champion.recipe.name == recipe)

    def build_list(user_id, **options):
        response = reader.recommendations(user_id, **options)
        assert (response.source, response.recipe) == ("model", recipe)
        return list_ids(response)

    assert "udon/1" in build_list(FAN_ID, k=180)
    assert build_list(FAN_ID, kind=["van"]) == build_list(FAN_ID, filter="kind = 'van' AND visitors = 0") == ["udon/1"]
    assert "udon/1" in build_list(FAN_ID, category=["kind 2"], region=["north"], radius_km=1, **get_position(5))
    assert "udon/1" in list_ids(reader.recommendations("stranger", k=181))
    assert reader.recommendations(FAN_ID, allow=["udon/1"], explain=True).places[0].name == "Udon House"
    if recipe != "popular":
        assert "udon/1" in build_list(FAN_ID, k=40)
        assert build_list(None, history=["udon/1"])[0].startswith("p2-")
        assert "udon/1" not in build_list(OTHER_ID, k=10)
        assert list_ids(reader.rank(["p3-5", "udon/1"], FAN_ID)) == ["udon/1", "p3-5"]
        assert list_ids(reader.rank(["udon/1", "p3-5"], OTHER_ID)) == ["p3-5", "udon/1"]


def test_new_place_has_similar_places(clients):
    _, reader = clients
    response = reader.similar_places("udon/1", k=5)

    assert response.source == "model"
    assert all(place_id.startswith("p2-") for place_id in list_ids(response))
    assert "udon/1" in list_ids(reader.similar_places("p2-5", k=40))


def test_put_changes_closes_and_reopens_place(clients):
    writer, reader = clients
    row = {"name": "Renamed", "category": "moved", "bid": 3, **get_position(100)}
    writer.put_place("p4-1", row)
    wait_until(lambda: list_ids(reader.recommendations("stranger", category=["moved"])) == ["p4-1"])

    [place] = reader.search_places("renamed", **get_position(100)).places
    assert (place.distance_km, place.region.split()[0]) == (0, "square")
    assert reader.auction(["p4-1"], "u4-4").places[0].bid == 3
    writer.put_place("p4-1", row | {"closed_at": str(RUN_DAY)})
    wait_for_place(reader, "p4-1", is_listed=False)
    assert "p4-1" not in list_ids(reader.recommendations("u4-4", k=200, include_visited=True))
    writer.put_place("p4-1", row)
    wait_for_place(reader, "p4-1")


def test_place_opens_at_posted_time(sample, clients):
    writer, reader = clients
    writer.put_place("later", {"opened_at": "2100-01-01T00:00:00Z"})
    wait_until(lambda: "later" in reader.loader.context.catalog.rows)
    assert not reader.search_places("later").places

    clock_path = sample.workspace.clock.override_path
    staging_path = clock_path.with_suffix(".tmp")
    staging_path.write_text("2100-01-02T00:00:00Z")
    staging_path.rename(clock_path)
    try:
        wait_for_place(reader, "later")
    finally:
        clock_path.unlink()


def test_put_user_changes_region_and_hides_user(clients):
    writer, reader = clients
    writer.put_user("traveller", {"region": "south", "age": 30})
    history = load_user_context(writer.loader.context, RequestSubject(user_id="traveller")).request.history
    assert (history.home_region, history.age) == ("south", 30)

    neighbor_id = reader.similar_users(FAN_ID).users[0].user_id
    writer.put_user(neighbor_id, {"discoverable": False})
    wait_until(lambda: neighbor_id not in [user.user_id for user in reader.similar_users(FAN_ID).users])


def test_trending_counts_posted_visitors_at_once(clients):
    writer, reader = clients
    writer.send({"user_id": f"visitor{number // 2}", "place_id": "p0-new"} for number in range(100))
    writer.send({"user_id": f"visitor{number}", "place_id": "p0-0"} for number in range(60))  # It is closed.

    top_place = reader.trending_places().places[0]
    assert (top_place.place_id, top_place.score) == ("p0-new", pytest.approx(50))
    assert "p0-new" not in list_ids(reader.trending_places(time=str(get_day(1))))
    assert {place.category for place in reader.trending_places(category=["kind 1"]).places} == {"food|kind 1"}
    assert not reader.trending_places(allow=[]).places


def test_put_rejects_invalid_rows_and_too_many_ids(clients, monkeypatch):
    writer, _ = clients
    for row in ({"lat": 91}, {"keys": "red"}, {"name": {"en": "x"}}, {"name": "x" * 10_001}):
        with pytest.raises(ApiError, match=f"422.*{next(iter(row))}"):
            writer.put_place("invalid", row)
    with pytest.raises(ApiError, match="422"):
        writer.search_places(" ")

    monkeypatch.setattr(catalog_routes, "MAX_PENDING_IDS", 1)
    with pytest.raises(ApiError, match="429"):
        writer.put_place("invalid", {})
    assert writer.put_place("udon/1", NEW_PLACE).accepted == 1
    assert "invalid" not in writer.loader.posted_rows.get_rows("places")


def test_put_requires_ingest_scope(located_sample, tmp_path):
    workspace = located_sample.copy(tmp_path).workspace
    keys = {scope: add_key(workspace, scope, scope) for scope in ("history", "ingest")}
    http_client = TestClient(create_app(workspace, "127.0.0.1"), "http://127.0.0.1")

    for path in ("/v1/places/p", "/v1/users/u"):
        headers = [{}, *({"Authorization": f"Bearer {key}"} for key in keys.values())]
        assert [http_client.put(path, json={}, headers=item).status_code for item in headers] == [401, 403, 200]


def test_models_read_posted_attributes(attribute_sample, tmp_path):
    sample = attribute_sample.copy(tmp_path)
    promote_recipe(sample.workspace, "ranker")
    with run_app(sample) as client:
        for price_level in (1, 3):
            row = {"price_level": price_level, "tags": ["wifi"], "is_indoor": False, "listed_at": "2025-06-01"}
            client.put_place(f"level{price_level}", row)
        wait_for_place(client, "level3")

        [place] = client.recommendations("u0", filter="place_id LIKE 'level%' AND price_level > 2").places
        assert (place.attributes["price_level"], place.attributes["tags"]) == (3, ["wifi"])
        assert list_ids(client.rank(["level3", "level1"], "u0")) == ["level1", "level3"]
        assert list_ids(client.rank(["level1", "level3"], "u2")) == ["level3", "level1"]
        kid_counts = []
        for plan in ("single", "family"):
            client.put_user("newcomer", {"plan": plan, "joined_at": "2025-03-01"})
            places = client.recommendations("newcomer", k=20).places
            kid_counts.append(sum("kids" in place.attributes["tags"] for place in places))
        assert kid_counts[0] < 10 < kid_counts[1]


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.long)], ids=["sqlite", "redis"])
def test_posted_rows_survive_restart_upload_and_run(located_sample, tmp_path, request, is_shared):
    sample = located_sample.copy(tmp_path)
    sample.update_settings("training", recipes=[], similar="popular")
    sample.update_settings("logs", places_complete=True, places="places.csv", events="logs", users="users.csv")
    promote_recipe(sample.workspace, "popular")
    with run_app(sample) as client:
        client.put_place("first", NEW_PLACE)
        client.put_user("forgotten-user", {"age": 40})
    if is_shared:
        request.getfixturevalue("aws_mock").configure_workspace(sample)
        upload_workspace(sample.workspace)
    workspace = sample.workspace

    with run_app(sample) as writer, run_app(sample) as reader, closing(open_journal(workspace)) as journal:
        assert list_ids(reader.recommendations(FAN_ID, kind=["van"])) == ["first"]
        writer.put_place("second", NEW_PLACE)
        writer.send([{"user_id": FAN_ID, "place_id": "second", "timestamp": f"{RUN_DAY}T23:00:00"}])
        wait_for_place(reader, "second")
        assert list_ids(reader.trending_places(kind=["van"])) == ["second", "first"]

        delete_users(workspace, ["forgotten-user"])
        assert [row.entity_id for row in journal.read_rows_after(0)] == ["first", "second"]
        assert query_event_log(workspace, "FROM stored_users WHERE age = 40") == []
        sample.generate_places()[1:].to_csv(sample.root / "places.csv", index=False)
        ingest_sources(workspace)
        run = plan_run(workspace, EventLog.open(workspace), RUN_DAY)
        validate_log(workspace, run)
        build_features(workspace, run)

        assert journal.read_rows_after(0) == []
        wait_until(lambda: reader.loader.context.catalog.base is None)
        assert list_ids(reader.search_places("udon", filter="visitors = 1")) == ["second"]
        assert list_ids(reader.recommendations(FAN_ID, kind=["van"])) == ["first"]
