"""Tests of the transition model of `blend`."""

import numpy as np
import pytest

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.models import transitions
from dujour_trainers.networks.transition_sketch import RECENCY_EXPONENT

CATALOG_SIZE = 40


def generate_histories(seed):
    rng = np.random.default_rng(seed)
    return [rng.permutation(CATALOG_SIZE - 1)[: rng.integers(14)] + 1 for _ in range(60)]


def pack_histories(histories):
    return RaggedHistories(np.concatenate(histories).astype(np.int32), np.cumsum([0, *map(len, histories)]))


@pytest.mark.parametrize("seed", range(3))
def test_transitions_equal_a_count_of_each_users_pairs(seed):
    histories = generate_histories(seed)
    expected = np.zeros((CATALOG_SIZE, CATALOG_SIZE))
    for history in histories:
        for index, place in enumerate(history):
            for distance, later_place in enumerate(history[index + 1 :][: transitions.MAX_DISTANCE], 1):
                expected[place, later_place] += 1 / distance
    counts = np.bincount(np.concatenate(histories), minlength=CATALOG_SIZE) + transitions.COUNT_SMOOTHING

    actual = transitions.count_transitions(pack_histories(histories), CATALOG_SIZE).toarray()

    np.testing.assert_allclose(actual, expected / np.sqrt(np.outer(counts, counts)), atol=1e-6)


def test_vectors_estimate_the_transition_scores_and_ignore_padding():
    histories = pack_histories(generate_histories(0))
    model = transitions.build_transition_model(histories, CATALOG_SIZE, width=2048, seed=0)
    matrix = transitions.count_transitions(histories, CATALOG_SIZE).toarray()
    weights = np.array([2, 1]) ** -RECENCY_EXPONENT
    expected_scores = (weights / np.linalg.norm(weights) @ matrix[[7, 3]])[1:]

    queries = model.encoder.call(np.array([[0, 7, 3], [7, CATALOG_SIZE, 3], [0, 0, 0]], np.int32), None)["query"]

    padded_scores, unknown_place_scores, empty_scores = np.asarray(queries) @ model.place_vectors.T
    assert np.corrcoef(padded_scores, expected_scores)[0, 1] > 0.95
    np.testing.assert_allclose(padded_scores, expected_scores, atol=0.04)
    np.testing.assert_allclose(unknown_place_scores, padded_scores, atol=1e-6)
    assert not empty_scores.any()
