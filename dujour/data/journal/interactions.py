"""The part of a posted event that changes a history, and the keys of the users and sessions that own histories."""

from typing import NamedTuple

from dujour.core import likes

CLAIM_EVENT = "claim"  # The event of a record that `dujour.data.journal.sessions.create_claim` returns.


class Interaction(NamedTuple):
    """An event at a place. `timestamp` is in seconds since the epoch."""

    place_id: str
    event: str = "visit"
    rating: float | None = None
    timestamp: float = 0

    @property
    def is_explicit_feedback(self) -> bool:
        return likes.is_explicit_feedback(self.event, self.rating)

    @property
    def is_visit(self) -> bool:
        """Whether it belongs in the `visited` feature. Impressions and follows never become interactions."""
        return self.event not in ("dislike", CLAIM_EVENT)


def get_user_key(user_id: str) -> str:
    return f"user {user_id}"


def get_session_key(session_id: str) -> str:
    return f"anonymous {session_id}"


def get_subject_keys(user_id: str | None, session_id: str | None) -> list[str]:
    """Return every journal key that may hold events of this user or session, for erasure.

    A stored `session ID` key mixes the events of all users of the session, so requests never read one.
    """
    user_keys = [get_user_key(user_id)] if user_id else []
    session_keys = [get_session_key(session_id), f"session {session_id}"] if session_id else []
    return [*user_keys, *session_keys]
