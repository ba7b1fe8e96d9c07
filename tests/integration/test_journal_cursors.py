"""Tests group appends and reads after a cursor in both journals, and the size of a drained SQLite journal."""

from contextlib import closing
from datetime import UTC, datetime

from dujour.core.schema import MAX_VISITS
from dujour.data.journal.base import JournalEntry
from dujour.data.journal.interactions import Interaction
from dujour.data.journal.sqlite_journal import SqliteJournal
from tests.integration.test_journal_visits import USER_KEY, append_interactions, create_visits, journal  # noqa: F401


def test_append_entries_numbers_each_entry_in_order(journal):  # noqa: F811
    visits = [Interaction(place_id, timestamp=1) for place_id in ("park", "cafe")]

    journal.append_entries([JournalEntry([{"id": visit.place_id}], [(USER_KEY, visit)]) for visit in visits])

    assert [text for _, text in journal.read_entries_after(0)] == ['[{"id":"park"}]', '[{"id":"cafe"}]']
    assert journal.read_recent([USER_KEY]) == visits


def test_read_recent_after_returns_only_later_entries(journal):  # noqa: F811
    append_interactions(journal, create_visits("cafe", range(10, 10 + MAX_VISITS)))
    interactions, cursor = journal.read_recent_after(USER_KEY, 0)
    assert interactions == journal.read_recent([USER_KEY])
    assert journal.read_recent_after(USER_KEY, cursor) == ([], cursor)
    later_interactions = [Interaction("bar", "dislike", timestamp=1), *create_visits("cafe", [20.5, 1000])]

    append_interactions(journal, [*later_interactions, Interaction("cafe", timestamp=2)])

    last_entry_number = journal.read_entries_after(0)[-1][0]
    assert journal.read_recent_after(USER_KEY, cursor) == (later_interactions, last_entry_number)


def test_drained_sqlite_journal_shrinks_while_another_connection_is_open(tmp_path):
    def get_total_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob("journal.db*"))

    with (
        closing(SqliteJournal(tmp_path / "journal.db", durable=False, timeout_seconds=10)) as writer,
        closing(SqliteJournal(tmp_path / "journal.db", durable=True, timeout_seconds=10)) as drainer,
    ):
        for _ in range(2):  # The first drain changes the vacuum mode.
            writer.append_entries([JournalEntry([{"text": "x" * 100_000}])] * 50)
            append_interactions(writer, [Interaction(f"place {number}") for number in range(10_000)])
            cursor = writer.read_entries_after(0)[-1][0]
            writer.append([{"text": "kept"}])
            assert get_total_bytes() > 5_000_000

            drainer.discard_entries(cursor)
            assert get_total_bytes() < 2_000_000
            drainer.prune_recent(cursor, datetime.fromtimestamp(7200, UTC))
            assert get_total_bytes() < 200_000
            assert [text for _, text in writer.read_entries_after(0)] == ['[{"text":"kept"}]']
