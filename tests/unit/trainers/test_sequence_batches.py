"""Tests the batch sampler against plain Python, with dynamic shapes and with XLA's static ones."""

import itertools
from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.index_ops import count_less_equal, generate_random_integers
from dujour_trainers.data.objectives import MASK_INDEX, build_next_place_examples, create_masked_objective
from dujour_trainers.data.packed_log import BatchShape, NegativeDistribution, PackedLog
from dujour_trainers.data.sequence_batches import BatchSampler

BATCH_SHAPE = BatchShape(row_count=6, sequence_length=7, shard_count=2)
NEGATIVE_COUNT = 5
MAX_USER_COUNT = 12
MAX_HISTORY_LENGTH = 60
LENGTHS_STRATEGY = st.lists(st.integers(0, MAX_HISTORY_LENGTH), min_size=1, max_size=MAX_USER_COUNT).filter(
    lambda lengths: max(lengths) > 1
)
OBJECTIVES = {"next": build_next_place_examples, "masked": create_masked_objective(0.3, 0.6, 0.5)}


def pack_histories(lengths):
    """Return a log and its negative distribution. Like i of user u is place 100 * u + i + 1, with that weight.

    Its timestamp is the square of the place.
    """
    places = np.array([100 * user + index + 1 for user, length in enumerate(lengths) for index in range(length)])
    likes = LikeDataset(RaggedHistories(places, np.cumsum([0, *lengths])), places**2, None, sample_weights=places)
    log = PackedLog.from_likes(likes, BATCH_SHAPE, 0, min_capacity=MAX_USER_COUNT * MAX_HISTORY_LENGTH)
    like_counts = np.bincount(places, minlength=100 * MAX_USER_COUNT)
    arrays = (log, NegativeDistribution.from_counts(like_counts, NEGATIVE_COUNT, 0.5))
    return tf.nest.map_structure(tf.constant, arrays)


@cache
def compile_sampler(objective_name, skip_liked, xla):
    sampler = BatchSampler(BATCH_SHAPE, OBJECTIVES[objective_name], NEGATIVE_COUNT, skip_liked, static_shapes=xla)
    return tf.function(sampler.sample_batch, jit_compile=xla, autograph=False)


def sample_batch(arrays, step, objective_name="next", skip_liked=True, xla=False):
    batch = compile_sampler(objective_name, skip_liked, xla)(*arrays, tf.constant(step))
    return tf.nest.map_structure(np.asarray, batch)


@settings(deadline=None, derandomize=True)
@given(LENGTHS_STRATEGY, st.integers(0, 50))
def test_next_place_targets_follow_their_inputs_and_have_their_weights(lengths, step):
    batch = sample_batch(pack_histories(lengths), step)

    target_count = sum(len(shard.targets) for shard in batch.shards)
    for shard in batch.shards:
        inputs = batch.rows[shard.inputs]
        is_same_history = np.diff(inputs) == 1
        np.testing.assert_array_equal(np.diff(shard.segment_ids) == 0, is_same_history)
        np.testing.assert_array_equal(shard.positions, np.flatnonzero(np.pad(is_same_history, ((0, 0), (0, 1)))))
        np.testing.assert_array_equal(batch.rows[shard.targets], inputs.ravel()[shard.positions] + 1)
        np.testing.assert_array_equal(shard.gaps.ravel()[shard.positions], 2 * batch.rows[shard.targets] - 1)
        np.testing.assert_allclose(shard.weights, batch.rows[shard.targets] / target_count, rtol=1e-5)


@settings(deadline=None, derandomize=True)
@given(LENGTHS_STRATEGY, st.integers(0, 50))
def test_masked_objective_replaces_exactly_its_targets(lengths, step):
    arrays = pack_histories(lengths)
    batch = sample_batch(arrays, step, "masked")
    unmasked_batch = sample_batch(arrays, step)

    for shard, unmasked_shard in zip(batch.shards, unmasked_batch.shards, strict=True):
        inputs = batch.rows[shard.inputs].ravel()
        np.testing.assert_array_equal(shard.positions, np.flatnonzero(inputs == MASK_INDEX))
        inputs[shard.positions] = batch.rows[shard.targets]
        np.testing.assert_array_equal(inputs, unmasked_batch.rows[unmasked_shard.inputs].ravel())


