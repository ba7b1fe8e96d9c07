"""Tests that the stored log tracks changes to its source files, through the real commands."""

import json
import shutil
from datetime import UTC, datetime

import pandas as pd
import pytest

from dujour.features.offline_store import read_offline_table
from dujour.storage.atomic_files import write_text
from tests.support.helpers import RUN_DAY, SampleWorkspace, get_day, query_event_log, run_cli, run_cli_json

HEADER = "timestamp,user_id,event,place_id"


@pytest.fixture
def sample(tmp_path):
    """Return an empty workspace that reads `logs/`, and trains only `popular`."""
    (tmp_path / "workspace" / "logs").mkdir(parents=True)
    (tmp_path / "workspace" / "dujour.toml").write_text(
        '[logs]\nevents = "logs"\n[training]\nrecipes = []\nsimilar = "popular"\nbudget = 1\n'
    )
    return SampleWorkspace(tmp_path / "workspace")


def write_rows(sample, name, rows, header=HEADER, end="\n"):
    path = sample.root / "logs" / name
    path.write_text("\n".join([header, *rows]) + end)
    return path


def ingest_counts(sample, *arguments):
    report = run_cli_json(sample.root, "ingest", *arguments)
    return report["accepted"], report["duplicates"], report.get("retracted", 0)


def read_events(sample, columns="event, place_id"):
    return query_event_log(sample.workspace, f"SELECT {columns} FROM stored_events ORDER BY timestamp, seq")


def set_time(sample, day, hour=2):
    write_text(
        sample.workspace.clock.override_path, datetime(day.year, day.month, day.day, hour, tzinfo=UTC).isoformat()
    )


@pytest.mark.parametrize("has_event_ids", [False, True])
def test_ingest_replaces_corrected_rows_and_can_restore_them(sample, tmp_path, has_event_ids):
    def write_version(*events):
        rows = [
            f"2026-03-01T1{index}:00:00,u,{event},p{index},{index if has_event_ids else ''}"
            for index, event in enumerate(events)
        ]
        write_rows(sample, "a.csv", rows, f"{HEADER},event_id")

    write_version("visit", "like", "visit")
    ingest_counts(sample)
    write_version("visit", "dislike", "visit")
    assert ingest_counts(sample) == (1, 2, 1)
    assert read_events(sample) == [("visit", "p0"), ("dislike", "p1"), ("visit", "p2")]
    [retracted] = run_cli_json(sample.root, "retracted")
    assert (retracted["batch"], retracted["event"], retracted["file"]) == (2, "like", str(sample.root / "logs/a.csv"))
    run_cli(sample.root, "retracted", "--output", tmp_path / "restored.parquet")
    assert ingest_counts(sample, tmp_path / "restored.parquet") == (1, 0, 0)
    assert ("like", "p1") in read_events(sample)


def test_ingest_keeps_rows_of_deleted_and_overwritten_files_until_replace(sample):
    path = write_rows(sample, "a.csv", [f"2026-03-01T1{hour}:00:00,u,visit,p{hour}" for hour in range(4)])
    deleted_path = write_rows(sample, "b.csv", ["2026-03-01T11:30:00,v,visit,q"])
    ingest_counts(sample)
    deleted_path.unlink()
    later_rows = [
        "2026-03-01T10:30:00,late,visit,p",
        "2026-03-02T10:00:00,u,visit,p",
        "2026-03-02T11:00:00,u,visit,cut",
    ]
    write_rows(sample, "a.csv", later_rows)
    assert ingest_counts(sample) == (3, 0, 0)
    write_rows(sample, "a.csv", [*later_rows[:-1], "2026-03-02T11:00:00,u,visit,whole"])
    assert ingest_counts(sample) == (1, 2, 1)
    assert ingest_counts(sample, "--replace", path) == (0, 3, 4)
    assert read_events(sample, "place_id") == [("p",), ("q",), ("p",), ("whole",)]
    assert "Pass their paths" in run_cli(sample.root, "ingest", "--replace", exit_code=2).stderr


@pytest.mark.parametrize("event_id", ["", "7"])
def test_ingest_replaces_a_partly_written_last_row(sample, event_id):
    header = "event_id,timestamp,user_id,place_id"
    start = f"{event_id},2026-03-01T11:00:00,u,"
    write_rows(sample, "a.csv", [",2026-03-01T10:00:00,u,p1", f"{start}p12"], header, end="")
    ingest_counts(sample)
    write_rows(sample, "a.csv", [",2026-03-01T10:00:00,u,p1", f"{start}p123", ",2026-03-01T12:00:00,u,p4"], header)
    ingest_counts(sample)
    assert read_events(sample, "place_id") == [("p1",), ("p123",), ("p4",)]


