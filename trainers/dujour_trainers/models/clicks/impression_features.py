"""Computes the ranker's named features of logged impressions, by replaying their requests in the snapshot's windows.

A request is a user's impressions in one hour. It sees the latest window's tables at or before the start of that hour,
and the user's events in between. A user who is not in the window's sample of events has only their stored features.
"""

from bisect import bisect_left
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.ranking.features import compute_features
from dujour.ranking.history import UserHistory
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.ranker.examples import REQUESTS_PER_BATCH
from dujour_trainers.models.ranker.replay import WindowReplay

# What an impression's features depend on. `user_id` is empty for a session, and `place` is a catalog index.
KEY_SCHEMA = pa.schema({"user_id": pa.string(), "time": pa.float64(), "place": pa.int32()})


class ImpressionFeatureTable:
    """The features that have been computed so far, by key. A later training stage reuses those of an earlier one."""

    def __init__(self, feature_names: Sequence[str], retriever_names: Sequence[str], catalog: TrainingCatalog) -> None:
        self.feature_names = feature_names
        self._retriever_names = retriever_names
        self._catalog = catalog
        self._keys = [KEY_SCHEMA.empty_table()]
        self._values = [np.full((1, len(feature_names)), np.nan, ml_dtypes.bfloat16)]

    def _add_requests(self, replay: WindowReplay, requests: pa.Table, histories: Sequence[UserHistory]) -> None:
        """Add the features of `requests`, which have a `user_id`, a `time` and a list of places each."""
        places = pc.list_flatten(requests["place_distinct"])
        request_indices = pc.list_parent_indices(requests["place_distinct"]).to_numpy()
        rows = replay.index.places.find_rows(self._catalog.place_ids.take(pc.subtract(places, 1)).to_pylist())
        request_starts = request_indices.searchsorted(np.arange(len(requests) + 1))
        values = np.full((len(rows), len(self.feature_names)), np.nan, np.float32)
        replayed_requests = replay.replay_requests(histories, requests["time"].to_pylist(), candidate_count=0)
        for start, stop, replayed in zip(request_starts, request_starts[1:], replayed_requests, strict=False):
            indices = start + np.flatnonzero(rows[start:stop] >= 0)  # A place may be newer than the window.
            values[indices] = compute_features(replayed.query, rows[indices], self.feature_names, self._retriever_names)
        keys = requests.select(["user_id", "time"]).take(request_indices).append_column("place", places)
        self._keys.append(keys)
        self._values.append(values.astype(ml_dtypes.bfloat16))

    def add_window(self, replay: WindowReplay, requests: pa.Table, budget: TimeBudget) -> None:
        """Compute the features of `requests` (from `sample_requests`) in their order, until `budget` runs out."""
        events_by_user = replay.read_events()
        features_by_user = replay.read_user_features(pc.unique(requests["user_id"]).to_pylist())
        for start in range(0, len(requests), REQUESTS_PER_BATCH):
            batch = requests.slice(start, REQUESTS_PER_BATCH)
            histories = []
            for user_id, time in zip(batch["user_id"].to_pylist(), batch["time"].to_pylist(), strict=True):
                events = events_by_user.get(user_id, [])
                earlier_events = events[: bisect_left(events, time, key=lambda event: event.timestamp)]
                histories.append(replay.build_history(features_by_user.get(user_id, {}), earlier_events))
            self._add_requests(replay, batch, histories)
            if budget.remaining_seconds <= 0:
                return

    def look_up(self, keys: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the feature matrix, and the row in it of each of `keys`. Row 0, which is all NaN, is the default."""
        stored_keys = pa.concat_tables(self._keys)
        stored_keys = stored_keys.append_column("row", pa.array(np.arange(1, len(stored_keys) + 1)))
        indexed_keys = keys.append_column("index", pa.array(np.arange(len(keys))))
        matches = indexed_keys.join(stored_keys, KEY_SCHEMA.names, join_type="inner")
        rows = np.zeros(len(keys), np.int32)
        rows[matches["index"].to_numpy()] = matches["row"].to_numpy()
        return np.concatenate(self._values), rows


def sample_requests(
    keys: pa.Table, start_time: float, end_time: float, max_count: int, rng: np.random.Generator
) -> pa.Table:
    """Group the `keys` from `start_time` until `end_time` into requests, and return `max_count` in random order."""
    keys = keys.filter((pc.field("time") >= start_time) & (pc.field("time") < end_time))
    requests = keys.group_by(["user_id", "time"], use_threads=False).aggregate([("place", "distinct")])
    return requests.take(rng.permutation(len(requests))[:max_count])
