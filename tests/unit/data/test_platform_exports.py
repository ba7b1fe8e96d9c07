"""Exports of data platforms are read correctly or rejected by name, and oversized input is rejected early."""

import gzip
import io
import json
import pickle
import resource
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dujour.core.errors import DataValidationError
from dujour.core.schema import SCHEMA
from dujour.core.settings import LogSettings
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.sources import find_files
from tests.support.cloud import BUCKET
from tests.support.helpers import build_cli_command, create_workspace, query_event_log, run_cli, run_cli_json

HEADER = "user_id,place_id,timestamp\n"
EVENT = {"user_id": "u", "place_id": "p", "timestamp": "2026-03-02T16:00:00Z"}
TABLE_LOGS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/v1.metadata.json",
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def encode_parquet(rows, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer, **options)
    return buffer.getvalue()


def encode_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_categories(root, name, categories):
    rows = [{"place_id": f"p{index}", "category": category} for index, category in enumerate(categories)]
    write_file(root / name, encode_parquet(rows) if name.endswith(".parquet") else encode_json_lines(rows))
    write_file(root / "logs/a.jsonl", encode_json_lines([EVENT]))


def get_categories(workspace):
    return [
        category for (category,) in query_event_log(workspace, "SELECT category FROM stored_places ORDER BY place_id")
    ]


@pytest.mark.parametrize("source", ["logs", "logs/*/*/*.csv"])
def test_ingest_reads_hive_partitions_below_source_root(tmp_path, source):
    root = tmp_path / "rating=1"
    workspace = create_workspace(root)
    write_file(root / "logs/session_id=a%2Fb/event=dislike/0.csv", f"{HEADER}u,p,2026-03-02\n\n")
    write_file(root / "logs/session_id=__HIVE_DEFAULT_PARTITION__/event=like/0.csv", f"{HEADER}u,q,2026-03-02\n")
    write_file(root / "logs/session_id=c/event=like/0.csv", f"event,{HEADER}click,u,r,2026-03-02\n")
    assert ingest_batch(workspace, [str(root / source)]).quarantined == 0
    assert query_event_log(workspace, "SELECT place_id, event, session_id, rating FROM stored_events ORDER BY 1") == [
        ("p", "dislike", "a/b", None),
        ("q", "like", None, None),
        ("r", "click", "c", None),
    ]


def test_read_rows_keeps_partition_of_named_file_after_pickling(tmp_path):
    write_file(tmp_path / "event=like/dt=1/0.csv", f"{HEADER}u,p,2026-03-02\n")
    [file] = pickle.loads(pickle.dumps(find_files("event=like/dt=1/0.csv", tmp_path)))
    with open_duckdb() as db:
        assert read_rows(db, file, SCHEMA.event_file, LogSettings())[0]["event"].to_pylist() == ["like"]


def test_ingest_reads_int96_times_as_utc(tmp_path):
    workspace = create_workspace(tmp_path, timezone="Asia/Seoul")
    rows = [EVENT | {"timestamp": pa.scalar(1772467200, pa.timestamp("s")).as_py()}]
    write_file(tmp_path / "logs/0.parquet", encode_parquet(rows, use_deprecated_int96_timestamps=True))
    assert str(ingest_batch(workspace).first_day) == "2026-03-03"
    assert query_event_log(workspace, "SELECT epoch(timestamp) FROM stored_events") == [(1772467200,)]


def test_ingest_reads_compressed_files_and_names_skipped_files(tmp_path):
    for suffix, codec in {".zst": "zstd", ".bz2": "bz2", "": None}.items():
        path = tmp_path / f"logs/a.jsonl{suffix}"
        write_file(path, b"")
        with pa.output_stream(path, compression=codec) as stream:
            stream.write(encode_json_lines([EVENT | {"place_id": f"p{suffix}"}]).encode())
    for name in ("b.zip", "_old/c.csv", "_SUCCESS", ".a.jsonl.crc", "_temporary/0/d.csv"):
        write_file(tmp_path / "logs" / name, b"")
    (tmp_path / "logs/linked").symlink_to(tmp_path / "logs/_old")
    run_cli(tmp_path, "init", "ws", "--events", tmp_path / "logs")
    result = run_cli(tmp_path / "ws", "ingest", "--json")
    assert json.loads(result.stdout)["accepted"] == 3
    assert "3 file(s) are not read: _old/c.csv, b.zip, linked." in result.stderr


@pytest.mark.parametrize("format_name", TABLE_LOGS)
@pytest.mark.parametrize("source", ["table", "table/data", "table/**/*.parquet"])
def test_ingest_rejects_table_formats_by_name(tmp_path, format_name, source):
    write_file(tmp_path / "table/data/dt=1/0.parquet", encode_parquet([EVENT]))
    write_file(tmp_path / "table" / TABLE_LOGS[format_name], "")
    with pytest.raises(DataValidationError, match=format_name):
        ingest_batch(create_workspace(tmp_path), [str(tmp_path / source)])


def test_find_files_handles_partitions_and_table_formats_on_s3(aws_mock, tmp_path):
    client = aws_mock.create_client("s3")
    client.put_object(Bucket=BUCKET, Key="input/table/event=like/0.parquet", Body=encode_parquet([EVENT]))
    [file] = find_files(f"s3://{BUCKET}/input/table", tmp_path)
    with open_duckdb() as db:
        assert read_rows(db, file, SCHEMA.event_file, LogSettings())[0]["event"].to_pylist() == ["like"]
    client.put_object(Bucket=BUCKET, Key=f"input/table/{TABLE_LOGS['Delta Lake']}", Body=b"")
    for source in ("table", "table/event=like", "table/ev*/*.parquet"):
        with pytest.raises(DataValidationError, match="Delta Lake"):
            find_files(f"s3://{BUCKET}/input/{source}", tmp_path)


