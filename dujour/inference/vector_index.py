"""Maximum inner product search: exact for a small number of vectors, and approximate with Faiss for a large number."""

import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.exact_search import ExactSearch, ExcludedRows, SearchResult, find_retained_indices, get_fetch_count

MAX_EXACT_SEARCH_ROWS = 30_000
TARGET_RECALL = 0.995
RECALL_SAMPLE_SIZE = 1000
RECALL_K = 10

_INITIAL_PROBE_COUNT = 4
_PROBE_COUNT_GROWTH = 1.3
_MAX_GATHERED_FRACTION = 0.25  # Scoring every vector is faster than gathering more of them than this.
_TIE_TOLERANCE = 1e-5  # relative to a query's highest score


def _import_faiss() -> Any:
    """Import Faiss lazily, since only large workspaces need it."""
    return importlib.import_module("faiss")


def _compute_recall(approximate_scores: np.ndarray, exact_scores: np.ndarray) -> float:
    """Return the recall from two arrays of shape [queries, k]. It compares scores, so any of several ties is a hit."""
    thresholds = exact_scores[:, -1:] - _TIE_TOLERANCE * np.abs(exact_scores[:, :1])
    return float(np.mean(approximate_scores >= thresholds))


def build_index(vectors: np.ndarray, queries: np.ndarray, path: Path) -> float:
    """Write an IVF index of `vectors` to `path`, with the lowest `nprobe` that reaches TARGET_RECALL on `queries`.

    No index is written if it would not be faster than exact search.

    Returns:
        The recall@10 on a second sample of `queries`, which is not used to tune `nprobe`. It is 1 for exact search.
    """
    if len(vectors) <= MAX_EXACT_SEARCH_ROWS or not len(queries):
        return 1.0
    faiss = _import_faiss()
    embedding_dim = vectors.shape[1]
    list_count = round(2 * math.sqrt(len(vectors)))
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(embedding_dim), embedding_dim, list_count, faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid = 40
    index.cp.min_points_per_centroid = 1
    index.cp.spherical = False
    index.train(vectors)
    index.add(vectors)
    # Vectors are assigned to inverted lists by L2 distance, but a query selects its lists by inner product.
    centroid_index = faiss.IndexFlatIP(embedding_dim)
    centroid_index.add(index.quantizer.reconstruct_n(0, list_count))
    index.own_fields = False
    index.quantizer = centroid_index

    sampled_rows = np.random.default_rng(0).integers(len(queries), size=(2, RECALL_SAMPLE_SIZE))
    tuning_queries, test_queries = queries[sampled_rows]
    exact_tuning_scores, _ = faiss.knn(tuning_queries, vectors, RECALL_K, faiss.METRIC_INNER_PRODUCT)
    exact_test_scores, _ = faiss.knn(test_queries, vectors, RECALL_K, faiss.METRIC_INNER_PRODUCT)
    index.nprobe = _INITIAL_PROBE_COUNT
    while _compute_recall(index.search(tuning_queries, RECALL_K)[0], exact_tuning_scores) < TARGET_RECALL:
        index.nprobe = math.ceil(index.nprobe * _PROBE_COUNT_GROWTH)
        if index.nprobe > list_count / 2:
            return 1.0
    faiss.write_index(index, str(path))
    return _compute_recall(index.search(test_queries, RECALL_K)[0], exact_test_scores)


def load_index(path: Path) -> Any:
    """Return the Faiss index at `path`, or None if there is none, which means that the search is exact."""
    return _import_faiss().read_index(str(path)) if path.exists() else None


def remove_rows(source_path: Path, output_path: Path, row_indices: np.ndarray) -> None:
    """Write the index at `source_path`, if there is one, without `row_indices`. The other rows keep their ids."""
    index = load_index(source_path)
    if index:
        index.remove_ids(row_indices.astype(np.int64))
        _import_faiss().write_index(index, str(output_path))


