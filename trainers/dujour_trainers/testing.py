"""The contract tests of a custom model, for a team to inherit in its own pytest suite. See docs/custom-models.md."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf

from dujour.core.settings import AttributeSettings
from dujour.snapshot.generated import CLUSTER_COUNT, PLACE_COUNT, get_cluster, write_generated_snapshot
from dujour.snapshot.training_job import MODEL_DIRECTORY
from dujour_trainers.custom import EmbeddingModel
from dujour_trainers.custom.loading import parse_model_settings, validate_model_class
from dujour_trainers.custom.trainer import CustomTrainer
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.export import export_model
from dujour_trainers.models.base import ServableModel, TimeBudget
from dujour_trainers.stages import TrainingStage
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend

__all__ = ["ModelContract"]

_LIST_LENGTH = 10
_HISTORIES_PER_CLUSTER = 10
_HISTORY_LENGTH = 5


def _sample_histories() -> np.ndarray:
    """Return 1-based histories of users that are not in the training data, each within one cluster."""
    rng = np.random.default_rng(1)
    places = np.arange(PLACE_COUNT)
    clusters = np.arange(CLUSTER_COUNT).repeat(_HISTORIES_PER_CLUSTER)
    histories = [rng.choice(places[get_cluster(places) == cluster], _HISTORY_LENGTH, False) for cluster in clusters]
    return np.array(histories, np.int32) + 1


def _compute_scores(model: ServableModel, histories: np.ndarray) -> np.ndarray:
    """Return the scores [histories, places]."""
    queries = model.encoder.call(tf.constant(histories), tf.zeros(len(histories), tf.int32))["query"]
    return np.asarray(queries) @ model.place_vectors.T


class ModelContract:
    """Trains `model` on generated data in which each user likes the places of one cluster, and tests the result.

    Every test also fails on an error that would fail a training job, such as a wrong shape or a NaN.

    Attributes:
        model: The subclass of EmbeddingModel to test.
        settings: The values of its recipe.
        place_attributes: The type of each attribute of places that it reads, as in `[attributes.places]`.
        user_attributes: The same for users.
        min_precision: The fraction of recommended places that must be in the user's cluster. Chance is 0.125.
    """

    model: type[EmbeddingModel]
    settings: Mapping[str, Any] = {}
    place_attributes: Mapping[str, str] = {}
    user_attributes: Mapping[str, str] = {}
    min_precision = 0.8

    @classmethod
    def _train_model(cls, snapshot_directory: Path, **data_options: int) -> tuple[ServableModel, TrainingCatalog]:
        validate_model_class(cls.model)
        attributes = AttributeSettings.model_validate({"places": cls.place_attributes, "users": cls.user_attributes})
        write_generated_snapshot(snapshot_directory, attributes, **data_options)
        catalog = TrainingCatalog.from_snapshot(snapshot_directory)
        settings = parse_model_settings(cls.model, cls.settings)
        keras.utils.set_random_seed(0)
        trainer = CustomTrainer(cls.model, settings, catalog, 0, lambda *_: None, TensorFlowBackend.from_settings)
        trainer.stage = TrainingStage(MODEL_DIRECTORY, snapshot_directory, snapshot_directory, {}, 1)
        checkpoint = Checkpoint(snapshot_directory / "unused.checkpoint", math.inf)
        trainer.fit(trainer.read_likes(snapshot_directory), TimeBudget(math.inf), checkpoint)
        return trainer.build_servable(), catalog

    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls, tmp_path_factory: pytest.TempPathFactory) -> tuple[ServableModel, TrainingCatalog]:
        return cls._train_model(tmp_path_factory.mktemp("snapshot"))

    def test_recommends_places_of_the_users_cluster(self, trained: tuple[ServableModel, TrainingCatalog]) -> None:
        histories = _sample_histories()
        scores = _compute_scores(trained[0], histories)
        np.put_along_axis(scores, histories - 1, -np.inf, axis=1)
        top_places = np.argsort(-scores, axis=1, kind="stable")[:, :_LIST_LENGTH]

        precision = np.mean(get_cluster(top_places) == get_cluster(histories[:, :1] - 1))

        assert precision >= self.min_precision, (
            f"{precision:.0%} of the recommended places are in the user's cluster, expected {self.min_precision:.0%}. "
            "Check that row i of the embeddings belongs to row i of `data.places`."
        )

    def test_same_seed_gives_same_scores(self, trained: tuple[ServableModel, TrainingCatalog], tmp_path: Path) -> None:
        retrained_model, _ = self._train_model(tmp_path)

        first_scores, second_scores = (
            _compute_scores(model, _sample_histories()) for model in (trained[0], retrained_model)
        )

        tolerance = 0.01 * np.abs(first_scores).max()
        assert np.allclose(first_scores, second_scores, atol=tolerance), "Seed every generator with `data.seed`."

    def test_trains_when_most_places_have_no_likes(self, tmp_path: Path) -> None:
        model, _ = self._train_model(tmp_path, user_count=40, likes_per_user=2)

        assert np.isfinite(_compute_scores(model, _sample_histories())).all(), "A score is NaN or infinite."

    def test_saved_model_gives_same_scores(
        self, trained: tuple[ServableModel, TrainingCatalog], tmp_path: Path
    ) -> None:
        model, catalog = trained
        export_model(model, catalog, tmp_path / "model")
        histories = _sample_histories()
        padded_histories = np.pad(histories, ((0, 0), (3, 0)))

        saved_model = tf.saved_model.load(str(tmp_path / "model"))
        outputs = saved_model.encode(padded_histories, np.zeros(len(histories), "i4"))

        expected_scores = _compute_scores(model, histories)
        scores = outputs["query"].numpy() @ np.load(tmp_path / "model" / "place_vectors.npy").T
        assert np.allclose(scores, expected_scores, atol=1e-3 * np.abs(expected_scores).max()), (
            "The SavedModel's scores differ. `encode_history` must depend on its arguments and its weights only."
        )
