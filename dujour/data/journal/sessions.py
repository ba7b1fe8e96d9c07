"""Decides who may read the anonymous events of a session.

The journal keeps an event that has a `user_id` under that user alone. Under the session it keeps the anonymous events,
and one claim for each user who has used the session. Session ids need not be unique: some services count from 1.
"""

from collections.abc import Sequence

from dujour.core.base_model import compute_digest
from dujour.data.journal.interactions import CLAIM_EVENT, Interaction, get_session_key, get_user_key


def _hash_claimant(user_id: str, session_id: str) -> str:
    return f"claim {compute_digest([user_id, session_id])}"


def create_claim(user_id: str, session_id: str, timestamp: float) -> tuple[str, Interaction]:
    """Return the journal record which says that `user_id` used the session at `timestamp`. It holds no user id."""
    claim = Interaction(_hash_claimant(user_id, session_id), CLAIM_EVENT, None, timestamp)
    return get_session_key(session_id), claim


def build_journal_records(
    interaction: Interaction, user_id: str | None, session_id: str | None
) -> list[tuple[str, Interaction]]:
    """Return the journal records of one posted event, each with its key."""
    if not user_id:
        return [(get_session_key(session_id), interaction)] if session_id else []
    claims = [create_claim(user_id, session_id, interaction.timestamp)] if session_id else []
    return [(get_user_key(user_id), interaction), *claims]


def is_claim(record: Interaction) -> bool:
    return record.event == CLAIM_EVENT


def select_readable_interactions(
    records: Sequence[Interaction], user_id: str | None, session_id: str
) -> list[Interaction]:
    """Return the events among a session's `records`, oldest first, that the caller may read.

    A user reads all of them, unless another user has a claim. A logged-out caller reads those after the last claim.
    """
    claim_indices = [index for index, record in enumerate(records) if is_claim(record)]
    if not user_id:
        first_index = max(claim_indices, default=-1) + 1
        return list(records[first_index:])
    claimant = _hash_claimant(user_id, session_id)
    if any(records[index].place_id != claimant for index in claim_indices):
        return []
    return [record for record in records if not is_claim(record)]
