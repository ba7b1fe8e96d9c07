"""Reads opening periods and bids from the latest ingested places table, so that they apply before the next run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dujour.recommend.catalog import Catalog


@dataclass(frozen=True)
class OpeningPeriods:
    """The opening and closing times of the catalog rows that are in the places table, as Unix timestamps in seconds."""

    rows: np.ndarray
    opened_at: np.ndarray
    closed_at: np.ndarray

    @classmethod
    def from_files(cls, places_table_files: list[Path], catalog: Catalog) -> "OpeningPeriods":
        """Read the last of `places_table_files`. A missing time leaves that end of the period unbounded."""
        if not places_table_files:
            return cls(np.empty(0, np.int64), np.empty(0), np.empty(0))
        table = pq.read_table(places_table_files[-1], columns=["place_id", "opened_at", "closed_at"])
        return cls.from_table(table, catalog.lookup_rows(table["place_id"]))

    @classmethod
    def from_table(cls, table: pa.Table, rows: np.ndarray) -> "OpeningPeriods":
        """Convert the places `table`, whose catalog rows are `rows`. A place with the row -1 is skipped."""
        in_catalog = rows >= 0
        opened_at, closed_at = (
            table[name].cast(pa.int64()).to_numpy()[in_catalog] / 1e6 for name in ("opened_at", "closed_at")
        )
        return cls(rows[in_catalog], np.nan_to_num(opened_at, nan=-np.inf), np.nan_to_num(closed_at, nan=np.inf))

    def is_open_at(self, now: float) -> np.ndarray:
        """Return whether each of `rows` is open at `now`."""
        return (self.opened_at <= now) & (now < self.closed_at)

    def list_next_changes(self, now: float) -> np.ndarray:
        """Return, for each of `rows`, the first timestamp after `now` at which it opens or closes, or infinity."""
        timestamps = np.stack([self.opened_at, self.closed_at])
        return np.asarray(np.where(timestamps > now, timestamps, np.inf).min(0))

    def compute_open_mask(self, now: float, catalog: Catalog) -> np.ndarray:
        """Return whether each catalog row is open at `now`. A row without a period keeps its `open` feature."""
        is_open = np.array(catalog.features["open"])
        is_open[self.rows] = self.is_open_at(now)
        return is_open

    def find_next_change(self, now: float) -> float:
        """Return the first timestamp after `now` at which a place opens or closes, or infinity."""
        return float(self.list_next_changes(now).min(initial=np.inf))


def read_bids(places_table_files: list[Path], catalog: Catalog) -> np.ndarray:
    """Return the bid of each catalog row in the last of `places_table_files`, or NaN if it has none."""
    bids = np.full(len(catalog.features), np.nan)
    if places_table_files:
        table = pq.read_table(places_table_files[-1], columns=["place_id", "bid"]).drop_null()
        rows = catalog.lookup_rows(table["place_id"])
        in_catalog = rows >= 0
        bids[rows[in_catalog]] = table["bid"].to_numpy()[in_catalog]
    return bids
