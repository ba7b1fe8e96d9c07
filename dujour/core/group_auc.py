"""Group AUC: the area under the ROC curve within each user, since users' click rates differ."""

import numpy as np


def compute_user_aucs(
    user_indices: np.ndarray, scores: np.ndarray, click_counts: np.ndarray, impression_counts: np.ndarray
) -> np.ndarray:
    """Return the AUC of each user who has both a clicked and an unclicked impression. A tied pair counts as 0.5.

    All arguments have the shape [rows], and a row aggregates impressions of one user with one score.
    """
    order = np.lexsort((scores, user_indices))
    sorted_users = user_indices[order]
    sorted_scores = scores[order]

    # A group is a run of rows with the same user and the same score.
    differs_from_previous = (np.diff(sorted_users) != 0) | (np.diff(sorted_scores) != 0)
    group_starts = np.flatnonzero(np.append(True, differs_from_previous)[: len(sorted_users)])
    positives = np.add.reduceat(click_counts[order].astype(np.float64), group_starts)
    negatives = np.add.reduceat((impression_counts - click_counts)[order].astype(np.float64), group_starts)
    _, first_groups, segment_ids = np.unique(sorted_users[group_starts], return_index=True, return_inverse=True)

    preceding_negatives = np.cumsum(negatives) - negatives
    lower_scored_negatives = preceding_negatives - preceding_negatives[first_groups][segment_ids]
    concordant_pairs = np.bincount(segment_ids, positives * (lower_scored_negatives + negatives / 2))
    pair_counts = np.bincount(segment_ids, positives) * np.bincount(segment_ids, negatives)
    has_pairs = pair_counts > 0
    return np.asarray(concordant_pairs[has_pairs] / pair_counts[has_pairs])
