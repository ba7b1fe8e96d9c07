"""The offline gate: a pure function from the per-user scores of each model to a pass or block decision."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Literal

import numpy as np

from dujour.evaluation.ranking_metrics import RankingScores
from dujour.evaluation.similar_user_metrics import NeighborLift
from dujour.registry.releases import OfflineGateResult, SimilarUsersGateResult
from dujour.snapshot.training_job import MIN_TRAINING_STEPS

MIN_USER_COUNT = 50
CRITICAL_Z = 2.58  # One-sided alpha of 0.5%, because the gate tests several recipes every day.
MIN_RELATIVE_GAIN = 0.05  # A fraction of the higher score. Two training runs of one recipe differ by a few percent.

BaselineName = Literal["popular", "serving", "source"]
_BASELINE_DESCRIPTIONS = {"popular": "popular", "serving": "the serving release", "source": "its retriever"}


def is_significantly_better(candidate_scores: np.ndarray, baseline_scores: np.ndarray) -> bool:
    """Run a one-sided paired z-test on per-user scores, aligned by index.

    Returns False below MIN_USER_COUNT users, or if the mean difference is at most MIN_RELATIVE_GAIN of the
    candidate's mean.
    """
    differences = candidate_scores - baseline_scores
    user_count = len(differences)
    if user_count < MIN_USER_COUNT or differences.mean() <= MIN_RELATIVE_GAIN * candidate_scores.mean():
        return False
    standard_error = differences.std(ddof=1) / np.sqrt(user_count)
    return bool(differences.mean() > CRITICAL_Z * standard_error)


def _should_compare_by_auc(first: RankingScores, second: RankingScores) -> bool:
    """Return whether the pair is compared on held-out impressions. It is symmetric, so no two beat each other."""
    return (first.is_click_model or second.is_click_model) and len(first.user_aucs) >= MIN_USER_COUNT


def _is_better_model(first: RankingScores, second: RankingScores) -> bool:
    if _should_compare_by_auc(first, second):
        return is_significantly_better(first.user_aucs, second.user_aucs)
    return is_significantly_better(first.ndcg, second.ndcg)


def _is_outranked_by_source(
    other_scores: RankingScores, ranker_scores: RankingScores, source_scores: Sequence[RankingScores]
) -> bool:
    """Return whether a model is significantly worse than one of a ranker's sources, and below the ranker in NDCG."""
    if _should_compare_by_auc(other_scores, ranker_scores):
        return False
    is_worse_than_source = any(_is_better_model(source, other_scores) for source in source_scores)
    return is_worse_than_source and bool(ranker_scores.ndcg.sum() > other_scores.ndcg.sum())


def _describe_result(
    scores: RankingScores, popular_scores: RankingScores, better_baselines: Mapping[BaselineName, RankingScores]
) -> str:
    if _should_compare_by_auc(scores, popular_scores):
        metric_name = "user_auc"
        metric_label = "per-user AUC on held-out impressions"
        user_count = len(scores.user_aucs)
    else:
        metric_name = "ndcg@10"
        metric_label = "NDCG@10"
        user_count = len(scores.ndcg)
    metric_text = f"{metric_label} is {scores.summarize_metrics().get(metric_name, 0):.4f} over {user_count:,} users"
    if better_baselines:
        baseline_text = " and ".join(
            f"{baseline.summarize_metrics()[metric_name]:.4f} for {_BASELINE_DESCRIPTIONS[name]}"
            for name, baseline in better_baselines.items()
        )
        return f"Blocked: {metric_text}, significantly below {baseline_text}."
    if not user_count:
        return "Passed with insufficient data: every held-out like is attributed to a served list."
    if user_count < MIN_USER_COUNT:
        return f"Passed with insufficient data: {metric_text}."
    return f"Passed: {metric_text}."


