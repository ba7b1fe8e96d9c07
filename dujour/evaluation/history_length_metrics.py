"""Breaks discovery quality down by the length of the users' histories."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The inclusive range of like counts in each bucket.
HISTORY_LENGTH_BUCKETS = {"0": (0, 0), "1_4": (1, 4), "5_19": (5, 19), "20_plus": (20, np.inf)}


def summarize_by_history_length(ndcg: np.ndarray, held_out: pa.Table) -> dict[str, float]:
    """Return the mean of `ndcg` and the user count of each non-empty bucket. `ndcg` is aligned with `held_out`."""
    like_counts = pc.fill_null(held_out["like_count"], 0).to_numpy()
    metrics = {}
    for bucket_name, (min_count, max_count) in HISTORY_LENGTH_BUCKETS.items():
        bucket_ndcg = ndcg[(like_counts >= min_count) & (like_counts <= max_count)]
        if len(bucket_ndcg):
            metrics[f"ndcg@10_history_{bucket_name}"] = float(bucket_ndcg.mean())
            metrics[f"users_history_{bucket_name}"] = len(bucket_ndcg)
    return metrics
