"""The public interface of custom models. See docs/custom-models.md. Importing it does not import TensorFlow."""

from dujour_trainers.custom.interface import EmbeddingModel, Embeddings, ModelSettings
from dujour_trainers.custom.training_data import TrainingData

__all__ = ["EmbeddingModel", "Embeddings", "ModelSettings", "TrainingData"]
