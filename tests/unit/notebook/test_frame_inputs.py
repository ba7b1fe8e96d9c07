"""Tests that a frame is ingested as the equivalent clean file is, or is rejected with a clear error."""

import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dujour
from dujour.core.answers import RecommendationQuery
from dujour.core.settings import AttributeSettings
from dujour.core.workspace import Workspace
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.notebook.arguments import parse_arguments, parse_ids
from tests.support.helpers import query_event_log

TIMEZONE = "Asia/Seoul"
EVENTS_CSV = """user_id,place_id,timestamp,rating,session_id
1,10,2026-03-01 09:30:00,4.5,
2,20,2026-03-01 23:45:10.5,,7
2,10,2026-03-02 00:00:00,3,7
30,20,2026-03-03 12:00:00,5,8
"""
EVENTS_QUERY = "SELECT user_id, place_id, timestamp, rating, session_id FROM stored_events ORDER BY seq"

ID_CONVERSIONS = [
    lambda ids: ids,
    lambda ids: ids.astype(float),
    lambda ids: ids.astype("float32"),
    lambda ids: ids.astype("Int64"),
    lambda ids: ids.astype("uint8"),
    lambda ids: ids.astype("category"),
    lambda ids: ids.astype(str).astype("category"),
    lambda ids: ids.astype("string"),
    lambda ids: ids.astype("string[pyarrow]"),
    lambda ids: ids.astype("int64[pyarrow]"),
    lambda ids: pd.Series([(int, str, float, np.int64)[index](value) for index, value in enumerate(ids)], dtype=object),
]
TIME_CONVERSIONS = [
    lambda times: times,
    lambda times: times.astype("datetime64[ms]"),
    lambda times: times.astype("category"),
    lambda times: times.astype(str),
    lambda times: times.astype(pd.ArrowDtype(pa.timestamp("us"))),
    lambda times: times.dt.tz_localize(TIMEZONE),
    lambda times: times.dt.tz_localize(TIMEZONE).dt.tz_convert("America/New_York"),
    lambda times: times.dt.tz_localize(TIMEZONE).astype("int64"),
    lambda times: pd.Series([times[0].tz_localize(TIMEZONE).tz_convert("UTC"), *times[1:]], dtype=object),
]
RATING_CONVERSIONS = [
    lambda ratings: ratings,
    lambda ratings: ratings.astype("Float64"),
    lambda ratings: ratings.astype("float16"),
    lambda ratings: ratings.astype("Sparse[float]"),
    lambda ratings: ratings.map(Decimal, na_action="ignore"),
]
LAYOUT_CONVERSIONS = [
    lambda frame: frame,
    lambda frame: frame.set_axis([5, 5, 3, 1]),
    lambda frame: frame.set_index("timestamp"),
    lambda frame: frame.set_index(["user_id", "place_id"]),
    lambda frame: frame.set_index("user_id", drop=False),
    lambda frame: frame.assign(empty=None, extra=[{"a": 1}, {"a": "b"}, {}, 1j], span=pd.Timedelta(1, "h")),
]


def build_events():
    times = pd.to_datetime([line.split(",")[2] for line in EVENTS_CSV.splitlines()[1:]], format="ISO8601")
    columns = {"user_id": [1, 2, 2, 30], "place_id": [10, 20, 10, 20], "timestamp": times}
    return pd.DataFrame(columns | {"rating": [4.5, np.nan, 3, 5], "session_id": [np.nan, 7, 7, 8]})


def ingest_and_query(events, query=EVENTS_QUERY, **options):
    with tempfile.TemporaryDirectory() as directory:
        dujour.init(directory, events, timezone=TIMEZONE, quiet=True, **options)
        workspace = Workspace.open(Path(directory))
        ingest_batch(workspace)
        return query_event_log(workspace, query)


