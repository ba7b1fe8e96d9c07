"""Reads a snapshot into index arrays. Place index 0 is padding, so index i is row i - 1 of `places.parquet`."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.like_gaps import GAP_BOUNDS, UNKNOWN_GAP
from dujour.core.ragged_array import RaggedHistories
from dujour.snapshot.layout import read_snapshot_info
from dujour_trainers.data.attribute_encodings import fit_place_encodings, read_columns

MAX_CATEGORIES = 6
MAX_HOLDOUT_LIKES = 5000


@dataclass(frozen=True)
class TrainingCatalog:
    """The places of a snapshot, with their attributes encoded as indices."""

    directory: Path
    place_ids: pa.ChunkedArray
    categories: np.ndarray  # [places + 1, at most MAX_CATEGORIES], indices from 1, padded with 0
    regions: np.ndarray  # [places + 1], indices from 1, or 0 if missing
    region_names: pa.Array
    coordinates: np.ndarray  # [places + 1, 2]: latitude and longitude in degrees, or NaN

    @classmethod
    def from_snapshot(cls, directory: Path) -> "TrainingCatalog":
        """Read `places.parquet` from the snapshot in `directory`."""
        table = pq.read_table(directory / "places.parquet", columns=["place_id", "category", "region", "lat", "lon"])
        category_lists = pc.list_slice(pc.split_pattern(table["category"].combine_chunks(), "|"), 0, MAX_CATEGORIES)
        ragged_categories = RaggedHistories(
            pc.list_flatten(category_lists).dictionary_encode().indices.to_numpy() + 1,
            np.concatenate([[0, 0], np.cumsum(pc.list_value_length(category_lists).fill_null(0).to_numpy())]),
        )
        categories = ragged_categories.to_padded_array(max(1, ragged_categories.lengths.max()))
        region_names = get_distinct_values(table["region"])
        regions = np.append(np.int32(0), encode_categories(table["region"], region_names))
        coordinates = np.vstack([[np.nan] * 2, np.column_stack([table["lat"].to_numpy(), table["lon"].to_numpy()])])
        return cls(directory, table["place_id"], categories, regions, region_names, coordinates)

    @property
    def size(self) -> int:
        """The number of places, plus one for the padding row."""
        return len(self.regions)

    def read_column(self, name: str) -> pa.ChunkedArray:
        return pq.read_table(self.directory / "places.parquet", columns=[name])[name]

    def read_providers(self) -> np.ndarray:
        """Return [places + 1]: each place's provider index from 1, or 0 if missing."""
        providers = self.read_column("provider")
        return np.append(np.int32(0), encode_categories(providers, get_distinct_values(providers)))

    def read_attribute_codes(self) -> list[np.ndarray]:
        """Return [places + 1, slots] for each declared attribute but text: its labels or quantile bucket, from 1."""
        encodings = fit_place_encodings(self.directory, read_snapshot_info(self.directory).attributes.places)
        table = read_columns(self.directory / "places.parquet", [encoding.column for encoding in encodings])
        return [np.pad(encoding.read_codes(table), ((1, 0), (0, 0))) for encoding in encodings]

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """The columns of free text: the name, the description and the declared ones."""
        return read_snapshot_info(self.directory).attributes.schema.place_text_columns.names

    def read_texts(self, *columns: str) -> list[str]:
        """Join each place's `columns` into lowercase text. NFKC normalization composes Hangul and accents."""
        texts = pc.binary_join_element_wise(*(self.read_column(name).fill_null("") for name in columns), " ")
        return [unicodedata.normalize("NFKC", text).lower().strip() for text in texts.to_pylist()]


def get_distinct_values(values: pa.ChunkedArray) -> pa.Array:
    """Return the distinct non-null `values`, sorted."""
    return pc.unique(values.drop_null()).sort()


def encode_categories(values: pa.ChunkedArray, vocabulary: pa.Array) -> np.ndarray:
    """Return the 1-based index of each value in `vocabulary`, or 0 if it is absent."""
    return np.asarray(pc.index_in(values, value_set=vocabulary).fill_null(-1).to_numpy() + 1, np.int32)


@dataclass(frozen=True)
class LikeDataset:
    """Each user's liked places. An entry is an index into `histories.places`."""

    histories: RaggedHistories
    timestamps: np.ndarray  # [entries], in Unix seconds
    home_regions: np.ndarray  # [users]
    sample_weights: np.ndarray | None = None  # [entries]: the weights in the loss, or None if they are equal

    @classmethod
    def from_snapshot(cls, directory: Path, catalog: TrainingCatalog) -> "LikeDataset":
        """Read `users.parquet` from the snapshot in `directory`, with the indices of `catalog`."""
        table = pq.read_table(directory / "users.parquet", columns=["liked", "liked_at", "home_region"])
        return cls(
            RaggedHistories.from_ids(table["liked"], catalog.place_ids),
            pc.list_flatten(table["liked_at"]).to_numpy(),
            encode_categories(table["home_region"], catalog.region_names),
        )

    def select_users(self, user_indices: np.ndarray) -> "LikeDataset":
        histories = self.histories
        weights = None if self.sample_weights is None else histories.select_values(user_indices, self.sample_weights)
        timestamps = histories.select_values(user_indices, self.timestamps)
        return LikeDataset(histories.select_users(user_indices), timestamps, self.home_regions[user_indices], weights)

    def delete_entries(self, entries: np.ndarray) -> "LikeDataset":
        """Return a copy without `entries`, which must be in ascending order."""
        weights = None if self.sample_weights is None else np.delete(self.sample_weights, entries)
        timestamps = np.delete(self.timestamps, entries)
        return LikeDataset(self.histories.delete_entries(entries), timestamps, self.home_regions, weights)

    def compute_gaps(self) -> np.ndarray:
        """Return each entry's seconds until the next one in its history, or UNKNOWN_GAP for the last."""
        gaps = np.diff(self.timestamps, append=0).clip(0, GAP_BOUNDS[-1]).astype(np.int32)
        gaps[self.histories.starts[1:][self.histories.lengths > 0] - 1] = UNKNOWN_GAP
        return gaps

    def find_matching_rows(self, directory: Path, catalog: TrainingCatalog, pairs: pa.Table) -> np.ndarray:
        """Return, for each entry, the index of a row of `pairs` with its `user_id` and `place_id`, or -1.

        `directory` is the snapshot that this dataset was read from.
        """
        user_ids = pq.read_table(directory / "users.parquet", columns=["user_id"])["user_id"]
        pair_users = encode_categories(pairs["user_id"], user_ids)
        pair_places = encode_categories(pairs["place_id"], catalog.place_ids)
        pair_keys = pair_users * np.int64(catalog.size) + pair_places
        entry_keys = (self.histories.user_indices + 1) * catalog.size + self.histories.places
        return encode_categories(pa.array(entry_keys), pa.array(pair_keys)) - 1

    def split_by_time(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the older entries and the newest 10% (at most MAX_HOLDOUT_LIKES), both in timestamp order."""
        order = np.argsort(self.timestamps, kind="stable")
        split_index = max(len(order) * 9 // 10, len(order) - MAX_HOLDOUT_LIKES)
        return order[:split_index], order[split_index:]
