"""The interface of a sequence network, as the training loop and the export use it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from dujour_trainers.networks.gap_embeddings import GapEmbeddings, create_unknown_gaps
from dujour_trainers.networks.layers import Tensor

DropoutFn = Callable[[Tensor], Tensor]


class PlaceEmbeddingParts(NamedTuple):
    """The three embeddings of a batch of places, each [places, embedding_dim], and their fixed content vectors."""

    id_embeddings: Tensor
    category_embeddings: Tensor
    location_embeddings: Tensor
    content_vectors: Tensor

    def sum_embeddings(self) -> Tensor:
        return self.id_embeddings + self.category_embeddings + self.location_embeddings


class SequenceNetwork(keras.layers.Layer):
    """Maps sequences of places to queries. Place index 0 is padding in serving, and the mask token in training."""

    def compute_input_embeddings(self, parts: PlaceEmbeddingParts) -> Tensor:
        """Return the vectors that represent places in a history."""
        return parts.sum_embeddings()

    def compute_place_vectors(self, parts: PlaceEmbeddingParts) -> Tensor:
        """Return the output embeddings, whose inner products with a query score the places."""
        return parts.sum_embeddings()

    def apply_feature_dropout(self, parts: PlaceEmbeddingParts) -> PlaceEmbeddingParts:
        """Return `parts` as one training step uses them. By default nothing is dropped."""
        return parts

    @abstractmethod
    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        """Return the training queries at `positions`, as [positions, embedding_dim].

        Args:
            inputs: [rows, length, embedding_dim].
            attention_mask: [rows, 1, length, length], from `build_attention_mask`.
            positions: Indices into the flattened [rows * length] inputs.
            dropout_fn: Applies dropout to activations.
        """

    @abstractmethod
    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next-place query and the user embedding of each history.

        Args:
            inputs: [rows, length + 1, embedding_dim], the left-padded history followed by the mask token.
            history_mask: [rows, length], false at padding.
        """


def look_up_history(table: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Return the arguments of `SequenceNetwork.encode`. An index outside `table` is treated as padding."""
    history_mask = ops.logical_and(history > 0, history < table.shape[0])
    indices = ops.pad(ops.where(history_mask, history, 0), ((0, 0), (0, 1)))
    return ops.take(table, indices, axis=0), history_mask


class SequenceEncoder(keras.layers.Layer):
    """The serving encoder: a network with its precomputed input embedding table."""

    def __init__(
        self, network: SequenceNetwork, table: Tensor, max_history: int, gap_embeddings: GapEmbeddings | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.gap_embeddings = gap_embeddings
        self._max_history = max_history
        self.table = keras.Variable(table, trainable=False)

    def call(self, history: Tensor, region: Tensor, gaps: Tensor | None = None) -> dict[str, Tensor]:
        """Encode `history`, whose `gaps` are in seconds. By default they are unknown."""
        inputs, history_mask = look_up_history(self.table, history[:, -self._max_history :])
        if self.gap_embeddings:
            gaps = create_unknown_gaps(history) if gaps is None else gaps
            inputs = self.gap_embeddings.add_to_history(inputs, history_mask, gaps[:, -self._max_history :])
        query, user_embedding = self.network.encode(inputs, history_mask)
        return {"query": ops.concatenate([query, ops.ones_like(query[:, :1])], 1), "taste": user_embedding}