class VectorSearch:
    """Searches the rows of `vectors` for which `allowed_mask` is true, with the Faiss `index` if one is given."""

    def __init__(self, vectors: np.ndarray, allowed_mask: np.ndarray, index: Any = None) -> None:
        self.vectors = vectors
        self._index = index
        self._exact_search = ExactSearch(vectors, allowed_mask)
        if index:
            self._base_probe_count: int = index.nprobe
            self._selector = _import_faiss().IDSelectorBitmap(np.packbits(allowed_mask, bitorder="little"))
            self._parameters_by_probe_count: dict[int, Any] = {}

    def get_probe_count(self, fetch_count: int) -> int:
        """Return the number of inverted lists to probe for the top `fetch_count` rows. It requires an index."""
        return round(self._base_probe_count * max(1, math.sqrt(fetch_count / (4 * RECALL_K))))

    def _search_approximate(self, query: np.ndarray, k: int, excluded_rows: ExcludedRows) -> SearchResult:
        """Search the index, or fall back to exact search if it returns fewer than `k` rows.

        The number of probed lists grows with `k` and with the number of `excluded_rows`.
        """
        fetch_count = get_fetch_count(k, excluded_rows)
        probe_count = self.get_probe_count(fetch_count)
        if probe_count not in self._parameters_by_probe_count:
            parameters = _import_faiss().SearchParametersIVF(sel=self._selector, nprobe=probe_count)
            self._parameters_by_probe_count[probe_count] = parameters
        parameters = self._parameters_by_probe_count[probe_count]
        scores, rows = self._index.search(query[None], fetch_count, params=parameters)
        top_indices = find_retained_indices(rows[0], excluded_rows)[:k]  # Faiss pads its results with -1.
        if len(top_indices) == k:
            return SearchResult(rows.take(top_indices), scores.take(top_indices))
        return next(self._exact_search.search_top_k(query[None], k, [excluded_rows]))

    def search_top_k(
        self, queries: np.ndarray, k: int, excluded_rows: Sequence[ExcludedRows]
    ) -> Iterator[SearchResult]:
        """Yield the top `k` rows for each of `queries`, which has the shape [queries, embedding_dim].

        `excluded_rows` holds, for each query, the rows to omit.
        """
        if self._index is None:
            return self._exact_search.search_top_k(queries, k, excluded_rows)
        return (self._search_approximate(query, k, rows) for query, rows in zip(queries, excluded_rows, strict=True))

    def read_inverted_lists(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the centroids of the index, and the allowed rows of each one's list. With no index there is one."""
        is_allowed = self._exact_search.allowed_mask
        if self._index is None:
            return np.zeros((1, self.vectors.shape[1]), np.float32), [np.flatnonzero(is_allowed)]
        inverted_lists = self._index.invlists
        rows_by_list = []
        for list_index in range(self._index.nlist):
            size = inverted_lists.list_size(list_index)
            rows = _import_faiss().rev_swig_ptr(inverted_lists.get_ids(list_index), size) if size else EMPTY_INDICES
            rows_by_list.append(rows[is_allowed[rows]])
        return self._index.quantizer.reconstruct_n(0, self._index.nlist), rows_by_list

    def score_rows(self, rows: np.ndarray, query: np.ndarray) -> np.ndarray:
        """Return the inner product of `query` with the vector of each of `rows`."""
        if self._index is None:
            if len(rows) > _MAX_GATHERED_FRACTION * len(self.vectors):
                return np.asarray((self.vectors @ query)[rows])
            return np.asarray(self.vectors.take(rows, 0) @ query)
        faiss = _import_faiss()
        rows = rows.astype(np.int64)
        scores = np.empty(len(rows), np.float32)
        query = np.array(query, np.float32)
        pointers = [faiss.swig_ptr(array) for array in (scores, query, self.vectors, rows)]
        self._validate_layout(query)
        faiss.fvec_inner_products_by_idx(*pointers, len(query), 1, len(rows))
        return scores

    def _validate_layout(self, query: np.ndarray) -> None:
        """Check the shapes, dtype and memory order, since `fvec_inner_products_by_idx` takes unchecked pointers."""
        if (
            self.vectors.shape[1:] != query.shape
            or self.vectors.dtype != np.float32
            or not self.vectors.flags.c_contiguous
        ):
            raise ValueError(
                f"Expected C-contiguous float32 vectors of shape [n, {len(query)}], "
                f"but got {self.vectors.dtype} of shape {self.vectors.shape}."
            )