def test_masked_objective_has_its_probabilities():
    arrays = pack_histories([10] * MAX_USER_COUNT)
    shards = [shard for step in range(300) for shard in sample_batch(arrays, step, "masked").shards]

    is_masked = np.concatenate([shard.inputs for shard in shards]) == MASK_INDEX
    is_segment_end = np.diff(np.concatenate([shard.segment_ids for shard in shards]), append=-1) != 0
    assert is_masked[~is_segment_end].mean() == pytest.approx(0.3, abs=0.02)
    assert is_masked[is_segment_end].mean() == pytest.approx(0.6, abs=0.04)
    assert np.mean([shard.is_causal for shard in shards]) == 0.5


@pytest.mark.parametrize("skip_liked", [True, False])
@settings(deadline=None, derandomize=True)
@given(LENGTHS_STRATEGY, st.integers(0, 50))
def test_exclusion_mask_covers_target_and_optionally_earlier_likes(skip_liked, lengths, step):
    batch = sample_batch(pack_histories(lengths), step, skip_liked=skip_liked)

    is_valid = batch.log_sampling_probabilities <= 0
    negatives = batch.rows[batch.negatives][is_valid]
    for shard in batch.shards:
        targets = batch.rows[shard.targets][:, None]
        is_liked = (negatives // 100 == targets // 100) & (negatives <= targets)
        expected_mask = is_liked if skip_liked else negatives == targets
        np.testing.assert_array_equal(shard.exclusion_mask[:, is_valid], expected_mask)


@settings(deadline=None, derandomize=True)
@given(LENGTHS_STRATEGY, st.integers(0, 50))
def test_static_batch_is_the_dynamic_batch_with_padding(lengths, step):
    arrays = pack_histories(lengths)
    dynamic_batch = sample_batch(arrays, step, "masked")
    static_batch = sample_batch(arrays, step, "masked", xla=True)

    for static_values, dynamic_values in zip(*map(tf.nest.flatten, (static_batch, dynamic_batch)), strict=True):
        np.testing.assert_allclose(static_values[: len(dynamic_values)], dynamic_values, rtol=1e-6)
    assert (static_batch.rows[len(dynamic_batch.rows) :] == dynamic_batch.rows[-1]).all()
    for static_shard, dynamic_shard in zip(static_batch.shards, dynamic_batch.shards, strict=True):
        assert len(static_shard.weights) == static_shard.inputs.size
        assert not static_shard.weights[len(dynamic_shard.weights) :].any()


def test_each_epoch_has_every_like_once_in_different_batches():
    steps_per_epoch = 10
    arrays = pack_histories([42] * 10 + [1])
    batches = (sample_batch(arrays, step) for step in range(3 * steps_per_epoch))
    inputs = np.array([[batch.rows[shard.inputs] for shard in batch.shards] for batch in batches])

    expected_places = [100 * user + index + 1 for user, index in itertools.product(range(10), range(42))]
    assert np.sort(inputs.reshape(3, -1)).tolist() == [expected_places] * 3
    assert len({frozenset(batch_inputs.ravel()) for batch_inputs in inputs}) == len(inputs)


def test_negative_sampling_frequencies_match_log_probabilities():
    distribution = NegativeDistribution.from_counts(np.array([0, 0, *range(1, 40), 0]), NEGATIVE_COUNT, 0.5)
    sample_negatives = tf.function(
        lambda step: distribution.sample_negatives(generate_random_integers(7, step, NEGATIVE_COUNT), False),
        autograph=False,
    )

    places, corrections = map(np.asarray, tf.map_fn(sample_negatives, tf.range(3000), (tf.int32, tf.float32)))

    frequencies = np.bincount(places[corrections <= 0], minlength=42) / 3000
    assert not frequencies[[0, 1, 41]].any()
    np.testing.assert_allclose(frequencies, np.exp(distribution.log_sampling_probabilities), atol=0.03)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=17))
def test_unrolled_binary_search_equals_searchsorted(values):
    sorted_values = np.sort(values).astype(np.int32)
    limits = np.arange(-1, 11, dtype=np.int32)

    counts = count_less_equal(sorted_values, limits, static_shapes=True)

    np.testing.assert_array_equal(counts, np.searchsorted(sorted_values, limits, side="right"))
