"""Tests the validation of posted places and users, and their precedence against files through a real ingest."""

from contextlib import closing
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.errors import DataValidationError
from dujour.data.compaction import merge_batches
from dujour.data.deleted_users import add_deleted_users
from dujour.data.event_log import EventLog
from dujour.data.ingest.api_rows import PostedRowValidator
from dujour.data.journal.factory import open_journal
from dujour.data.user_deletion import erase_from_log
from dujour.pipeline.steps.ingest import ingest_with_journal
from dujour.recommend.posted_row_cache import PostedRowCache
from tests.support.attributes import compute_features, declare_attributes, read_column
from tests.support.helpers import RUN_DAY, get_day, query_event_log

ATTRIBUTES = {
    "places": {"price": "number", "tags": "categories", "is_new": "boolean", "listed_at": "timestamp"},
    "users": {"plan": "category"},
}


def create_workspace(root, **logs):
    (root / "places.csv").write_text("place_id,name,price\na,Alpha,1\nb,Beta,2\n")
    (root / "users.csv").write_text("user_id,plan,discoverable\nu,free,false\n")
    return declare_attributes(root, logs=logs, **ATTRIBUTES)


def put_rows(workspace, table, rows_by_id):
    with PostedRowValidator(workspace) as validator, closing(open_journal(workspace)) as journal:
        for entity_id, row in rows_by_id.items():
            journal.append_row(table, validator.validate_row(table, entity_id, row))


def ingest_places(workspace, text):
    (workspace.root / "places.csv").write_text(text)
    return ingest_with_journal(workspace, places=[str(workspace.root / "places.csv")])


def read_places(workspace):
    rows = query_event_log(workspace, "SELECT place_id, name, price, closed_at IS NULL FROM stored_places")
    return {place_id: tuple(values) for place_id, *values in rows}


def set_time(workspace, day):
    workspace.clock.override_path.parent.mkdir(exist_ok=True)
    workspace.clock.override_path.write_text(f"{day}T12:00:00")


@pytest.fixture(scope="module")
def validator(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("validator"), category_separator=",")
    with PostedRowValidator(workspace) as validator:
        yield validator


def test_validate_row_parses_values_as_files_do(validator):
    row = {
        "name": "It's; --",
        "category": "a, b",
        "lat": "37,5",
        "vector": [1, 0.5],
        "closed_at": "1971-01-01",
        "kind": None,
        "price": 1.234,
        "tags": ["x,y", 7],
        "is_new": True,
        "listed_at": 1_700_000_000,
    }

    assert validator.validate_row("places", "total", row) == {
        "place_id": "total",
        "name": "It's; --",
        "category": "a|b",
        "lat": 37.5,
        "vector": "1|0.5",
        "closed_at": datetime(1971, 1, 1, tzinfo=UTC).timestamp() * 1e6,
        "number__price": 1.234,
        "categories__tags": "x,y|7",
        "boolean__is_new": True,
        "timestamp__listed_at": 1_700_000_000_000_000,
    }


@pytest.mark.parametrize(
    ("table", "entity_id", "row", "message"),
    [
        ("places", "p", {"lat": 91}, "lat cannot be read .expected a number from -90 to 90"),
        ("places", "p", {"price": "cheap", "closed_at": "soon"}, "closed_at cannot be read.*; price cannot be read"),
        ("places", "p", {"price": [1]}, "price is a list"),
        ("places", "p", {"colour": None}, r"colour: unknown key.*\[attributes.places\]"),
        ("places", "p", {"place_id": "q"}, "differs from the id in the path"),
        ("users", "u", {"discoverable": "maybe"}, "discoverable cannot be read"),
        ("users", "NULL", {}, "means a missing value"),
    ],
)
def test_validate_row_names_invalid_column(validator, table, entity_id, row, message):
    with pytest.raises(DataValidationError, match=message):
        validator.validate_row(table, entity_id, row)


def test_ingest_keeps_posted_values_until_files_change_them(tmp_path):
    workspace = create_workspace(tmp_path, places_complete=True)
    ingest_with_journal(workspace)
    closed_row = {"name": "Closed", "closed_at": "2020-01-01"}
    put_rows(workspace, "places", {"a": {"name": "Posted", "price": 5}, "new": {"name": "New"}, "closed": closed_row})
    assert ingest_with_journal(workspace).places == 3

    ingest_places(workspace, "place_id,name,price\na,Alpha,3\nb,Beta,2\nclosed,Listed,4\n")
    assert read_places(workspace) == {
        "a": ("Posted", 3, True),
        "b": ("Beta", 2, True),
        "new": ("New", None, True),
        "closed": ("Listed", 4, False),
    }

    ingest_places(workspace, "place_id,name,price\nb,Beta,2\n")
    assert read_places(workspace)["a"] == ("Posted", 3, False)
    ingest_places(workspace, "place_id,name,price\na,Alpha,3\n")
    assert read_places(workspace)["a"] == ("Posted", 3, True)
    with closing(open_journal(workspace)) as journal:
        cache = PostedRowCache(journal)
        cache.reload_rows(EventLog.open(workspace))
    assert cache.get_rows("places")["a"] == {"place_id": "a", "name": "Posted", "number__price": 3}


