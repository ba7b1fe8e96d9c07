"""Users' histories as one ragged array of place indices."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

_ENCODE_BATCH_SIZE = 256


@dataclass(frozen=True)
class RaggedHistories:
    """All users' histories in CSR layout: that of user `u` is `places[starts[u]:starts[u + 1]]`, oldest first."""

    places: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_ids(cls, id_lists: pa.ChunkedArray, vocabulary: pa.ChunkedArray) -> "RaggedHistories":
        """Encode each place id in `id_lists` as its index in `vocabulary` plus one, or as 0 if it is absent."""
        vocabulary_indices = pc.index_in(pc.list_flatten(id_lists), value_set=vocabulary).fill_null(-1)
        place_indices = vocabulary_indices.to_numpy().astype(np.int32) + 1
        starts = np.concatenate([[0], np.cumsum(pc.list_value_length(id_lists).to_numpy())])
        return cls(place_indices, starts)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def user_indices(self) -> np.ndarray:
        """The user index of each entry of `places`."""
        return np.repeat(np.arange(len(self.starts) - 1), self.lengths)

    def select_users(self, user_indices: np.ndarray) -> "RaggedHistories":
        """Return the histories of `user_indices`, in that order."""
        lengths = self.starts[user_indices + 1] - self.starts[user_indices]
        starts = np.concatenate([[0], np.cumsum(lengths)])
        entry_indices = np.repeat(self.starts[user_indices] - starts[:-1], lengths) + np.arange(starts[-1])
        return RaggedHistories(self.places[entry_indices], starts)

    def select_values(self, user_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the elements of `values`, which is aligned with `places`, that `select(user_indices)` keeps."""
        return RaggedHistories(values, self.starts).select_users(user_indices).places

    def delete_entries(self, entry_indices: np.ndarray) -> "RaggedHistories":
        """Return a copy without the entries of `places` at `entry_indices`, which must be in ascending order."""
        starts = self.starts - np.searchsorted(entry_indices, self.starts)
        return RaggedHistories(np.delete(self.places, entry_indices), starts)

    def to_sparse_matrix(self, column_count: int) -> sp.csr_array:
        """Return the user-place matrix of shape [users, column_count], with a 1 for each entry."""
        values = np.ones(len(self.places), np.float32)
        return sp.csr_array((values, self.places, self.starts), shape=(len(self.starts) - 1, column_count), copy=True)

    def to_padded_array(self, length: int) -> np.ndarray:
        """Return each user's latest places, left-padded with zeros to the shape [users, length]."""
        entry_indices = self.starts[1:, None] + np.arange(-length, 0)
        is_in_history = entry_indices >= self.starts[:-1, None]
        return np.append(self.places, np.int32(0))[np.where(is_in_history, entry_indices, -1)]

    def encode_in_batches(self, encode: Callable[[np.ndarray], np.ndarray], max_history: int) -> np.ndarray:
        """Return one row of `encode`'s output per user, in user order.

        `encode` receives padded batches of histories of similar length, truncated to `max_history`.
        """
        order = np.argsort(self.lengths, kind="stable")
        batch_count = math.ceil(len(order) / _ENCODE_BATCH_SIZE)
        batches = (self.select_users(user_indices) for user_indices in np.array_split(order, batch_count))
        outputs = [encode(batch.to_padded_array(min(batch.lengths.max(), max_history))) for batch in batches]
        return np.concatenate(outputs)[np.argsort(order)]
