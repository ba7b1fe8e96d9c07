"""The input of a custom model: one stage of a snapshot, as a sparse matrix and DataFrames."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp

from dujour.snapshot.layout import PLACES_FILE, USERS_FILE, read_snapshot_info
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog


class TrainingData:
    """The likes, places and users up to one cutoff. Each table is read when it is first used.

    Attributes:
        seed: The random seed of the job.
        budget_seconds: The time that this call of `fit` should take at most, or infinity. It is not enforced.
        report_metrics: `report_metrics(step, {"loss": 0.3})` adds a point to the log, TensorBoard and the dashboard.
    """

    def __init__(
        self,
        snapshot_directory: Path,
        catalog: TrainingCatalog,
        dataset: LikeDataset,
        seed: int,
        budget_seconds: float,
        report_metrics: Callable[[int, dict[str, float]], None],
    ) -> None:
        self._snapshot_directory = snapshot_directory
        self._catalog = catalog
        self._dataset = dataset
        self.seed = seed
        self.budget_seconds = budget_seconds
        self.report_metrics = report_metrics

    @cached_property
    def interactions(self) -> pd.DataFrame:
        """One row per like, sorted by user and time: `user_index`, `place_index` and `timestamp` (UTC)."""
        histories = self._dataset.histories
        frame = pd.DataFrame(
            {
                "user_index": histories.user_indices,
                "place_index": histories.places - 1,
                "timestamp": pd.to_datetime(self._dataset.timestamps, unit="s", utc=True),
            }
        )
        return frame[frame["place_index"] >= 0].reset_index(drop=True)

    @cached_property
    def likes(self) -> sp.csr_matrix:
        """The float32 matrix [users, places] that has a 1 for each like."""
        frame = self.interactions
        shape = (len(self._dataset.home_regions), len(self._catalog.place_ids))
        return sp.csr_matrix((np.ones(len(frame), np.float32), (frame["user_index"], frame["place_index"])), shape)

    @cached_property
    def places(self) -> pd.DataFrame:
        """The features and attributes of each place. Row i describes column i of `likes`.

        A place that appeared after the cutoff has its attributes, but no feature that is computed from events.
        """
        table = pq.read_table(self._snapshot_directory / PLACES_FILE)
        place_ids = self._catalog.place_ids
        row_indices = pc.index_in(place_ids, value_set=table["place_id"])
        table = table.take(row_indices)
        if row_indices.null_count:
            schema = read_snapshot_info(self._snapshot_directory).attributes.schema
            for index, field in enumerate(table.schema):
                if field.name in ("place_id", *schema.place_attributes.names):
                    default = self._catalog.read_column(field.name)
                elif pa.types.is_integer(field.type) or pa.types.is_boolean(field.type):
                    default = pa.scalar(0).cast(field.type)
                else:
                    continue
                table = table.set_column(index, field, pc.if_else(row_indices.is_valid(), table[index], default))
        return table.to_pandas()

    @cached_property
    def users(self) -> pd.DataFrame:
        """The scalar features and attributes of each user. Row i describes row i of `likes`."""
        path = self._snapshot_directory / USERS_FILE
        scalar_names = [field.name for field in pq.read_schema(path) if not pa.types.is_nested(field.type)]
        return pq.read_table(path, columns=scalar_names).to_pandas()
