"""Measures how much each feature affects the ranker's order."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from dujour_trainers.models.ranker.examples import Slates
from dujour_trainers.models.ranker.network import RankerNetwork

SAMPLE_SIZE = 128  # examples
REPORTED_FEATURE_COUNT = 20


def measure_importance(
    features: np.ndarray, feature_names: Sequence[str], predict: Callable[[np.ndarray], np.ndarray]
) -> dict[str, float]:
    """Return the largest shares of the total importance, by `importance:FEATURE`.

    A feature's importance is the absolute change of `predict(features)` when it is unknown. The last axis of
    `features` has `feature_names`.
    """
    predictions = predict(features)
    distances = np.zeros(len(feature_names))
    for index, column in enumerate(np.moveaxis(features.copy(), -1, 0)):
        features[..., index] = np.nan
        distances[index] = np.abs(predict(features) - predictions).sum()
        features[..., index] = column
    shares = distances / max(distances.sum(), 1e-9)
    top_indices = np.argsort(-shares)[:REPORTED_FEATURE_COUNT]
    importance = {f"importance:{feature_names[index]}": float(shares[index]) for index in top_indices}
    return importance | {"importance:all other features": float(shares.sum() - shares[top_indices].sum())}


def compute_feature_importance(
    network: RankerNetwork, slates: Slates, feature_names: Sequence[str], rng: np.random.Generator
) -> dict[str, float]:
    """Return `measure_importance` of the predicted distributions over the candidates of a sample of `slates`."""
    slates = slates.select_examples(rng.permutation(len(slates.labels))[:SAMPLE_SIZE])

    def predict_probabilities(features: np.ndarray) -> np.ndarray:
        return np.asarray(softmax(np.asarray(network.call(features)) + slates.logit_offsets, 1))

    return measure_importance(slates.features.astype(np.float32), feature_names, predict_probabilities)
