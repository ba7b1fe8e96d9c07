"""Tests that equivalent encodings of one log give the same events, and that ambiguous input is rejected."""

import gzip
import io
import json
import logging
import shlex
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from dujour.core.errors import DataValidationError, UsageError
from dujour.core.workspace import Workspace
from dujour.data.ingest.batch_writer import ingest_batch
from tests.support.helpers import create_workspace, query_event_log, run_cli, run_cli_json

CLEAN_CSV = """user_id,place_id,timestamp,rating
007,-9223372036854775807,2026-03-01 10:00:00,4.5
7,김밥,2026-03-02 23:30:00,
"""
EXPECTED_EVENTS = [("007", "-9223372036854775807", 1772359200, 4.5), ("7", "김밥", 1772494200, None)]
CLEAN_FRAME = pd.read_csv(io.StringIO(CLEAN_CSV), dtype={"user_id": str, "place_id": str})


def replace_timestamps(first, second):
    return CLEAN_CSV.replace("2026-03-01 10:00:00", first).replace("2026-03-02 23:30:00", second)


def build_workbook(**sheets):
    """Return an XLSX file with the rows of `sheets`. A cell is a value, or a (value, number format) tuple."""
    book = openpyxl.Workbook()
    file = io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row, values in enumerate(rows, 1):
            for column, value in enumerate(values, 1):
                value, number_format = value if isinstance(value, tuple) else (value, None)
                cell = sheet.cell(row, column, value)
                cell.number_format = number_format or cell.number_format
    book.save(file)
    return file.getvalue()


SHEET_ROWS = [
    ["March"],
    [],
    ["User ID", "place_id", "timestamp", "rating"],
    [(7, "000"), "-9223372036854775807", datetime.fromisoformat("2026-03-01 10:00"), 4.5],
    [7, "김밥", datetime.fromisoformat("2026-03-02 23:30")],
]
FILE_VARIANTS = {
    "xlsx": ("a.xlsx", build_workbook(notes=[["user_id", "means the user"]], log=SHEET_ROWS), {}),
    "xlsx with a sheet named events": ("a.xlsx", build_workbook(old=SHEET_ROWS[:4], Events=SHEET_ROWS), {}),
    "utf-16, big-endian": ("a.csv", ("\ufeff" + CLEAN_CSV).encode("utf-16-be"), {"encoding": "cp949"}),
    "twelve hours": ("a.csv", replace_timestamps("3/1/26 10:00 AM", "3/2/26 11:30:00 PM"), {"date_order": "month"}),
    "dots": ("a.csv", replace_timestamps("01.03.2026 10:00", "2.3.2026 23:30"), {"date_order": "day"}),
    "clean": ("a.csv", CLEAN_CSV, {}),
    "byte-order mark and CRLF": ("a.csv", "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"), {}),
    "no final newline": ("a.csv", CLEAN_CSV.rstrip(), {}),
    "semicolons and decimal commas": ("a.csv", CLEAN_CSV.replace(",", ";").replace("4.5", "4,5"), {}),
    "tabs": ("a.tsv", CLEAN_CSV.replace(",", "\t"), {}),
    "spaces": ("a.csv", CLEAN_CSV.replace(",", ", "), {}),
    "other headers": ("a.csv", CLEAN_CSV.replace("user_id,place_id", "User ID,Place-Id"), {}),
    "title and empty rows": ("a.csv", "March, by day\n\n" + CLEAN_CSV.replace("\n", "\n\n,,,\n"), {}),
    "null word": ("a.csv", CLEAN_CSV.replace("00,\n", "00,NA\n"), {}),
    "gzip": ("a.csv.gz", gzip.compress(CLEAN_CSV.encode()), {}),
    "cp949": ("a.csv", CLEAN_CSV.encode("cp949"), {"encoding": "cp949"}),
    "utf-16": ("a.txt", CLEAN_CSV.replace(",", "\t").encode("utf-16"), {}),
    "epoch seconds": ("a.csv", replace_timestamps("1772359200", "1772494200.0"), {}),
    "epoch milliseconds": ("a.csv", replace_timestamps("1772359200000", "1772494200000"), {}),
    "epoch nanoseconds": ("a.csv", replace_timestamps("1772359200000000000", "1772494200000000"), {}),
    "offsets": ("a.csv", replace_timestamps("2026-03-01T19:00:00+09:00", "2026-03-02T23:30:00Z"), {}),
    "local times": ("a.csv", replace_timestamps("2026-03-01 19:00", "2026-03-03 08:30"), {"timezone": "Asia/Seoul"}),
    "day first": (
        "a.csv",
        replace_timestamps("01/03/2026 10:00", "02/03/2026 23:30"),
        {"time_format": "%d/%m/%Y %H:%M"},
    ),
    "mapped": ("a.csv", CLEAN_CSV.replace("place_id", 'it\'s "venue"'), {"columns": {"place_id": 'it\'s "venue"'}}),
    "json lines": ("a.jsonl", CLEAN_FRAME.to_json(orient="records", lines=True), {}),
    "parquet": ("a.parquet", CLEAN_FRAME.assign(timestamp=pd.to_datetime(CLEAN_FRAME.timestamp)).to_parquet(), {}),
}


