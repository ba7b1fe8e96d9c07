"""Tests that requests which are validated and committed together get the results that each would get alone."""

import asyncio
import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.answers import Event
from dujour.core.errors import DataValidationError, UnavailableError
from dujour.data.deleted_users import DeletedUsers
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.base import JournalEntry
from dujour.data.journal.factory import open_journal
from dujour_serving.event_committer import EventCommitter
from tests.support.attributes import declare_attributes

NO_DELETED_USERS = DeletedUsers()
NUMBERS = st.sampled_from([None, 2, 1.5, "1,5", "1.234", "1,234", "1,234.5", "1.234.567", "many"])
EVENTS = st.builds(
    Event,
    user_id=st.sampled_from(["ann", "it's", 7]),
    session_id=st.sampled_from([None, "s"]),
    place_id=st.sampled_from(["cafe", "김\0"]),
    timestamp=st.sampled_from(["2026-03-01 12:00", "2026-03-01T12:00:00+09:00", 1_772_366_400]),
    event=st.sampled_from([None, "like", "impression"]),
    dwell_seconds=st.sampled_from([None, "1,5", 1.5]),
    row=st.none() | NUMBERS,
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return declare_attributes(tmp_path_factory.mktemp("events"), events={"row": "number"})


@pytest.fixture(scope="module")
def validator(workspace):
    with PostedEventValidator(workspace) as validator:
        yield validator


def store_concurrently(validator, journal, requests):
    committer = EventCommitter(validator, journal, SimpleNamespace(deleted_users=NO_DELETED_USERS))

    async def store_all():
        return await asyncio.gather(*map(committer.store_events, requests), return_exceptions=True)

    return asyncio.run(store_all())


@given(st.lists(st.lists(EVENTS, max_size=2), min_size=4, max_size=8))
def test_validate_requests_equals_validation_of_each_request(validator, requests):
    expected = [validator.validate_requests([events], NO_DELETED_USERS)[0] for events in requests]

    assert list(map(str, validator.validate_requests(requests, NO_DELETED_USERS))) == list(map(str, expected))


def test_validate_requests_infers_decimal_separator_per_request(validator):
    requests = [[Event(user_id="ann", place_id="cafe", dwell_seconds=text, row=text)] for text in ("1,5", "1.234")]

    entries = validator.validate_requests(requests, NO_DELETED_USERS)

    values = [(entry.rows[0]["dwell_seconds"], entry.rows[0]["row"]) for entry in entries]
    assert values == [("1.5", "1.5"), ("1.234", "1.234")]


def test_validate_events_reads_clock_at_each_call(workspace, validator):
    events = [Event(user_id="ann", place_id="cafe", timestamp="2100-01-02T00:00:00Z")]
    with pytest.raises(DataValidationError, match="in the future"):
        validator.validate_events(events, NO_DELETED_USERS)
    clock_path = workspace.clock.override_path
    clock_path.parent.mkdir(parents=True, exist_ok=True)
    clock_path.write_text("2100-01-01T12:00:00Z")
    try:
        assert isinstance(validator.validate_events(events, NO_DELETED_USERS), JournalEntry)
    finally:
        clock_path.unlink()


def test_store_events_commits_valid_requests_and_reports_each_error(validator, tmp_path):
    workspace = declare_attributes(tmp_path)
    valid_events = [Event(user_id="ann", place_id=place_id) for place_id in ("cafe", "bar", "park")]
    requests = [valid_events[:1], [valid_events[1], Event(user_id="bob")], valid_events[2:]]
    with closing(open_journal(workspace)) as journal, closing(open_journal(workspace)) as reader:
        results = store_concurrently(validator, journal, requests)

        assert (results[0], results[2]) == (None, None)
        assert "events.1: place_id is empty" in str(results[1])
        stored_ids = [[row["place_id"] for row in json.loads(text)] for _, text in reader.read_entries_after(0)]
        assert stored_ids == [["cafe"], ["park"]]

        with closing(sqlite3.connect(workspace.paths.journal)) as db:
            db.execute("DROP TABLE visits")
        error_types = list(map(type, store_concurrently(validator, journal, requests)))

        assert error_types == [UnavailableError, DataValidationError, UnavailableError]
        assert len(reader.read_entries_after(0)) == 2
