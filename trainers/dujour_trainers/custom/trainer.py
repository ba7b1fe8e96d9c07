"""Trains a custom model in a training job, checks its result, and converts it to a servable model."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dujour.core.errors import DujourError
from dujour.registry.artifacts import EVAL_MODEL, WINDOW_MODEL
from dujour_trainers.custom.interface import EmbeddingModel, Embeddings
from dujour_trainers.custom.loading import describe_model_class, get_class_path, report_model_errors
from dujour_trainers.custom.training_data import TrainingData
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.popular import RegionEncoder
from dujour_trainers.networks.base import look_up_history
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.checkpoint import Checkpoint

MAX_HISTORY = 1024
MAX_WIDTH = 4096
_SAMPLE_LENGTH = 8
_RELATIVE_TOLERANCE = 1e-3
_ENCODER_HINT = "Use only `keras.ops` and layers that `fit` has built, and allow any batch size and length."


class CustomEncoder(keras.layers.Layer):
    """Looks up a history in `history_embeddings` [places, any], and encodes it with `model.encode_history`."""

    def __init__(self, model: EmbeddingModel, history_embeddings: np.ndarray) -> None:
        super().__init__()
        self._model = model
        self.table = keras.Variable(np.pad(history_embeddings, ((1, 0), (0, 0))), trainable=False)

    def compute_query(self, history: Tensor) -> Tensor:
        embeddings, mask = look_up_history(self.table, history[:, -self._model.max_history :])
        return ops.cast(self._model.encode_history(embeddings[:, :-1], mask), "float32")

    def call(self, history: Tensor, region: Tensor) -> dict[str, Tensor]:
        is_known = ops.any(ops.logical_and(history > 0, history < self.table.shape[0]), axis=1, keepdims=True)
        query = ops.where(is_known, self.compute_query(history), 0.0)  # The mean of an empty history is NaN.
        return {"query": ops.pad(query, ((0, 0), (0, 1)), constant_values=1), "taste": query}


class CustomTrainer(Trainer):
    """Fits a new instance of `model_class` in every stage. The stages get equal parts of the time budget."""

    def __init__(self, model_class: type[EmbeddingModel], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model_class = model_class

    def _build_error(self, defect: str, hint: str) -> DujourError:
        return DujourError(f"The model {describe_model_class(self._model_class)} {defect}.", hint)

    def _convert_array(self, name: str, values: Any, dimension_count: int) -> np.ndarray:
        """Return `Embeddings.NAME` as a float32 array, after checking its shape and values."""
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(values, np.float32)
        except (TypeError, ValueError):
            defect = f"returned `{name}` as a {type(values).__name__} that is not a dense array of numbers"
            raise self._build_error(defect, "Convert it to a NumPy array, for example with `toarray()`.") from None
        place_count = len(self.catalog.place_ids)
        if array.ndim != dimension_count or len(array) != place_count or not 0 < array[0].size <= MAX_WIDTH:
            expected_shape = f"({place_count}, 1 to {MAX_WIDTH})" if dimension_count == 2 else f"({place_count},)"
            raise self._build_error(
                f"returned `{name}` of shape {array.shape}, expected {expected_shape}",
                "Return one row for each row of `data.places`, including the places with no likes.",
            )
        invalid_rows = np.flatnonzero(~np.isfinite(array).reshape(place_count, -1).all(axis=1))
        if len(invalid_rows):
            raise self._build_error(
                f"returned NaN or infinity in {len(invalid_rows):,} of {place_count:,} rows of `{name}`, "
                f"first in row {invalid_rows[0]}",
                "Fill missing attributes, check for a division by zero at places with no likes, or lower the "
                "learning rate.",
            )
        return array

    def _validate_encoder(self, encoder: CustomEncoder, sample_places: np.ndarray, width: int) -> None:
        """Trace `encode_history`, and run it on histories of `sample_places`, alone and padded in a batch."""
        batch = np.stack([sample_places, sample_places, sample_places[::-1]])
        batch[0, :-2] = 0
        with report_model_errors(get_class_path(self._model_class), "in `encode_history`", _ENCODER_HINT):
            traced_function = tf.function(encoder.compute_query, autograph=False).get_concrete_function(
                tf.TensorSpec([None, None], tf.int32)
            )
            queries = traced_function(tf.constant(batch)).numpy()
            single_query = traced_function(tf.constant(batch[:1, -2:])).numpy()
        if any("PyFunc" in operation.type for operation in traced_function.graph.get_operations()):
            raise self._build_error("calls Python in `encode_history`, which a SavedModel cannot", _ENCODER_HINT)
        if queries.shape != (len(batch), width) or single_query.shape != (1, width):
            raise self._build_error(
                f"returned the shape {queries.shape} from `encode_history`, expected {(len(batch), width)}",
                "Return one query per history, with the width of `Embeddings.places`.",
            )
        if not np.isfinite(queries).all():
            raise self._build_error("returned NaN or infinity from `encode_history`", "Check for a division by zero.")
        if not np.allclose(queries[0], single_query[0], rtol=0, atol=_RELATIVE_TOLERANCE * np.abs(queries).max()):
            raise self._build_error(
                "returns a query from `encode_history` that depends on the padding or on the rest of the batch",
                "Ignore the positions where `mask` is false, reduce over axis 1 only, and disable dropout.",
            )

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        stage = self.stage
        stage_count = 1 + (stage.root_snapshot / EVAL_MODEL).is_dir() + (stage.name == WINDOW_MODEL)
        self._stage_seconds = budget.seconds / stage.deadline_fraction / stage_count
        self.fine_tune(likes, 0, budget)

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        place_count = len(self.catalog.place_ids)
        if not len(likes.timestamps):  # An early cutoff of a short log.
            self._servable = ServableModel(RegionEncoder(np.zeros((1, 2))), np.zeros((place_count, 2)), max_history=1)
            return
        seed = int(self.rng.integers(2**31))
        data = TrainingData(self.stage.snapshot, self.catalog, likes, seed, self._stage_seconds, self.report_metrics)
        with report_model_errors(get_class_path(self._model_class), "in `fit`"):
            model = self._model_class(self.settings)
            embeddings = model.fit(data)
        if not isinstance(embeddings, Embeddings):
            defect = f"returned a {type(embeddings).__name__} from `fit`"
            raise self._build_error(defect, "Return `Embeddings(array)`, where the array has one row per place.")
        if not (isinstance(model.max_history, int) and 1 <= model.max_history <= MAX_HISTORY):
            defect = f"has `max_history` = {model.max_history!r}"
            raise self._build_error(defect, f"Set it to an integer from 1 to {MAX_HISTORY}.")
        places = self._convert_array("places", embeddings.places, 2)
        biases = np.zeros(place_count, np.float32) if embeddings.biases is None else embeddings.biases
        history = places if embeddings.history is None else self._convert_array("history", embeddings.history, 2)
        place_vectors = np.column_stack([places, self._convert_array("biases", biases, 1)])
        encoder = CustomEncoder(model, history)
        self._validate_encoder(encoder, np.resize(likes.histories.places, _SAMPLE_LENGTH), places.shape[1])
        self._servable = ServableModel(encoder, place_vectors, model.max_history)
        self.details["width"] = places.shape[1]

    def build_servable(self) -> ServableModel:
        return self._servable
