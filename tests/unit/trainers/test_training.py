"""Tests the components of the training loop."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from dujour.core.ragged_array import RaggedHistories
from dujour.core.time_units import SECONDS_PER_DAY
from dujour_trainers.data.categorical_features import CategoricalFeature, build_anchor_feature, impute_cold_embeddings
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.popularity_trend import compute_popularity_trend
from dujour_trainers.data.sequence_batches import SequenceBatch, SequenceShard
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.config import (
    BertSettings,
    DerivedHyperparameters,
    GruSettings,
    LoopSettings,
    TransformerSettings,
    YouTubeSettings,
)
from dujour_trainers.models.popular import DCG_CUTOFF, compute_dcg
from dujour_trainers.networks.base import look_up_history
from dujour_trainers.networks.gru import RecurrentNetwork
from dujour_trainers.networks.layers import build_attention_mask, identity
from dujour_trainers.networks.transformer import LAYER_DROP_STEPS, CausalNetwork, LayerDrop, MaskedNetwork
from dujour_trainers.networks.youtube_dnn import PooledNetwork
from dujour_trainers.training.losses import SampledLogits, bpr_loss, cross_entropy_loss, top1_loss
from dujour_trainers.training.lr_schedule import MAX_STEPS, WARMUP_STEPS, LearningRateSchedule
from dujour_trainers.training.optimizers import SparseAdamW
from dujour_trainers.training.svd_init import compute_svd_embeddings
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend
from dujour_trainers.training.train_step import StepInputs, TrainStep

UNLIMITED_BUDGET = TimeBudget(float("inf"))


def build_histories(lists):
    return RaggedHistories(np.array([*itertools.chain(*lists)], np.int32), np.cumsum([0, *map(len, lists)]))


@given(st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=6), st.integers(1, 5))
def test_ragged_histories_match_plain_lists(lists, length):
    reversed_histories = build_histories(lists).select_users(np.arange(len(lists))[::-1])
    assert reversed_histories.to_padded_array(length).tolist() == [
        ([0] * length + places)[-length:] for places in reversed(lists)
    ]


@pytest.mark.parametrize(
    ("create_network", "causal", "expected_positions"),
    [
        (lambda: MaskedNetwork(BertSettings(width=8), 6), False, [3, 4, 5]),
        (lambda: CausalNetwork(TransformerSettings(width=8), 6), True, [4, 5]),
        (lambda: PooledNetwork(YouTubeSettings(width=8), 6), True, [4, 5]),
        (lambda: RecurrentNetwork(GruSettings(width=8)), True, [4, 5]),
    ],
)
def test_attention_is_limited_to_same_user_and_respects_causality(create_network, causal, expected_positions):
    network = create_network()
    inputs = np.random.default_rng(0).standard_normal((1, 6, 8), np.float32)
    attention_mask = build_attention_mask(np.array([[0, 0, 0, 1, 1, 1]]), causal)
    perturbed_inputs = inputs.copy()
    perturbed_inputs[0, 4] *= -1
    original_queries, perturbed_queries = (
        network.compute_queries(tf.constant(values), attention_mask, np.arange(6), identity).numpy()
        for values in (inputs, perturbed_inputs)
    )
    assert np.flatnonzero(np.abs(original_queries - perturbed_queries).max(1) > 1e-5).tolist() == expected_positions


def test_losses_match_formulas_with_all_places_as_negatives():
    rng = np.random.default_rng(0)
    queries, vectors, priors = (rng.standard_normal(shape, np.float32) for shape in ((4, 3), (5, 3), 5))
    targets = np.array([0, 1, 1, 4], np.int32)
    batch = SequenceBatch(None, np.arange(5, dtype=np.int32), np.zeros(5, np.float32), ())
    logits = queries @ vectors.T + priors
    full_softmax_loss = np.log(np.exp(logits).sum(1)) - logits[np.arange(4), targets]
    shard = SequenceShard(None, None, None, None, targets, None, targets[:, None] == batch.negatives, None)
    sampled_logits = SampledLogits.from_batch(queries, vectors, priors, shard, batch)
    np.testing.assert_allclose(cross_entropy_loss(sampled_logits), full_softmax_loss, rtol=1e-4)
    negative_logits = np.array([np.delete(row, target) for row, target in zip(logits, targets, strict=True)])
    margins = logits[np.arange(4), targets, None] - negative_logits
    np.testing.assert_allclose(bpr_loss(sampled_logits), -np.log(expit(margins)).mean(1), rtol=1e-4)
    np.testing.assert_allclose(
        top1_loss(sampled_logits), (expit(-margins) + expit(negative_logits**2)).mean(1), rtol=1e-4
    )


def test_packed_gru_queries_match_serving_queries():
    network = RecurrentNetwork(GruSettings(width=8))
    table = np.random.default_rng(0).standard_normal((6, 8), np.float32)
    attention_mask = build_attention_mask(np.array([[0, 0, 1, 1, 1], [2, 2, 2, 2, 3]]), causal=True)
    packed_queries = network.compute_queries(
        tf.constant(table[[[1, 2, 3, 4, 5], [5, 4, 3, 2, 1]]]), attention_mask, np.array([4, 8, 9]), identity
    )
    serving_queries, _ = network.encode(
        *look_up_history(tf.constant(table), tf.constant([[0, 3, 4, 5], [5, 4, 3, 2], [0, 0, 0, 1]]))
    )
    np.testing.assert_allclose(packed_queries, serving_queries, atol=1e-5)


def test_sparse_adamw_updates_only_given_rows():
    table = keras.Variable(np.ones((4, 2), np.float32))
    backend = TensorFlowBackend.from_settings(BertSettings(), False)
    SparseAdamW(table, 0.5, backend).apply_gradients(tf.constant([2]), tf.ones((1, 2)), tf.constant([[3.0, -3.0]]), 0.1)
    np.testing.assert_allclose(table.numpy(), [[1, 1], [1, 1], [0.85, 1.05], [1, 1]], rtol=1e-5)


def test_svd_embeddings_cluster_places_with_same_visitors():
    rng = np.random.default_rng(0)
    lists = [(rng.permutation(20)[:8] + 1 + 20 * (user % 2)).tolist() for user in range(200)]
    embeddings = compute_svd_embeddings(build_histories(lists), 42, 2, rng)
    np.testing.assert_allclose(embeddings[1:41] @ embeddings[1], [1] * 20 + [0] * 20, atol=0.1)
    assert not embeddings[[0, 41]].any()


@pytest.mark.parametrize(
    ("scores", "expected_decay_step"),
    [([1, 2, 3, 4, 5, 6], None), ([1, 0.99, 0.99, 0.99, 0.99, 0.99], 3200), ([1, 0.9, 0.8, 0.7, 0.6, 0.5], 200)],
)
def test_schedule_decays_immediately_on_regression_and_later_on_plateau(scores, expected_decay_step):
    schedule = LearningRateSchedule.from_step_limit(None, steps_per_epoch=100)
    for schedule.step, score in zip([100, 200, 400, 800, 1600, 3200], scores, strict=True):
        schedule.record_validation_score(score, UNLIMITED_BUDGET)
        if not schedule.continue_constant_phase(UNLIMITED_BUDGET):
            break
    assert schedule.decay_start_step == expected_decay_step


def test_schedule_warms_up_holds_and_decays_by_steps_or_budget():
    schedule = LearningRateSchedule.from_step_limit(100, steps_per_epoch=1)
    multipliers = []
    for schedule.step in range(101):
        schedule.continue_constant_phase(UNLIMITED_BUDGET)
        multipliers.append(schedule.get_lr_multiplier(UNLIMITED_BUDGET))
    np.testing.assert_allclose(multipliers, np.interp(range(101), [-1, WARMUP_STEPS - 1, 60, 100], [0, 1, 1, 0]))
    schedule = LearningRateSchedule.from_step_limit(None, steps_per_epoch=1)
    multipliers = []
    for schedule.step in range(2 * WARMUP_STEPS + 1):
        schedule.continue_constant_phase(TimeBudget(0))
        multipliers.append(schedule.get_lr_multiplier(TimeBudget(0)))
    assert schedule.final_step == MAX_STEPS
    np.testing.assert_allclose(
        multipliers, np.interp(range(41), [-1, WARMUP_STEPS - 1, WARMUP_STEPS, 2 * WARMUP_STEPS], [0, 1, 1, 0])
    )


def test_anchors_are_shared_only_by_nearby_places_across_date_line():
    rng = np.random.default_rng(0)
    clustered_coordinates = np.repeat([[37.5, 127.0], [-16.8, 180.0]], 200, axis=0) + rng.normal(0, 0.05, (400, 2))
    coordinates = np.vstack([[np.nan] * 2, clustered_coordinates, [-16.8, 179.99999], [-16.8, -179.99999]])
    coordinates[:, 1] = (coordinates[:, 1] + 180) % 360 - 180
    weights = build_anchor_feature(coordinates, 10, rng).to_matrix().toarray()
    np.testing.assert_allclose(weights.sum(1), [0] + [1] * 402, atol=1e-5)
    np.testing.assert_allclose(weights[-1], weights[-2], atol=0.01)
    assert not (weights[1:201] @ weights[201:].T).any()


def test_impute_cold_embeddings_adds_feature_effects_to_mean():
    rng = np.random.default_rng(0)
    categories, regions = rng.integers(1, 4, (2, 3001))
    embeddings = np.column_stack([categories + 10 * regions, np.ones(3001)]).astype(np.float32)
    warm_mask = np.arange(3001) > 20
    features = [CategoricalFeature.from_indices(indices[:, None]) for indices in (categories, regions)]
    imputed = impute_cold_embeddings(np.where(warm_mask[:, None], embeddings, np.float32(-5)), warm_mask, features)
    np.testing.assert_allclose(imputed[1:], embeddings[1:], atol=0.4)
    assert (imputed[0] == -5).all()
    assert (imputed[warm_mask] == embeddings[warm_mask]).all()


def build_like_dataset(places, days):
    return LikeDataset(
        RaggedHistories(places, np.arange(len(places) + 1)),
        (days * SECONDS_PER_DAY).astype(np.int64),
        np.zeros(len(places)),
    )


def test_popularity_trend_measures_change_and_is_zero_for_stationary_or_short_log():
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 200, 40_000)
    stationary_places = rng.integers(3, 21, 40_000)
    # Place 1 has 10% of the likes in the first 150 days, and place 2 has them afterwards.
    places = np.where(rng.random(len(days)) < 0.1, np.where(days < 150, 1, 2), stationary_places)
    trend = compute_popularity_trend(build_like_dataset(places, days), 22)
    assert trend[1] < -2
    assert trend[2] == pytest.approx(np.log(4), abs=0.15)
    assert trend[21] == 0
    assert np.abs(trend[3:]).max() < 0.3
    assert np.abs(compute_popularity_trend(build_like_dataset(stationary_places, days), 22)).max() < 0.2
    assert not compute_popularity_trend(build_like_dataset(places, days / 100), 22).any()


@pytest.mark.parametrize(
    ("place_count", "budget_seconds", "expected_dropout"), [(8000, np.inf, 0.5), (8000, 4, 0.1), (100, np.inf, 0.1)]
)
def test_default_dropout_is_high_only_for_sparse_data_with_large_budget(place_count, budget_seconds, expected_dropout):
    histories = RaggedHistories(np.arange(80_000) % place_count + 1, np.arange(0, 80_001, 10))
    for settings, expected in ((BertSettings(), expected_dropout), (BertSettings(dropout=0.3), 0.3)):
        derived = DerivedHyperparameters.from_data(settings, histories, budget_seconds, step_seconds=0.025)
        assert derived.dropout == expected


def test_size_preset_fills_unset_settings():
    settings = BertSettings(size="mini_small", layers=3)
    assert (settings.layers, settings.width, settings.feed_forward) == (3, 256, 2)


@pytest.mark.parametrize("positions", [True, False])
def test_encoder_is_order_invariant_only_without_positions(positions):
    network = MaskedNetwork(BertSettings(width=8, positions=positions), 6)
    table = tf.constant(np.random.default_rng(0).standard_normal((5, 8), np.float32))
    queries, _ = network.encode(*look_up_history(table, tf.constant([[1, 2, 3, 4], [4, 3, 2, 1]])))
    assert np.allclose(queries[0], queries[1], atol=1e-5) != positions


def test_layer_drop_rate_increases_with_steps_and_depth():
    keras.utils.set_random_seed(0)
    layer_drop = LayerDrop(4, 0.5)
    assert np.min(layer_drop.call()) > 0
    layer_drop.steps.assign(100.0 * LAYER_DROP_STEPS)
    sample_weights = tf.function(layer_drop.call)
    weights = np.array([sample_weights() for _ in range(2000)])
    np.testing.assert_allclose((weights > 0).mean(0), [0.875, 0.75, 0.625, 0.5], atol=0.04)
    np.testing.assert_allclose(weights.mean(0), 1, atol=0.08)


@pytest.mark.parametrize(
    ("rank", "expected"), [(1, 1), (DCG_CUTOFF, 1 / np.log2(1 + DCG_CUTOFF)), (DCG_CUTOFF + 1, 0), (2 * DCG_CUTOFF, 0)]
)
def test_popular_validation_counts_ranks_up_to_the_cutoff(rank, expected):
    assert compute_dcg(-np.arange(2.0 * DCG_CUTOFF), np.array([rank - 1])) == pytest.approx(expected)


def test_train_step_without_table_updates_dense_weights():
    weight = keras.Variable(np.ones(2, np.float32))
    bias = keras.Variable(np.zeros(1, np.float32))
    backend = TensorFlowBackend.from_settings(LoopSettings(), xla=False)
    train_step = TrainStep(
        lambda rows, _, shard: keras.ops.sum(weight * shard + bias), None, [weight, bias], 0, backend
    )
    losses = train_step.run_steps(lambda step: StepInputs(np.empty(0, np.int32), (), (np.float32([1, -2]),)), 0, [0.1])
    assert losses.tolist() == [-1]
    np.testing.assert_allclose(weight.numpy(), [0.9, 1.1], rtol=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_embedding_bags_and_their_gradient_equal_a_matrix_product(xla):
    rng = np.random.default_rng(0)
    feature = CategoricalFeature(rng.integers(6, size=(20, 3), dtype=np.int32), rng.random((20, 3), np.float32))
    table = keras.Variable(rng.standard_normal((feature.cardinality, 4), np.float32))
    backend = TensorFlowBackend("CPU", 1, xla, mixed_precision=False, strategy=tf.distribute.get_strategy())

    with tf.GradientTape() as tape:
        bags = backend.sum_weighted_rows(table, feature.indices, feature.weights)
    gradient = tf.convert_to_tensor(tape.gradient(bags, table.value))

    np.testing.assert_allclose(bags, feature.to_matrix() @ table.numpy(), atol=1e-5)
    np.testing.assert_allclose(gradient, feature.to_matrix().T @ np.ones((20, 4)), atol=1e-5)
