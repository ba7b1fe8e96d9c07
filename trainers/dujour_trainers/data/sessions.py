"""Groups likes into sessions: by `session_id` where the log has one, and otherwise by gaps in time."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog


def read_sessions(snapshot: Path, catalog: TrainingCatalog, likes: LikeDataset, gap_minutes: float) -> LikeDataset:
    """Return a dataset with one history per session instead of one per user.

    The entries of `likes` that are in no logged session are split at gaps longer than `gap_minutes`.
    """
    table = pq.read_table(snapshot / "sessions.parquet")
    logged_sessions = RaggedHistories.from_ids(table["liked"], catalog.place_ids)
    logged_pairs = pa.table(
        {"user_id": table["user_id"].take(logged_sessions.user_indices), "place_id": pc.list_flatten(table["liked"])}
    )
    logged_entries = np.flatnonzero(likes.find_matching_rows(snapshot, catalog, logged_pairs) >= 0)
    remaining_likes = likes.delete_entries(logged_entries)
    entries_after_gap = np.flatnonzero(np.diff(remaining_likes.timestamps) > 60 * gap_minutes) + 1
    inferred_starts = np.union1d(remaining_likes.histories.starts, entries_after_gap)
    starts = np.concatenate([logged_sessions.starts[:-1], inferred_starts + len(logged_sessions.places)])
    return LikeDataset(
        RaggedHistories(np.concatenate([logged_sessions.places, remaining_likes.histories.places]), starts),
        np.concatenate([pc.list_flatten(table["liked_at"]).to_numpy(), remaining_likes.timestamps]),
        np.zeros(len(starts) - 1, np.int32),
    )
