"""Nested paths, files with no header or extension, zip archives, and times in another zone or locale."""

import gzip
import io
import json
import zipfile
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.schema import SCHEMA
from dujour.core.settings import LogSettings, parse_settings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.readers import limits
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.value_macros import install_macros
from tests.support.helpers import create_workspace, query_event_log, run_cli, run_cli_json
from tests.unit.data.test_platform_exports import EVENT, HEADER, encode_json_lines, encode_parquet, write_file

CSV_TEXT = f"{HEADER}u,p,2026-03-02T16:00:00Z\n"
NUMBERED_COLUMNS = {"user_id": "1", "place_id": "2", "timestamp": "3"}
ENCODERS = {"a.jsonl": encode_json_lines, "a.parquet": encode_parquet}


def encode_zip(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_file(path, content, names=("user_id", "place_id"), **log_settings):
    """Write `content` to `path`, and return the values of the columns `names` in row order."""
    write_file(path, content)
    with open_duckdb() as db:
        table, _ = read_rows(db, path, SCHEMA.event_file, LogSettings(**log_settings))
    return [tuple(row.values()) for row in table.sort_by("row").select(names).to_pylist()]


def parse_timestamps(texts, **log_settings):
    settings = LogSettings(**log_settings)
    with open_duckdb(settings.timezone) as db:
        install_macros(db, settings)
        rows = db.execute("SELECT epoch(parse_timestamp(unnest)) FROM unnest(?)", [texts]).fetchall()
    return [seconds and f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}" for (seconds,) in rows]


@pytest.mark.parametrize("name", ENCODERS)
def test_read_rows_follows_dotted_paths(tmp_path, name):
    rows = [
        {"timestamp": "2026-03-02", "context": {"user": {"id": 7}}, "it's": {"a/b": "p", "tags": [{"x": "A"}] * 2}},
        {"timestamp": "2026-03-02", "context": None, "it's": {"a/b": "q", "tags": []}},
    ]
    columns = {"user_id": "context.user.id", "place_id": "it's.a/b", "category": "it's.tags.x"}
    values = read_file(tmp_path / name, ENCODERS[name](rows), ("user_id", "place_id", "category"), columns=columns)
    assert values == [("7", "p", "A|A"), (None, "q", None)]


@pytest.mark.parametrize("name", ENCODERS)
def test_read_rows_reports_nested_leaves_as_unused_columns(tmp_path, name):
    write_file(tmp_path / name, ENCODERS[name]([EVENT | {"context": {"device": {"os": "ios"}}}]))
    with open_duckdb() as db:
        _, column_mapping = read_rows(db, tmp_path / name, SCHEMA.event_file, LogSettings())
    assert column_mapping.unused == ["context.device.os"]


@pytest.mark.parametrize("name", ENCODERS)
def test_ingest_reads_attributes_from_dotted_paths(tmp_path, name):
    columns = {"price": "properties.price", "tags": "properties.tags"}
    attributes = {"events": {"price": "number", "tags": "categories"}}
    settings = parse_settings({"logs": {"events": name, "columns": columns}, "attributes": attributes}, "the test")
    write_file(tmp_path / name, ENCODERS[name]([EVENT | {"properties": {"price": 4.5, "tags": ["a, b", "c"]}}]))
    workspace = Workspace(tmp_path, settings)
    ingest_batch(workspace)
    assert query_event_log(workspace, "SELECT price, tags FROM stored_events") == [(4.5, "a, b|c")]


def test_read_rows_follows_path_into_parquet_map(tmp_path):
    properties = pa.scalar([("venue", "p")], pa.map_(pa.string(), pa.string()))
    content = encode_parquet([{"user_id": "u", "timestamp": "2026-03-02", "properties": properties}])
    assert read_file(tmp_path / "a.parquet", content, columns={"place_id": "properties.venue"}) == [("u", "p")]


def test_read_rows_finds_path_that_only_a_late_row_has(tmp_path):
    rows = [EVENT | {"extra": {}}] * 500 + [EVENT | {"extra": {"stars": 4}}]
    values = read_file(tmp_path / "a.jsonl", encode_json_lines(rows), ["rating"], columns={"rating": "extra.stars"})
    assert values[-2:] == [(None,), ("4",)]


def test_read_rows_prefers_key_that_contains_a_dot(tmp_path):
    content = encode_json_lines([EVENT | {"a.b": "flat", "a": {"b": "nested"}}])
    assert read_file(tmp_path / "a.jsonl", content, columns={"place_id": "a.b"}) == [("u", "flat")]


def test_read_rows_lists_nested_paths_when_column_is_missing(tmp_path):
    content = encode_json_lines([{"user_id": "u", "timestamp": 1, "properties": {"product_id": "p"}}])
    with pytest.raises(DataValidationError, match=r"Its columns are: .*properties\.product_id"):
        read_file(tmp_path / "a.jsonl", content, columns={"place_id": "properties.typo"})


@pytest.mark.parametrize("name", ENCODERS)
def test_ingest_stores_one_event_for_each_array_element(tmp_path, name):
    items = [[{"id": "p", "stars": 1}, {"id": "q", "stars": 2}], [], [{"id": "r", "stars": None}]]
    rows = [{"user_id": f"u{index}", "timestamp": 1772467200, "items": value} for index, value in enumerate(items)]
    workspace = create_workspace(tmp_path, columns={"place_id": "items.id", "rating": "items.stars"})
    write_file(tmp_path / "logs" / name, ENCODERS[name](rows))
    ingest_batch(workspace)
    events = query_event_log(workspace, "SELECT user_id, place_id, rating FROM stored_events ORDER BY seq")
    assert events == [("u0", "p", 1), ("u0", "q", 2), ("u2", "r", None)]
    assert query_event_log(workspace, "SELECT row, reason FROM stored_quarantine") == [(3, "place_id is empty")]


@given(st.lists(st.tuples(st.text('p}{"\\ ', max_size=6), st.sampled_from(["", "", "\n"])), min_size=1, max_size=8))
def test_read_rows_splits_joined_json_objects(tmp_path_factory, texts_and_separators):
    content = "".join(json.dumps(EVENT | {"place_id": f"<{text}>"}) + end for text, end in texts_and_separators)
    values = read_file(tmp_path_factory.mktemp("joined") / "a.json", content, ["place_id"])
    assert values == [(f"<{text}>",) for text, _ in texts_and_separators]


def test_read_rows_limits_joined_json_by_object_and_keeps_truncated_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    content = json.dumps(EVENT) * 100 + '{"user_id'
    values = read_file(tmp_path / "a.json", content, ["place_id", "malformed_text"])
    assert values == [("p", None)] * 100 + [(None, '{"user_id')]


@pytest.mark.parametrize("delimiter", ["::", "\x01", "\t", "→", "||", "~"])
def test_read_rows_splits_headerless_file_at_delimiter(tmp_path, delimiter):
    content = f'007{delimiter}"a{delimiter}b"{delimiter}2026-03-02\nu{delimiter}short\n'
    settings = {"header": False, "delimiter": delimiter, "columns": NUMBERED_COLUMNS}
    values = read_file(tmp_path / "a.dat", content, ("row", "user_id", "place_id", "malformed_text"), **settings)
    assert values == [(1, "007", f"a{delimiter}b", None), (2, None, None, "u\tshort")]


@pytest.mark.parametrize(
    ("name", "content", "log_settings"),
    [
        ("a.zip", encode_zip({"logs/a.csv": CSV_TEXT, "__MACOSX/logs/._a.csv": "x"}), {}),
        ("a.zip", encode_zip({"places.csv": "place_id\nx\n", "Events.jsonl": json.dumps(EVENT)}), {}),
        ("a.zip", encode_zip({"a.parquet": encode_parquet([EVENT])}), {}),
        ("a.zip", encode_zip({"a.csv.gz": gzip.compress(CSV_TEXT.encode())}), {}),
        ("a.zip", encode_zip({"part-0": json.dumps(EVENT)}), {"format": "jsonl"}),
        ("000_0", encode_parquet([EVENT]), {"format": "parquet"}),
        ("a.csv", CSV_TEXT, {"format": "jsonl", "delimiter": "::", "header": False, "columns": NUMBERED_COLUMNS}),
    ],
)
def test_read_rows_resolves_format(tmp_path, name, content, log_settings):
    assert read_file(tmp_path / name, content, **log_settings) == [("u", "p")]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (encode_zip({"a.csv": CSV_TEXT, "b.csv": CSV_TEXT}), "holds 2 files that could be the events: a.csv, b.csv"),
        (encode_zip({"a.csv": CSV_TEXT})[:-30], "cannot be read"),
        (encode_zip({"a.csv": CSV_TEXT}, zipfile.ZIP_STORED).replace(b"u,p", b"u,q"), "Bad CRC"),
        (encode_zip({"a.csv": CSV_TEXT}, zipfile.ZIP_BZIP2), "not compressed with Deflate"),
        (encode_zip({"b.zip": encode_zip({"a.csv": CSV_TEXT})}), "nested .zip"),
        (encode_zip({"a.csv": b"\n" * (2 << 20)}), "expands to over 300 times"),
        (encode_zip({"a.csv.gz": gzip.compress(b"\n" * (2 << 20))}), "expands to over 300 times"),
    ],
)
def test_read_rows_rejects_unusable_zip(tmp_path, monkeypatch, content, expected_message):
    monkeypatch.setattr(limits, "MIN_LIMITED_BYTES", 1 << 20)
    with pytest.raises(DataValidationError, match=expected_message):
        read_file(tmp_path / "a.zip", content)


