"""Tests that both journals keep the repeated and backdated visits that the ranker reads."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from dujour.core.redis_connection import connect_redis
from dujour.core.schema import MAX_VISITS
from dujour.data.journal.interactions import Interaction, get_session_key, get_user_key
from dujour.data.journal.redis_journal import RedisJournal
from dujour.data.journal.sessions import create_claim
from dujour.data.journal.shown_lists import MAX_SHOWN_LISTS, ShownList
from dujour.data.journal.sqlite_journal import SqliteJournal

USER_KEY = get_user_key("u")


@pytest.fixture(params=["sqlite", "redis"])
def journal(request, tmp_path):
    if request.param == "sqlite":
        journal = SqliteJournal(tmp_path / "journal.db", durable=True, timeout_seconds=10)
    else:
        journal = RedisJournal(request.getfixturevalue("aws_mock").redis_address, durable=True, timeout_seconds=10)
    with closing(journal):
        yield journal


def create_visits(place_id, timestamps):
    return [Interaction(place_id, timestamp=timestamp) for timestamp in timestamps]


def append_interactions(journal, interactions):
    journal.append([], [(USER_KEY, interaction) for interaction in interactions])


def test_read_recent_returns_repeated_and_backdated_visits_once(journal):
    conversion = Interaction("cafe", "conversion", timestamp=30)
    append_interactions(journal, create_visits("cafe", [20, 30]))
    append_interactions(journal, create_visits("cafe", [10, 20]))
    append_interactions(journal, [conversion])

    expected = [*create_visits("cafe", [10, 20, 30]), conversion]
    assert journal.read_recent([USER_KEY]) == expected
    assert journal.list_user_interactions() == [("u", interaction) for interaction in expected]


def test_append_trims_oldest_repeats_and_keeps_latest_interaction_per_place(journal):
    older_interactions = [Interaction("park", timestamp=1), Interaction("bar", "dislike", timestamp=2)]
    visits = create_visits("cafe", range(10, MAX_VISITS + 20))
    append_interactions(journal, older_interactions + visits)
    append_interactions(journal, create_visits("cafe", [5]))

    assert journal.read_recent([USER_KEY]) == older_interactions + visits[-MAX_VISITS:]


def test_append_keeps_one_claim_per_user(journal):
    claims = [create_claim("u", "s", timestamp) for timestamp in (1, 2)]
    journal.append([], claims)

    assert journal.read_recent([get_session_key("s")]) == [claims[1][1]]


def test_prune_recent_keeps_visits_that_features_lack(journal):
    append_interactions(journal, create_visits("cafe", [10, 20, 200]))
    [(cursor, _)] = journal.read_entries_after(0)
    append_interactions(journal, create_visits("cafe", [15]))

    journal.prune_recent(cursor, datetime.fromtimestamp(100, UTC))

    assert journal.read_recent([USER_KEY]) == create_visits("cafe", [15, 200])


def test_erase_subjects_deletes_repeated_visits(journal):
    append_interactions(journal, create_visits("cafe", [10, 20]))

    journal.erase_subjects([USER_KEY])

    assert journal.read_recent([USER_KEY]) == []


def test_redis_journal_leaves_no_key_of_pruned_or_erased_subject(aws_mock):
    with closing(RedisJournal(aws_mock.redis_address, durable=True, timeout_seconds=10)) as journal:
        append_interactions(journal, create_visits("cafe", [10, 200]))
        journal.append([], [(get_user_key("v"), visit) for visit in create_visits("cafe", [10, 20])])

        journal.prune_recent(journal.read_entries_after(0)[-1][0], datetime.fromtimestamp(100, UTC))
        journal.erase_subjects([USER_KEY])

    assert connect_redis(aws_mock.redis_address, 5).keys("*user*") == []


def test_shown_lists_are_bounded_outlast_pruning_and_are_erased(journal):
    shown_lists = [ShownList("home", number + 0.5, ["a,b", "김"]) for number in range(MAX_SHOWN_LISTS + 1)]
    for shown_list in (*shown_lists, ShownList("detail", 0, ["c"])):
        journal.add_shown_list(USER_KEY, shown_list)
    journal.add_shown_list(get_user_key("other"), shown_lists[0])

    journal.prune_recent(0, datetime.fromtimestamp(1000, UTC))

    assert sorted(journal.read_shown_lists(USER_KEY, "home")) == shown_lists[2:]
    journal.erase_subjects([USER_KEY])
    assert journal.read_shown_lists(USER_KEY, "home") == []
    assert journal.read_shown_lists(get_user_key("other"), "home") == shown_lists[:1]
