"""The interface that the SQLite and Redis journals implement."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from dujour.data.journal.interactions import Interaction
from dujour.data.journal.posted_rows import PostedRow, RowValues
from dujour.data.journal.shown_lists import ShownList

JournalRow = Mapping[str, Any]
USER_PREFIX = "user "  # The prefix of the key that `dujour.data.journal.interactions.get_user_key` returns.


class JournalEntry(NamedTuple):
    """Rows that are stored together. `interactions` are those among the rows, each with its subject key."""

    rows: Sequence[JournalRow]
    interactions: Sequence[tuple[str, Interaction]] = ()


class RecentInteractions(NamedTuple):
    """A subject's `interactions`, oldest first, and the `cursor` after which a later read finds the newer ones."""

    interactions: list[Interaction]
    cursor: int


class Journal(ABC):
    """An append-only buffer of entries, each a list of rows that were stored together.

    Entry numbers increase monotonically, so the number of the last ingested entry is a cursor. For each subject (a user
    or a session) and place, the journal also keeps the latest explicit feedback and the latest other interaction.
    It keeps the subject's latest MAX_VISITS visits too, repeats included. Those with equal place, event and timestamp
    are one visit. For fatigue, it keeps the subject's latest MAX_SHOWN_LISTS shown lists.

    For trending, it counts by hour and place the subjects whose first recent interaction there is a visit. Posted
    places and users are kept apart from the entries, until the features include them.
    """

    @abstractmethod
    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        """Store `entries` in order, in one transaction. Each gets its own number."""

    def append(self, rows: Sequence[JournalRow], interactions: Sequence[tuple[str, Interaction]] = ()) -> None:
        """Store one entry."""
        self.append_entries([JournalEntry(rows, interactions)])

    @abstractmethod
    def append_row(self, table: str, values: RowValues) -> None:
        """Store a row of the places or users `table`, under the number of a new empty entry."""

    @abstractmethod
    def read_rows_after(self, cursor: int) -> list[PostedRow]:
        """Return the rows of both tables whose entry number is after `cursor`, oldest first."""

    @abstractmethod
    def delete_rows(self, entry_numbers: Sequence[int]) -> None:
        """Delete the rows with `entry_numbers`."""

    def prune_rows(self, cursor: int) -> None:
        """Delete the rows up to and including `cursor`, which the online features must include."""
        self.delete_rows([row.entry_number for row in self.read_rows_after(0) if row.entry_number <= cursor])

    @abstractmethod
    def read_visitor_counts(self) -> list[tuple[int, str, int]]:
        """Return (hours since the epoch, place id, visitor count) for the visits that have not been pruned."""

    @abstractmethod
    def read_recent(self, subject_keys: Sequence[str]) -> list[Interaction]:
        """Return the recent interactions of all of `subject_keys`, oldest first."""

    @abstractmethod
    def read_recent_after(self, subject_key: str, cursor: int) -> RecentInteractions:
        """Return the recent interactions of `subject_key` in the entries after `cursor`, without reading the others."""

    @abstractmethod
    def add_shown_list(self, subject_key: str, shown_list: ShownList) -> None:
        """Store `shown_list`. Every process can read it when this returns, and for at least SHOWN_LIST_TTL_SECONDS."""

    @abstractmethod
    def read_shown_lists(self, subject_key: str, scenario: str) -> list[ShownList]:
        """Return the stored lists of `scenario` for `subject_key`, in any order."""

    @abstractmethod
    def list_shown_user_ids(self) -> set[str]:
        """Return the ids of the users that have a stored shown list."""

    @abstractmethod
    def list_user_interactions(self) -> list[tuple[str, Interaction]]:
        """Return (user id, interaction) for the recent interactions of all users, with each user's oldest first."""

    @abstractmethod
    def read_entries_after(self, cursor: int) -> list[tuple[int, str]]:
        """Return (entry number, rows as a JSON array) for each entry after `cursor`."""

    @abstractmethod
    def discard_entries(self, cursor: int) -> None:
        """Delete the entries up to and including `cursor`, and release their space."""

    @abstractmethod
    def prune_recent(self, cursor: int, end: datetime) -> None:
        """Delete the interactions that the online features include: those ingested by `cursor` and before `end`."""

    def list_session_ids(self, user_ids: Collection[str]) -> list[str]:
        """Return the ids of the sessions in which the stored entries have a row of one of `user_ids`."""
        rows = (row for _, text in self.read_entries_after(0) if '"session_id"' in text for row in json.loads(text))
        user_rows = (row for row in rows if (row.get("user_id") or "").strip() in user_ids)
        return list({row["session_id"] for row in user_rows if row.get("session_id")})

    @abstractmethod
    def erase_subjects(self, subject_keys: Sequence[str]) -> None:
        """Delete the interactions and shown lists of `subject_keys`."""

    @abstractmethod
    def purge_deleted_data(self) -> None:
        """Remove the bytes of everything deleted from storage. The cost grows with the undiscarded entries."""

    @abstractmethod
    def close(self) -> None: ...
