"""Tests that both journals keep posted rows and visitor counts."""

from contextlib import closing
from datetime import UTC, datetime

from dujour.core.redis_connection import connect_redis
from dujour.data.journal.interactions import Interaction, get_session_key, get_user_key
from dujour.data.journal.redis_journal import RedisJournal
from dujour.data.journal.sessions import create_claim
from dujour.data.journal.shown_lists import ShownList
from tests.integration.test_journal_visits import journal

__all__ = ["journal"]

HOUR = 500_000
SECONDS = HOUR * 3600


def test_posted_rows_share_entry_numbers_and_outlive_entries(journal):
    rows = [("places", {"place_id": "카페", "lat": 0.1 + 0.2}), ("users", {"user_id": "u", "discoverable": False})]
    for table, values in rows:
        journal.append_row(table, values)
    first_number, last_number = [number for number, _ in journal.read_entries_after(0)]
    journal.discard_entries(last_number)

    assert journal.read_rows_after(0) == [(first_number, *rows[0]), (last_number, *rows[1])]
    assert journal.read_rows_after(last_number) == []
    journal.prune_rows(first_number)
    assert journal.read_rows_after(0) == [(last_number, *rows[1])]


def test_purged_rows_and_entries_are_not_in_serialized_redis_data(aws_mock):
    client = connect_redis(aws_mock.redis_address, 5, decode_responses=False)
    client.config_set("rdbcompression", "no")
    with closing(RedisJournal(aws_mock.redis_address, durable=True, timeout_seconds=10)) as journal:
        for user_id in ("deleted-user", "retained-user"):
            journal.append_row("users", {"user_id": user_id})
            journal.append([{"user_id": user_id}])
        deleted_row, retained_row = journal.read_rows_after(0)

        journal.delete_rows([deleted_row.entry_number])
        journal.discard_entries(retained_row.entry_number)
        entries = journal.read_entries_after(0)
        journal.purge_deleted_data()

        assert journal.read_rows_after(0) == [retained_row]
        assert journal.read_entries_after(0) == entries != []
    serialized_data = b"".join(map(client.dump, client.keys()))
    assert b"retained-user" in serialized_data
    assert b"deleted-user" not in serialized_data


def test_list_shown_user_ids_omits_sessions_and_erased_users(journal):
    for key in (get_user_key("kim lee"), get_user_key("kim lee"), get_user_key("erased"), get_session_key("session")):
        journal.add_shown_list(key, ShownList("home", SECONDS, ["cafe"]))

    journal.erase_subjects([])
    journal.erase_subjects([get_user_key("erased")])

    assert journal.list_shown_user_ids() == {"kim lee"}


def test_visitor_counts_count_each_subject_once_until_pruned(journal):
    def post_events(user_id, *events, seconds=SECONDS):
        journal.append([], [(get_user_key(user_id), Interaction("a cafe", event, None, seconds)) for event in events])

    post_events("first", "click", "like", "visit")
    post_events("first", "visit", seconds=SECONDS + 3600)
    post_events("second", "like")
    post_events("second", "click")
    post_events("critic", "dislike")
    post_events("later", "visit", seconds=SECONDS + 3600.5)
    journal.append([], [create_claim("first", "session", SECONDS)])

    assert sorted(journal.read_visitor_counts()) == [(HOUR, "a cafe", 2), (HOUR + 1, "a cafe", 1)]
    journal.prune_recent(0, datetime.fromtimestamp(SECONDS + 3600, UTC))
    assert journal.read_visitor_counts() == [(HOUR + 1, "a cafe", 1)]
