"""Limits the number of places of each category on a page."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dujour.recommend.catalog import Catalog


class CategoryCap:
    """Counts the places of a page, starting with `pinned_rows`. A place counts for each of its categories."""

    def __init__(self, catalog: Catalog, limit: int, pinned_rows: Iterable[int] = ()) -> None:
        self._catalog = catalog
        self._limit = limit
        self._counts = Counter(category for row in pinned_rows for category in self._get_categories(row))

    def _get_categories(self, row: int) -> set[str]:
        [summary] = self._catalog.get_place_summaries([row])
        return set((summary["category"] or "").casefold().split("|")) - {""}

    def try_add(self, row: int) -> bool:
        """Count the place `row` and return True, unless one of its categories is at the limit."""
        categories = self._get_categories(row)
        if any(self._counts[category] >= self._limit for category in categories):
            return False
        self._counts.update(categories)
        return True

    def select_indices(self, rows: Sequence[int], count: int) -> list[int]:
        """Add the first `count` of `rows` that fit, and return their indices."""
        indices: list[int] = []
        for index, row in enumerate(rows):
            if len(indices) == count:
                break
            if self.try_add(row):
                indices.append(index)
        return indices