@pytest.fixture(scope="module")
def expected_events(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "events.csv"
    path.write_text(EVENTS_CSV)
    rows = ingest_and_query(path)
    assert len(rows) == 4
    return rows


@pytest.mark.parametrize("index", range(len(ID_CONVERSIONS)))
def test_frame_gives_same_events_as_csv_file(expected_events, index):
    """The shorter lists of conversions are cycled, so that each conversion is used at least once."""
    frame = build_events()
    frame = frame.assign(
        user_id=ID_CONVERSIONS[index](frame.user_id),
        place_id=ID_CONVERSIONS[index - 1](frame.place_id),
        timestamp=TIME_CONVERSIONS[index % len(TIME_CONVERSIONS)](frame.timestamp),
        rating=RATING_CONVERSIONS[index % len(RATING_CONVERSIONS)](frame.rating),
    )
    assert ingest_and_query(LAYOUT_CONVERSIONS[index % len(LAYOUT_CONVERSIONS)](frame)) == expected_events


def test_integer_and_tuple_labels_are_mapped(expected_events):
    frame = build_events().set_axis([0, 1, ("event", "time"), "rating", "session_id"], axis="columns")
    columns = {"user_id": 0, "place_id": 1, "timestamp": ("event", "time")}
    assert ingest_and_query(frame, columns=columns) == expected_events


def test_dict_column_is_read_by_dotted_path(expected_events):
    frame = build_events()
    frame = frame.assign(properties=[{"venue": place_id} for place_id in frame.pop("place_id")], extra=[{"a": {}}] * 4)
    assert ingest_and_query(frame, columns={"place_id": "properties.venue"}) == expected_events


def test_equal_rows_with_dates_only_are_separate_events():
    frame = pd.DataFrame({"user_id": [1, 1], "place_id": [2, 2], "timestamp": pd.to_datetime(["2026-03-01"] * 2)})
    assert ingest_and_query(frame, "SELECT count(*) FROM stored_events") == [(2,)]


def test_init_lists_unused_columns_and_attribute_declared_later_has_history(tmp_path, capsys):
    dujour.init(tmp_path, build_events().assign(is_gift=[True, None, False, True]))
    assert "events.is_gift=boolean" in capsys.readouterr().err
    workspace = Workspace.open(tmp_path)
    ingest_batch(workspace)

    attributes = AttributeSettings(events={"is_gift": "boolean"})
    workspace = Workspace(workspace.root, workspace.settings.replace(attributes=attributes))
    ingest_batch(workspace)

    rows = query_event_log(workspace, "SELECT is_gift FROM stored_events ORDER BY timestamp")
    assert rows == [(True,), (None,), (False,), (True,)]


def test_categories_may_be_lists_arrays_sets_or_text():
    categories = [["Pizza, Roman", "Bar"], np.array(["Cafe"]), {"b", "a"}, "Sushi|Ramen", [], np.nan]
    places = pd.DataFrame({"category": categories}).rename_axis("place_id")
    rows = ingest_and_query(build_events(), "SELECT category FROM stored_places ORDER BY place_id", places=places)
    assert [category for (category,) in rows] == ["Pizza, Roman|Bar", "Cafe", "a|b", "Sushi|Ramen", None, None]


@pytest.mark.parametrize(
    ("convert", "options", "expected_message"),
    [
        (lambda frame: frame.drop(columns="place_id"), {}, "^`events` has no column for place_id.*columns={"),
        (lambda frame: frame.iloc[:0], {}, "^`events` has no usable row"),
        (lambda frame: pd.DataFrame(), {}, "^`events` has no column"),
        (lambda frame: frame.rename(columns={"rating": "user_id"}), {}, "several columns named user_id"),
        (lambda frame: frame.assign(user_id=2.0**60), {}, "column user_id that float64 has rounded"),
        (lambda frame: frame.assign(place_id=np.float32(2**25)), {}, "column place_id that float32 has rounded"),
        (lambda frame: frame.assign(user_id=[[1]] * 4), {}, "user_id holds lists"),
        (lambda frame: frame.assign(note="\ud800"), {}, "column note that cannot be stored"),
        (lambda frame: frame.to_numpy(), {}, "must be a pandas DataFrame or a path, got ndarray"),
        (lambda frame: None, {}, "`events` is None"),
        (lambda frame: frame, {"time_zone": "UTC"}, "Unknown keyword argument `time_zone`"),
        (lambda frame: frame, {"timezone": "Mars"}, "keyword arguments: logs.timezone"),
        (lambda frame: frame, {"attributes": ["price"]}, "`attributes` must be a dict"),
    ],
)
def test_init_rejects_invalid_input_and_creates_nothing(tmp_path, convert, options, expected_message):
    with pytest.raises(dujour.DujourError, match=expected_message):
        dujour.init(tmp_path / "ws", convert(build_events()), **options)
    assert list(tmp_path.iterdir()) == []


@given(st.lists(st.integers(-(2**53) + 1, 2**53 - 1)), st.sampled_from([int, float, str, "category", "Int64", object]))
def test_parse_ids_returns_distinct_digits_for_any_dtype(numbers, dtype):
    ids = pd.Series(numbers, dtype="int64").astype(dtype)
    assert parse_ids(ids, "users") == list(dict.fromkeys(map(str, numbers)))


@pytest.mark.parametrize("users", [None, [np.nan], [["u1"]], [""], [2.0**60], pd.DataFrame({"user_id": [1]})])
def test_parse_ids_rejects_values_that_are_not_ids(users):
    with pytest.raises(dujour.UsageError, match="`users`"):
        parse_ids(users, "users")


def test_parse_arguments_accepts_numpy_and_pandas_values():
    query = parse_arguments(
        RecommendationQuery,
        k=np.int64(3),
        category="Pizza",
        deny=pd.Series([1.0, 2.0]),
        time=np.datetime64("2026-03-01T12:00"),
        context={"party_size": np.int64(2)},
    )
    expected_values = {"category": ["Pizza"], "deny": ["1", "2"], "context": {"party_size": 2}}
    assert query == RecommendationQuery(k=3, time="2026-03-01T12:00", **expected_values)


def test_import_loads_no_library_and_exports_every_public_name():
    script = "import sys, dujour; print([name for name in ('pandas', 'pydantic', 'numpy') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
    assert all(getattr(dujour, name) for name in dujour.__all__)
