"""Tests the time gaps of a history, from the like times to the exported signatures."""

import math

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from dujour.core.like_gaps import DEFAULT_GAP_SECONDS, GAP_BOUNDS, UNKNOWN_GAP, compute_gaps
from dujour.core.ragged_array import RaggedHistories
from dujour.core.settings import AttributeSettings
from dujour.data.journal.interactions import Interaction
from dujour.inference.export_validation import validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.ranking.history import build_user_history
from dujour.ranking.model_inputs import InputBuilder, UserContext
from dujour.registry.artifacts import ModelInfo
from dujour.snapshot.generated import write_generated_snapshot
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog
from dujour_trainers.export import export_model
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.registry import get_settings_class, get_trainer_class
from dujour_trainers.networks.gap_embeddings import GapEmbeddings
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend

DAY = 86_400


def test_gaps_are_rounded_down_and_the_last_ends_at_the_request():
    assert compute_gaps([100, 100, 103, 90, 90 + 8 * DAY], 190 + 8 * DAY, 0) == [0, 2, 0, 7 * DAY, 64]
    assert compute_gaps([], 5, 0) == []


def test_gaps_of_an_idle_user_stop_changing_after_the_default_time():
    rng = np.random.default_rng(0)
    trained_until = 100 * DAY
    for _ in range(100):
        liked_at = np.sort(rng.integers(trained_until, size=5)).tolist()
        request_time = trained_until + DEFAULT_GAP_SECONDS + int(rng.integers(1000 * DAY))
        assert compute_gaps(liked_at, request_time, trained_until) == compute_gaps(liked_at, None, trained_until)


def test_training_and_serving_give_the_same_buckets():
    rng = np.random.default_rng(0)
    timestamps = np.cumsum(np.exp(rng.uniform(-1, 17, 200)).astype(np.int64))
    likes = LikeDataset(RaggedHistories(np.ones(200, np.int32), np.array([0, 0, 200])), timestamps, np.zeros(2))

    *training_gaps, last_gap = likes.compute_gaps()

    serving_gaps = compute_gaps(timestamps[:-1].tolist(), timestamps[-1], timestamps[-1])
    assert serving_gaps == [max(bound for bound in GAP_BOUNDS if bound <= gap) for gap in training_gaps]
    assert last_gap == UNKNOWN_GAP


def test_gaps_skip_unknown_places_and_follow_posted_likes():
    stored_features = {"liked": ["a", "b", "gone"], "liked_at": [0, 10, 20], "seen": ["a", "b", "gone"]}
    history = build_user_history(stored_features, [Interaction("a", timestamp=50)], lambda place_ids: [], (1, 5), 10)
    builder = InputBuilder(ModelInfo(max_history=5, regions=[], trained_until=20), {"a": 0, "b": 1}, ())

    inputs = builder.index_inputs([UserContext.from_history(history, time=55), UserContext(["a"])])

    assert inputs.histories == [[2, 1], [1]]
    assert inputs.gaps == [[32, 4], [UNKNOWN_GAP]]


def test_constant_gaps_get_no_embeddings():
    assert GapEmbeddings.from_gaps(np.array([60] * 1000 + [5, UNKNOWN_GAP]), 4, False) is None


def test_untrained_gaps_share_the_nearest_trained_embedding():
    embeddings = GapEmbeddings.from_gaps(np.repeat([0, DAY], [100, 200]), 1, False)
    embeddings.table.assign([[1], [2]])

    outputs = embeddings.call(tf.zeros((1, 4, 1)), tf.constant([[3, 5000, 100 * DAY, UNKNOWN_GAP]]))

    assert outputs.numpy().ravel().tolist() == [1, 2, 2, 2]


def build_gap_dependent_likes():
    """Return walks on places 1 to 20, which step one place forward after a minute, and seven after a day."""
    rng = np.random.default_rng(0)
    is_short_gap = rng.random((1500, 3)) < 0.5
    places = (rng.integers(20, size=(1500, 1)) + np.where(is_short_gap, 1, 7).cumsum(1)) % 20 + 1
    timestamps = np.where(is_short_gap, 60, DAY).cumsum(1)
    histories = RaggedHistories(places.ravel().astype(np.int32), np.arange(0, places.size + 1, 3))
    return LikeDataset(histories, timestamps.ravel(), np.zeros(1500, np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["bert", "sasrec", "youtube"])
def test_exported_model_predicts_from_the_time_of_the_request(tmp_path, model_name):
    write_generated_snapshot(tmp_path, AttributeSettings())
    catalog = TrainingCatalog.from_snapshot(tmp_path)
    keras.utils.set_random_seed(0)
    settings = get_settings_class(model_name)(
        steps=300, width=32, max_length=6, batch_events=192, negatives=20, learning_rate=0.01, dropout=0, trend=False
    )
    trainer = get_trainer_class(model_name)(settings, catalog, 0, lambda *_: None, TensorFlowBackend.from_settings)
    trainer.fit(build_gap_dependent_likes(), TimeBudget(math.inf), Checkpoint(tmp_path / "unused", math.inf))
    export_model(trainer.build_servable(), catalog, tmp_path / "model")
    model = LoadedModel(tmp_path / "model")
    validate_export(model)
    liked = catalog.place_ids.take(pa.array([2, 3])).to_pylist()

    queries = model.encode([UserContext(liked, liked_at=[0, 60], time=time) for time in (120, 60 + DAY)]).queries

    scores = queries @ model.place_vectors[:20].T
    scores[:, [2, 3]] = -np.inf
    assert scores.argmax(1).tolist() == [4, 10]
    untimed_signature = tf.saved_model.load(str(tmp_path / "model")).signatures["encode"]
    untimed_outputs = untimed_signature(history=tf.constant([[3, 4]]), region=tf.constant([0]))
    np.testing.assert_allclose(untimed_outputs["query"], model.encode([UserContext(liked)]).queries, atol=1e-5)
