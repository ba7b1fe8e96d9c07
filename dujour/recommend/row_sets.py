"""Sets of catalog rows, which are arrays in ascending order."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from dujour.core.array_utils import EMPTY_INDICES

_MAX_BINARY_SEARCH_ROWS = 1000  # A larger RowSet tests membership with a mask over the catalog.
# Upper estimates for a RowSet with its derived values, of which there is one for each index of each loaded release.
_BYTES_PER_ROW = 40
_BYTES_PER_SET = 4096

DerivedT = TypeVar("DerivedT")


def find_members(rows: np.ndarray, sorted_rows: np.ndarray) -> np.ndarray:
    """Return whether each of `rows` is in the ascending `sorted_rows`, in time logarithmic in the latter's length."""
    if not len(sorted_rows):
        return np.zeros(len(rows), bool)
    return np.asarray(sorted_rows.take(sorted_rows.searchsorted(rows), mode="clip") == rows)


def unite_rows(row_arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the distinct rows of `row_arrays` in ascending order. `np.unique` hashes, and takes ten times as long."""
    rows = np.concatenate([EMPTY_INDICES, *row_arrays])
    rows.sort()
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    return rows[is_first]


def subtract_rows(sorted_rows: np.ndarray, removed_rows: np.ndarray) -> np.ndarray:
    """Return the ascending `sorted_rows` without `removed_rows`, with one binary search for each of the latter."""
    return np.delete(sorted_rows, sorted_rows.searchsorted(removed_rows[find_members(removed_rows, sorted_rows)]))


def insert_rows(sorted_rows: np.ndarray, added_rows: np.ndarray) -> np.ndarray:
    """Return the union of two ascending arrays of distinct rows, with one binary search for each of `added_rows`."""
    if not len(sorted_rows):
        return added_rows
    new_rows = added_rows[~find_members(added_rows, sorted_rows)]
    return np.insert(sorted_rows, sorted_rows.searchsorted(new_rows), new_rows)


class RowSet:
    """The distinct, ascending `rows` of a catalog with `catalog_size` rows, such as those that pass a filter.

    What an index derives from it is computed once, so that a cached set costs a request no time linear in its size.
    """

    def __init__(self, rows: np.ndarray, catalog_size: int) -> None:
        self.rows = rows
        self._catalog_size = catalog_size
        self._derived_values: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _mask(self) -> np.ndarray:
        mask = np.zeros(self._catalog_size + 1, bool)  # The extra element absorbs the row -1.
        mask[self.rows] = True
        return mask

    def estimate_bytes(self) -> int:
        """Return the memory that the set takes once its mask and its derived values exist."""
        mask_bytes = self._catalog_size if len(self.rows) > _MAX_BINARY_SEARCH_ROWS else 0
        return _BYTES_PER_SET + mask_bytes + _BYTES_PER_ROW * len(self.rows)

    def contains_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` is in the set."""
        return self._mask[rows] if len(self.rows) > _MAX_BINARY_SEARCH_ROWS else find_members(rows, self.rows)

    def compute_intersection(self, other: "RowSet") -> "RowSet":
        """Return the rows that are also in `other`."""
        smaller_set, larger_set = sorted((self, other), key=len)
        return RowSet(smaller_set.rows[larger_set.contains_rows(smaller_set.rows)], self._catalog_size)

    def get_derived(self, owner: object, compute_value: Callable[["RowSet"], DerivedT]) -> DerivedT:
        """Return `compute_value(self)`, which is kept for as long as both the set and `owner` exist."""
        value: DerivedT | None = self._derived_values.get(owner)
        if value is None:
            value = self._derived_values[owner] = compute_value(self)
        return value


def intersect_row_sets(row_set: RowSet | None, other_set: RowSet) -> RowSet:
    """Return the rows of `other_set` that are in `row_set`, or all if that is None. It is cached while both exist."""
    if row_set is None:
        return other_set
    return row_set.get_derived(other_set, other_set.compute_intersection)


class RowOrder:
    """An order of some of a catalog's rows. The rank of a row is its index in `rows`."""

    def __init__(self, rows: np.ndarray, catalog_size: int) -> None:
        self.rows = rows
        self._ranks = np.full(catalog_size, -1, np.int32)
        self._ranks[rows] = np.arange(len(rows))

    def compute_sorted_ranks(self, row_set: RowSet) -> np.ndarray:
        """Return the ranks of those rows of `row_set` that are in this order, ascending and as int32."""
        ranks = self._ranks[row_set.rows]
        return np.sort(ranks[ranks >= 0])

    def select_ranks(self, start: int, stop: int, row_set: RowSet | None) -> np.ndarray | slice:
        """Return the ranks from `start` to before `stop` that belong to `row_set`, or all of them if it is None."""
        if row_set is None:
            return slice(start, stop)
        ranks = row_set.get_derived(self, self.compute_sorted_ranks)
        # With bounds of a wider type, `searchsorted` would copy `ranks`.
        first_index, last_index = ranks.searchsorted(np.array([start, stop], np.int32)).tolist()
        return ranks[first_index:last_index]

    def select_first_rows(self, start: int, stop: int, row_set: RowSet | None, count: int) -> np.ndarray:
        """Return the first `count` rows of `select_ranks(start, stop, row_set)`."""
        ranks = self.select_ranks(start, stop, row_set)
        return self.rows[ranks][:count] if isinstance(ranks, slice) else self.rows[ranks[:count]]
