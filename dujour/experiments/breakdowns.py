"""Exploratory breakdowns: the comparison of two arms within each segment of the users."""

import itertools
from collections.abc import Iterable, Mapping
from statistics import NormalDist

import numpy as np

from dujour.core.experiment_results import ArmStatistics, Breakdown, Segment
from dujour.experiments.estimators import MetricTotals, estimate_arms
from dujour.experiments.sequential_test import compute_z_score, estimate_lift

MAX_SEGMENTS = 8  # for each dimension, in addition to OTHER_LABEL and UNKNOWN_LABEL
MIN_SEGMENT_USERS = 20  # A rarer value is never stored, since it could identify a user.
MAX_LABEL_LENGTH = 60
OTHER_LABEL = "(other)"
UNKNOWN_LABEL = "(unknown)"

Segmentation = list[tuple[str, np.ndarray]]  # Each segment's label, and its users' indices.


def _bin_by_quartile(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the index of each value's bin, and the labels of the bins. `values` are numbers or dates."""
    is_date = values.dtype.kind == "M"
    edges = np.unique(np.quantile(values, [0.25, 0.5, 0.75], method="lower"))
    texts = [str(edge.astype("datetime64[D]")) if is_date else f"{edge:g}" for edge in edges]
    inner_labels = [f"over {low}, up to {high}" for low, high in itertools.pairwise(texts)]
    return np.searchsorted(edges, values), [f"up to {texts[0]}", *inner_labels, f"over {texts[-1]}"]


def build_segmentation(user_indices: np.ndarray, values: np.ndarray, user_count: int) -> Segmentation:
    """Group `user_count` users into a bounded number of segments, given the value of each of `user_indices`.

    A user may have several values, or none. Strings give the MAX_SEGMENTS most common ones. Dates, and numbers with
    more distinct values than that, give quartiles.
    """
    distinct_values, codes = np.unique(values, return_inverse=True)
    is_text = values.dtype.kind in "OU"
    if is_text:
        labels = list(distinct_values)
    elif values.dtype.kind != "M" and len(distinct_values) <= MAX_SEGMENTS:
        labels = [f"{value:g}" for value in distinct_values]
    else:
        codes, labels = _bin_by_quartile(values)
    sizes = np.bincount(codes)
    ordered_codes = np.argsort(-sizes, kind="stable") if is_text else np.arange(len(sizes))
    kept_codes = ordered_codes[sizes[ordered_codes] >= MIN_SEGMENT_USERS][:MAX_SEGMENTS]
    segments = [(str(labels[code])[:MAX_LABEL_LENGTH], user_indices[codes == code]) for code in kept_codes]
    segments.append((OTHER_LABEL, np.setdiff1d(user_indices, user_indices[np.isin(codes, kept_codes)])))
    segments.append((UNKNOWN_LABEL, np.setdiff1d(np.arange(user_count), user_indices)))
    return [(label, indices) for label, indices in segments if len(indices)]


def _compare_arms(label: str, champion: ArmStatistics, challenger: ArmStatistics, alpha: float) -> Segment:
    fields: dict[str, object] = {
        "value": label,
        "champion_users": champion.users,
        "challenger_users": challenger.users,
        "champion_rate": champion.rate,
        "challenger_rate": challenger.rate,
    }
    if min(champion.users, challenger.users) >= MIN_SEGMENT_USERS and compute_z_score(champion, challenger) is not None:
        critical_z = NormalDist().inv_cdf(1 - alpha / 2)
        fields |= estimate_lift(champion, challenger, critical_z, -critical_z)
    return Segment.model_validate(fields)


def compute_breakdowns(
    totals: MetricTotals,
    covariate: np.ndarray,
    segmentations: Mapping[str, Segmentation],
    challengers: Iterable[str],
    alpha: float,
) -> dict[str, list[Breakdown]]:
    """Return the breakdowns of each of `challengers`, which are the rows of `totals` after the champion's.

    The segments share the cap and the bot filter of `totals`. `covariate` is each user's CUPED covariate.
    """
    breakdowns: dict[str, list[Breakdown]] = {arm: [] for arm in challengers}
    for dimension, segmentation in segmentations.items():
        statistics = [
            (label, estimate_arms(totals.select_users(indices), covariate[indices])) for label, indices in segmentation
        ]
        for row, arm in enumerate(breakdowns, 1):
            segments = [
                _compare_arms(label, arms[0], arms[row], alpha)
                for label, arms in statistics
                if arms[0].users or arms[row].users
            ]
            breakdowns[arm].append(Breakdown(dimension=dimension, segments=segments))
    return breakdowns
