"""Tests attributes through `init`, Feast's stores, the journal, the API and `forget`."""

import shlex
from contextlib import closing
from datetime import UTC, datetime

import pandas as pd
import pyarrow.parquet as pq
import pytest
from feast import FeatureStore

from dujour.core.answers import Event
from dujour.core.errors import DujourError
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.features.feast.online_reader import OnlineFeatureReader
from dujour.features.feast.repository import publish_day
from dujour.operations.diagnostics import run_diagnostics
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.pipeline.user_deletion import delete_users
from tests.integration.test_online_store import redis, use_redis_address  # noqa: F401
from tests.support.attributes import compute_features, declare_attributes
from tests.support.helpers import get_day, query_event_log, run_api_server, run_cli, run_cli_json, wait_until

pytestmark = pytest.mark.slow

PLACE_TYPES = {
    "price": "number",
    "delivers": "boolean",
    "group": "category",
    "tags": "categories",
    "since": "timestamp",
}
CAFE = {"price": 2, "delivers": True, "group": "007", "tags": "a|b", "since": datetime(1965, 3, 1, tzinfo=UTC)}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "places.csv").write_text(
        "place_id,price,delivers,group,tags,since\ncafe,2,TRUE,007,a|b,1965-03-01\npark,,,,,\n"
    )
    (tmp_path / "users.csv").write_text("user_id,diet\nalice,secret-diet\nbob,vegan\n")
    (tmp_path / "logs" / "a.csv").write_text(
        f"user_id,place_id,timestamp,Note,OrderValue\nalice,cafe,{get_day(0)},secret-note,secret-value\n"
        f"bob,cafe,{get_day(0)},hello,3\n"
    )
    return tmp_path


@pytest.fixture(params=["SQLite", "Redis"])
def redis_address(request):
    return request.getfixturevalue("redis")[0] if request.param == "Redis" else ""


def ingest_and_publish(workspace, day):
    batch_number = ingest_sources(workspace).batch
    features = compute_features(workspace, day)
    publish_day(workspace, {"users": features.users, "places": features.places}, day, batch_number, "run", online=True)


def test_init_lists_unused_columns_with_options_that_declare_them(tmp_path):
    rows = [
        f"u{index},p{index % 2},{get_day(0)},{index}.5,tab {index % 3},{index % 2 == 0},{index}" for index in range(6)
    ]
    (tmp_path / "events.csv").write_text("\n".join(["user_id,place_id,timestamp,UnitPrice,tab,Vegan,day", *rows, ""]))
    (tmp_path / "places.csv").write_text("place_id,tags,Opened On,chain_id,rating\np0,a|b,2020-01-31,7,4.5\n")
    sources = ["--events", tmp_path / "events.csv", "--places", tmp_path / "places.csv"]

    previews = run_cli_json(tmp_path, "init", "plain", *sources)

    options = [column["options"] for table in ("events", "places") for column in previews[table]["unused"]]
    assert options == [
        "--attribute events.unit_price=number --column unit_price=UnitPrice",
        "--attribute events.tab=category",
        "--attribute places.vegan=boolean",
        "--attribute events.event_day=number --column event_day=day",
        "--attribute places.tags=categories",
        "--attribute places.opened_on=timestamp",
        "--attribute places.chain_id=category",
        "--attribute places.place_rating=number --column place_rating=rating",
    ]
    assert not any(
        table.declared_columns.names for table in Workspace.open(tmp_path / "plain").settings.schema.input_tables
    )
    output = run_cli(tmp_path, "init", "declared", *sources, *shlex.split(" ".join(options[1:]))).stdout
    assert [line.strip() for line in output.splitlines() if "--attribute" in line] == [f"UnitPrice: {options[0]}"]
    workspace = Workspace.open(tmp_path / "declared")
    ingest_sources(workspace)
    assert compute_features(workspace, get_day(0)).places.select(["vegan", "place_rating"]).to_pylist() == [
        {"vegan": True, "place_rating": 4.5},
        {"vegan": False, "place_rating": None},
    ]


def test_init_and_doctor_name_the_file_that_lacks_an_attribute(root):
    sources = ["--events", root / "logs", "--places", root / "places.csv"]
    expected_message = f"declares prize, but {root / 'places.csv'} has no such column"

    result = run_cli(root, "init", "new", *sources, "--attribute", "places.prize=number", exit_code=2)
    diagnostics = run_diagnostics(declare_attributes(root, places={"prize": "number"}))

    assert expected_message in result.stderr
    assert not (root / "new").exists()
    diagnostic = next(diagnostic for diagnostic in diagnostics if diagnostic.check == "attributes")
    assert not diagnostic.ok
    assert expected_message in diagnostic.found


