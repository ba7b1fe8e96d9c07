"""Tests that a pipeline step completes an interrupted `dujour forget` in the journal."""

from contextlib import closing

import pytest

from dujour.data.deleted_users import read_deleted_users
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import get_session_key, get_user_key
from dujour.data.journal.shown_lists import ShownList
from dujour.pipeline import user_deletion
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.helpers import create_workspace


def test_next_step_erases_shown_lists_and_posted_row_after_interrupted_forget(tmp_path, monkeypatch):
    workspace = create_workspace(tmp_path)
    event = {"user_id": "deleted-user", "place_id": "cafe", "timestamp": "2026-03-01"}
    with closing(open_journal(workspace)) as journal:
        for session_id in ("logged-session", "pending-session"):
            ingest_sources(workspace, events=[])
            journal.append([event | {"session_id": session_id}])
            journal.add_shown_list(get_session_key(session_id), ShownList("home", 0, ["cafe"]))
        for user_id in ("deleted-user", "retained-user"):
            journal.add_shown_list(get_user_key(user_id), ShownList("home", 0, ["cafe"]))
            journal.append_row("users", {"user_id": user_id})

    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(user_deletion, "_erase_from_journal", raise_interrupt)
        user_deletion.delete_users(workspace, ["deleted-user"])

    with user_deletion.erase_after_step(workspace):
        pass

    journal_bytes = b"".join(path.read_bytes() for path in workspace.paths.data.glob("journal.db*"))
    assert b"retained-user" in journal_bytes
    assert b"deleted-user" not in journal_bytes
    assert b"-session" not in journal_bytes
    assert read_deleted_users(workspace).erased == 1
