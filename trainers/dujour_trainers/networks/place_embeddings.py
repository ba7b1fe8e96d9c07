"""The three embeddings of a place: by id, by category and declared attributes, and by location."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from dujour_trainers.data.categorical_features import CategoricalFeature, impute_cold_embeddings, map_in_batches
from dujour_trainers.networks.base import PlaceEmbeddingParts
from dujour_trainers.networks.layers import Tensor


class PlaceAttributes(NamedTuple):
    """The input features of a batch of places."""

    categorical_features: tuple[tuple[Tensor, Tensor], ...]  # the indices and the weights of each feature
    content_vectors: Tensor

    def select_places(self, indices: Tensor) -> "PlaceAttributes":
        return keras.tree.map_structure(lambda values: ops.take(values, indices, axis=0), self)


class PlaceEmbeddings:
    def __init__(
        self,
        initial_table: np.ndarray,
        features: Sequence[CategoricalFeature],
        content_vectors: np.ndarray,
        attribute_features: Sequence[CategoricalFeature],
        embedding_bag_fn: Callable[[keras.Variable, Tensor, Tensor], Tensor],
        device_copy_fn: Callable[[np.ndarray], Tensor],
    ) -> None:
        """Create the embedding tables.

        Args:
            initial_table: [places + 1, embedding_dim + 1], the id embeddings followed by each place's prior.
            features: The category feature and the location feature.
            content_vectors: [places + 1, content_dim], which are not trained.
            attribute_features: One feature per declared attribute. Their embeddings are added to the category's.
            embedding_bag_fn: The backend's `sum_weighted_rows`.
            device_copy_fn: The backend's `copy_to_device`.
        """
        self._embedding_bag_fn = embedding_bag_fn
        self._imputation_features = [*features, *attribute_features]
        # With this scale, the sum's effective learning rate grows only with the root of the number of attributes.
        scale = max(1, len(attribute_features)) ** -0.5
        scaled_features = [replace(feature, weights=feature.weights * scale) for feature in attribute_features]
        category_feature, location_feature = features
        if attribute_features:
            category_feature = CategoricalFeature.concatenate_features(
                [category_feature, *scaled_features], len(initial_table)
            )
        features = [category_feature, location_feature]
        feature_arrays = tuple((feature.indices, feature.weights) for feature in features)
        self.attributes = keras.tree.map_structure(device_copy_fn, PlaceAttributes(feature_arrays, content_vectors))
        self.table = keras.Variable(initial_table, dtype="float32", trainable=False)
        embedding_dim = initial_table.shape[1] - 1
        self._feature_tables = [
            keras.Variable(np.zeros((feature.cardinality, embedding_dim), np.float32)) for feature in features
        ]
        self.weights = [
            table for table, feature in zip(self._feature_tables, features, strict=True) if feature.indices.size
        ]

    def compute_parts(self, rows: Tensor, attributes: PlaceAttributes) -> PlaceEmbeddingParts:
        """Embed a batch of places. The caller gathers their `rows` from `table`, so that the gradient stays small."""
        id_embeddings = rows[:, :-1]
        category_embeddings, location_embeddings = (
            self._embedding_bag_fn(table, indices, weights) if indices.shape[1] else ops.zeros_like(id_embeddings)
            for table, (indices, weights) in zip(self._feature_tables, attributes.categorical_features, strict=True)
        )
        return PlaceEmbeddingParts(id_embeddings, category_embeddings, location_embeddings, attributes.content_vectors)

    def compute_vectors(self, places: np.ndarray, combine_fn: Callable[[PlaceEmbeddingParts], Tensor]) -> np.ndarray:
        """Return a row for each of `places`: `combine_fn` of its embeddings, followed by its prior."""
        all_rows = ops.take(self.table, places, axis=0)  # Each read of `table` copies all of it, so it is read once.

        def compute_batch(indices: np.ndarray) -> Tensor:
            rows = ops.take(all_rows, indices, axis=0)
            parts = self.compute_parts(rows, self.attributes.select_places(places[indices]))
            return ops.concatenate([combine_fn(parts), rows[:, -1:]], 1)

        return map_in_batches(compute_batch, np.arange(len(places)))

    def impute_missing(self, is_trained: np.ndarray) -> None:
        """Impute the rows of `table` where `is_trained` is false from the places' features."""
        if not is_trained[1:].all():
            self.table.assign(impute_cold_embeddings(self.table.numpy(), is_trained, self._imputation_features))
