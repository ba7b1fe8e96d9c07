"""The queries that a release has precomputed, keyed by a hash of the model's inputs, so that none is ever stale.

Most requests have the history that the user had at release time, and then need no forward pass.
"""

from pathlib import Path

import numpy as np

QUERY_CACHE_FILE = "queries.npz"
_HASHES_KEY = "marks"  # the name under which every release has stored the hashes
_QUERIES_KEY = "queries"


class QueryCache:
    """One query per distinct value of `input_hashes`, which must be in ascending order."""

    def __init__(self, input_hashes: np.ndarray, queries: np.ndarray) -> None:
        self.input_hashes = input_hashes
        self.queries = queries

    def __len__(self) -> int:
        return len(self.input_hashes)

    @classmethod
    def from_queries(cls, input_hashes: np.ndarray, queries: np.ndarray) -> "QueryCache":
        """Create a cache from hashes in any order, which may repeat."""
        unique_hashes, first_indices = np.unique(input_hashes, return_index=True)
        return cls(unique_hashes, queries[first_indices])

    @classmethod
    def from_directory(cls, model_directory: Path) -> "QueryCache | None":
        """Return the cache in `model_directory`, or None if it has none."""
        return cls.read_file(model_directory) if (model_directory / QUERY_CACHE_FILE).exists() else None

    @classmethod
    def read_file(cls, model_directory: Path) -> "QueryCache":
        with np.load(model_directory / QUERY_CACHE_FILE) as arrays:
            return cls(arrays[_HASHES_KEY], arrays[_QUERIES_KEY])

    def write_file(self, model_directory: Path) -> None:
        arrays = {_HASHES_KEY: self.input_hashes, _QUERIES_KEY: self.queries}
        np.savez(model_directory / QUERY_CACHE_FILE, allow_pickle=False, **arrays)

    def find_queries(self, input_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a query for each of `input_hashes`, and the mask of the hits. The query of a miss is arbitrary.

        The cache must not be empty.
        """
        rows = self.input_hashes.searchsorted(input_hashes)
        return self.queries.take(rows, 0, mode="clip"), self.input_hashes.take(rows, mode="clip") == input_hashes
