"""`dujour forget`. The id hashes are recorded first, so nothing stores the users again. The rest is idempotent."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial

from dujour.core.errors import UnavailableError, UsageError
from dujour.core.schema import MAX_ID_LENGTH, SCHEMA
from dujour.core.workspace import Workspace
from dujour.data.deleted_users import DeletedUsers, add_deleted_users, read_deleted_users, record_erasure
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import get_subject_keys, get_user_key
from dujour.data.stored_frames import erase_from_frames
from dujour.data.user_deletion import erase_from_log
from dujour.deployment.state_store import update_state
from dujour.pipeline.leftovers import lock_steps, redact_step_errors, remove_stale_files
from dujour.pipeline.release_erasure import erase_from_models
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.ranking.model_inputs import build_user_contexts
from dujour.storage.factory import get_store

logger = logging.getLogger(__name__)

_JOURNAL_TIMEOUT_SECONDS = 60


def _erase_sessions(workspace: Workspace, session_ids: Sequence[str]) -> None:
    """Delete the journal's records of `session_ids`. It must precede the deletion of the events that name them."""
    if session_ids:
        with closing(open_journal(workspace, timeout_seconds=_JOURNAL_TIMEOUT_SECONDS)) as journal:
            journal.erase_subjects([key for session_id in session_ids for key in get_subject_keys(None, session_id)])


def _erase_from_journal(workspace: Workspace, deleted_users: DeletedUsers, user_ids: Sequence[str]) -> None:
    """Drain the journal, and delete its rows, interactions and shown lists of `deleted_users` and their sessions."""
    time.sleep(2 * get_store(workspace).poll_seconds)  # Servers load the change, and flush their impressions.
    with closing(open_journal(workspace, timeout_seconds=_JOURNAL_TIMEOUT_SECONDS)) as journal:
        _erase_sessions(workspace, journal.list_session_ids(user_ids))
        ingest_sources(workspace, events=[], places=[], users=[])  # This drains the journal, skipping the users' rows.
        journal_ids = {*(user_id for user_id, _ in journal.list_user_interactions()), *journal.list_shown_user_ids()}
        user_keys = [get_user_key(user_id) for user_id in {*user_ids, *deleted_users.filter_ids(journal_ids)}]
        user_rows = (row for row in journal.read_rows_after(0) if row.table == SCHEMA.users.name)
        journal.delete_rows([row.entry_number for row in user_rows if deleted_users.has_user(row.entity_id)])
        journal.erase_subjects(user_keys)
        journal.purge_deleted_data()


def erase_deleted_users(workspace: Workspace, deleted_users: DeletedUsers, user_ids: Sequence[str] = ()) -> int:
    """Erase `deleted_users` from all stored data, and return the number of their events that were in the log.

    `user_ids` are those of their ids that the caller knows. Without any, the journal is skipped if an earlier call has
    completed, because no step writes a user to it.
    """
    from dujour.features import user_deletion  # Importing Feast takes seconds, and most steps never need it.

    update_state(
        workspace,
        lambda state: state.replace(deleted_user_count=max(state.deleted_user_count, len(deleted_users.marks))),
    )
    logger.info("Erasing deleted users from the releases, the features, the log and the training data.")
    remove_stale_files(workspace)
    feature_tables = user_deletion.read_deleted_user_rows(workspace, deleted_users).values()
    user_contexts = [context for table in feature_tables for context in build_user_contexts(table)]
    erase_from_models(workspace, deleted_users, user_contexts)
    user_deletion.erase_from_feast(workspace, deleted_users, user_ids)
    erase_from_frames(workspace, deleted_users)
    event_count = erase_from_log(workspace, deleted_users, partial(_erase_sessions, workspace))
    user_deletion.erase_from_posted_events(workspace, deleted_users)
    user_deletion.erase_from_training_data(workspace, deleted_users)
    redact_step_errors(workspace, deleted_users, user_ids)
    if user_ids or deleted_users.erased < len(deleted_users.marks):
        _erase_from_journal(workspace, deleted_users, user_ids)
    record_erasure(workspace, deleted_users)
    return event_count


@contextmanager
def erase_after_step(workspace: Workspace) -> Iterator[None]:
    """Repeat the erasure after a step that overlapped a `forget`, because the step may have stored what it had read."""
    erased_count = read_deleted_users(workspace).erased
    try:
        with lock_steps(workspace):
            yield
    finally:
        deleted_users = read_deleted_users(workspace)
        if erased_count < len(deleted_users.marks):
            erase_deleted_users(workspace, deleted_users)


def delete_users(workspace: Workspace, user_ids: Sequence[str]) -> int:
    """Permanently delete `user_ids`, and return the number of their events that were in the log.

    Raises:
        UsageError: If an id is empty or longer than MAX_ID_LENGTH.
    """
    user_ids = [user_id.strip() for user_id in user_ids]
    if not all(0 < len(user_id) <= MAX_ID_LENGTH for user_id in user_ids):
        raise UsageError(f"A user id must have 1 to {MAX_ID_LENGTH} characters.", "Pass each as it is in the logs.")
    # Once the hashes are recorded, any ingest drops the journal entries that link the users to their sessions.
    # A journal outage must not delay that record, and is reported by `_erase_from_journal`.
    with suppress(UnavailableError), closing(open_journal(workspace)) as journal:
        _erase_sessions(workspace, journal.list_session_ids(user_ids))
    return erase_deleted_users(workspace, add_deleted_users(workspace, user_ids), user_ids)
