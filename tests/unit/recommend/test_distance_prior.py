"""Tests how the distance from the user changes each type of score."""

import numpy as np
import pytest

from dujour.recommend.scoring import apply_distance_prior

DISTANCES_KM = np.array([3, 0, 1, np.nan])  # The decays are 1/16, 1 and 1/4, and the farthest one's for NaN.


@pytest.mark.parametrize(
    ("score_type", "scores", "expected_scores"),
    [
        ("relative", np.log([8, 2, 4, 16]), np.log([0.5, 2, 1, 1])),
        ("calibrated", [0.8, 0.2, 0.4, 0.16], [0.05, 0.2, 0.1, 0.01]),
        ("order", [900, -5, 7, 7], np.log([1 / 16, 1 / 4, 1 / 8, 1 / 32])),
    ],
)
def test_apply_distance_prior_multiplies_probability_by_decay(score_type, scores, expected_scores):
    assert apply_distance_prior(np.array(scores, float), score_type, DISTANCES_KM) == pytest.approx(expected_scores)


def test_apply_distance_prior_keeps_scores_without_positions():
    assert apply_distance_prior(np.array([9.0, 5.0]), "order", np.full(2, np.nan)).tolist() == [9, 5]
