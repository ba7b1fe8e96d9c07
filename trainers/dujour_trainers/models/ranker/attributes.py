"""Reads attributes, request context, SQL features and event weights from a snapshot, as of each of its cutoffs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp

from dujour.core.columns import AttributeType
from dujour.core.ragged_array import RaggedHistories
from dujour.core.sql_features import FeatureEntity, is_sql_column
from dujour.data.journal.interactions import Interaction
from dujour.ranking.attributes.encodings import AttributeEncodings, ColumnEncoding
from dujour.ranking.attributes.features import AttributeArtifacts, list_attribute_feature_names
from dujour.ranking.attributes.segments import count_segment_events
from dujour.snapshot.layout import (
    EVENTS_FILE,
    PLACES_FILE,
    PROBE_DIRECTORY,
    USERS_FILE,
    list_window_directories,
    read_snapshot_info,
)
from dujour_trainers.data.attribute_encodings import (
    fit_encodings,
    fit_pair_encodings,
    fit_place_encodings,
    fit_user_encodings,
    get_sql_types,
    read_columns,
)
from dujour_trainers.data.dataset import TrainingCatalog, encode_categories
from dujour_trainers.models.ranker.config import RankerSettings

HISTORY_LENGTH = 128  # likes
CONTEXT_DROPOUT = 0.1  # the probability of dropping a training request's whole context, and then each of its values
MAX_EVENT_WEIGHT = 10  # a multiple of the median


class ReplayedEvent(Interaction):
    """An event of a window, with the context of its request and its weight in training."""

    context: Mapping[str, Any] = {}
    weight = 1.0


def drop_out_context(context: Mapping[str, Any], rng: np.random.Generator) -> Mapping[str, Any]:
    """Return `context` without some or all of its values, so that the model also learns to rank without them."""
    if not context or rng.random() < CONTEXT_DROPOUT:
        return {}
    return {name: value for name, value in context.items() if rng.random() >= CONTEXT_DROPOUT}


def compute_event_weights(values: np.ndarray) -> np.ndarray:
    """Return `values` as multiples of their positive median, from 0 to MAX_EVENT_WEIGHT. NaN counts as the median."""
    if not (values > 0).any():
        return np.ones(len(values))
    return np.clip(np.nan_to_num(values / np.median(values[values > 0]), nan=1), 0, MAX_EVENT_WEIGHT)


def annotate_events(events: Sequence[ReplayedEvent], table: pa.Table, directory: Path) -> None:
    """Set the context and the weight of `events`, which are the rows of `table`, the events file of `directory`."""
    attributes = read_snapshot_info(directory).attributes
    if attributes.context_types:
        for event, context in zip(events, table.select(list(attributes.context_types)).to_pylist(), strict=True):
            event.context = context
    if attributes.weight:
        for event, weight in zip(events, compute_event_weights(table[attributes.weight].to_numpy()), strict=True):
            event.weight = float(weight)


def list_cutoff_directories(snapshot: Path) -> list[Path]:
    """Return the directories of `snapshot` that have feature tables, oldest first. The last is `snapshot` itself."""
    directories = [*reversed(list_window_directories(snapshot)), snapshot / PROBE_DIRECTORY, snapshot]
    return list(filter(Path.is_dir, directories))


def _read_window_events(snapshot: Path, columns: list[str], end_time: float) -> pa.Table | None:
    """Return the windows' events before the cutoff `end_time`, or None if no window starts earlier.

    Windows may overlap, so each is read only up to the next cutoff.
    """
    tables = []
    for directory, next_directory in pairwise(list_cutoff_directories(snapshot)):
        next_cutoff = read_snapshot_info(next_directory).as_of
        if next_cutoff <= end_time:
            is_before_cutoff = pc.field("occurred_at") < next_cutoff
            tables.append(pq.read_table(directory / EVENTS_FILE, columns=columns, filters=is_before_cutoff))
    return pa.concat_tables(tables) if tables else None


@dataclass(frozen=True)
class SnapshotAttributes:
    """The `encodings` of one training job, and the tables that they read from the snapshot of `catalog`."""

    encodings: AttributeEncodings
    catalog: TrainingCatalog

    @classmethod
    def from_catalog(
        cls,
        catalog: TrainingCatalog,
        settings: RankerSettings,
        history_length: int = HISTORY_LENGTH,
        contexts: pa.Table | None = None,
    ) -> "SnapshotAttributes | None":
        """Fit the encodings of the columns that `settings` enables. Return None if there is no such column.

        Args:
            catalog: The places of the snapshot.
            settings: The recipe's settings.
            history_length: The number of a user's latest likes that place columns are crossed with.
            contexts: The `user_id` and the context of the training requests. By default, those of the windows' events.
        """
        snapshot = catalog.directory
        info = read_snapshot_info(snapshot)
        sql_features = list(info.sql_features) if settings.sql_features else []
        place_types = dict(info.attributes.places) if settings.attribute_features else {}
        user_types = dict(info.attributes.users) if settings.attribute_features else {}
        context_types = info.attributes.context_types if settings.context_features else {}
        if not (sql_features or place_types or user_types or context_types):
            return None
        if contexts is None:
            contexts = _read_window_events(snapshot, ["user_id", *context_types], info.as_of)
        encodings = AttributeEncodings(
            users=fit_user_encodings(snapshot, user_types | get_sql_types(sql_features, FeatureEntity.USER)),
            context=fit_encodings(contexts, "context", context_types) if contexts else [],
            pairs=fit_pair_encodings(snapshot, sql_features),
            history_length=history_length,
        )
        place_types |= get_sql_types(sql_features, FeatureEntity.PLACE)
        if encodings.segment_columns and settings.is_feature_enabled("affinity:liked_categories"):
            place_types["category"] = AttributeType.CATEGORIES  # A segment may prefer some categories.
        attributes = cls(encodings.replace(places=fit_place_encodings(snapshot, place_types)), catalog)
        return attributes if attributes.feature_names else None

    @cached_property
    def feature_names(self) -> list[str]:
        return list_attribute_feature_names(self.encodings)

    def _read_rows(self, directory: Path, filename: str, key: str, ids: pa.ChunkedArray, names: list[str]) -> pa.Table:
        """Return the columns `key` and `names` for `ids`, as of the cutoff of `directory`.

        A declared attribute has its latest value for an id that is newer than the cutoff. A SQL feature does not,
        because it derives from events.
        """
        table = read_columns(directory / filename, [key, *names])
        indices = pc.index_in(ids, table[key])
        columns = {name: table[name].take(indices) for name in table.column_names} | {key: ids}
        latest_table = read_columns(
            self.catalog.directory / filename, [key, *(name for name in names if not is_sql_column(name))]
        )
        latest_rows = latest_table.drop_columns(key).take(pc.index_in(ids, latest_table[key]))
        for name in latest_rows.column_names:
            columns[name] = pc.if_else(indices.is_valid(), columns[name], latest_rows[name])
        return pa.table(columns)

    def read_places(self, directory: Path, place_ids: pa.ChunkedArray) -> pa.Table:
        """Return the table that `AttributeFeatures` reads, for `place_ids` as of the cutoff of `directory`."""
        columns = [encoding.column for encoding in self.encodings.places]
        stored_places = pq.read_table(directory / PLACES_FILE, columns=["place_id", "visitors"])
        visitors = stored_places["visitors"].take(pc.index_in(place_ids, stored_places["place_id"]))
        return self._read_rows(directory, PLACES_FILE, "place_id", place_ids, columns).append_column(
            "visitors", visitors
        )

    def read_users(self, directory: Path, user_ids: pa.ChunkedArray) -> pa.Table:
        """Return `user_id` and the user columns for `user_ids`, as of the cutoff of `directory`."""
        return self._read_rows(directory, USERS_FILE, "user_id", user_ids, self.encodings.user_column_names)

    def _count_user_segments(self, directory: Path, encodings: Sequence[ColumnEncoding]) -> list[sp.csr_array]:
        """Count the likes before the cutoff of `directory`."""
        if not encodings:
            return []
        users = pq.read_table(directory / USERS_FILE, columns=["user_id", "liked"])
        likes = RaggedHistories.from_ids(users["liked"], self.catalog.place_ids)
        columns = [encoding.column for encoding in encodings]
        values = self._read_rows(directory, USERS_FILE, "user_id", users["user_id"], columns)
        return [
            count_segment_events(
                encoding, encoding.read_codes(values)[likes.user_indices, 0], likes.places - 1, self.catalog.size - 1
            )
            for encoding in encodings
        ]

    def _count_context_segments(self, directory: Path, encodings: Sequence[ColumnEncoding]) -> list[sp.csr_array]:
        """Count the visits in the windows before the cutoff of `directory`."""
        place_count = self.catalog.size - 1
        columns = ["place_id", "event", *(encoding.column for encoding in encodings)]
        events = _read_window_events(self.catalog.directory, columns, read_snapshot_info(directory).as_of)
        if events is None:
            return [sp.csr_array((encoding.code_count, place_count), dtype=np.float32) for encoding in encodings]
        visits = events.filter(pc.field("event") != "dislike")
        model_rows = encode_categories(visits["place_id"], self.catalog.place_ids) - 1
        return [
            count_segment_events(encoding, encoding.read_codes(visits)[:, 0], model_rows, place_count)
            for encoding in encodings
        ]

    def build_artifacts(self, directory: Path) -> AttributeArtifacts:
        """Return the encodings, with the segment counts of the events before the cutoff of `directory`."""
        user_encodings = [encoding for encoding in self.encodings.users if encoding.defines_segments]
        context_encodings = [encoding for encoding in self.encodings.context if encoding.defines_segments]
        counts = [
            sp.csr_array((0, self.catalog.size - 1), dtype=np.float32),
            *self._count_user_segments(directory, user_encodings),
            *self._count_context_segments(directory, context_encodings),
        ]
        return AttributeArtifacts(self.encodings, sp.vstack(counts, "csr"))