def test_parse_timestamp_reads_korean_meridiem():
    texts = [
        "2026-03-02 오전 12:05:00",
        "2026-03-02 오후 12:05",
        "2026. 3. 2. 오후 4:14:00",
        "2026년 3월 2일 오전 9:07",
    ]
    expected = ["2026-03-02 00:05", "2026-03-02 12:05", "2026-03-02 16:14", "2026-03-02 09:07"]
    assert parse_timestamps([*texts, "2026-03-02 오후 25:00"]) == [*expected, None]
    assert parse_timestamps(["오후 4시 260302"], time_format="%p %I시 %y%m%d") == ["2026-03-02 16:00"]
    with pytest.raises(UsageError, match="literal 오전"):
        parse_timestamps(texts, time_format="%Y-%m-%d 오후 %H:%M")


def test_parse_timestamp_applies_source_timezone_only_to_times_with_no_offset():
    texts = ["2026-03-02 16:00", "2026-03-02 오후 4:00", "2026-03-02T16:00:00+01:00", "2026-03-02", "02.03.26 16h"]
    parsed = parse_timestamps(texts, timezone="Asia/Seoul", source_timezone="UTC", time_format="%d.%m.%y %Hh")
    assert parsed == ["2026-03-02 16:00"] * 2 + ["2026-03-02 15:00", "2026-03-01 15:00", "2026-03-02 16:00"]


