"""Caches the rows of one catalog that pass the filters that requests repeat: `filter`, and lists of column values."""

import hashlib
import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached

from dujour.core.answers import PlaceFilters
from dujour.recommend.attribute_index import FILTER_COLUMNS, AttributeIndex
from dujour.recommend.filter_evaluation import evaluate_filter
from dujour.recommend.row_sets import RowSet

MAX_CACHE_BYTES = 256 << 20

# The name of an option, with its SQL expression or its list of values.
Condition = tuple[str, str | Sequence[str]]


def _list_conditions(filters: PlaceFilters) -> list[Condition]:
    return [(name, getattr(filters, name)) for name in (*FILTER_COLUMNS, "filter") if getattr(filters, name)]


def _compute_key(conditions: Sequence[Condition]) -> bytes:
    """Return a digest, so that the size of a key does not depend on the request."""
    return hashlib.sha256(repr(conditions).encode()).digest()


class FilterCache:
    """An LRU cache of at most MAX_CACHE_BYTES. Concurrent requests with the same new filter evaluate it once."""

    def __init__(self, features: pa.Table, is_eligible: np.ndarray, index: AttributeIndex, timezone: str) -> None:
        self._features = features
        self._is_eligible = is_eligible
        self._index = index
        self._timezone = timezone
        self._row_sets = LRUCache[bytes, RowSet](MAX_CACHE_BYTES, getsizeof=RowSet.estimate_bytes)
        self._get_rows = cached(self._row_sets, _compute_key, condition=threading.Condition())(self._compute_rows)

    def _compute_rows(self, conditions: Sequence[Condition]) -> RowSet:
        if len(conditions) > 1:
            row_set, *other_sets = sorted((self._get_rows([condition]) for condition in conditions), key=len)
            rows = row_set.rows
            for other_set in other_sets:
                rows = rows[other_set.contains_rows(rows)]
        else:
            [(name, value)] = conditions
            if isinstance(value, str):
                rows = evaluate_filter(value, self._features, self._is_eligible, self._timezone)
            else:
                rows = self._index.find_rows(name, value)
        return RowSet(rows, len(self._features))

    def find_rows(self, filters: PlaceFilters) -> RowSet | None:
        """Return the rows that pass the `filter`, `category`, `region` and `kind` of `filters`, or None if it has none.

        Raises:
            UsageError: If `filters.filter` is invalid.
        """
        conditions = _list_conditions(filters)
        return self._get_rows(conditions) if conditions else None

    def is_cached(self, filters: PlaceFilters) -> bool:
        """Return whether `find_rows` would return without computing anything."""
        conditions = _list_conditions(filters)
        return not conditions or _compute_key(conditions) in self._row_sets
