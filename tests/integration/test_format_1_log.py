"""Tests that a log stored in format 1 by the released version still tracks its sources after the upgrade."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dujour.data.compaction import merge_batches
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.storage.atomic_files import write_text
from tests.support.helpers import SampleWorkspace, query_event_log

RELEASED_COMMIT = "a20ba71"
HEADER = "user_id,place_id,timestamp,event\n"


@pytest.fixture(scope="module")
def released_workspace(tmp_path_factory):
    """Run two ingests with the released version. Between them a like becomes a dislike, and a bad row moves up."""
    directory = tmp_path_factory.mktemp("released")
    repository = Path(__file__).parents[2]
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "dujour"], cwd=repository)
    subprocess.run(["tar", "x"], input=archive, cwd=directory, check=True)
    logs = directory / "workspace" / "logs"
    logs.mkdir(parents=True)
    (logs.parent / "dujour.toml").write_text('[logs]\nevents = "logs"\n')
    (logs.parent / "simulated-time").write_text("2026-03-10T00:00:00+00:00")
    (logs / "b.csv").write_text(HEADER + "v,q,2026-03-01T11:30,visit\n")
    (logs / "c.csv").write_text(HEADER + "".join(f"w,r{hour},2026-03-02T0{hour}:00,visit\n" for hour in range(3)))
    for event, bad_rows in (("like", ["broken", "u,p,never,visit"]), ("dislike", ["u,p,never,visit"])):
        rows = ["u,p0,2026-03-01T10:00,visit", f"u,p1,2026-03-01T11:00,{event}", "u,p2,2026-03-01T12:00,visit"]
        (logs / "a.csv").write_text(HEADER + "\n".join([*rows, *bad_rows]) + "\n")
        command = [sys.executable, "-P", "-m", "dujour", "-C", logs.parent, "ingest", "--json"]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(directory)})
        assert "retracted" not in json.loads(output)
    return SampleWorkspace(logs.parent)


def test_ingest_migrates_provenance_and_quarantine_of_format_1(released_workspace, tmp_path):
    moved_workspace = released_workspace.copy(tmp_path).workspace
    workspace = released_workspace.workspace
    logs = released_workspace.root / "logs"
    codes = query_event_log(workspace, "SELECT code, count(*) FROM stored_quarantine GROUP BY 1 ORDER BY 1")
    assert codes == [("invalid_timestamp", 2), ("malformed_row", 1)]

    assert ingest_batch(moved_workspace).accepted == 0
    assert query_event_log(moved_workspace, "SELECT file, row FROM stored_quarantine") == [
        (str(moved_workspace.root / "logs/a.csv"), 5)
    ]

    write_text(workspace.clock.override_path, "2026-04-01T00:00:00+00:00")
    assert merge_batches(workspace) == 2
    (logs / "b.csv").unlink()
    (logs / "c.csv").write_text((logs / "c.csv").read_text().replace(":00,", ":00+09:00,"))
    report = ingest_batch(workspace)
    assert (report.accepted, report.retracted) == (3, 4)
    assert query_event_log(workspace, "SELECT place_id, event, hour(timestamp) FROM stored_events ORDER BY ALL") == [
        ("p0", "visit", 10),
        ("p1", "dislike", 11),
        ("p2", "visit", 12),
        ("q", "visit", 11),
        ("r0", "visit", 15),
        ("r1", "visit", 16),
        ("r2", "visit", 17),
    ]
    assert query_event_log(workspace, "SELECT row, code FROM stored_quarantine") == [(5, "invalid_timestamp")]
    assert sum(counts["quarantined"] for counts in EventLog.open(workspace).days.values()) == 1


def test_format_1_events_have_null_scenario_columns(released_workspace):
    query = "SELECT DISTINCT scenario, variant, slot_probability, requested_count FROM stored_events"
    assert query_event_log(released_workspace.workspace, query) == [(None, None, None, None)]
