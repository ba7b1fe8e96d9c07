"""An additive logistic model of clicks, which the network starts from.

It has one effect for each position, request context, user and place. Newton steps over counts fit it in a second,
whereas a few epochs of gradient steps barely move the bias of a place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

ITERATION_COUNT = 4
FOLD_COUNT = 8
MIN_PRIOR_PRECISION = 1.0  # The Gaussian prior of a factor's effects has at most the variance 1.
MAX_PRIOR_PRECISION = 1e6
MAX_NEWTON_STEP = 1.5


class MainEffects(NamedTuple):
    """The effects on the log-odds of a click."""

    confounder_effects: list[np.ndarray]  # by the index of each confounder
    place_effects: np.ndarray  # by place
    out_of_fold_place_effects: np.ndarray  # by row: its place's effect, from the rows of the other folds


def _estimate_prior_precision(scores: np.ndarray, curvatures: np.ndarray) -> float:
    """Return the inverse variance of the effects, from the overdispersion of their `scores` at 0."""
    variance = np.sum(scores**2 - curvatures) / max(np.sum(curvatures**2), 1e-9)
    return float(np.clip(1 / max(variance, 1e-9), MIN_PRIOR_PRECISION, MAX_PRIOR_PRECISION))


def fit_main_effects(
    impression_counts: np.ndarray,
    click_counts: np.ndarray,
    confounders: Sequence[np.ndarray],
    places: np.ndarray,
    folds: np.ndarray,
    place_count: int,
) -> MainEffects:
    """Fit the effects by backfitting, with an empirical Bayes prior for each factor.

    Each array has one entry per row. `confounders` and `places` are indices, and `folds` are below FOLD_COUNT.
    """
    factors = [*confounders, places]
    effects = [np.zeros(indices.max(initial=0) + 1) for indices in confounders] + [np.zeros(place_count)]
    logits = np.full(len(places), logit((click_counts.sum() + 1) / (impression_counts.sum() + 2)), np.float32)

    def compute_derivatives(indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the negated curvature of the log-likelihood, summed by `indices`."""
        probabilities = expit(logits)
        expected_clicks = impression_counts * probabilities
        gradients = np.bincount(indices, click_counts - expected_clicks, count)
        return gradients, np.bincount(indices, expected_clicks * (1 - probabilities), count)

    for _ in range(ITERATION_COUNT):
        for indices, factor_effects in zip(factors, effects, strict=True):
            gradients, curvatures = compute_derivatives(indices, len(factor_effects))
            scores = gradients + curvatures * factor_effects
            precision = _estimate_prior_precision(scores, curvatures)
            steps = np.clip(scores / (curvatures + precision) - factor_effects, -MAX_NEWTON_STEP, MAX_NEWTON_STEP)
            factor_effects += steps
            logits += steps[indices]

    cells, cell_indices = np.unique(places.astype(np.int64) * FOLD_COUNT + folds, return_inverse=True)
    cell_places = cells // FOLD_COUNT
    gradients, curvatures = compute_derivatives(cell_indices, len(cells))
    scores = gradients + curvatures * effects[-1][cell_places]
    other_scores, other_curvatures = (
        np.bincount(cell_places, sums)[cell_places] - sums for sums in (scores, curvatures)
    )
    out_of_fold_effects = (other_scores / (other_curvatures + precision)).astype(np.float32)
    return MainEffects(effects[:-1], effects[-1].astype(np.float32), out_of_fold_effects[cell_indices])
