"""A two-tower network that embeds users and places in one space, where cosine similarity compares any two."""

import keras
from keras import ops

from dujour_trainers.models.config import LatentSettings
from dujour_trainers.networks.base import DropoutFn, PlaceEmbeddingParts, SequenceNetwork
from dujour_trainers.networks.layers import MLP, Linear, Tensor, compute_attended_mean, compute_masked_mean, identity

INVERSE_TEMPERATURE = 8.0  # A score is the cosine similarity times this, plus the place's prior.


def _l2_normalize(vectors: Tensor) -> Tensor:
    return ops.normalize(vectors, epsilon=1e-3)  # The default epsilon gives a zero vector a gradient of 1e7.


class TwoTowerNetwork(SequenceNetwork):
    def __init__(self, settings: LatentSettings, content_dim: int) -> None:
        super().__init__()
        embedding_dim = settings.width
        self._has_content = content_dim > 0
        self._id_dropout = settings.id_dropout
        self._content_dropout = settings.content_dropout
        self.user_mlp = MLP(embedding_dim, [settings.hidden], embedding_dim, output_init_scale=0.3)
        if self._has_content:
            # A deeper projection memorizes each place's text.
            self.content_projection = Linear(content_dim, embedding_dim, init_scale=0.5)
            self.place_content_decoder = Linear(embedding_dim, content_dim, init_scale=0.3)
            self.user_content_decoder = Linear(embedding_dim, content_dim, init_scale=0.3)
        self.seed_generator = keras.random.SeedGenerator()

    def apply_feature_dropout(self, parts: PlaceEmbeddingParts) -> PlaceEmbeddingParts:
        """Zero random id embeddings to simulate cold places (Volkovs, Yu and Poutanen 2017), and drop out content."""
        if not self._has_content:
            return parts
        mask_shape = (ops.shape(parts.id_embeddings)[0], 1)
        keep_mask = keras.random.uniform(mask_shape, seed=self.seed_generator) >= self._id_dropout
        content_vectors = keras.random.dropout(parts.content_vectors, self._content_dropout, seed=self.seed_generator)
        id_embeddings = parts.id_embeddings * ops.cast(keep_mask, "float32")
        return parts._replace(id_embeddings=id_embeddings, content_vectors=content_vectors)

    def compute_place_vectors(self, parts: PlaceEmbeddingParts) -> Tensor:
        vectors = parts.sum_embeddings()
        if self._has_content:
            vectors = vectors + self.content_projection(parts.content_vectors)
        return _l2_normalize(vectors)

    def compute_input_embeddings(self, parts: PlaceEmbeddingParts) -> Tensor:
        return self.compute_place_vectors(parts)

    def _run_user_tower(self, history_means: Tensor, dropout_fn: DropoutFn) -> Tensor:
        """Return the user embeddings. One more place changes a mean little, which keeps them stable."""
        return _l2_normalize(history_means + self.user_mlp.call(dropout_fn(history_means)))

    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        history_means = compute_attended_mean(inputs, attention_mask, positions)
        return INVERSE_TEMPERATURE * self._run_user_tower(history_means, dropout_fn)

    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        user_embedding = self._run_user_tower(compute_masked_mean(inputs[:, :-1], history_mask), identity)
        return INVERSE_TEMPERATURE * user_embedding, user_embedding

    def compute_reconstruction_losses(
        self, queries: Tensor, place_vectors: Tensor, user_content: Tensor, place_content: Tensor
    ) -> Tensor:
        """Sum the squared errors of decoding `queries` to `place_content`, and `place_vectors` to `user_content`."""
        place_errors = self.place_content_decoder(queries / INVERSE_TEMPERATURE) - place_content
        user_errors = self.user_content_decoder(place_vectors) - user_content
        return sum(ops.sum(ops.square(errors), 1) for errors in (place_errors, user_errors))
