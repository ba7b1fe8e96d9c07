"""Finds, for each new place, a similar known place whose embeddings and popularity it borrows until the next run."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from dujour.core.array_utils import top_k_indices
from dujour.core.columns import AttributeType
from dujour.recommend.catalog import Catalog
from dujour.recommend.row_sets import find_members

MAX_CANDIDATE_COUNT = 2000
NEIGHBOR_COUNT = 5
_COMPARED_TYPES = (AttributeType.NUMBER, AttributeType.BOOLEAN, AttributeType.CATEGORY, AttributeType.CATEGORIES)
_TIE_NOISE = 1e-6


def _intersect_rows(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    shorter_rows, longer_rows = sorted((rows, other_rows), key=len)
    return np.asarray(shorter_rows[find_members(shorter_rows, longer_rows)])


def _select_category_rows(catalog: Catalog, known_rows: np.ndarray, category: str) -> np.ndarray:
    """Return the `known_rows` that have as many of the labels in `category` as possible, rarest first."""
    posting_lists = catalog.attributes.posting_lists
    labels = [label for label in category.casefold().split("|") if label in posting_lists["category"]]
    rows = known_rows
    for category_rows in sorted((posting_lists["category"][label] for label in labels), key=len):
        shared_rows = _intersect_rows(rows, category_rows)
        rows = shared_rows if len(shared_rows) else rows
    return rows


def _sample_candidates(catalog: Catalog, rows: np.ndarray, region: str) -> np.ndarray:
    """Return at most MAX_CANDIDATE_COUNT of `rows`, from `region` if there are more and it has enough of them."""
    posting_lists = catalog.attributes.posting_lists
    if len(rows) > MAX_CANDIDATE_COUNT and region.casefold() in posting_lists["region"]:
        regional_rows = _intersect_rows(rows, posting_lists["region"][region.casefold()])
        rows = regional_rows if len(regional_rows) >= NEIGHBOR_COUNT else rows
    return rows[:: len(rows) // MAX_CANDIDATE_COUNT + 1]


class _CandidateValues:
    """The values of the `columns` of some catalog `rows`, to which new places are compared."""

    def __init__(self, catalog: Catalog, rows: np.ndarray, columns: Sequence[str]) -> None:
        self._catalog = catalog
        self._rows = rows
        table = catalog.features.select(columns).take(rows)
        self._values = {name: table[name].to_numpy() for name in columns}
        self._number_names = {name for name in columns if pa.types.is_floating(table[name].type)}

    def compute_similarities(self, place: dict[str, object]) -> np.ndarray:
        """Return a sum with one term from 0 to 1 for the position of `place`, and one for each of its values."""
        similarities = np.zeros(len(self._rows))
        for name, values in self._values.items():
            value = place[name]
            if value is not None and name in self._number_names:
                differences = np.abs(values - value)
                scale = np.nan_to_num(differences).mean() or 1
                similarities += np.nan_to_num(1 / (1 + differences / scale))
            elif value is not None:
                similarities += values == value
        lat, lon = place["lat"], place["lon"]
        if isinstance(lat, float) and isinstance(lon, float):
            similarities += np.nan_to_num(
                1 / (1 + self._catalog.positions.compute_distances_km(self._rows, (lat, lon)))
            )
        return similarities


def find_proxy_rows(catalog: Catalog, places: pa.Table) -> np.ndarray:
    """Return, for each of `places`, the row of its proxy in `catalog`, or -1 if no place there is eligible.

    The proxy has the median popularity among the NEIGHBOR_COUNT most similar visited places, so that a new place ranks
    as a typical place of its type does. The result depends only on the arguments, so all workers agree.
    """
    proxy_rows = np.full(len(places), -1)
    is_visited = catalog.is_eligible & (catalog.popularity.scores > 0)
    known_rows = np.flatnonzero(is_visited if is_visited.any() else catalog.is_eligible)
    if not len(known_rows):
        return proxy_rows
    attribute_names = [
        name
        for name, attribute_type in catalog.attribute_types.items()
        if attribute_type in _COMPARED_TYPES and name in places.column_names
    ]
    columns = ["region", "kind", *attribute_names]
    place_values = places.select(["place_id", "category", "lat", "lon", *columns]).to_pylist()
    indices_by_group = defaultdict(list)
    for index, place in enumerate(place_values):
        indices_by_group[place["category"] or "", place["region"] or ""].append(index)
    select_category_rows = lru_cache(1)(partial(_select_category_rows, catalog, known_rows))
    for (category, region), indices in sorted(indices_by_group.items()):
        rows = _sample_candidates(catalog, select_category_rows(category), region)
        candidate_values = _CandidateValues(catalog, rows, columns)
        for index in indices:
            place = place_values[index]
            # The noise gives places with equal values different proxies, so that they do not fill one user's list.
            noise = np.random.default_rng(zlib.crc32(place["place_id"].encode())).random(len(rows)) * _TIE_NOISE
            neighbor_rows = rows[top_k_indices(candidate_values.compute_similarities(place) + noise, NEIGHBOR_COUNT)]
            popularity_order = catalog.popularity.scores[neighbor_rows].argsort(kind="stable")
            proxy_rows[index] = neighbor_rows[popularity_order[len(neighbor_rows) // 2]]
    return proxy_rows
