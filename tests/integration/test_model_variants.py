"""Tests specific to `gru`, `neumf`, `latent`, `topics` and `random`, on data with planted structure."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from dujour.core.array_utils import l2_normalize
from dujour.data.ingest.batch_writer import ingest_batch
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog
from dujour_trainers.data.sessions import read_sessions
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.registry import get_settings_class, get_trainer_class
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend
from tests.support.helpers import RUN_DAY, create_workspace, get_day, write_word_vectors
from tests.unit.features.test_features import compute_features_at

pytestmark = pytest.mark.slow


def write_snapshot(root, events, places=None):
    """Write a training snapshot and return its catalog. Events without a timestamp are one minute apart."""
    workspace = create_workspace(root, places="" if places is None else "places.csv")
    events = pd.DataFrame(events)
    timestamps = pd.Timestamp(get_day(-20)) + pd.to_timedelta(np.arange(len(events)), "min")
    pd.DataFrame({"timestamp": timestamps, **events}).to_csv(root / "logs" / "a.csv", index=False)
    pd.DataFrame(places).to_csv(root / "places.csv", index=False)
    assert not ingest_batch(workspace).quarantined
    compute_features_at(workspace, RUN_DAY).write_tables(root / "snapshot")
    return TrainingCatalog.from_snapshot(root / "snapshot")


class TrainedModel:
    def __init__(self, catalog, model, **settings):
        keras.utils.set_random_seed(0)
        trainer_class = get_trainer_class(model)
        self.ids = catalog.place_ids.to_pylist()
        self.trainer = trainer_class(
            get_settings_class(model)(**settings),
            catalog,
            0,
            lambda step, metrics: None,
            TensorFlowBackend.from_settings,
        )
        self.trainer.fit(
            self.trainer.read_likes(catalog.directory),
            TimeBudget(np.inf),
            Checkpoint(catalog.directory / "none", np.inf),
        )
        self.servable = self.trainer.build_servable()
        self.unit_vectors = pd.DataFrame(l2_normalize(self.servable.place_vectors[:, :-1]), self.ids)

    def to_index_tensor(self, places):
        return tf.constant([[self.ids.index(place_id) + 1 for place_id in places]])

    def encode(self, *history):
        return {
            name: output[0].numpy()
            for name, output in self.servable.encoder.call(self.to_index_tensor(history), tf.constant([0])).items()
        }

    def score_places(self, *history):
        stage = self.servable.second_stage
        if stage:
            scores = stage.scorer.call(self.to_index_tensor(history), None, self.to_index_tensor(self.ids))["score"][
                0
            ].numpy()
        else:
            scores = self.servable.place_vectors @ self.encode(*history)["query"]
        return pd.Series(scores, self.ids).drop(list(history)).sort_values(ascending=False)


def test_read_sessions_splits_by_session_id_or_time_gap(tmp_path):
    rows = "u,a,09:00,,|u,b,09:20,,|u,c,09:55,,|u,d,10:00,1,|u,e,15:00,1,"
    rows += "|v,a,10:01,1,|,b,11:00,2,|,a,11:01,2,|,c,11:02,2,dislike"
    events = pd.DataFrame(
        [row.split(",") for row in rows.split("|")], columns=["user_id", "place_id", "timestamp", "session_id", "event"]
    )
    catalog = write_snapshot(tmp_path, events.assign(timestamp=f"{RUN_DAY} " + events["timestamp"]))
    histories = read_sessions(
        catalog.directory, catalog, LikeDataset.from_snapshot(catalog.directory, catalog), 30
    ).histories
    sessions = (
        "".join(catalog.place_ids.take(indices - 1).to_pylist())
        for indices in np.split(histories.places, histories.starts[1:-1])
    )
    assert sorted(sessions) == ["a", "ab", "ba", "c", "de"]


@pytest.mark.parametrize("loss", ["cross_entropy", "bpr", "top1"])
def test_gru_learns_sequence_from_anonymous_sessions(tmp_path, loss):
    starts = np.random.default_rng(0).integers(40, size=600)
    events = [
        {"user_id": "", "session_id": session_id, "place_id": f"p{(start + index) % 40}"}
        for session_id, start in enumerate(starts)
        for index in range(4)
    ]
    model = TrainedModel(write_snapshot(tmp_path, events), "gru", loss=loss, steps=120, batch_events=512, hidden=32)
    assert (
        np.mean([model.score_places(f"p{index}", f"p{index + 1}").index[0] == f"p{index + 2}" for index in range(38)])
        > 0.9
    )
    assert model.servable.max_history == 3


def generate_group_visits(group_count=4, user_count=400, visits_per_user=6, places_per_group=15):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"user_id": user, "place_id": f"{user % group_count}-{place}"}
        for user in range(user_count)
        for place in rng.permutation(places_per_group)[:visits_per_user]
    )


@pytest.mark.parametrize("halves", ["factors", "perceptron"])
def test_each_neumf_branch_learns_planted_group(tmp_path, halves):
    model = TrainedModel(
        write_snapshot(tmp_path, generate_group_visits()), "neumf", halves=halves, steps=400, batch_events=512
    )
    assert (model.servable.second_stage is None) == (halves == "factors")
    for group in "0123":
        assert {place[0] for place in model.score_places(f"{group}-1", f"{group}-2").index[:8]} == {group}


@pytest.mark.parametrize("column", ["description", "vector", "provider"])
def test_latent_matches_cold_advert_to_article_and_user_by_content(tmp_path, column):
    rng = np.random.default_rng(0)
    ids = [f"{group}-{place}" for group in range(4) for place in [*range(15), "advert"]]
    content = {
        "description": [f"topic{place_id[0]} filler{rng.integers(5)}" for place_id in ids],
        "vector": ["|".join(map(str, np.eye(8)[int(place_id[0])] + rng.normal(0, 0.1, 8))) for place_id in ids],
        "provider": [f"firm {place_id[0]}" for place_id in ids],
    }
    catalog = write_snapshot(tmp_path, generate_group_visits(), {"place_id": ids, column: content[column]})
    words_path = write_word_vectors(
        tmp_path / "words.txt", [f"{word}{index}" for word in ("topic", "filler") for index in range(5)]
    )
    model = TrainedModel(catalog, "latent", words=words_path, steps=100, batch_events=512)
    adverts = model.unit_vectors.filter(like="advert", axis=0)
    for group in "0123":
        user_embedding = model.encode(f"{group}-1", f"{group}-2")["taste"]
        for vector in (model.unit_vectors.loc[f"{group}-3"], user_embedding):
            cosines = adverts @ vector
            assert cosines.pop(f"{group}-advert") > cosines.max() + 0.1


def test_latent_weights_conversion_by_conversion_weight(tmp_path):
    final_events = [("bought", "conversion"), ("clicked", "click")]
    events = [
        {"user_id": user, "place_id": place, "event": event}
        for user in range(600)
        for place, event in [("start", "visit"), final_events[user % 2]]
    ]
    scores = TrainedModel(
        write_snapshot(tmp_path, events), "latent", conversion_weight=3, steps=200, batch_events=512
    ).score_places("start")
    assert np.exp(scores["bought"] - scores["clicked"]) == pytest.approx(3, rel=0.25)


def test_topics_ranks_most_frequent_topic_first_and_diversifies(tmp_path):
    topics = {
        "a": ("선거 후보 투표 결과 개표", 60),
        "b": ("match goal league striker cup", 25),
        "c": ("rain storm wind flood cold", 8),
    }
    rng = np.random.default_rng(0)
    places = [
        {"place_id": f"{topic}{index}", "name": " ".join(["the news", *rng.permutation(words.split())[:4]])}
        for topic, (words, count) in topics.items()
        for index in range(count)
    ]
    model = TrainedModel(write_snapshot(tmp_path, {"user_id": ["u"], "place_id": ["c0"]}, places), "topics")
    assert "".join(place[0] for place in model.score_places("c0").index[:4]) == "aaba"


def test_random_lists_differ_by_user_and_cover_places_uniformly(tmp_path):
    model = TrainedModel(write_snapshot(tmp_path, generate_group_visits(places_per_group=50)), "random")
    histories = np.random.default_rng(0).integers(1, 201, (4000, 3), np.int32)
    queries = model.servable.encoder.call(tf.constant(histories), None)["query"].numpy()
    lists = np.argsort(-queries @ model.servable.place_vectors.T)[:, :10]
    assert len(np.unique(lists, axis=0)) > 3500
    impression_counts = np.bincount(lists.ravel(), minlength=200)
    assert impression_counts.min() > 140
    assert impression_counts.max() < 260
