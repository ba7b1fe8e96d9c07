"""Attributes a ranker's scores to its features, by replacing one feature at a time with a typical value."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MAX_MAIN_FEATURES = 3

# Maps features [n, feature_count], and the index of the candidate that each row stands for, to scores [n].
ScoreFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class FeatureContribution(NamedTuple):
    name: str
    value: float
    contribution: float  # the decrease of the score if the feature had its median over the request's candidates


def find_main_features(
    features: np.ndarray, feature_names: Sequence[str], candidate_indices: Sequence[int], score: ScoreFunction
) -> list[list[FeatureContribution]]:
    """Return the features that raise the score most, for each of `candidate_indices`.

    `features` [candidates, len(feature_names)] has all the candidates of the request.
    """
    if not len(candidate_indices):
        return []
    feature_count = len(feature_names)
    # NaN sorts last, so the median is unknown if most values are.
    medians = np.sort(features, 0)[(len(features) - 1) // 2]
    is_replaced = np.eye(feature_count + 1, feature_count, dtype=bool)
    variants = np.where(is_replaced, medians, features[candidate_indices][:, None])
    scores = score(variants.reshape(-1, feature_count), np.repeat(candidate_indices, feature_count + 1))
    scores = scores.reshape(len(candidate_indices), -1)
    main_features = []
    for values, contributions in zip(features[candidate_indices], scores[:, -1:] - scores[:, :-1], strict=True):
        columns = [column for column in np.argsort(-contributions) if np.isfinite(values[column])]
        main_features.append(
            [
                FeatureContribution(feature_names[column], float(values[column]), float(contributions[column]))
                for column in columns[:MAX_MAIN_FEATURES]
                if contributions[column] > 0
            ]
        )
    return main_features
