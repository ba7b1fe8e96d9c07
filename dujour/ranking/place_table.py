"""Feast's place features as arrays, with the popularity and spatial indexes that candidates are drawn from."""

import copy
from collections.abc import Iterable, Mapping
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.array_utils import replace_elements
from dujour.core.geography import EARTH_RADIUS_KM, to_unit_vectors
from dujour.core.ragged_array import RaggedHistories
from dujour.core.time_units import HOURS_PER_DAY
from dujour.ranking.kd_tree import KdTree

HALF_LIVES_DAYS = (1, 4, 16, 64)
MAX_CATEGORIES = 4
POPULAR_LIST_LENGTH = 300
POPULAR_FRACTION = 0.05  # The sparser spatial index has this fraction of the places.
CATEGORY_PRIOR_VISITS = 50  # the weight of all places' visit times in those of a category
PLACE_PRIOR_VISITS = 10  # the weight of a category's visit times in those of one of its places

AGGREGATE_FEATURES = (
    *(f"popularity_{days}d" for days in HALF_LIVES_DAYS),
    "popularity",
    "visit_share",
    "trend_4d",
    "trend_16d",
    "visitors",
    "days_since_first_visit",
    "days_since_last_visit",
    "repeat_rate",
    "visits_per_visitor",
    "like_rate",
    "rating",
    "region_popularity",
    "category_popularity",
)


def _read_numbers(features: pa.Table, name: str, default: float = 0) -> np.ndarray:
    """Return the column `name`, with `default` for nulls and for a feature that an earlier version did not store."""
    if name not in features.column_names:
        return np.full(len(features), default, np.float32)
    return np.asarray(features[name].cast(pa.float64()).fill_null(default).to_numpy(), np.float32)


def _encode_categories(column: pa.ChunkedArray) -> tuple[np.ndarray, dict[str, int]]:
    """Return each place's first categories as [places, slots], padded with zeros, and each label's index from 1."""
    category_lists = pc.list_slice(pc.split_pattern(column.combine_chunks(), "|"), 0, MAX_CATEGORIES)
    lengths = pc.list_value_length(category_lists).fill_null(0).to_numpy()
    indices = np.zeros((len(column), max(1, lengths.max(initial=0))), np.int32)
    is_filled = np.arange(indices.shape[1]) < lengths[:, None]
    labels = pc.list_flatten(category_lists).dictionary_encode()
    indices[is_filled] = labels.indices.to_numpy() + 1
    return indices, {label: index for index, label in enumerate(labels.dictionary.to_pylist(), 1)}


def _read_positions(features: pa.Table) -> np.ndarray:
    lat, lon = (features[name].cast(pa.float64()).to_numpy() for name in ("lat", "lon"))
    return EARTH_RADIUS_KM * to_unit_vectors(lat, lon)


def _read_visit_times(features: pa.Table) -> np.ndarray:
    """Return [places, 26]: the visits around each local hour, then those on weekdays and at weekends."""
    counts = np.zeros((len(features), HOURS_PER_DAY + 2), np.float32)
    if "hourly_visits" in features.column_names:
        has_visits = pc.list_value_length(features["hourly_visits"]).fill_null(0).to_numpy() > 0
        hourly = pc.list_flatten(features["hourly_visits"]).to_numpy().reshape(-1, HOURS_PER_DAY).astype(np.float32)
        counts[has_visits, :HOURS_PER_DAY] = (2 * hourly + np.roll(hourly, 1, 1) + np.roll(hourly, -1, 1)) / 4
    counts[:, -1] = _read_numbers(features, "weekend_visits")
    counts[:, -2] = counts[:, :HOURS_PER_DAY].sum(1) - counts[:, -1]
    return counts


def _to_shares(counts: np.ndarray) -> np.ndarray:
    return counts / max(counts.sum(), 1e-9)


