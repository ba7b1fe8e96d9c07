"""Defines which places and users may be shown. Responses, exports and the dashboard all apply these rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.data.deleted_users import DeletedUsers


@dataclass(frozen=True)
class PlaceExclusions:
    """Boolean masks over the rows of a catalog."""

    is_private: np.ndarray  # unlisted and rarely visited, so possibly a home
    is_barred: np.ndarray  # in one of `serving.barred_categories`
    is_open: np.ndarray

    @cached_property
    def is_public(self) -> np.ndarray:
        """Whether a place may appear in a response at all, for example as a past like. A closed place may."""
        return np.asarray(~self.is_private & ~self.is_barred)

    @cached_property
    def is_eligible(self) -> np.ndarray:
        """Whether a place may be recommended or exported."""
        return np.asarray(self.is_open & self.is_public)


@dataclass(frozen=True)
class UserExclusions:
    """A deleted user appears nowhere. An undiscoverable user gets lists, but is never shown to others."""

    deleted_users: DeletedUsers
    undiscoverable_ids: frozenset[str]

    def find_hidden_ids(self, user_ids: Sequence[str]) -> list[str]:
        """Return those of `user_ids` that must not be shown to others."""
        return [*self.undiscoverable_ids.intersection(user_ids), *self.deleted_users.filter_ids(user_ids)]


def read_undiscoverable_ids(users_table_files: list[Path]) -> frozenset[str]:
    """Return the users with `discoverable` false in the latest ingested users table."""
    if not users_table_files:
        return frozenset()
    users = pq.read_table(users_table_files[-1], columns=["user_id", "discoverable"])
    opted_out_users = users.filter(pc.invert(users["discoverable"]))
    return frozenset(opted_out_users["user_id"].to_pylist())
