"""Tests ingestion: quarantine, deduplication, corrections, the journal, and the place and user tables."""

import json
import uuid
from contextlib import closing
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.errors import DataValidationError, UsageError
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.journal.factory import open_journal
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.helpers import create_workspace, query_event_log

HEADER = "user_id,place_id,timestamp,event,rating\n"


def write_log_file(workspace, name, *rows, header=HEADER):
    path = workspace.root / "logs" / name
    path.write_text(header + "".join(f"{row}\n" for row in rows))
    return str(path)


def get_row_counts(report):
    return report.accepted, report.quarantined, report.duplicates


def test_ingest_quarantines_invalid_rows_with_file_row_and_reason(tmp_path):
    workspace = create_workspace(tmp_path)
    reason_by_row = {
        ",p,2026-03-01,,": "user_id is empty",
        "u,,2026-03-01,,": "place_id is empty",
        "u,p,,,": "timestamp is empty",
        "u,p,2999-01-01,,9": "future",
        "u,p,2026-03-01,shrug,": "unknown word",
        "u,p,2026-03-01,follow,": "target_user_id",
        "u,p,2026-03-01,,6": "rating is not a number from 1 to 5",
        f"{'u' * 300},p,2026-03-01,,": "characters long",
        "u,p": "cannot be split",
    }
    path = write_log_file(
        workspace, "a.csv", "u,p,2026-03-01T10:00,,", "", *reason_by_row, "u,p,2026-03-01T10:00,VISIT,"
    )
    assert get_row_counts(ingest_batch(workspace)) == (1, len(reason_by_row), 1)
    rows = query_event_log(workspace, "SELECT file, row, reason, text FROM stored_quarantine ORDER BY row")
    assert [row[:2] for row in rows] == [(path, number) for number in range(4, 4 + len(reason_by_row))]
    assert all(expected_reason in row[2] for row, expected_reason in zip(rows, reason_by_row.values(), strict=True))
    assert json.loads(rows[0][3]) == {"place_id": "p", "timestamp": "2026-03-01"}


ROW_STRATEGY = st.tuples(
    st.sampled_from(["a", "b", ""]),
    st.sampled_from("pq"),
    st.sampled_from(["2026-03-01 10:00", "2026-03-02 10:00", "x"]),
)


@given(st.lists(st.lists(ROW_STRATEGY, max_size=8), min_size=1, max_size=3))
def test_ingest_counts_and_stores_each_row_once(tmp_path_factory, files):
    workspace = create_workspace(tmp_path_factory.mktemp("log"))
    stored_rows = set()
    for file_index, rows in enumerate(files):
        path = write_log_file(
            workspace, f"{file_index}.csv", *map(",".join, rows), header="user_id,place_id,timestamp\n"
        )
        valid_rows = [row for row in rows if row[0] and row[2] != "x"]
        new_rows = set(valid_rows) - stored_rows
        assert get_row_counts(ingest_batch(workspace)) == (
            len(new_rows),
            len(rows) - len(valid_rows),
            len(valid_rows) - len(new_rows),
        )
        batch_number = EventLog.open(workspace).number
        assert get_row_counts(ingest_batch(workspace, [path])) == (0, len(rows) - len(valid_rows), len(valid_rows))
        assert EventLog.open(workspace).number == batch_number
        stored_rows |= new_rows
    assert sorted(
        query_event_log(workspace, "SELECT user_id, place_id, strftime(timestamp, '%Y-%m-%d %H:%M') FROM stored_events")
    ) == sorted(stored_rows)


def test_ingest_adds_appended_rows_to_their_day_partitions(tmp_path):
    workspace = create_workspace(tmp_path, timezone="Asia/Seoul")
    write_log_file(workspace, "a.csv", "u,p,2026-03-05T10:00:00Z,,", "broken")
    ingest_batch(workspace)
    assert get_row_counts(ingest_batch(workspace)) == (0, 0, 0)
    write_log_file(workspace, "a.csv", "u,p,2026-03-05T10:00:00Z,,", "broken", "u,q,2026-03-01T15:00:00Z,,")
    report = ingest_batch(workspace)
    assert (*get_row_counts(report), report.first_day) == (1, 1, 1, date(2026, 3, 2))
    [late_file] = EventLog.open(workspace).fetch_table_files("events", [date(2026, 3, 2)])
    assert late_file.parent.name == "day=2026-03-02"
    assert query_event_log(workspace, "SELECT count(*) FROM stored_quarantine") == [(1,)]


