"""Tests how the offline gate compares a ranker with its retrievers."""

import numpy as np
import pyarrow as pa
import pytest

from dujour.evaluation.gate import block_if_untrained, run_offline_gate
from dujour.evaluation.history_length_metrics import summarize_by_history_length
from dujour.evaluation.ranking_metrics import RankingScores
from tests.support.helpers import get_day

USER_COUNT = 1000


def build_scores(first_hit, last_hit, **options):
    """Return the scores of a model that has a hit for the users in `range(first_hit, last_hit)`."""
    users = np.arange(USER_COUNT)
    return RankingScores([[]] * USER_COUNT, ((users >= first_hit) & (users < last_hit)) * 1.0, **options)


def gate_ranker(ranker_scores):
    """`bert` beats `popular`. A ranker whose hits are independent of theirs needs a larger gain to be significant."""
    models = {"popular": build_scores(0, 100), "bert": build_scores(0, 130), "ranker": ranker_scores}
    return run_offline_gate(ranker_scores, models, models["popular"], None, get_day(0), ["bert"])


def test_gate_blocks_a_ranker_that_is_significantly_worse_than_its_retriever():
    result = gate_ranker(build_scores(0, 105))
    assert (result.passed, result.worse_than, result.supersedes, result.beats) == (False, ["source"], [], [])
    assert "0.1300 for its retriever" in result.reason


@pytest.mark.parametrize(("hit_count", "expected_beats"), [(125, ["popular"]), (95, [])])
def test_tied_ranker_shares_its_retrievers_wins_over_lower_scores(hit_count, expected_beats):
    result = gate_ranker(build_scores(500, 500 + hit_count))
    assert (result.passed, result.supersedes, result.beats) == (True, ["bert"], expected_beats)


def test_click_model_does_not_supersede_its_retrievers():
    result = gate_ranker(build_scores(500, 625, is_click_model=True))
    assert (result.passed, result.supersedes, result.beats) == (True, [], [])


def test_untrained_ranker_supersedes_nothing():
    assert block_if_untrained(gate_ranker(build_scores(500, 625)), 1, is_similar_user_recipe=False).supersedes == []


def test_summarize_by_history_length_omits_empty_buckets():
    held_out = pa.table({"like_count": [None, 1, 4, 20]})
    assert summarize_by_history_length(np.array([0, 1, 0.5, 0.25]), held_out) == {
        "ndcg@10_history_0": 0,
        "users_history_0": 1,
        "ndcg@10_history_1_4": 0.75,
        "users_history_1_4": 2,
        "ndcg@10_history_20_plus": 0.25,
        "users_history_20_plus": 1,
    }
