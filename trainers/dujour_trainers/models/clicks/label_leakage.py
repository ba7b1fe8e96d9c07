"""Keeps an event attribute that reveals the click out of the request context."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dujour.core.group_auc import compute_user_aucs

logger = logging.getLogger(__name__)

MAX_CONTEXT_AUC = 0.8  # A whole click model rarely exceeds this, so one attribute that does is part of the label.

Contexts = Sequence[Mapping[str, Any]]


def compute_attribute_auc(
    codes: np.ndarray, folds: np.ndarray, click_counts: np.ndarray, impression_counts: np.ndarray
) -> float:
    """Return the mean AUC, over the folds 0 and 1, of the click rate that each row's code has in the other fold."""
    cell_count = 2 * (codes.max(initial=0) + 1)
    clicks = np.bincount(2 * codes + folds, click_counts, cell_count)
    impressions = np.bincount(2 * codes + folds, impression_counts, cell_count)
    prior_rate = clicks.sum() / max(1, impressions.sum())
    rates = (clicks + prior_rate) / (impressions + 1)
    cells = np.arange(cell_count)
    aucs = compute_user_aucs(cells % 2, rates[cells ^ 1], clicks, impressions)
    return float(aucs.mean()) if len(aucs) else 0.5


def remove_outcomes(
    contexts: Contexts,
    context_indices: np.ndarray,
    names: Collection[str],
    *,
    folds: np.ndarray,
    click_counts: np.ndarray,
    impression_counts: np.ndarray,
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return the distinct contexts and each row's index in them, without those of `names` that reveal the click."""
    outcome_names = set()
    for name in names:
        codes, _ = pd.factorize(pd.Series([context.get(name) for context in contexts], dtype=object))
        auc = compute_attribute_auc(codes[context_indices] + 1, folds, click_counts, impression_counts)
        if auc > MAX_CONTEXT_AUC:
            outcome_names.add(name)
            logger.warning(
                "The event attribute `%s` predicts clicks with an AUC of %.2f by itself, so it is not trained on. "
                "List it in `attributes.outcomes`, or in `attributes.context` if it is known at the request.",
                name,
                auc,
            )
    texts = [json.dumps({key: context[key] for key in context if key not in outcome_names}) for context in contexts]
    indices, distinct_texts = pd.factorize(pd.Series(texts))
    return list(map(json.loads, distinct_texts)), indices[context_indices]
