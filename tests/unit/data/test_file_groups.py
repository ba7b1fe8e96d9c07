"""Tests that a file in a group has the same rows, provenance, quarantine entries and errors as it has alone."""

import gzip
import json
import random
import shutil

import pandas as pd
import pytest

from dujour.core.errors import DataValidationError
from dujour.core.schema import SCHEMA
from dujour.core.settings import AttributeSettings, LogSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.ingest import staging
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.readers import file_reader
from dujour.data.stored_tables import APPEND_ONLY_TABLES
from tests.support.helpers import create_workspace, query_event_log

HEADER = "user_id,place_id,timestamp"
# Each file draws its values from one list of each column. A list's first value determines how the others are parsed.
VALUE_STYLES = {
    "user_id": [["1.0", "2.0", ""], ["u1", "1.0", "2"], [1, 2], [1.0, None]],
    "place_id": [["p1", "p2", ""], [7, 8]],
    "timestamp": [
        ["2026-03-01T10:00", "2026-03-02", "soon"],
        ["13/02/2026 10:00", "01/02/2026 10:00"],
        ["02/13/2026 10:00", "01/02/2026 10:00", ""],
    ],
    "dwell_seconds": [["2,5", "1.200"], ["3", "1.200"], []],
    "price": [["1,234.5", "1,234"], ["1.234,5", "1,234", "1.234"], ["free", "1,234", "1.234"], []],
    "category": [["bar|pub", "['park', 'zoo']", "Wine, Beer"], []],
}


def create_priced_workspace(root, **log_settings):
    workspace = create_workspace(root, **log_settings)
    return Workspace(root, workspace.settings.replace(attributes=AttributeSettings(events={"price": "number"})))


def write_random_file(directory, index, rng):
    """Write a file whose format depends on `index`, with random columns, value styles and invalid rows."""
    row_count = rng.randint(1, 6)
    styles = {name: rng.choice(choices) for name, choices in VALUE_STYLES.items()}
    frame = pd.DataFrame(
        {name: [values[0], *rng.choices(values, k=row_count - 1)] for name, values in styles.items() if values}
    )
    malformed_line = rng.choice(["", "\n", "truncated\n"])
    path = directory / ("event=like" if index % 5 == 0 else "") / f"{index:02}"
    path.parent.mkdir(exist_ok=True)
    match index % 4:
        case 0:
            path.with_suffix(".csv").write_text(frame.to_csv(index=False, sep=rng.choice(",;")) + malformed_line)
        case 1:
            path.with_suffix(".jsonl").write_text(malformed_line + frame.to_json(orient="records", lines=True))
        case 2:
            frame.to_parquet(path.with_suffix(".parquet"))
        case 3:
            path.with_suffix(".tsv.gz").write_bytes(gzip.compress(frame.to_csv(index=False, sep="\t").encode()))


def ingest_and_read_log(workspace):
    """Return the report of an ingest, and everything that the log then stores."""
    report = ingest_batch(workspace)
    log = EventLog.open(workspace)
    names = ["events", *APPEND_ONLY_TABLES]
    with open_duckdb() as db:
        log.register_in_duckdb(db, log.days, names)
        tables = {name: db.sql(f"FROM stored_{name} ORDER BY ALL").fetchall() for name in names}
    return {"report": report, "files": log.files, "days": log.days, **tables}


@pytest.mark.parametrize(("seed", "max_file_count", "max_chunk_bytes"), [(0, 500, 1 << 20), (1, 7, 1000)])
def test_ingest_of_groups_equals_ingest_of_single_files(tmp_path, monkeypatch, seed, max_file_count, max_chunk_bytes):
    workspace = create_priced_workspace(tmp_path)
    rng = random.Random(seed)
    for index in range(16):
        write_random_file(tmp_path / "logs", index, rng)
    (tmp_path / "logs" / "03-empty.csv").touch()
    (tmp_path / "logs" / "06-empty.jsonl").touch()
    (tmp_path / "logs" / "09-header.csv").write_text(f"{HEADER}\n")
    monkeypatch.setattr(staging, "MAX_GROUP_FILE_COUNT", 1)
    expected = ingest_and_read_log(workspace)
    shutil.rmtree(workspace.paths.data)

    monkeypatch.setattr(staging, "MAX_GROUP_FILE_COUNT", max_file_count)
    monkeypatch.setattr(file_reader, "MAX_CHUNK_BYTES", max_chunk_bytes)

    assert ingest_and_read_log(workspace) == expected
    assert all(expected[name] for name in ("events", "quarantine", "provenance", "sightings"))