def test_feast_serves_attributes_that_are_added_retyped_and_removed(root, redis_address):
    def declare_places(types):
        return use_redis_address(redis_address, declare_attributes(root, places=types))

    ingest_and_publish(declare_places({"price": "category", "group": "text"}), get_day(0))
    workspace = declare_places(PLACE_TYPES)

    ingest_and_publish(workspace, get_day(1))

    assert OnlineFeatureReader(workspace).read_features("places", ["cafe", "park"], list(CAFE)) == [CAFE, {}]
    store = FeatureStore(str(workspace.paths.feature_repo))
    references = [f"places:{name}" for name in CAFE]
    online_values = store.get_online_features(references, [{"place_id": "cafe"}]).to_dict()
    assert {name: online_values[name][0] for name in CAFE} == CAFE
    day_ends = [workspace.clock.get_day_end(get_day(offset)) for offset in (0, 1)]
    entities = pd.DataFrame({"place_id": "cafe", "event_timestamp": day_ends})
    joined = store.get_historical_features(entities, references).to_arrow().sort_by("event_timestamp")
    assert joined.select(CAFE).to_pylist() == [dict.fromkeys(CAFE) | {"group": "007"}, CAFE]

    workspace = declare_places({"delivers": "boolean"})
    ingest_and_publish(workspace, get_day(2))

    assert OnlineFeatureReader(workspace).read_features("places", ["cafe"], list(CAFE)) == [{"delivers": True}]


def test_forget_erases_attributes_from_files_posted_events_and_earlier_declarations(root, redis_address):
    def declare_events(**types):
        logs = {"columns": {"order_value": "OrderValue"}} if "order_value" in types else {}
        workspace = declare_attributes(root, users={"diet": "category"}, events=types, logs=logs)
        return use_redis_address(redis_address, workspace)

    def list_stored_secrets():
        texts = [str(pq.ParquetFile(path).read().to_pylist()) for path in root.rglob("*.parquet")]
        return {name for name in ("diet", "note", "value", "post") for text in texts if f"secret-{name}" in text}

    ingest_and_publish(declare_events(note="category"), get_day(0))
    workspace = declare_events(note="text", order_value="number")
    events = [
        Event(user_id="alice", place_id="park", note="secret-post"),
        Event(user_id="bob", place_id="park", order_value="1,5"),
        Event(user_id="bob", place_id="bar", order_value=1.234),
    ]
    with PostedEventValidator(workspace) as validator, closing(open_journal(workspace)) as journal:
        for event in events:
            journal.append(*validator.validate_events([event], DeletedUsers()))
    ingest_and_publish(workspace, get_day(1))
    assert list_stored_secrets() == {"diet", "note", "value", "post"}

    delete_users(workspace, ["alice"])

    assert list_stored_secrets() == set()
    assert OnlineFeatureReader(workspace).read_features("users", ["alice", "bob"], ["diet"]) == [{}, {"diet": "vegan"}]
    stored_events = query_event_log(workspace, "SELECT note, order_value FROM stored_events ORDER BY seq")
    assert stored_events == [("hello", 3), (None, 1.5), (None, 1.234)]


def test_champion_serves_on_and_stores_posted_attributes_after_they_are_declared(sample_workspace):
    with (sample_workspace.root / "dujour.toml").open("a") as file:
        file.write('[attributes.places]\nprice = "number"\n[attributes.users]\ndiet = "category"\n')
        file.write('[attributes.events]\ntab = "category"\norder_value = "number"\ntags = "categories"\n')
    workspace = sample_workspace.workspace
    query = "SELECT DISTINCT event, tab, order_value, tags FROM stored_events WHERE tab IS NOT NULL ORDER BY ALL"

    with run_api_server(sample_workspace.root) as client:
        response = client.recommendations(user_id="u1-1", context={"tab": 2.0})
        client.send([{"user_id": "u1-1", "place_id": "p1-1", "tab": 2, "order_value": 12.5, "tags": ["a", "b"]}])
        for values, message in (
            ({"order_value": "free"}, ": order_value cannot be read as a number"),
            ({"tab": ["a"]}, ": tab is a list"),
            ({"arm": "champion"}, ".arm: unknown key"),
        ):
            with pytest.raises(DujourError, match=f"events.0{message}"):
                client.send([{"user_id": "u1-1", "place_id": "p1-1", **values}])
        wait_until(lambda: ingest_sources(workspace) and len(query_event_log(workspace, query)) == 2, 30)

    assert response.source == "model"
    assert query_event_log(workspace, query) == [("impression", "2", None, None), ("visit", "2", 12.5, "a|b")]