@settings(max_examples=3)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 2)), min_size=3, max_size=4))
def test_ingest_applies_latest_change(tmp_path_factory, updates):
    workspace = create_workspace(tmp_path_factory.mktemp("changes"))
    ingest_with_journal(workspace)
    file_price = expected_price = 1
    for is_posted, price in updates:
        if is_posted:
            put_rows(workspace, "places", {"a": {"price": price + 10}})
            ingest_with_journal(workspace, places=[])
            expected_price = price + 10
        else:
            ingest_places(workspace, f"place_id,price\na,{price}\n")
            expected_price = price if price != file_price else expected_price
            file_price = price

        assert read_places(workspace)["a"][1] == expected_price


def test_held_file_does_not_hold_posted_rows(tmp_path):
    workspace = create_workspace(tmp_path)
    ingest_places(workspace, "place_id,name\n" + "".join(f"p{number},Old\n" for number in range(12)))
    put_rows(workspace, "places", {"p0": {"name": "Posted"}})
    ingest_with_journal(workspace, places=[])
    put_rows(workspace, "places", {"new": {"name": "New"}})

    assert ingest_places(workspace, "place_id,name\n" + "".join(f"p{number},Other\n" for number in range(12))).held
    assert [read_places(workspace)[place_id][0] for place_id in ("p0", "p1", "new")] == ["Posted", "Old", "New"]
    ingest_with_journal(workspace, places=[str(tmp_path / "places.csv")], accepted_tables=["places"])
    assert [read_places(workspace)[place_id][0] for place_id in ("p0", "p1", "new")] == ["Other", "Other", "New"]


def test_posted_user_keeps_opt_out_and_is_erased(tmp_path):
    workspace = create_workspace(tmp_path)
    put_rows(workspace, "users", {"u": {"plan": "gold"}, "other": {"discoverable": False}})
    put_rows(workspace, "users", {"other": {"age": 30}})
    ingest_with_journal(workspace)

    query = "SELECT user_id, plan, age, discoverable FROM stored_users ORDER BY 1"
    assert query_event_log(workspace, query) == [("other", None, 30, False), ("u", "gold", None, False)]
    erase_from_log(workspace, add_deleted_users(workspace, ["other"]))
    files = workspace.paths.log_batches / "*" / "users*.parquet"
    assert query_event_log(workspace, f"SELECT user_id FROM '{files}'") == [("u",), ("u",)]


def test_merged_batches_keep_precedence_and_earlier_versions(tmp_path):
    workspace = create_workspace(tmp_path, places_complete=True)
    (tmp_path / "logs" / "events.csv").write_text(f"user_id,place_id,timestamp\nu,a,{get_day(-3)}\n")
    set_time(workspace, get_day(-1))
    ingest_with_journal(workspace)
    set_time(workspace, RUN_DAY)
    put_rows(workspace, "places", {"a": {"name": "Posted"}, "new": {"name": "New"}})
    ingest_with_journal(workspace)
    set_time(workspace, get_day(20))

    assert merge_batches(workspace) == 2
    ingest_places(workspace, "place_id,name,price\na,Alpha,1\n")
    places = read_places(workspace)
    assert (places["a"], places["new"]) == (("Posted", None, True), ("New", None, True))
    earlier_batch = EventLog.open(workspace).find_batch_number(workspace.clock.get_day_end(get_day(-1)))
    earlier_places = compute_features(workspace, get_day(-1), dimension_batch=earlier_batch).places
    assert read_column(earlier_places, "name") == {"a": "Alpha", "b": "Beta"}


def test_posted_places_alone_make_no_event_unknown(tmp_path):
    workspace = declare_attributes(tmp_path)
    (tmp_path / "logs" / "events.csv").write_text(f"user_id,place_id,timestamp\nu,a,{RUN_DAY}\n")
    put_rows(workspace, "places", {"new": {}})
    ingest_with_journal(workspace)

    assert EventLog.open(workspace).days[RUN_DAY] == {"visit": 1}
