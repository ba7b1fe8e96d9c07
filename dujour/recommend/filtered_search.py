"""Vector search within the rows that pass a request's filters, at a cost that does not grow with their number."""

import math
from typing import NamedTuple

import numpy as np

from dujour.core.array_utils import top_k_indices
from dujour.core.exact_search import ExcludedRows, SearchResult, find_retained_indices, get_fetch_count
from dujour.inference.vector_index import VectorSearch
from dujour.recommend.row_sets import RowOrder, RowSet

MIN_SCAN_COUNT = 4000  # A filter with at most this many matches is searched exactly.


class _PartitionedRows(NamedTuple):
    """The model rows that pass a filter, grouped by their inverted list. Empty lists are left out."""

    rows: np.ndarray
    list_indices: np.ndarray
    starts: np.ndarray  # of each list in `rows`
    sizes: np.ndarray


class FilteredSearch:
    """Searches the inverted lists of `search`, reduced to the rows that pass a filter.

    Lists are probed in the index's order until enough matching rows are scored, so a selective filter probes more
    lists than a broad one, and the result is full whenever `k` rows pass.

    Args:
        search: The search over the eligible places.
        catalog_rows: The catalog row of each model row.
        catalog_size: The number of catalog rows.
    """

    def __init__(self, search: VectorSearch, catalog_rows: np.ndarray, catalog_size: int) -> None:
        self._search = search
        self._centroids, rows_by_list = search.read_inverted_lists()
        self._model_rows = np.concatenate(rows_by_list).astype(np.int32)
        self._list_starts = np.cumsum([0, *map(len, rows_by_list)], dtype=np.int32)
        self._order = RowOrder(catalog_rows[self._model_rows], catalog_size)

    def _partition_rows(self, allowed_rows: RowSet) -> _PartitionedRows:
        ranks = self._order.compute_sorted_ranks(allowed_rows)
        starts = ranks.searchsorted(self._list_starts)
        sizes = np.diff(starts)
        list_indices = np.flatnonzero(sizes)
        return _PartitionedRows(self._model_rows[ranks], list_indices, starts[list_indices], sizes[list_indices])

    def _select_probed_rows(self, partition: _PartitionedRows, query: np.ndarray, fetch_count: int) -> np.ndarray:
        """Return the rows of the lists whose centroids score highest, or all rows if there are few."""
        if len(partition.rows) <= MIN_SCAN_COUNT or len(partition.sizes) == 1:
            return partition.rows
        # An unfiltered search probes more lists by the square root of `k`. The top k of a fraction of the rows are
        # among the top k / fraction of all rows.
        fraction = len(partition.rows) / len(self._model_rows)
        mean_list_size = len(self._model_rows) / len(self._centroids)
        unfiltered_count = self._search.get_probe_count(fetch_count) * mean_list_size
        scan_count = max(MIN_SCAN_COUNT, 2 * fetch_count, unfiltered_count * math.sqrt(fraction))
        order = (-(self._centroids @ query)[partition.list_indices]).argsort()
        sizes = partition.sizes[order]
        stops = sizes.cumsum()
        probe_count = stops.searchsorted(int(scan_count)) + 1
        sizes, stops = sizes[:probe_count], stops[:probe_count]
        offsets = partition.starts[order[:probe_count]] - (stops - sizes)
        return np.asarray(partition.rows[offsets.repeat(sizes) + np.arange(stops[-1])])

    def search_top_k(
        self, query: np.ndarray, k: int, allowed_rows: RowSet, excluded_rows: ExcludedRows
    ) -> SearchResult:
        """Return the model rows of the top `k` of the catalog's `allowed_rows`, without the model's `excluded_rows`."""
        fetch_count = get_fetch_count(k, excluded_rows)
        partition = allowed_rows.get_derived(self, self._partition_rows)
        rows = self._select_probed_rows(partition, query, fetch_count)
        scores = self._search.score_rows(rows, query)
        top_indices = top_k_indices(scores, fetch_count)
        top_indices = top_indices[find_retained_indices(rows[top_indices], excluded_rows)[:k]]
        if len(top_indices) < k and fetch_count < len(partition.rows):
            rows = partition.rows[find_retained_indices(partition.rows, excluded_rows)]
            scores = self._search.score_rows(rows, query)
            top_indices = top_k_indices(scores, k)
        return SearchResult(rows[top_indices], scores[top_indices])