def ingest_file(tmp_path, name, content, **log_settings):
    workspace = create_workspace(tmp_path, **log_settings)
    (tmp_path / "logs" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return workspace, ingest_batch(workspace)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_ingest_reads_same_events_from_each_file_variant(tmp_path, variant):
    name, content, log_settings = FILE_VARIANTS[variant]
    workspace, report = ingest_file(tmp_path, name, content, **log_settings)
    assert report.quarantined == 0
    assert (
        query_event_log(workspace, "SELECT user_id, place_id, epoch(timestamp), rating FROM stored_events ORDER BY seq")
        == EXPECTED_EVENTS
    )


@pytest.mark.parametrize("text", ["20260301", "46082.5", "0", "infinity", "2026-02-30", "now"])
def test_ingest_quarantines_ambiguous_timestamp(tmp_path, text):
    _, report = ingest_file(tmp_path, "a.csv", f"user_id,place_id,timestamp\nu,p,{text}\n")
    [reason] = report.reasons
    assert "logs.time_format" in reason


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", CLEAN_CSV.replace("user_id", "user"), "--column user_id=user"),
        ("a.csv", CLEAN_CSV.replace("rating", "user_id"), "2 columns named user_id"),
        ("a.csv", CLEAN_CSV.encode("cp949"), "logs.encoding"),
        ("a.csv", CLEAN_CSV.replace("007", '"007'), "row 2: a quote is opened"),
        ("a.csv", CLEAN_CSV.replace("4.5", '"4.5'), "row 2: a quote is opened"),
        ("a.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-12], "cannot be read"),
        ("a.parquet", CLEAN_FRAME.to_parquet()[:-20], "cannot be read"),
        ("a.csv", replace_timestamps("01/03/2026", "02/03/2026"), "01/03/2026 may be 2026-03-01 or 2026-01-03"),
        ("a.csv", replace_timestamps("15/03/26", "16/03/26"), "logs.date_order"),
        ("a.csv", replace_timestamps("13/03/2026", "03/14/2026"), "03/14/2026 and 13/03/2026 do not have"),
        ("a.csv", "user_id,place_id,timestamp\n" + ("u,p,1772359200\n" * 12)[:-2], "ends in the middle of row 13"),
        ("a.xlsx", build_workbook(one=SHEET_ROWS, two=SHEET_ROWS), "2 sheets that could be the events: one, two"),
        ("a.xlsx", build_workbook(one=SHEET_ROWS)[:-50], "cannot be read"),
        ("a.json", json.dumps([{"user_id": 1}]), "JSON Lines"),
    ],
)
def test_ingest_names_unreadable_file_and_stores_nothing(tmp_path, name, content, expected_message):
    workspace = create_workspace(tmp_path)
    (tmp_path / "logs" / "0-good.csv").write_text(CLEAN_CSV)
    with pytest.raises(DataValidationError) as error_info:
        ingest_file(tmp_path, name, content)
    assert name in str(error_info.value)
    assert expected_message in str(error_info.value)
    assert query_event_log(workspace, "FROM stored_events") == []


@pytest.mark.parametrize("date_format", ["{:%d/%m/%Y}", "{:%m-%d-%Y}", "{:%m/%d/%y}"])
def test_ingest_infers_date_order_from_one_unambiguous_row(tmp_path, date_format):
    days = pd.to_datetime(["2026-03-01", "2026-03-02", "2026-03-13"])
    workspace, _ = ingest_file(
        tmp_path, "a.csv", "user_id,place_id,timestamp\n" + "".join(f"u,p,{date_format.format(day)}\n" for day in days)
    )
    assert query_event_log(workspace, "SELECT timestamp::DATE FROM stored_events ORDER BY seq") == list(zip(days.date))


def test_ingest_quarantines_rounded_ids_and_totals_row(tmp_path):
    (tmp_path / "places.csv").write_text("place_id,bid\n1e5,2\n8.89072E+18,3\nTotal,5\n")
    sheet = [*SHEET_ROWS, [2**62, "p", "2026-03-01"], ["u", "1,23457E+18", "2026-03-01"]]
    workspace, report = ingest_file(tmp_path, "a.xlsx", build_workbook(log=sheet), places="places.csv")
    assert report.accepted == 2
    assert query_event_log(workspace, "SELECT place_id FROM stored_places") == [("1e5",)]
    assert query_event_log(workspace, "SELECT row FROM stored_quarantine ORDER BY 1") == [(3,), (4,), (6,), (7,)]