def test_init_names_each_missing_option_and_reads_headerless_directory(tmp_path):
    write_file(tmp_path / "logs/ratings.dat", "1::0010::1772413200\n2::0030::1772442420\n")
    write_file(tmp_path / "movies.dat", "0010::Heat: The Movie::Action|Crime\n")
    mappings = ["user_id=1", "place_id=2", "timestamp=3"]
    arguments = ["init", "ws", "--events", tmp_path / "logs", "--places", tmp_path / "movies.dat"]
    arguments += [f"--column={mapping}" for mapping in mappings]
    for options in (["--format", "csv"], ["--delimiter", "::"], ["--no-header"], ["--column", "places.place_id=1"]):
        assert options[0] in run_cli(tmp_path, *arguments, exit_code=3).stderr
        arguments += options
    run_cli(tmp_path, *arguments, "--column", "places.name=2")
    report = run_cli_json(tmp_path / "ws", "ingest")
    assert (report["accepted"], report["places"]) == (2, 1)
    workspace = create_workspace(tmp_path / "ws")
    assert query_event_log(workspace, "SELECT place_id, name FROM stored_places") == [("0010", "Heat: The Movie")]
    assert query_event_log(workspace, "FROM stored_sightings") == []


@pytest.mark.parametrize(
    "log_settings",
    [
        {"format": "jsonl"},
        {"delimiter": "::"},
        {"header": False},
        {"category_separator": ","},
        {"source_timezone": "UTC"},
    ],
    ids=lambda log_settings: next(iter(log_settings)),
)
def test_ingest_keeps_history_when_format_setting_changes(tmp_path, log_settings):
    write_file(tmp_path / "logs/a.csv", f"{HEADER}u,p,2026-03-02 10:00\nu,q,2026-03-02\nu,q,2026-03-02\n")
    ingest_batch(create_workspace(tmp_path))
    report = ingest_batch(create_workspace(tmp_path, **log_settings))
    assert (report.accepted, report.duplicates, report.retracted) == (0, 3, 0)


@pytest.mark.parametrize("appended_text", ["", "u,r,2026-03-03 12:00\n"])
def test_ingest_moves_events_when_source_timezone_changes(tmp_path, appended_text):
    text = f"{HEADER}u,p,2026-03-02 01:00\nu,q,2026-03-02 20:00\n"
    write_file(tmp_path / "logs/a.csv", text)
    ingest_batch(create_workspace(tmp_path, timezone="Asia/Seoul"))
    if appended_text:
        write_file(tmp_path / "logs/a.csv", text + appended_text)
    workspace = create_workspace(tmp_path, timezone="Asia/Seoul", source_timezone="UTC")
    ingest_batch(workspace)
    events = query_event_log(workspace, "SELECT place_id, hour(timestamp) FROM stored_events WHERE place_id < 'r'")
    assert sorted(events) == [("p", 1), ("q", 20)]