def test_ingest_stores_different_events_with_one_id_and_a_retry_once(sample):
    header = "event_id,timestamp,user_id,place_id,uuid"
    for day in (1, 2):
        rows = [f"1,2026-03-0{day}T23:59:59,{user},p,{day}{user}" for user in "uv"]
        write_rows(sample, f"{day}.csv", rows, header)
    assert ingest_counts(sample) == (4, 0, 0)
    write_rows(sample, "3.csv", ["1,2026-03-03T00:00:05,u,p,2u"], header)
    assert ingest_counts(sample) == (0, 1, 0)
    sample.update_settings("logs", columns={"event_id": ["uuid"]})
    ingest_counts(sample)
    assert read_events(sample, "event_id") == [("1u",), ("1v",), ("2u",), ("2v",)]


def test_ingest_stores_each_identical_row_with_a_bare_date(sample):
    path = write_rows(sample, "a.csv", ["2026-03-01,u,conversion,p"] * 3 + ["2026-03-01T09:00:00,u,conversion,p"] * 2)
    assert ingest_counts(sample) == (4, 1, 0)
    assert ingest_counts(sample, path) == (0, 5, 0)
    shutil.copy(path, path.with_name("copy.csv"))
    assert ingest_counts(sample) == (0, 5, 0)


def test_ingest_treats_session_minus_one_and_null_users_as_missing(sample):
    rows = [",-1,p,2026-03-01", "NULL,,p,2026-03-01", "u,-1,p,2026-03-01"]
    write_rows(sample, "a.csv", rows, "user_id,session_id,place_id,timestamp")
    assert run_cli_json(sample.root, "ingest")["quarantined"] == 2
    assert read_events(sample, "user_id, session_id") == [("u", None)]


def test_ingest_follows_a_file_after_the_workspace_has_moved(sample, tmp_path):
    write_rows(sample, "a.csv", ["2026-03-01T10:00:00,u,like,p", "never,u,visit,p"])
    ingest_counts(sample)
    moved = sample.copy(tmp_path)
    write_rows(moved, "a.csv", ["2026-03-01T10:00:00,u,dislike,p", "never,u,visit,p"])
    assert ingest_counts(moved) == (1, 0, 1)
    [entry] = run_cli_json(moved.root, "quarantine")
    assert (entry["file"], entry["day"]) == (str(moved.root / "logs/a.csv"), "2026-03-01")


def test_quarantine_lists_only_the_rows_of_the_current_files(sample):
    bad_rows = [f"2026-03-01T10:00:00,u{index},shrug,p" for index in range(3)]
    path = write_rows(sample, "a.csv", bad_rows)
    ingest_counts(sample)
    write_rows(sample, "a.csv", bad_rows[1:])
    ingest_counts(sample)
    entries = run_cli_json(sample.root, "quarantine")
    assert [(entry["row"], json.loads(entry["text"])["user_id"]) for entry in entries] == [(2, "u1"), (3, "u2")]
    assert {entry["code"] for entry in entries} == {"unknown_event"}
    path.unlink()
    ingest_counts(sample)
    assert run_cli_json(sample.root, "quarantine") == []


def test_ingest_names_a_lost_last_batch_and_its_hint_works(sample):
    for day in (1, 2):
        write_rows(sample, f"{day}.csv", [f"2026-03-0{day},u,visit,p{day}"])
        ingest_counts(sample)
    shutil.rmtree(sample.root / "store/logs/000002")
    assert "Batch 2 of the log is missing" in run_cli(sample.root, "ingest", exit_code=1).stderr
    (sample.root / "store/log-head.json").unlink()
    assert ingest_counts(sample) == (1, 0, 0)


@pytest.mark.parametrize("content", [None, "", f"{HEADER}\nnever,u,visit,p\n"])
def test_init_rejects_a_source_with_no_usable_row(tmp_path, content):
    (tmp_path / "logs").mkdir()
    if content is not None:
        (tmp_path / "logs/a.csv").write_text(content)
    error = run_cli(tmp_path, "init", "new", "--events", tmp_path / "logs", exit_code=3).stderr
    assert ("timestamp is neither" if content else "has no") in error
    assert not (tmp_path / "new").exists()


def test_ingest_lets_the_newest_snapshot_win_and_reports_a_lost_column(sample):
    directory = sample.root / "places"
    directory.mkdir()
    sample.update_settings("logs", places="places", places_complete=True)
    (directory / "places-10.csv").write_text("place_id,name,shut_at\na,new,\nb,B,\n")
    (directory / "places-9.csv").write_text("place_id,name,closed_at\na,old,\nb,B,\nc,C,\n")
    (directory / "other-region.csv").write_text("place_id,name,closed_at\nz,Z,\n")
    result = run_cli(sample.root, "ingest")
    assert query_event_log(sample.workspace, "SELECT name, closed_at NOTNULL FROM stored_places ORDER BY place_id") == [
        ("new", False),
        ("B", False),
        ("C", True),
        ("Z", False),
    ]
    assert "places-10.csv has no column for closed_at" in result.stderr