@pytest.mark.parametrize(
    ("separator", "expected"),
    [(",", ["Pizza|Bars", "Bars|Nightlife", "Pizza"]), ("|", ["Pizza, Bars", "Bars, Nightlife", "Pizza"])],
)
def test_init_requires_category_separator_for_comma_lists(tmp_path, separator, expected):
    write_categories(tmp_path, "places.jsonl", ["Pizza, Bars", "Bars, Nightlife", "Pizza"])
    arguments = ["init", "ws", "--events", tmp_path / "logs", "--places", tmp_path / "places.jsonl"]
    assert "--category-separator" in run_cli(tmp_path, *arguments, exit_code=3).stderr
    run_cli(tmp_path, *arguments, "--category-separator", separator)
    assert run_cli_json(tmp_path / "ws", "ingest")["places"] == 3
    assert get_categories(Workspace.open(tmp_path / "ws")) == expected


def test_ingest_keeps_commas_in_a_few_category_names(tmp_path):
    categories = ["Beer, Wine & Spirits", "Books, Mags & Music", "Beer", "Cafe", "Pizza|Bars"]
    write_categories(tmp_path, "places.jsonl", categories)
    workspace = create_workspace(tmp_path, places="places.jsonl")
    ingest_batch(workspace)
    assert get_categories(workspace) == categories


def test_ingest_composes_accents_in_categories(tmp_path):
    write_categories(tmp_path, "places.jsonl", ["Cafe\u0301", "Caf\u00e9"])
    workspace = create_workspace(tmp_path, places="places.jsonl")
    ingest_batch(workspace)
    assert get_categories(workspace) == ["Caf\u00e9"] * 2


@pytest.mark.parametrize("separator", ["", ","])
@pytest.mark.parametrize(("name", "encode"), [("a.jsonl", list), ("a.parquet", list), ("a.jsonl", repr)])
def test_ingest_never_splits_list_elements(tmp_path, name, encode, separator):
    write_categories(tmp_path, name, map(encode, [["Beer, Wine"], ["Beer, Cider"], ["Beer", "Cafe"], []]))
    workspace = create_workspace(tmp_path, places=name, category_separator=separator)
    ingest_batch(workspace)
    assert get_categories(workspace) == ["Beer, Wine", "Beer, Cider", "Beer|Cafe", None]
    assert query_event_log(workspace, "FROM stored_quarantine") == []


@pytest.mark.parametrize(("name", "encode"), [("a.jsonl", encode_json_lines), ("a.parquet", encode_parquet)])
def test_ingest_rejects_nested_id_column(tmp_path, name, encode):
    workspace = create_workspace(tmp_path)
    write_file(tmp_path / "logs" / name, encode([EVENT | {"place_id": [{"item_id": "p"}]}]))
    with pytest.raises(DataValidationError, match="place_id holds lists or objects"):
        ingest_batch(workspace)


def test_ingest_quarantines_single_nested_id(tmp_path):
    workspace = create_workspace(tmp_path)
    write_file(tmp_path / "logs/a.jsonl", encode_json_lines([EVENT, EVENT | {"place_id": ["p", "q"]}]))
    assert ingest_batch(workspace).accepted == 1
    assert query_event_log(workspace, "SELECT row FROM stored_quarantine") == [(2,)]


def ingest_with_memory_limit(root, path):
    """Run the real command with at most 2 GB of data segment."""

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    Workspace.create(root, create_workspace(root).settings)
    arguments = build_cli_command(root, "ingest", path, "--json")
    return subprocess.run(arguments, preexec_fn=limit_memory, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", ["bomb.csv.gz", "bomb.jsonl.gz"])
def test_ingest_rejects_decompression_bomb(tmp_path, name):
    # Concatenated gzip members are one stream, here of 4 GB.
    write_file(tmp_path / name, gzip.compress(HEADER.encode()) + gzip.compress(b"\n" * (16 << 20)) * 256)
    result = ingest_with_memory_limit(tmp_path, tmp_path / name)
    assert result.returncode == 3
    assert f"{name} expands to over 300 times its size" in result.stderr


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_ingest_rejects_oversized_line(tmp_path, name):
    write_file(tmp_path / name, HEADER + "x" * (17 << 20) + "\n")
    result = ingest_with_memory_limit(tmp_path, tmp_path / name)
    assert result.returncode == 3
    assert f"{name} has a line that is longer than the limit of 16 MB" in result.stderr


def test_ingest_reads_json_lines_with_distinct_extra_keys(tmp_path):
    rows = [EVENT | {"place_id": f"p{index}", f"key_{index}": index} for index in range(2000)]
    write_file(tmp_path / "a.jsonl", encode_json_lines(rows))
    result = ingest_with_memory_limit(tmp_path, tmp_path / "a.jsonl")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["accepted"] == 2000


def test_ingest_reads_highly_compressed_log(tmp_path):
    workspace = create_workspace(tmp_path)
    lines = "".join(f"u,p{index},2026-03-02,{'constant context ' * 100}\n" for index in range(45_000))
    content = gzip.compress(f"user_id,place_id,timestamp,context\n{lines}".encode())
    assert len(lines) > max(64 << 20, 100 * len(content))
    write_file(tmp_path / "logs/a.csv.gz", content)
    assert ingest_batch(workspace).accepted == 45_000