def test_ingest_deduplicates_unique_event_id_across_days(tmp_path):
    workspace = create_workspace(tmp_path)
    header = "user_id,place_id,timestamp,event_id\n"
    first_id = uuid.UUID(int=1)
    second_id = uuid.UUID(int=2)
    write_log_file(workspace, "a.csv", f"u,p,2026-03-01,{first_id}", f"u,p,2026-03-01,{second_id}", header=header)
    assert get_row_counts(ingest_batch(workspace)) == (2, 0, 0)
    write_log_file(workspace, "b.csv", f"u,p,2026-03-09,{first_id}", header=header)
    assert get_row_counts(ingest_batch(workspace)) == (0, 0, 1)


def test_ingest_counts_a_posted_retry_once_and_keeps_posted_events(tmp_path):
    workspace = create_workspace(tmp_path)
    event = {"user_id": "u", "place_id": "p"}
    with closing(open_journal(workspace)) as journal:
        for day in (1, 5):
            journal.append([event | {"timestamp": f"2026-03-0{day}T10:00", "event_id": "1", "stamped": "true"}])
            journal.append([event | {"timestamp": "2026-03-02"}] * 2)
    assert get_row_counts(ingest_sources(workspace)) == (3, 0, 3)
    write_log_file(workspace, "a.csv", "u,p,2026-03-02,,")
    assert get_row_counts(ingest_batch(workspace)) == (0, 0, 1)
    write_log_file(workspace, "a.csv", "u,q,2026-03-02,,")
    assert ingest_batch(workspace).retracted == 0


def test_ingest_counts_no_journal_row_against_a_day(tmp_path):
    workspace = create_workspace(tmp_path)
    with closing(open_journal(workspace)) as journal:
        journal.append([{"user_id": "#N/A", "place_id": "p", "timestamp": "2026-03-01", "event": "impression"}])
    write_log_file(workspace, "a.csv", "u,p,2026-03-01,,")
    assert get_row_counts(ingest_sources(workspace)) == (1, 1, 0)
    assert EventLog.open(workspace).days == {date(2026, 3, 1): {"visit": 1}}


def test_ingest_follows_corrected_place_attributes_of_an_events_file(tmp_path):
    workspace = create_workspace(tmp_path)
    header = "user_id,place_id,timestamp,category\n"
    for place, category in (("q", "typo"), ("q", "bar"), ("r", "bar")):
        write_log_file(workspace, "a.csv", "u,p,2026-03-01,cafe", f"u,{place},2026-03-01,{category}", header=header)
        ingest_batch(workspace)
        attribute_observations = query_event_log(
            workspace, "SELECT place_id, category FROM stored_sightings ORDER BY ALL"
        )
        assert attribute_observations == [("p", "cafe"), (place, category)]


def test_ingest_replaces_a_whole_file_when_a_setting_moves_its_times(tmp_path):
    write_log_file(create_workspace(tmp_path), "a.csv", "u,p,01/02/2026,,")
    ingest_batch(create_workspace(tmp_path, date_order="month"))
    report = ingest_batch(create_workspace(tmp_path, date_order="day"))
    assert (report.retracted, report.first_day, report.last_day) == (1, date(2026, 2, 1), date(2026, 2, 1))


@pytest.mark.parametrize("null_marker", ["NA", "NULL", "\\N"])
def test_ingest_null_markers_do_not_merge_events_or_users(tmp_path, null_marker):
    workspace = create_workspace(tmp_path)
    header = "user_id,session_id,place_id,timestamp,event,event_id\n"
    rows = [
        f"{user},{session},p,2026-03-01,{null_marker},{null_marker}"
        for user, session in ((null_marker, "s"), ("nan", null_marker))
    ]
    write_log_file(workspace, "a.csv", *rows, header=header)
    ingest_batch(workspace)
    assert query_event_log(
        workspace, "SELECT user_id, session_id, event, event_id FROM stored_events ORDER BY seq"
    ) == [
        (None, "s", "visit", None),
        ("nan", None, "visit", None),
    ]


def test_ingest_recovers_quarantined_rows_without_duplicates_after_setting_change(tmp_path):
    write_log_file(create_workspace(tmp_path), "a.csv", "u,p,2026-03-01,TAP,", "u,q,2026-03-01,,")
    assert get_row_counts(ingest_batch(create_workspace(tmp_path))) == (1, 1, 0)
    assert get_row_counts(ingest_batch(create_workspace(tmp_path, event_words={"click": "tap"}))) == (1, 0, 1)
    assert query_event_log(create_workspace(tmp_path), "FROM stored_quarantine") == []
    assert get_row_counts(ingest_batch(create_workspace(tmp_path, event_words={"like": "tap"}))) == (1, 0, 1)
    assert query_event_log(create_workspace(tmp_path), "SELECT event FROM stored_events ORDER BY 1") == [
        ("like",),
        ("visit",),
    ]