def test_ingest_reports_an_event_column_that_disappears(sample):
    write_rows(sample, "1.csv", ["2026-03-01,u,dislike,p"])
    ingest_counts(sample)
    path = write_rows(sample, "2.csv", ["2026-03-02,u,dislike,p"], "timestamp,user_id,action,place_id")
    assert run_cli_json(sample.root, "ingest").get("missing_columns") == {str(path): ["event"]}


def test_ingest_holds_a_corrupt_places_or_users_table_until_accepted(sample):
    sample.update_settings("logs", places="places.csv", users="users.csv")
    places = SampleWorkspace.generate_places().assign(lat=40.7, lon=-74.0)
    users = pd.DataFrame({"user_id": [f"u{index}" for index in range(20)], "discoverable": [False] * 19 + [True]})

    def ingest_tables(places, users):
        places.to_csv(sample.root / "places.csv", index=False)
        users.to_csv(sample.root / "users.csv", index=False)
        return run_cli(sample.root, "ingest")

    def summarize_tables():
        return query_event_log(
            sample.workspace,
            """SELECT max(lat), count(closed_at), bool_or(category = 'Unknown'),
                (SELECT count(*) FROM stored_users WHERE NOT discoverable) FROM stored_places""",
        )

    ingest_tables(places, users)
    places.loc[1, "closed_at"] = "2026-01-01"
    result = ingest_tables(
        places.assign(lat=-74.0, lon=40.7, category="Unknown"), users.assign(discoverable=~users.discoverable)
    )
    assert summarize_tables() == [(40.7, 2, False, 20)]
    assert "the category of 181 of 181 places" in result.stderr
    assert "dujour accept users" in result.stderr
    run_cli(sample.root, "accept", "places")
    assert summarize_tables() == [(-74.0, 2, True, 20)]
    assert list(run_cli_json(sample.root, "ingest")["held"]) == ["users"]
    assert "is held" not in ingest_tables(places.assign(lat=-74.0, lon=40.7, category="Unknown"), users).stderr


@pytest.mark.slow
def test_run_reports_every_failed_check_of_the_history(sample):
    for offset in range(-12, 1):
        sample.write_log(get_day(offset), 5 if offset in (-2, -7) else 250)
    output = run_cli(sample.root, "run", "--day", RUN_DAY).stderr
    assert f"Warning for {get_day(-7)}: it has 5 events" in output
    assert f"Warning for {get_day(-2)}: it has 5" in output


@pytest.mark.slow
def test_run_admits_a_day_once_its_file_is_corrected(sample):
    for offset in range(-5, 1):
        sample.write_log(get_day(offset))
    run_cli(sample.root, "run", "--day", RUN_DAY)
    path = sample.root / "logs" / f"{get_day(1)}.csv"
    visits = SampleWorkspace.generate_visits(get_day(1), 600)
    visits.assign(user_id=["typo"] * 290 + [""] * 310).to_csv(path, index=False)
    assert "quarantined" in run_cli(sample.root, "run", "--day", get_day(1), exit_code=3).stderr
    visits[:290].to_csv(path, index=False)
    assert run_cli_json(sample.root, "run", "--day", get_day(1))["refused_days"] == {}
    assert "typo" not in read_offline_table(sample.workspace, "users", get_day(1))["user_id"].to_pylist()


@pytest.mark.slow
def test_backfill_reads_attributes_as_they_were_ingested_by_that_day(sample):
    sample.update_settings("logs", places="places.csv", users="users.csv")
    sample.write_log(RUN_DAY)
    for offset, region in ((1, "first"), (2, "second"), (3, "third")):
        set_time(sample, get_day(offset))
        (sample.root / "places.csv").write_text(f"place_id,region\np,{region}\n")
        (sample.root / "users.csv").write_text(f"user_id,region\nu,{region}\n")
        run_cli(sample.root, "ingest")
    set_time(sample, get_day(20))
    assert run_cli_json(sample.root, "maintain")["compact_log"].startswith("Merged 2")
    run_cli(sample.root, "backfill", RUN_DAY, get_day(3))
    for offset, expected in enumerate(("first", "first", "second", "third")):
        places, users = (
            read_offline_table(sample.workspace, view, get_day(offset)).to_pandas() for view in ("places", "users")
        )
        assert places.set_index("place_id").region["p"] == users.set_index("user_id").home_region["u"] == expected