def _get_top_rows(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the first POPULAR_LIST_LENGTH of `rows` in descending order of their entry in `scores`."""
    if len(rows) > POPULAR_LIST_LENGTH:
        rows = rows[np.argpartition(-scores[rows], POPULAR_LIST_LENGTH)[:POPULAR_LIST_LENGTH]]
    return rows[np.argsort(-scores[rows], kind="stable")]


class PlaceTable:
    """The places of `features`, by row. Only rows for which `is_eligible` is true are in the indexes.

    Attributes:
        aggregates: [places, len(AGGREGATE_FEATURES)]. Popularity is a share, so it does not grow with the log.
        categories: [places, slots], indices from 1.
        regions: [places], indices from 1, or 0 if missing.
        positions: [places, 3], in kilometers, or NaN.
    """

    def __init__(self, features: pa.Table, is_eligible: np.ndarray, row_by_id: Mapping[str, int]) -> None:
        self.is_eligible = is_eligible
        self.row_by_id = row_by_id
        self.categories, self._category_indices = _encode_categories(features["category"])
        self.main_categories = self.categories[:, 0].copy()
        encoded_regions = features["region"].combine_chunks().dictionary_encode()
        self.regions = encoded_regions.indices.fill_null(-1).to_numpy() + 1
        self.region_indices = {name: index for index, name in enumerate(encoded_regions.dictionary.to_pylist(), 1)}
        self.positions = _read_positions(features)
        self.has_position = np.isfinite(self.positions).all(1)
        aggregates = self._compute_aggregates(features)
        self.aggregates = np.column_stack([aggregates[name].astype(np.float32) for name in AGGREGATE_FEATURES])
        self.category_shares = np.bincount(
            self.categories.ravel(), np.repeat(aggregates["popularity"], self.categories.shape[1])
        )
        self._build_time_profiles(_read_visit_times(features))
        self._build_indexes(aggregates)

    def _compute_aggregates(self, features: pa.Table) -> dict[str, np.ndarray]:
        visitors = _read_numbers(features, "visitors")
        visit_counts = _read_numbers(features, "visit_count")
        first_visits = {days: _read_numbers(features, f"first_visits_{days}d") for days in HALF_LIVES_DAYS}
        popularity = _to_shares(visitors)

        def compute_trend(recent_counts: np.ndarray) -> np.ndarray:
            """Return the ratio of the recent first visits to those that all-time popularity predicts."""
            return np.asarray((recent_counts + 0.5) / (popularity * recent_counts.sum() + 0.5))

        def compute_rate(counts: np.ndarray) -> np.ndarray:
            """Return `counts` per visitor, shrunk towards the mean of all places."""
            return np.asarray((counts + 2 * counts.sum() / max(visitors.sum(), 1)) / (visitors + 2))

        return {f"popularity_{days}d": _to_shares(counts) for days, counts in first_visits.items()} | {
            "popularity": popularity,
            "visit_share": _to_shares(visit_counts),
            "trend_4d": compute_trend(first_visits[4]),
            "trend_16d": compute_trend(first_visits[16]),
            "visitors": visitors,
            "days_since_first_visit": _read_numbers(features, "days_since_first_visit", np.nan),
            "days_since_last_visit": _read_numbers(features, "days_since_last_visit", np.nan),
            "repeat_rate": compute_rate(_read_numbers(features, "repeat_visitors")),
            "visits_per_visitor": compute_rate(visit_counts),
            "like_rate": compute_rate(_read_numbers(features, "like_count")),
            "rating": _read_numbers(features, "rating", np.nan),
            "region_popularity": np.bincount(self.regions, popularity)[self.regions],
            "category_popularity": np.bincount(self.main_categories, popularity)[self.main_categories],
        }

    def _build_time_profiles(self, counts: np.ndarray) -> None:
        """Store, per column of `counts`, the ratio of a place's or category's share of visits to that of all places."""

        def shrink_shares(counts: np.ndarray, prior_shares: np.ndarray, prior_weight: float) -> np.ndarray:
            totals = counts[:, :HOURS_PER_DAY].sum(1, keepdims=True)
            return np.asarray((counts + prior_weight * prior_shares) / (totals + prior_weight), np.float32)

        overall_shares = (counts.sum(0) + 1) / (counts[:, :HOURS_PER_DAY].sum() + HOURS_PER_DAY)
        category_counts = np.column_stack([np.bincount(self.main_categories, column) for column in counts.T])
        category_shares = shrink_shares(category_counts, overall_shares, CATEGORY_PRIOR_VISITS)
        place_shares = shrink_shares(counts, category_shares[self.main_categories], PLACE_PRIOR_VISITS)
        self.category_time_lifts = (category_shares / overall_shares).T.copy()
        self.place_time_lifts = np.ascontiguousarray((place_shares / overall_shares).T, np.float16)

    def _build_indexes(self, aggregates: Mapping[str, np.ndarray]) -> None:
        popularity = aggregates["popularity"] + aggregates["popularity_16d"]
        rows = np.flatnonzero(self.is_eligible)
        rows = rows[np.argsort(-popularity[rows], kind="stable")]
        self.popular_rows = rows[:POPULAR_LIST_LENGTH]
        self.trending_rows = _get_top_rows(rows, aggregates["popularity_4d"] + aggregates["popularity_1d"] / 2)
        self.popular_rows_by_hour = [
            _get_top_rows(rows, popularity * lifts) for lifts in self.place_time_lifts[:HOURS_PER_DAY]
        ]
        region_sizes = np.bincount(self.regions[rows], minlength=len(self.region_indices) + 1)
        self._rows_by_region = RaggedHistories(
            rows[np.argsort(self.regions[rows], kind="stable")], np.append(0, np.cumsum(region_sizes))
        )
        located_rows = rows[self.has_position[rows]]
        popular_count = max(POPULAR_LIST_LENGTH, int(POPULAR_FRACTION * len(located_rows)))
        self._spatial_index = KdTree(self.positions, located_rows)
        self._popular_spatial_index = KdTree(self.positions, located_rows[:popular_count])

    def replace_rows(
        self,
        rows: np.ndarray,
        places: pa.Table,
        source_rows: np.ndarray,
        is_eligible: np.ndarray,
        row_by_id: Mapping[str, int],
    ) -> "PlaceTable":
        """Return a copy in which `rows`, some of which may be new, have the category, region and position of `places`.

        They take the aggregates and the visit times of `source_rows`. A label that this table lacks counts as missing.
        The indexes are shared with this table, so they propose no new row.
        """
        row_count = len(is_eligible)
        categories = np.zeros((len(rows), self.categories.shape[1]), np.int32)
        for index, category in enumerate(places["category"].to_pylist()):
            labels = (category or "").split("|")[: categories.shape[1]]
            categories[index, : len(labels)] = [self._category_indices.get(label, 0) for label in labels]
        regions = np.array([self.region_indices.get(region, 0) for region in places["region"].to_pylist()])
        positions = _read_positions(places)
        table = copy.copy(self)
        table.is_eligible = is_eligible
        table.row_by_id = row_by_id
        table.categories = replace_elements(self.categories, rows, categories, row_count)
        table.main_categories = table.categories[:, 0].copy()
        table.regions = replace_elements(self.regions, rows, regions, row_count)
        table.positions = replace_elements(self.positions, rows, positions, row_count)
        table.has_position = replace_elements(self.has_position, rows, np.isfinite(positions).all(1), row_count)
        if not np.array_equal(rows, source_rows):
            table.aggregates = replace_elements(self.aggregates, rows, self.aggregates[source_rows], row_count)
            table.place_time_lifts = np.pad(self.place_time_lifts, ((0, 0), (0, row_count - len(self.regions))))
            table.place_time_lifts[:, rows] = self.place_time_lifts[:, source_rows]
        return table

    def find_rows(self, place_ids: Iterable[str]) -> np.ndarray:
        """Return the row of each of `place_ids`, or -1 for an unknown id."""
        return np.fromiter(map(self.row_by_id.get, place_ids, repeat(-1)), np.int64)

    def get_region_rows(self, region: int) -> np.ndarray:
        """Return the first POPULAR_LIST_LENGTH eligible rows of `region`, in descending order of popularity."""
        start, stop = self._rows_by_region.starts[region : region + 2]
        return self._rows_by_region.places[start:stop][:POPULAR_LIST_LENGTH]

    def find_nearest_rows(self, positions: np.ndarray, count: int, *, popular_only: bool) -> np.ndarray:
        """Return the `count` eligible rows nearest to each of `positions` [n, 3]: all first, then all second, ..."""
        tree = self._popular_spatial_index if popular_only else self._spatial_index
        return tree.find_nearest_rows(positions, count)
