"""Tests that declared attributes reach the log and the features, also when they change in a log with history."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.errors import DujourError
from dujour.data.compaction import merge_batches
from dujour.data.engines.factory import open_engine
from dujour.data.event_log import EventLog
from dujour.data.ingest.attribute_checks import check_attributes
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.validation.daily_statistics import compute_daily_statistics
from dujour.evaluation.windows import UserEventTable
from dujour.features.compute import FeatureSource, convert_to_micros
from dujour.pipeline.run import plan_run
from tests.support.attributes import compute_features, declare_attributes, read_column
from tests.support.helpers import get_day, query_event_log

DAY = get_day(0)
ALL_TYPES = {"number": "2.5", "boolean": "yes", "category": "a", "categories": "a|b", "text": "Hi", "timestamp": DAY}
ORDER_VALUE = {"order_value": "number"}
# SQL keywords, and the names of columns in ingest's and the features' own queries.
AWKWARD_NAMES = ["group", "order", "select", "row", "code", "text", "part", "item", "line", "attributes", "entry"]


def write_events(root, name, header, *rows):
    """Write an events file. Each row is (user_id, place_id, hours after the start of DAY, *other values)."""
    (root / "logs").mkdir(parents=True, exist_ok=True)
    start = datetime.combine(DAY, datetime.min.time())
    lines = [
        ",".join(map(str, (user_id, place_id, start + timedelta(hours=hours), *values)))
        for user_id, place_id, hours, *values in rows
    ]
    (root / "logs" / name).write_text("\n".join([f"user_id,place_id,timestamp,{header}", *lines, ""]))


def read_events(workspace, *names):
    return query_event_log(workspace, f"SELECT {', '.join(names)} FROM stored_events ORDER BY timestamp, seq")


def test_each_type_reaches_the_feature_tables_and_the_snapshot_events(tmp_path):
    types = {f"my_{name}": name for name in ALL_TYPES}
    header = ",".join(types)
    values = ",".join(map(str, ALL_TYPES.values()))
    (tmp_path / "places.csv").write_text(f"place_id,{header}\ncafe,{values}\n")
    (tmp_path / "users.csv").write_text(f"user_id,{header}\nu,{values}\n")
    write_events(tmp_path, "a.csv", header, ("u", "cafe", 1, values))
    workspace = declare_attributes(tmp_path, places=types, users=types, events=types, logs={"timezone": "Asia/Seoul"})

    ingest_batch(workspace)

    features = compute_features(workspace, DAY)
    log = EventLog.open(workspace)
    with open_engine(workspace.settings) as engine:
        source = FeatureSource(engine, log, list(log.days), workspace.settings)
        start_micros = convert_to_micros(workspace.clock.get_day_end(get_day(-1)))
        event_table = UserEventTable.from_source(source, workspace.clock, features.end_micros)
        events = event_table.read_events(start_micros, features.end_micros)
    midnight = workspace.clock.get_day_end(get_day(-1))
    for table in (features.places, features.users, events):
        assert list(table.select(types).to_pylist()[0].values()) == [2.5, True, "a", "a|b", "Hi", midnight]
        assert table["my_timestamp"].type.tz == "UTC"
    assert tuple(features.places.column_names) == workspace.settings.schema.place_features.names
    assert tuple(features.users.column_names) == workspace.settings.schema.user_features.names


@pytest.mark.parametrize("table", ["places", "users", "events"])
def test_attribute_may_be_named_like_a_keyword_or_an_internal_column(tmp_path, table):
    header = ",".join(AWKWARD_NAMES)
    values = list(range(len(AWKWARD_NAMES)))
    (tmp_path / "users.csv").write_text(f"user_id,{header}\nu,{','.join(map(str, values))}\n")
    write_events(tmp_path, "a.csv", header, ("u", "cafe", 1, *values))
    workspace = declare_attributes(tmp_path, **{table: dict.fromkeys(AWKWARD_NAMES, "number")})

    ingest_batch(workspace)

    features = compute_features(workspace, DAY)
    if table == "events":
        assert read_events(workspace, *(f'"{name}"' for name in AWKWARD_NAMES)) == [tuple(values)]
    else:
        assert list(getattr(features, table).select(AWKWARD_NAMES).to_pylist()[0].values()) == values


def test_places_file_takes_precedence_over_attribute_in_events_file(tmp_path):
    (tmp_path / "places.csv").write_text("place_id,Cost\ncafe,1\npark,\n")
    write_events(tmp_path, "a.csv", "price", ("u", "cafe", 1, 5), ("u", "park", 2, 6), ("u", "park", 30, 7))
    workspace = declare_attributes(tmp_path, places={"price": "number"}, logs={"columns": {"price": "Cost"}})

    ingest_batch(workspace)

    assert read_column(compute_features(workspace, DAY).places, "price") == {"cafe": 1, "park": 6}


def test_mapping_an_attribute_to_a_header_keeps_the_own_column_of_that_name(tmp_path):
    (tmp_path / "places.csv").write_text("place_id,rating\ncafe,4.5\n")
    write_events(tmp_path, "a.csv", "rating", ("u", "cafe", 1, 2))
    workspace = declare_attributes(tmp_path, places={"stars": "number"}, logs={"columns": {"stars": "rating"}})

    ingest_batch(workspace)

    assert read_events(workspace, "rating") == [(2,)]
    assert read_column(compute_features(workspace, DAY).places, "stars") == {"cafe": 4.5}


def test_unparsable_value_is_quarantined_and_its_row_is_kept(tmp_path, caplog):
    (tmp_path / "places.csv").write_text("place_id,name,price\ncafe,Cafe,$$\n")
    write_events(tmp_path, "a.csv", "order_value", ("u", "cafe", 1, "free"), ("v", "cafe", 2, 8))
    workspace = declare_attributes(tmp_path, places={"price": "number"}, events=ORDER_VALUE)

    report = ingest_batch(workspace)

    assert (report.accepted, report.quarantined) == (2, 0)
    assert read_events(workspace, "order_value") == [(None,), (8,)]
    assert query_event_log(workspace, "SELECT row, code, reason, day FROM stored_quarantine ORDER BY reason") == [
        (2, "invalid_attribute", "order_value cannot be read as a number", None),
        (2, "invalid_attribute", "price cannot be read as a number", None),
    ]
    assert "places.csv: price cannot be read as a number in 1 rows" in caplog.text
    assert "a.csv: order_value cannot be read as a number in 1 rows" in caplog.text
    with pytest.raises(DujourError, match=r"places\.csv: price cannot be read as a number in 1 of 1 rows.*its type"):
        check_attributes(workspace)


def test_missing_column_is_reported_by_each_ingest_and_by_doctor(tmp_path, caplog):
    (tmp_path / "places.csv").write_text("place_id,price\ncafe,1\n")
    write_events(tmp_path, "a.csv", "tab", ("u", "cafe", 1, "home"))
    workspace = declare_attributes(tmp_path, places={"prize": "number"}, events={"tab": "category"})
    expected_message = f"[attributes.places] declares prize, but {tmp_path}/places.csv has no such column. Add the"

    with pytest.raises(DujourError) as error:
        check_attributes(workspace)
    ingest_batch(workspace)
    ingest_batch(workspace)

    assert expected_message in str(error.value)
    assert caplog.text.count(expected_message) == 2
    assert "declares tab" not in caplog.text + str(error.value)


def test_added_attributes_are_backfilled_from_existing_files_without_changing_events(tmp_path):
    (tmp_path / "places.csv").write_text("place_id,name,price\ncafe,Cafe,2\n")
    write_events(tmp_path, "deleted.csv", "order_value", ("u", "cafe", 1, 10))
    write_events(tmp_path, "kept.csv", "order_value", ("v", "cafe", 2, 20), ("v", "cafe", 26, "free"))
    with (tmp_path / "logs" / "kept.csv").open("a") as file:
        file.write("v,cafe,yesterday,30\n")
    plain = declare_attributes(tmp_path)
    ingest_batch(plain)
    (tmp_path / "renamed.csv").write_text("place_id,name\ncafe,Bistro\n")
    ingest_batch(plain, places=[str(tmp_path / "renamed.csv")])
    (tmp_path / "logs" / "deleted.csv").unlink()
    old_log = EventLog.open(plain)
    old_events = read_events(plain, "seq")
    workspace = declare_attributes(tmp_path, places={"price": "number"}, events=ORDER_VALUE)

    report = ingest_batch(workspace)

    log = EventLog.open(workspace)
    assert (report.accepted, report.retracted) == (0, 0)
    assert read_events(workspace, "seq") == old_events
    assert read_events(workspace, "order_value") == [(None,), (20,), (None,)]
    assert log.days == old_log.days | {DAY: old_log.days[DAY] + Counter(number__order_value=1)}
    assert plan_run(workspace, log, DAY).id != plan_run(plain, old_log, DAY).id
    assert ingest_batch(workspace).batch == report.batch
    # The first version of the places table has no price, and takes it from the version that does.
    for batch_number, name in ((1, "Cafe"), (None, "Bistro")):
        places = compute_features(workspace, DAY, dimension_batch=batch_number).places
        assert places.select(["name", "price"]).to_pylist() == [{"name": name, "price": 2}]


def test_corrected_file_updates_and_clears_values_but_a_copy_only_adds_them(tmp_path):
    write_events(tmp_path, "a.csv", "order_value", ("u", "cafe", 1, 10), ("u", "park", 2, 20), ("u", "bar", 3, 30))
    workspace = declare_attributes(tmp_path, events=ORDER_VALUE)
    ingest_batch(workspace)

    write_events(tmp_path, "a.csv", "order_value", ("u", "cafe", 1, 11), ("u", "park", 2, ""), ("u", "bar", 3, 30))
    corrected = ingest_batch(workspace)
    corrected_values = read_events(workspace, "order_value")
    write_events(tmp_path, "b.csv", "order_value", ("u", "park", 2, 22), ("u", "bar", 3, ""))
    copied = ingest_batch(workspace)

    assert corrected_values == [(11,), (None,), (30,)]
    assert read_events(workspace, "order_value") == [(11,), (22,), (30,)]
    assert [(report.accepted, report.retracted) for report in (corrected, copied)] == [(0, 0), (0, 0)]


@settings(max_examples=4)
@given(st.lists(st.sampled_from([None, "number", "category", "boolean"]), min_size=3, max_size=4))
def test_any_sequence_of_declarations_keeps_the_events_and_gives_the_current_values(tmp_path_factory, types):
    root = tmp_path_factory.mktemp("declarations")
    (root / "users.csv").write_text("user_id,level\nu,1\n")
    expected_values = {"number": 1.0, "category": "1", "boolean": True}

    for count, attribute_type in enumerate(types, 1):
        write_events(root, f"{count}.csv", "level", *[("u", "cafe", 13 * count, 1)] * 2)
        declared = {"level": attribute_type} if attribute_type else {}
        workspace = declare_attributes(root, events=declared, users=declared)
        report = ingest_batch(workspace)

        assert (report.accepted, report.retracted) == (1, 0)
        assert len(read_events(workspace, "seq")) == count
        if attribute_type:
            assert read_events(workspace, "level") == [(expected_values[attribute_type],)] * count
            assert query_event_log(workspace, "SELECT level FROM stored_users") == [(expected_values[attribute_type],)]


def test_update_that_empties_an_attribute_is_held(tmp_path):
    places_path = tmp_path / "places.csv"
    places_path.write_text("place_id,price\n" + "".join(f"p{index},{index}\n" for index in range(12)))
    workspace = declare_attributes(tmp_path, places={"price": "number"})
    ingest_batch(workspace)
    places_path.write_text("place_id,price\n" + "".join(f"p{index},EUR {index}\n" for index in range(12)))

    report = ingest_batch(workspace)

    assert report.held == {"places": ["it changes or empties the price of 12 of 12 places"]}
    assert query_event_log(workspace, "SELECT count(price) FROM stored_places") == [(12,)]


def test_daily_statistics_report_an_attribute_that_a_day_has_lost(tmp_path):
    for day_index, value in enumerate([5, 5, ""]):
        rows = [(f"u{index}", "cafe", 24 * day_index, value) for index in range(40)]
        write_events(tmp_path, f"{day_index}.csv", "order_value", *rows)
    workspace = declare_attributes(tmp_path, events=ORDER_VALUE)
    ingest_batch(workspace)
    days = EventLog.open(workspace).days

    statistics = [compute_daily_statistics(day, days, 3, ["number__order_value"]) for day in days]

    assert [day.attribute_loss for day in statistics] == [0, 0, 1]
    assert statistics[-1].lost_attribute == "order_value"


def test_merged_batches_keep_attributes(tmp_path, monkeypatch):
    (tmp_path / "places.csv").write_text("place_id,price\ncafe,2\n")
    write_events(tmp_path, "a.csv", "order_value", ("u", "cafe", 1, 10))
    workspace = declare_attributes(tmp_path, places={"price": "number"}, events=ORDER_VALUE)
    with monkeypatch.context() as patch:
        patch.setattr(type(workspace.clock), "now", lambda _: datetime(2026, 4, 1, tzinfo=UTC))
        ingest_batch(declare_attributes(tmp_path))
        ingest_batch(workspace)

    assert merge_batches(workspace) == 2

    assert read_events(workspace, "order_value") == [(10,)]
    assert read_column(compute_features(workspace, DAY, dimension_batch=1).places, "price") == {"cafe": 2}
