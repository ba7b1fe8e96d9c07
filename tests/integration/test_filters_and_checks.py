"""Tests `filter`, `context`, listed attributes and custom checks through the real commands and a real server."""

import json

import httpx
import pandas as pd
import pytest

from dujour.client import ApiError
from dujour.core.settings import AttributeSettings, LogSettings, Settings, TrainingSettings
from dujour.core.workspace import Workspace
from dujour.deployment.api_keys import add_key
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.helpers import (
    RUN_DAY,
    SampleWorkspace,
    get_day,
    query_event_log,
    run_api_server,
    run_cli,
    run_cli_json,
    wait_until,
)

pytestmark = pytest.mark.slow

NOTE = '=HYPERLINK("<b>x</b>")'
FILTER = "price_level = 1 AND list_contains(tags, 'vegan')"
PLACES = SampleWorkspace.generate_places().assign(
    price_level=lambda places: places.index % 4,
    tags=lambda places: ["vegan|late" if row % 3 else "non-vegan" for row in places.index],
    has_delivery=lambda places: [True if row % 2 else None for row in places.index],
    launched_at="2026-01-02 03:04:05",
    note=NOTE,
)
MATCHING_IDS = set(PLACES.query("price_level == 1 and tags == 'vegan|late'").place_id)
MATCHING_ATTRIBUTES = {
    "price_level": 1,
    "tags": ["vegan", "late"],
    "has_delivery": True,
    "launched_at": "2026-01-02T03:04:05Z",
    "note": NOTE,
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    sample = SampleWorkspace(tmp_path_factory.mktemp("filters"))
    (sample.root / "logs").mkdir()
    for days_ago in range(3):
        sample.write_log(get_day(-days_ago))
    (sample.root / "logs" / "home.csv").write_text(f"user_id,place_id,timestamp\nu0-0,p0-home,{get_day(-1)}\n")
    PLACES.to_csv(sample.root / "places.csv", index=False)
    place_types = dict(zip(MATCHING_ATTRIBUTES, ("number", "categories", "boolean", "timestamp", "text"), strict=True))
    settings = Settings(
        logs=LogSettings(events="logs", places="places.csv"),
        attributes=AttributeSettings(
            places=place_types, events={"device": "category", "party_size": "number"}, context=["party_size"]
        ),
        training=TrainingSettings(recipes=[], similar="popular"),
    )
    Workspace.create(sample.root, settings)
    run_cli(sample.root, "run", "--day", RUN_DAY)
    return sample


@pytest.fixture(scope="module")
def api(sample):
    admin_key = add_key(sample.workspace, "admin", "admin")
    with run_api_server(sample.root) as client, httpx.Client(base_url=client.url, trust_env=False) as http_client:
        client.http = http_client
        client.admin_key = admin_key
        yield client


def get_place_ids(response):
    return [place.place_id for place in response.places]


@pytest.mark.parametrize(("user_id", "expected_source"), [("u1-1", "model"), ("stranger", "fallback")])
def test_filter_holds_across_pages(api, user_id, expected_source):
    place_ids = []
    cursor = None
    for _ in range(len(MATCHING_IDS) // 7 + 1):
        response = api.recommendations(user_id, 7, filter=FILTER, include_visited=True, cursor=cursor)
        assert all(place.attributes == MATCHING_ATTRIBUTES for place in response.places)
        assert place_ids or response.source == expected_source
        place_ids += get_place_ids(response)
        cursor = response.next
    assert sorted(place_ids) == sorted(MATCHING_IDS)
    assert cursor is None


def test_filter_applies_to_every_route(api):
    for _ in range(2):  # The second request finds the filter in the cache, and runs on the event loop.
        places = api.http.get("/v1/users/stranger/recommendations", params={"filter": "price_level = 3"}).json()[
            "places"
        ]
        assert [place["attributes"]["price_level"] for place in places] == [3] * 10
    similar_ids = get_place_ids(api.similar_places("p1-2", 5, filter=FILTER, context={"device": "ios"}))
    assert len(similar_ids) == 5
    assert set(similar_ids) <= MATCHING_IDS
    candidate_ids = [*PLACES.place_id, "p0-home", "unknown"]
    assert set(get_place_ids(api.rank(candidate_ids, "u1-1", filter=FILTER))) == MATCHING_IDS


def test_filter_reveals_no_private_or_closed_place(api):
    text = "place_id IN ('p0-home', 'p0-0')"
    assert api.recommendations("stranger", filter=text).places == []
    assert api.rank(["p0-home", "p0-0", "unknown"], filter=text).places == []
    assert [place.attributes for place in api.rank(["p0-home", "p0-0"]).places] == [None, None]


def test_invalid_options_get_status_422_and_exit_code_2(api, sample):
    for options, expected_text in (
        ({"filter": "prise_level < 2"}, "Did you mean `price_level`"),
        ({"context": {"weather": "rain"}}, "`context.weather` is not a declared event attribute"),
    ):
        for send_request, argument in (
            (api.recommendations, "u1-1"),
            (api.rank, ["p1-1"]),
            (api.similar_places, "p1-1"),
        ):
            with pytest.raises(ApiError, match=expected_text) as error:
                send_request(argument, **options)
            assert error.value.status == 422
    output_path = sample.root / "invalid.csv"
    result = run_cli(sample.root, "export", "recommendations", output_path, "--filter", "bid > 1", exit_code=2)
    assert "`bid`" in result.stderr
    assert not output_path.exists()


def test_context_is_stored_with_impressions(api, sample):
    api.http.get("/v1/users/guest/recommendations?k=2&context.device=ios&context.party_size=2.5").raise_for_status()
    api.rank(["p1-1"], "guest", context={"device": 4.0})
    api.recommendations("guest", 1)

    def read_impressions():
        ingest_sources(sample.workspace)
        query = "SELECT device, party_size FROM stored_events WHERE user_id = 'guest' ORDER BY ALL"
        return query_event_log(sample.workspace, query)

    wait_until(lambda: len(read_impressions()) == 4)
    assert read_impressions() == [("4", None), ("ios", 2.5), ("ios", 2.5), (None, None)]


def test_commands_apply_filter_and_list_attributes(sample):
    options = ("-k", 3, "--filter", FILTER, "--context", "device=ios")
    places = run_cli_json(sample.root, "recommend", "u1-1", *options)["places"]
    assert [place["attributes"] for place in places] == [MATCHING_ATTRIBUTES] * 3
    for name in ("lists.csv", "lists.parquet"):
        run_cli(sample.root, "export", "recommendations", sample.root / name, *options)
    csv_lists = pd.read_csv(sample.root / "lists.csv")
    assert set(csv_lists.groupby("user_id").size()) == {3}
    assert set(csv_lists.place_id) <= MATCHING_IDS
    assert set(csv_lists["attributes.note"]) == {f"'{NOTE}"}
    assert set(csv_lists["attributes.tags"]) == {"vegan|late"}
    assert pd.read_parquet(sample.root / "lists.parquet").attributes[0]["note"] == NOTE


def test_explorer_shows_attributes_as_text(api):
    page = api.http.get("/dashboard/explorer?place=p0-1", auth=("", api.admin_key)).text
    assert "price_level: 1 · tags: vegan, late · has_delivery: true" in page
    assert "&lt;b&gt;x" in page


def test_custom_check_gates_run_while_champion_serves(api, sample):
    sample.workspace.paths.checks.mkdir()
    sample.write_log(get_day(1))

    def write_suite(column):
        expectation = {"type": "expect_column_values_to_be_between", "kwargs": {"column": column, "max_value": 2}}
        (sample.workspace.paths.checks / "places.json").write_text(json.dumps({"expectations": [expectation]}))

    write_suite("prise_level")
    run_error = run_cli(sample.root, "run", "--day", get_day(1), exit_code=2).stderr
    doctor_output = run_cli(sample.root, "doctor", "--json", exit_code=1).stdout
    for text in (run_error, doctor_output):
        assert all(word in text for word in ("checks/places.json", "`prise_level`", "`price_level`"))

    write_suite("price_level")
    assert "index.html" in run_cli(sample.root, "run", "--day", get_day(1), exit_code=3).stderr
    assert list(run_cli_json(sample.root, "status")["refused_days"]) == [str(get_day(1))]
    assert "<code>price_level</code> in 45 of 181 rows" in api.http.get("/dashboard/data").text
    assert api.recommendations("u1-1").source == "model"
    assert len(run_cli_json(sample.root, "accept", get_day(1))["waived"]) == 1
    assert not run_cli_json(sample.root, "status")["refused_days"]