def test_ingest_infers_ids_dates_and_separators_from_each_file(tmp_path):
    workspace = create_priced_workspace(tmp_path)
    header = f"{HEADER},dwell_seconds,price\n"
    (tmp_path / "logs" / "a.csv").write_text(
        header + '1.0,a,01/02/2026,1.200,"1,234"\n2.0,other,02/13/2026,3,"1,234.5"\n'
    )
    (tmp_path / "logs" / "b.csv").write_text(
        header + '1.0,b,01/02/2026,4,"1,234"\nu2,other,13/02/2026,"2,5","1.234,5"\nu3,invalid,13/02/2026,1.200,\n'
    )

    ingest_batch(workspace)

    query = "SELECT user_id, month(timestamp), dwell_seconds, price FROM stored_events WHERE place_id <> 'other'"
    assert sorted(query_event_log(workspace, query)) == [("1", 1, 1.2, 1234), ("1.0", 2, 4, 1.234)]


def test_ingest_finds_json_paths_in_each_file(tmp_path):
    workspace = create_workspace(tmp_path, columns={"place_id": "items.id"})
    documents = {
        "a": [{"items": {"id": "p1"}}],
        "b": [{"items": [{"id": "p2"}, {"id": "p3"}]}, {"items": [{"id": "p4"}], "user_id": ["nested"]}],
        "c": [{"place_id": "p5"}],
        "d": [{"place_id": "ignored"}] * 200 + [{"items": {"id": "p6"}}],
    }
    for name, rows in documents.items():
        lines = [json.dumps({"user_id": name, "timestamp": "2026-03-01T10:00"} | row) for row in rows]
        (tmp_path / "logs" / f"{name}.jsonl").write_text("\n".join(lines))

    report = ingest_batch(workspace)

    events = query_event_log(workspace, "SELECT user_id || place_id FROM stored_events ORDER BY seq")
    assert events == [("ap1",), ("bp2",), ("bp3",), ("cp5",), ("dp6",)]
    assert report.quarantined == 201
    malformed_query = "SELECT parse_filename(file), row FROM stored_quarantine WHERE code = 'malformed_row'"
    assert query_event_log(workspace, malformed_query) == [("b.jsonl", 3)]


INVALID_FILES = {
    "ambiguous-date.csv": f"{HEADER}\nu,p,01/02/2026\n",
    "category-lists.csv": f"{HEADER},category\n" + "".join(f'u,p,2026-03-01,"bar, {kind}"\n' for kind in "abc"),
    "missing-column.csv": "user_id,place_id\nu,p\n",
    "missing-key.jsonl": '{"user_id": "u", "place_id": "p"}\n',
    "nested-id.jsonl": '{"user_id": ["u"], "place_id": "p", "timestamp": "2026-03-01"}\n',
    "no-object.jsonl": "[1]\n",
    "not-parquet.parquet": "text",
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_files_raises_error_of_first_invalid_file(tmp_path, name):
    contents = {
        "valid.csv": f"{HEADER},category\n" + "".join(f"u,p,13/02/2026,kind{index}\n" for index in range(20)),
        "valid.jsonl": '{"user_id": "u", "place_id": "p", "timestamp": "2026-03-01"}\n',
        name: INVALID_FILES[name],
    } | INVALID_FILES
    for file_name, content in contents.items():
        (tmp_path / file_name).write_text(content)
    paths = [tmp_path / file_name for file_name in contents]

    with open_duckdb() as db:
        with pytest.raises(DataValidationError, match=name) as expected:
            file_reader.read_rows(db, tmp_path / name, SCHEMA.event_file, LogSettings())
        for selected_paths in (paths[:3], paths):
            with pytest.raises(DataValidationError) as actual:
                list(file_reader.read_files(db, selected_paths, SCHEMA.event_file, LogSettings()))
            assert (actual.value.cause, actual.value.hint) == (expected.value.cause, expected.value.hint)


def test_read_files_limits_chunks_by_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "MAX_CHUNK_BYTES", 150_000)
    paths = [tmp_path / f"{index}.csv.gz" for index in range(5)]
    for path in paths:
        path.write_bytes(gzip.compress(f"{HEADER}\n{'u' * 100_000},p,2026-03-01\n".encode()))

    with open_duckdb() as db:
        chunks = list(file_reader.read_files(db, paths, SCHEMA.event_file, LogSettings()))

    assert [len(chunk.column_mappings) for chunk in chunks] == [2, 2, 1]