def run_offline_gate(
    scores: RankingScores,
    scores_by_recipe: Mapping[str, RankingScores],
    popular_scores: RankingScores,
    serving_scores: RankingScores | None,
    cutoff_date: date,
    source_keys: Sequence[str] = (),
) -> OfflineGateResult:
    """Block a candidate that is significantly worse than `popular`, its serving release or one of its sources.

    A ranker that passes supersedes its sources, and shares their significant wins. Otherwise a source that ties with
    it could become the champion by noise, and the ranker would need a significant win to replace it. This does not
    apply to a click model, whose objective differs from that of its sources.

    Args:
        scores: The candidate's scores.
        scores_by_recipe: The scores of every recipe trained in this run, by recipe key.
        popular_scores: The scores of the popularity baseline.
        serving_scores: The scores of the serving release of the same recipe, if there is one.
        cutoff_date: The last day of the evaluation model's training data.
        source_keys: The keys in `scores_by_recipe` of the candidate's retrievers, if it is a ranker.
    """
    source_scores = [scores_by_recipe[key] for key in source_keys]
    baselines: dict[BaselineName, RankingScores | None] = {
        "popular": popular_scores,
        "serving": serving_scores,
        "source": next((source for source in source_scores if _is_better_model(source, scores)), None),
    }
    better_baselines = {
        name: baseline for name, baseline in baselines.items() if baseline and _is_better_model(baseline, scores)
    }
    supersedes_sources = not better_baselines and not scores.is_click_model
    worse_recipe_keys = [
        key
        for key, other in scores_by_recipe.items()
        if _is_better_model(scores, other)
        or (supersedes_sources and _is_outranked_by_source(other, scores, source_scores))
    ]
    return OfflineGateResult(
        cut=cutoff_date,
        scores=scores.summarize_metrics(),
        worse_than=list(better_baselines),
        beats=worse_recipe_keys,
        supersedes=list(source_keys) if supersedes_sources else [],
        reason=_describe_result(scores, popular_scores, better_baselines),
    )


def block_if_untrained(
    gate_result: OfflineGateResult, step_count: int | None, *, is_similar_user_recipe: bool
) -> OfflineGateResult:
    """Block a network that took fewer than MIN_TRAINING_STEPS optimizer steps for every role, whatever its scores."""
    if step_count is None or step_count >= MIN_TRAINING_STEPS:
        return gate_result
    if step_count:
        cause = (
            f"it took {step_count} of the {MIN_TRAINING_STEPS} steps required. Raise or remove `steps` in its recipe"
        )
    else:
        cause = "no user in its training data likes two places. Run again when the log has such users"
    similar_users_result = SimilarUsersGateResult(
        scores={}, passed=False, reason="Similar users blocked: the network is untrained."
    )
    reason = f"Blocked: the network is untrained, because {cause}."
    return gate_result.replace(
        is_trained=False,
        beats=[],
        supersedes=[],
        reason=reason,
        similar=similar_users_result if is_similar_user_recipe else None,
    )


def run_similar_user_gate(candidate_lift: NeighborLift, serving_lift: NeighborLift | None) -> SimilarUsersGateResult:
    """Block a candidate whose neighbor lift is significantly below that of its serving release.

    `serving_lift` is measured on the same users, and is None if no release of the recipe is serving.
    """
    metrics = candidate_lift.summarize_metrics()
    user_lifts = candidate_lift.by_user
    if not metrics:
        return SimilarUsersGateResult(
            scores={},
            passed=True,
            reason="Similar users passed with insufficient data: too few users like the same place.",
        )
    metric_text = f"the neighbor lift is {metrics['lift']:.2f} over {len(user_lifts):,} users"
    if serving_lift and len(serving_lift.by_user) and is_significantly_better(serving_lift.by_user, user_lifts):
        serving_mean = serving_lift.by_user.mean()
        reason = (
            f"Similar users blocked: {metric_text}, significantly below {serving_mean:.2f} for the serving release."
        )
        return SimilarUsersGateResult(scores=metrics, passed=False, reason=reason)
    return SimilarUsersGateResult(scores=metrics, passed=True, reason=f"Similar users passed: {metric_text}.")
