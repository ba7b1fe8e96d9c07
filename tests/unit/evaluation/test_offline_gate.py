"""Tests the ranking metrics and the offline gate."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.evaluation.gate import block_if_untrained, run_offline_gate
from dujour.evaluation.held_out_impressions import HeldOutImpressions
from dujour.evaluation.ranking_metrics import RankingScores, compute_ndcg
from dujour.features.training_examples import write_examples
from dujour.registry.releases import OfflineGateResult
from dujour.snapshot.example_schema import POPULARITY_FIELDS
from tests.support.helpers import get_day


def test_compute_ndcg_matches_expected_values():
    assert compute_ndcg(["a", "b", "c"], {"c"}) == 0.5
    assert compute_ndcg(["a", "b", "c"], {"a", "c"}) == pytest.approx(1.5 / (1 + 1 / np.log2(3)))
    assert compute_ndcg([*"abcdefghijk"], {"k"}) == 0


@pytest.mark.parametrize(
    ("user_count", "rate", "worse_than", "expected_reason"),
    [
        (2000, 0.1, ["popular", "serving"], "Blocked"),
        (2000, 0.2, ["serving"], "Blocked"),
        (2000, 0.3, [], "Passed:"),
        (30, 0, [], "insufficient data"),
    ],
)
def test_offline_gate_blocks_only_significant_regressions(user_count, rate, worse_than, expected_reason):
    rng = np.random.default_rng(0)
    candidate, popular, serving = (
        RankingScores([[]] * user_count, (rng.random(user_count) < hit_rate) * 1.0) for hit_rate in (rate, 0.2, 0.3)
    )
    result = run_offline_gate(candidate, {"popular": popular}, popular, serving, get_day(0))
    assert result.worse_than == worse_than
    assert expected_reason in result.reason
    assert result.beats == (["popular"] if rate == 0.3 else [])


@given(st.integers(50, 500), st.lists(st.floats(0, 1), min_size=3, max_size=3), st.integers(0, 99))
def test_offline_gate_passes_best_model_and_keeps_beats_consistent_with_worse_than(user_count, rates, seed):
    rng = np.random.default_rng(seed)
    models = {
        str(index): RankingScores([[]] * user_count, (rng.random(user_count) < rate) * 1.0)
        for index, rate in enumerate(rates)
    }
    results = {
        key: run_offline_gate(scores, models, models["0"], models["1"], get_day(0)) for key, scores in models.items()
    }
    assert results[max(models, key=lambda key: models[key].ndcg.mean())].worse_than == []
    for key, result in results.items():
        assert result.worse_than == [
            name
            for baseline_index, name in enumerate(["popular", "serving"])
            if key in results[str(baseline_index)].beats
        ]
        assert not any(key in results[other_key].beats for other_key in result.beats)


@pytest.mark.parametrize(("auc_user_count", "click_model_wins"), [(500, True), (30, False)])
def test_offline_gate_compares_click_model_by_auc_given_enough_users(auc_user_count, click_model_wins):
    rng = np.random.default_rng(0)

    def build_scores(hit_rate, auc, **options):
        aucs = rng.normal(auc, 0.1, auc_user_count)
        return RankingScores([[]] * 2000, (rng.random(2000) < hit_rate) * 1.0, user_aucs=aucs, **options)

    models = {"popular": build_scores(0.3, 0.55), "clicks": build_scores(0.1, 0.7, is_click_model=True)}
    popular, clicks = (
        run_offline_gate(scores, models, models["popular"], None, get_day(0)) for scores in models.values()
    )
    assert clicks.passed == click_model_wins
    assert (clicks.beats, popular.beats) == ((["popular"], []) if click_model_wins else ([], ["clicks"]))


def test_offline_gate_passes_without_held_out_users():
    scores = RankingScores([], np.empty(0))
    result = run_offline_gate(scores, {"popular": scores}, scores, scores, get_day(0))
    assert result.passed
    assert result.scores == {"users": 0}


@pytest.mark.parametrize(("step_count", "passed"), [(None, True), (40, True), (39, False), (0, False)])
def test_block_if_untrained_requires_the_minimum_step_count(step_count, passed):
    assert block_if_untrained(OfflineGateResult(reason=""), step_count, is_similar_user_recipe=True).passed == passed


def test_held_out_auc_gives_no_credit_for_position_bias(tmp_path):
    """Clicks depend on the position alone, so the model that ordered the lists has no skill."""
    rng = np.random.default_rng(0)
    positions = np.arange(1, 11)
    records = []
    for user in range(2000):
        places = np.sort(rng.permutation(30)[:10])
        record = {
            "asker": [f"\0{user}"],
            "user_id": [""],
            "liked": [],
            "home_region": [""],
            "gender": [""],
            "age": [-1],
        }
        record |= {"place_id": places.astype(str), "hour": [12] * 10, "position": positions, "shown": [1] * 10}
        record["clicks"] = (rng.random(10) < 0.3 / positions) * 1.0
        records.append(record | {name: [0] * 10 for name in ("seconds", *POPULARITY_FIELDS)})
    write_examples(tmp_path / "day.tfrecord", records)
    catalog = SimpleNamespace(features=pa.table({"place_id": ["0"]}), exclusions=SimpleNamespace(is_barred=[False]))
    held_out = HeldOutImpressions.from_files([tmp_path / "day.tfrecord"], catalog, 0)
    aucs = held_out.evaluate_scores(-held_out.impressions["place_id"].astype(int).to_numpy())
    assert len(aucs) > 1000
    assert aucs.mean() == pytest.approx(0.5, abs=0.04)  # about 0.7 without the correction
