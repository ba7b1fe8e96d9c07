"""The current place catalog: its ids, summaries and eligibility. It also owns the indexes that are built on it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.array_utils import EMPTY_INDICES
from dujour.core.columns import AttributeType
from dujour.ranking.place_table import PlaceTable
from dujour.recommend.attribute_index import AttributeIndex
from dujour.recommend.exclusions import PlaceExclusions
from dujour.recommend.filter_cache import FilterCache
from dujour.recommend.geo_index import GeoIndex
from dujour.recommend.listed_attributes import build_attribute_array
from dujour.recommend.pagination import IdHashIndex
from dujour.recommend.popularity import PopularityRanking, compute_popularity
from dujour.recommend.search_keys import normalize_search_text

_SUMMARY_COLUMNS = ("name", "category", "region")


class FeatureCutoff(NamedTuple):
    """The time up to which features were computed, and the time zone of their hours."""

    as_of: float  # epoch seconds
    timezone: str


@dataclass(frozen=True)
class Catalog:
    """The place features, with lazily built indexes. A place is addressed by its row in `features`."""

    features: pa.Table
    is_open: np.ndarray
    barred_categories: Sequence[str] = ()
    cutoff: FeatureCutoff | None = None  # required by a ranker that reads features
    attribute_types: Mapping[str, AttributeType] = field(default_factory=dict)  # the declared place attributes
    # For each of `new_rows`, the row of the similar known place whose embeddings and popularity it borrows, or -1.
    proxy_rows: np.ndarray = field(default_factory=EMPTY_INDICES.copy)
    base: "Catalog | None" = None  # the catalog of the last run, if this one has posted places too

    @classmethod
    def from_table(
        cls, features: pa.Table, barred_categories: Sequence[str] = (), cutoff: FeatureCutoff | None = None
    ) -> "Catalog":
        """Create a catalog that takes `is_open` from the `open` column of `features`."""
        return cls(features.combine_chunks(), features["open"].to_numpy(), barred_categories, cutoff)

    def warm_up(self) -> None:
        """Build everything that a request may read, so that none has to. A ranker builds `place_table` as it loads."""
        _ = (
            self.rows,
            self.summary_columns,
            self.id_hashes,
            self.popularity,
            self.filter_cache,
            self.listed_attributes,
            self.proxy_ids,
        )

    @cached_property
    def ids(self) -> list[str]:
        """The place id of each row."""
        return list(self.features["place_id"].to_pylist())

    @cached_property
    def rows(self) -> dict[str, int]:
        """The row of each place id."""
        return {place_id: row for row, place_id in enumerate(self.ids)}

    @cached_property
    def new_rows(self) -> np.ndarray:
        """The rows of the places that were posted to the API and are not in the last run's features. They are last."""
        return np.arange(len(self.features) - len(self.proxy_rows), len(self.features))

    @cached_property
    def proxy_ids(self) -> dict[str, str]:
        """The id of the proxy of each new place that has one."""
        pairs = zip(self.new_rows.tolist(), self.proxy_rows.tolist(), strict=True)
        return {self.ids[row]: self.ids[proxy_row] for row, proxy_row in pairs if proxy_row >= 0}

    @cached_property
    def exclusions(self) -> PlaceExclusions:
        is_barred = np.zeros(len(self.features), bool)
        is_barred[self.attributes.find_rows("category", self.barred_categories)] = True
        return PlaceExclusions(self.features["private"].to_numpy(), is_barred, self.is_open)

    @cached_property
    def is_eligible(self) -> np.ndarray:
        """Whether each row may be recommended."""
        return self.exclusions.is_eligible

    @cached_property
    def attributes(self) -> AttributeIndex:
        return AttributeIndex(self.features)

    @cached_property
    def filter_cache(self) -> FilterCache:
        timezone = self.cutoff.timezone if self.cutoff else "UTC"
        return FilterCache(self.features, self.is_eligible, self.attributes, timezone)

    @cached_property
    def listed_attributes(self) -> pa.StructArray | None:
        """The `attributes` of each row in a response, or None if no attribute is declared."""
        return build_attribute_array(self.features, self.attribute_types)

    @cached_property
    def positions(self) -> GeoIndex:
        return GeoIndex(self.features["lat"].to_numpy(), self.features["lon"].to_numpy())

    @cached_property
    def popularity(self) -> PopularityRanking:
        rows_by_region = self.attributes.posting_lists["region"]
        scores = compute_popularity(self.features)
        scores[self.new_rows] = np.where(self.proxy_rows >= 0, scores[self.proxy_rows], 0)
        return PopularityRanking(scores, self.is_eligible, rows_by_region, self.positions)

    @cached_property
    def name_search_keys(self) -> pa.Array:
        """The normalized name of each row, which is built by the first search."""
        return normalize_search_text(self.features["name"].combine_chunks())

    @cached_property
    def region_search_keys(self) -> pa.DictionaryArray:
        regions = self.features["region"].combine_chunks().dictionary_encode()
        return pa.DictionaryArray.from_arrays(regions.indices, normalize_search_text(regions.dictionary))

    @cached_property
    def id_hashes(self) -> IdHashIndex:
        return IdHashIndex(self.ids)

    @cached_property
    def place_table(self) -> PlaceTable:
        """The place features in the form that rankers read. All of them share it."""
        return PlaceTable(self.features, self.is_eligible, self.rows)

    @cached_property
    def summary_columns(self) -> dict[str, np.ndarray]:
        """Arrays of Python strings, converted through pandas because it deduplicates equal values."""
        return {name: self.features[name].to_pandas().to_numpy() for name in _SUMMARY_COLUMNS}

    def find_rows(self, place_ids: Iterable[str]) -> list[int]:
        """Return the rows of `place_ids` in the same order, skipping unknown ids."""
        return [row for row in map(self.rows.get, place_ids) if row is not None]

    def find_public_rows(self, place_ids: Iterable[str]) -> list[int]:
        """Return the rows of the `place_ids` that are neither private nor barred, in the same order."""
        is_public = self.exclusions.is_public
        return [row for row in self.find_rows(place_ids) if is_public[row]]

    def lookup_rows(self, place_ids: pa.ChunkedArray) -> np.ndarray:
        """Return the row of each of `place_ids`, or -1 for an unknown id."""
        rows = pc.index_in(place_ids, value_set=self.features["place_id"]).fill_null(-1)
        return np.asarray(rows.to_numpy(), np.int64)

    def get_regions(self, place_ids: Iterable[str]) -> list[str | None]:
        """Return the regions of `place_ids` in the same order, skipping unknown ids."""
        regions = self.summary_columns["region"]
        return [regions[row] for row in self.find_rows(place_ids)]

    def add_attributes(self, places: Sequence[dict[str, Any]], rows: Iterable[int]) -> None:
        """Set the `attributes` field of each of `places` from its row in `rows`, if any attribute is declared."""
        if self.listed_attributes is not None:
            attributes = self.listed_attributes.take(np.fromiter(rows, np.int64)).to_pylist()
            for place, place_attributes in zip(places, attributes, strict=True):
                place["attributes"] = place_attributes

    def get_place_summaries(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        """Return the `place_id`, `name`, `category` and `region` response fields of each row."""
        ids = self.ids
        columns = self.summary_columns
        names, categories, regions = columns["name"], columns["category"], columns["region"]
        return [
            {"place_id": ids[row], "name": names[row], "category": categories[row], "region": regions[row]}
            for row in rows
        ]
