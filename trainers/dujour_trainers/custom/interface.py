"""The base class of a custom model, its settings and its result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from dujour.core.base_model import FrozenModel
from dujour_trainers.custom.training_data import TrainingData


class ModelSettings(FrozenModel):
    """The base class of a model's settings: a pydantic model whose fields are the keys of its recipe."""


@dataclass(frozen=True)
class Embeddings:
    """The result of training. Row i of each array belongs to row i of `TrainingData.places`.

    A place's score is `query @ places[i] + biases[i]`.

    Attributes:
        places: [places, width]. Similar places are found by the cosine of these rows.
        biases: [places]. By default they are zero.
        history: [places, any], the vectors that represent places in a user's history. By default they are `places`.
    """

    places: ArrayLike
    biases: ArrayLike | None = None
    history: ArrayLike | None = None


class EmbeddingModel(ABC):
    """A retrieval model that a recipe names as `model = "package.module:Class"`.

    A subclass implements `fit`. It may also declare a nested class `Settings`, set `max_history`, and override
    `encode_history`. Each call of `fit` is on a new instance.

    Attributes:
        settings: The recipe's values, as an instance of `Settings`.
        max_history: The number of a user's latest likes that `encode_history` receives, from 1 to 1,024.
    """

    Settings: type[ModelSettings] = ModelSettings
    max_history: int = 50

    def __init__(self, settings: ModelSettings | None = None) -> None:
        self.settings: Any = self.Settings() if settings is None else settings

    @abstractmethod
    def fit(self, data: TrainingData) -> Embeddings:
        """Train from scratch on `data`, and return an embedding for every place, including those with no likes."""

    def encode_history(self, embeddings: Any, mask: Any) -> Any:
        """Return each user's query, of shape [batch, width]. By default it is the mean of `embeddings`.

        This method is traced into the release's SavedModel, so it must use `keras.ops`, Keras layers that `fit` has
        built, or TensorFlow. The query is also the user's embedding.

        Args:
            embeddings: float32 [batch, length, any], the rows of `Embeddings.history` of the user's likes, oldest
                first and left-padded with zeros. `length` varies between calls.
            mask: bool [batch, length], false at padding.
        """
        from keras import ops

        return ops.sum(embeddings, axis=1) / ops.sum(ops.cast(mask, "float32"), axis=1, keepdims=True)
