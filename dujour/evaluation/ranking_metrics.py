"""Per-user ranking metrics, computed on the lists that the API would return."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dujour.recommend.recommender import Recommender
from dujour.recommend.request_path import iter_lists
from dujour.recommend.user_context import build_request_contexts

TOP_K = 10


def compute_ndcg(recommended_ids: Sequence[str], target_ids: Collection[str]) -> float:
    """Return NDCG@TOP_K with binary relevance: the sum of 1 / log2(rank + 1) over the hits, divided by its maximum."""
    hit_ranks = [rank for rank, place_id in enumerate(recommended_ids[:TOP_K], 1) if place_id in target_ids]
    dcg = sum(1 / math.log2(rank + 1) for rank in hit_ranks)
    ideal_dcg = sum(1 / math.log2(rank + 1) for rank in range(1, min(TOP_K, len(target_ids)) + 1))
    return dcg / ideal_dcg


@dataclass(frozen=True)
class RankingScores:
    """The per-user results of one model on one holdout set."""

    lists: list[list[str]]  # the place ids recommended to each user
    ndcg: np.ndarray  # one value per user
    coverage: float = 0  # the fraction of the eligible places that appear in at least one list
    user_aucs: np.ndarray = field(default_factory=lambda: np.empty(0))  # on held-out impressions, if they were scored
    is_click_model: bool = False  # whether the model trains on impressions, and so is compared by `user_aucs`

    def summarize_metrics(self) -> dict[str, float]:
        """Return the mean of each metric that at least one user was scored on, and the user counts."""
        metrics: dict[str, float] = {}
        if self.lists:
            metrics |= {"hr@10": float(np.mean(self.ndcg > 0)), "ndcg@10": float(self.ndcg.mean())}
            metrics["coverage"] = self.coverage
        if len(self.user_aucs):
            metrics |= {"user_auc": float(self.user_aucs.mean()), "auc_users": len(self.user_aucs)}
        return metrics | {"users": len(self.lists)}


def evaluate_recommender(recommender: Recommender, held_out: pa.Table) -> RankingScores:
    """Recommend TOP_K new places to each user in `held_out`, and score the lists against the `targets` column.

    A list is for the user's `request_time` in epoch seconds, or for no particular time of day if that is null.
    """
    if not len(held_out):
        return RankingScores([], np.empty(0))
    catalog = recommender.catalog
    timed_requests = zip(build_request_contexts(catalog, held_out), held_out["request_time"].to_pylist(), strict=True)
    place_lists = iter_lists(recommender, [request._replace(time=time) for request, time in timed_requests], TOP_K)
    id_lists = [[catalog.ids[row] for row in place_list.rows.tolist()] for place_list in place_lists]
    coverage = len(set().union(*id_lists)) / max(1, int(catalog.is_eligible.sum()))
    ndcg_values = [
        compute_ndcg(recommended_ids, set(target_ids))
        for recommended_ids, target_ids in zip(id_lists, held_out["targets"].to_pylist(), strict=True)
    ]
    return RankingScores(id_lists, np.array(ndcg_values), coverage)