def test_ingest_does_not_duplicate_rows_after_column_mapping_change(tmp_path):
    write_log_file(create_workspace(tmp_path), "a.csv", "u,p,2026-03-01,4", header="user_id,place_id,timestamp,stars\n")
    ingest_batch(create_workspace(tmp_path))
    ingest_batch(create_workspace(tmp_path, columns={"rating": "stars"}))
    assert query_event_log(create_workspace(tmp_path), "SELECT rating FROM stored_events") == [(4,)]


def test_ingest_rejects_timezone_change_after_first_batch(tmp_path):
    write_log_file(create_workspace(tmp_path), "a.csv", "u,p,2026-03-01,,")
    ingest_batch(create_workspace(tmp_path))
    with pytest.raises(UsageError, match="stored by day in UTC"):
        ingest_batch(create_workspace(tmp_path, timezone="Asia/Seoul"))


def test_ingest_attributes_rows_without_timestamp_to_days_of_their_file(tmp_path):
    workspace = create_workspace(tmp_path)
    valid_rows = [f"u{index},p,2026-03-0{1 + index // 3},," for index in range(4)]
    write_log_file(workspace, "a.csv", *valid_rows, *(f"u{index},p,2999-01-01,," for index in range(4)))
    ingest_batch(workspace)
    write_log_file(workspace, "b.csv", "u,p,March 3,,")
    ingest_batch(workspace)
    assert {day.day: count["quarantined"] for day, count in EventLog.open(workspace).days.items()} == {1: 3, 2: 1, 3: 1}


def test_ingest_reads_journal_once_after_crash_before_discard(tmp_path):
    workspace = create_workspace(tmp_path)
    with closing(open_journal(workspace)) as journal:
        journal.append([{"user_id": "u", "place_id": "p", "timestamp": "2026-03-01"}])
        assert get_row_counts(ingest_batch(workspace, journal=journal.read_entries_after)) == (1, 0, 0)
        assert get_row_counts(ingest_sources(workspace)) == (0, 0, 0)
        assert journal.read_entries_after(0) == []
        journal.append([{"user_id": "u", "place_id": "q", "timestamp": "2026-03-01"}])
        assert get_row_counts(ingest_sources(workspace)) == (1, 0, 0)


def test_ingest_updates_only_rows_and_columns_in_later_places_file(tmp_path):
    workspace = create_workspace(tmp_path, places="places.csv")
    for text in ("place_id,name,region\na,A,north\nb,B,south\n", "place_id,name\na,old\na,A2\nc,C\n"):
        (tmp_path / "places.csv").write_text(text)
        ingest_batch(workspace)
    assert query_event_log(workspace, "SELECT place_id, name, region FROM stored_places") == [
        ("a", "A2", "north"),
        ("b", "B", "south"),
        ("c", "C", None),
    ]


def test_complete_places_file_closes_missing_places_until_they_reappear(tmp_path):
    workspace = create_workspace(tmp_path, places="places.csv", places_complete=True)

    def ingest_and_list_closed(*places):
        (tmp_path / "places.csv").write_text("\n".join(["place_id", *places]))
        ingest_batch(workspace)
        return query_event_log(workspace, "SELECT place_id FROM stored_places WHERE closed_at NOTNULL")

    assert [ingest_and_list_closed("a", "b"), ingest_and_list_closed("a"), ingest_and_list_closed("a", "b")] == [
        [],
        [("b",)],
        [],
    ]
    with pytest.raises(DataValidationError, match="close them all"):
        ingest_and_list_closed()


def test_unparsable_closed_at_or_discoverable_hides_the_entity(tmp_path):
    workspace = create_workspace(tmp_path, places="places.csv", users="users.csv")
    (tmp_path / "places.csv").write_text("place_id,lat,closed_at\na,north,\nb,1,last May\n")
    (tmp_path / "users.csv").write_text("user_id,discoverable\nu,never\nv,yes\n")
    ingest_batch(workspace)
    assert query_event_log(workspace, "SELECT lat, closed_at < now() FROM stored_places") == [(None, None), (1, True)]
    assert query_event_log(workspace, "SELECT discoverable FROM stored_users") == [(False,), (True,)]
    assert query_event_log(workspace, "SELECT source, row FROM stored_quarantine") == [
        ("places", 2),
        ("places", 3),
        ("users", 2),
    ]


def test_ingest_reads_journal_recreated_after_loss(tmp_path):
    workspace = create_workspace(tmp_path)
    for user in "uv":
        with closing(open_journal(workspace)) as journal:
            journal.append([{"user_id": user, "place_id": "p", "timestamp": "2026-03-01"}])
        assert ingest_sources(workspace).accepted == 1
        workspace.paths.journal.unlink()