def test_ingest_restores_integer_ids_written_as_floats(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dujour"), "propagate", True)
    rows = "12.0,1.0,2026-03-01,\u22123.5\n-7.0,1.5,2026-03-01,3.5S\n1.0,#N/A,2026-03-01,\n"
    workspace, report = ingest_file(tmp_path, "a.csv", f"user_id,place_id,timestamp,lat\n{rows}")
    assert query_event_log(workspace, "SELECT user_id, place_id FROM stored_events ORDER BY seq") == [
        ("12", "1.0"),
        ("-7", "1.5"),
    ]
    assert query_event_log(workspace, "SELECT lat FROM stored_sightings") == [(-3.5,)]
    assert report.quarantined == 1
    assert "lat or lon cannot be read in 1 rows" in caplog.text


def test_init_suggests_column_mapping_and_previews_table(tmp_path):
    rows = "1,10,01/03/2026,VIEW,Cafe\n2,10,13/03/2026,like,Cafe\n3,11,14/03/2026,like,Bar\n"
    log_path = tmp_path / "a.csv"
    log_path.write_text(f"personId,Venue ID,utc_date_time,eventType,category_name\n{rows}")
    error_text = run_cli(tmp_path, "init", "ws", "--events", log_path, exit_code=3).stderr
    flags = shlex.split(error_text.split("`")[1])
    output = run_cli(tmp_path, "init", "less", "--events", log_path, *flags[:-2]).stdout
    assert "Suggested for unused columns: --column category=category_name" in output
    preview = run_cli_json(tmp_path, "init", "ws", "--events", log_path, *flags)["events"]
    expected = {
        "rows": 3,
        "users": 2,
        "places": 2,
        "first_day": "2026-03-13",
        "unknown_words": ["VIEW"],
        "suggested": {},
    }
    assert preview | expected == preview
    assert 'date_order = "day"' in (tmp_path / "ws/dujour.toml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_load_with_byte_order_mark_and_crlf(tmp_path, encoding):
    (tmp_path / "dujour.toml").write_text('[logs]\nevents = "방문"\n', encoding, newline="\r\n")
    assert Workspace.open(tmp_path).settings.logs.events == "방문"


def test_ingest_json_keeps_large_integers_and_reports_malformed_line_numbers(tmp_path):
    lines = (
        '{"user_id": 18446744073709551615, "place_id": 1, "timestamp": 1772359200, "category": ["a", "b"]}\n\n{"user'
    )
    workspace, _ = ingest_file(tmp_path, "a.jsonl", lines)
    assert query_event_log(workspace, "SELECT user_id FROM stored_events") == [("18446744073709551615",)]
    assert query_event_log(workspace, "SELECT category FROM stored_sightings") == [("a|b",)]
    assert query_event_log(workspace, "SELECT row, text FROM stored_quarantine") == [(3, '{"user')]


def test_ingest_accepts_files_without_rows(tmp_path):
    ingest_file(tmp_path, "a.csv", "")
    _, report = ingest_file(tmp_path, "b.csv", "user_id,place_id,timestamp")
    assert (report.accepted, report.quarantined, report.first_day) == (0, 0, None)


def test_ingest_treats_special_characters_in_path_literally(tmp_path):
    workspace, _ = ingest_file(tmp_path / "it's [a] day=1 *", "a'; --.csv", CLEAN_CSV)
    assert query_event_log(workspace, "SELECT count(*) FROM stored_events") == [(2,)]
    with pytest.raises(UsageError, match="does not exist"):
        ingest_batch(workspace, ["missing.csv"])


@pytest.mark.parametrize(
    ("number_texts", "expected_values"),
    [("1.200 15.5", [1.2, 15.5]), ("1.200 15,5", [15.5]), ("1,200 15.5", [15.5]), ("1200 15,5", [1200, 15.5])],
)
def test_ingest_quarantines_number_with_ambiguous_thousands_separator(tmp_path, number_texts, expected_values):
    rows = "".join(f"u;p;2026-03-01;{number}\n" for number in number_texts.split())
    workspace, _ = ingest_file(tmp_path, "a.csv", f"user_id;place_id;timestamp;dwell_seconds\n{rows}")
    assert [
        dwell for (dwell,) in query_event_log(workspace, "SELECT dwell_seconds FROM stored_events ORDER BY seq")
    ] == expected_values
