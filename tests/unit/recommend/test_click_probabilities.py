"""Tests the computations on click probabilities: AUC, calibration, user bias and the auction."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from dujour.core.group_auc import compute_user_aucs
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.recommend.auction import Auction
from dujour_trainers.models.clicks.dataset import ImpressionRows, estimate_user_biases
from dujour_trainers.models.clicks.main_effects import FOLD_COUNT, fit_main_effects
from dujour_trainers.models.clicks.training import fit_platt_scaling
from tests.support.helpers import create_workspace, query_event_log


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), max_size=20))
def test_user_aucs_match_scikit_learn(rows):
    users, scores, clicks, non_clicks = np.array(rows, float).reshape(-1, 4).T
    user_masks = [
        users == user for user in np.unique(users) if clicks[users == user].any() and non_clicks[users == user].any()
    ]
    expected = [
        roc_auc_score(
            np.repeat([1, 0], mask.sum()),
            np.tile(scores[mask], 2),
            sample_weight=np.append(clicks[mask], non_clicks[mask]),
        )
        for mask in user_masks
    ]
    np.testing.assert_allclose(compute_user_aucs(users, scores, clicks, clicks + non_clicks), expected)


def sample_impressions(probabilities, impression_count, rng):
    return ImpressionRows(*[None] * len(ImpressionRows._fields))._replace(
        impression_count=np.full(len(probabilities), impression_count),
        click_count=rng.binomial(impression_count, probabilities),
    )


def test_platt_scaling_recovers_parameters_and_keeps_slope_positive():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 1, 20_000)
    assert fit_platt_scaling(logits, sample_impressions(expit(logits / 2 - 2), 20, rng)) == pytest.approx(
        (0.5, -2), abs=0.05
    )
    assert fit_platt_scaling(logits, sample_impressions(expit(-logits), 20, rng))[0] > 0


def test_user_biases_capture_user_effects_and_ignore_list_effects():
    rng = np.random.default_rng(0)
    users = np.arange(2000)
    logits, true_biases = rng.normal(-4, 0.7, (2, 2000)) + np.array([[0], [4]])
    biases = estimate_user_biases(users, sample_impressions(expit(logits + true_biases), 1000, rng), logits, 2001)
    assert np.corrcoef(biases[:-1], true_biases)[0, 1] > 0.85
    assert biases[0] == biases[-1] == 0
    assert estimate_user_biases(users, sample_impressions(expit(logits), 1000, rng), logits, 2001).std() < 0.03


def test_auction_order_and_prices_match_expected_values():
    auction = Auction.run(np.array([2, np.nan, 10, 0.2, 3]), np.array([0.4, 0.9, 0.05, 0.9, 0.1]), "calibrated", 1)
    assert auction.order.tolist() == [0, 2, 4, 1, 3]
    assert [terms.get("price") for terms in auction.get_terms()] == pytest.approx([1.25, 6, 1, None, None])
    assert auction.get_terms()[3] == {"chance": 0.9}


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(0.01, 100), st.floats(1e-6, 1)), min_size=1, max_size=6),
    st.floats(0, 5, allow_subnormal=False),
)
def test_auction_price_is_minimum_bid_that_keeps_position(entries, reserve):
    bids, probabilities = np.array(entries).T
    auction = Auction.run(bids, probabilities, "relative", reserve)
    for position, (bidder, price) in enumerate(zip(auction.order, auction.prices, strict=True)):
        assert np.isnan(price) == (bids[bidder] < reserve)
        if price > 0:
            assert reserve <= price <= bids[bidder]
            higher_bid_auction, lower_bid_auction = (
                Auction.run(np.where(np.arange(len(bids)) == bidder, bid, bids), probabilities, "relative", reserve)
                for bid in (price * 1.0001, price * 0.9999)
            )
            assert bidder in higher_bid_auction.order[: position + 1]
            assert bidder not in lower_bid_auction.order[: position + 1] or np.isnan(lower_bid_auction.prices[position])


@pytest.mark.parametrize(("bids", "expected_bids"), [(("0.5", "1.200"), [0.5, 1.2]), (("0,5", "1.200"), [0.5, None])])
def test_ingest_drops_bid_with_point_among_decimal_commas(tmp_path, bids, expected_bids):
    (tmp_path / "places.csv").write_text("place_id;bid\na;{}\nb;{}".format(*bids))
    workspace = create_workspace(tmp_path)
    ingest_batch(workspace, [], [str(tmp_path / "places.csv")])
    assert query_event_log(workspace, "SELECT list(bid ORDER BY place_id) FROM stored_places") == [(expected_bids,)]


def test_main_effects_separate_places_from_the_contexts_that_show_them():
    rng = np.random.default_rng(0)
    true_effects = np.linspace(-1, 1, 10)
    places = rng.integers(10, size=50_000)
    contexts = (rng.random(len(places)) < 0.1 + 0.08 * places).astype(int)  # Good places are on the worse screen.
    clicks = rng.random(len(places)) < 1 / (1 + np.exp(2 * contexts - true_effects[places]))
    places[0], clicks[0] = 10, True  # This place has no other row.
    folds = np.arange(len(places)) % FOLD_COUNT

    effects = fit_main_effects(np.ones(len(places)), clicks.astype(float), [contexts], places, folds, 12)

    assert effects.place_effects[:10] - effects.place_effects[:10].mean() == pytest.approx(true_effects, abs=0.15)
    assert np.diff(effects.confounder_effects[0]) == pytest.approx([-2], abs=0.15)
    assert effects.place_effects[10] > effects.place_effects[11] == 0
    assert effects.out_of_fold_place_effects[0] == 0
