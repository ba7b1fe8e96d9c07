"""NeuMF (He et al. 2017). A user is the mean of their places' embeddings, so a new user needs no training."""

import keras
from keras import ops

from dujour_trainers.models.config import NeuMfSettings
from dujour_trainers.networks.base import (
    DropoutFn,
    PlaceEmbeddingParts,
    SequenceEncoder,
    SequenceNetwork,
    look_up_history,
)
from dujour_trainers.networks.layers import (
    MLP,
    Linear,
    Tensor,
    compute_attended_mean,
    compute_masked_mean,
    create_rms_norm,
    identity,
)


class NeuMfNetwork(SequenceNetwork):
    """Embeddings have 2 * `settings.width` columns: the factorization branch's, followed by the MLP branch's."""

    def __init__(self, settings: NeuMfSettings) -> None:
        super().__init__()
        self._branch_dim = settings.width
        self._branches = settings.halves
        self.factor_norm = create_rms_norm(self._branch_dim)
        self.mlp_norm = create_rms_norm(self._branch_dim)
        self.factor_projection = Linear(self._branch_dim, self._branch_dim, init_scale=0.3)
        self.mlp = MLP(2 * self._branch_dim, settings.hidden, 1, output_init_scale=0.1)
        self.seed_generator = keras.random.SeedGenerator()

    def get_factors(self, embeddings: Tensor) -> Tensor:
        """Return the factorization branch's columns of `embeddings`."""
        return embeddings[..., : self._branch_dim]

    def compute_place_vectors(self, parts: PlaceEmbeddingParts) -> Tensor:
        return self.get_factors(parts.sum_embeddings())

    def _project_users(self, history_means: Tensor, dropout_fn: DropoutFn) -> Tensor:
        """Return the user embeddings. The scale of `factor_norm` acts as the output layer's weight on each factor."""
        factors, mlp_inputs = ops.split(dropout_fn(history_means), 2, 1)
        factors = self.factor_norm(factors + self.factor_projection(factors))
        return ops.concatenate([factors, self.mlp_norm(mlp_inputs)], 1)

    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        return self._project_users(compute_attended_mean(inputs, attention_mask, positions), dropout_fn)

    def compute_user_embeddings(self, inputs: Tensor, history_mask: Tensor) -> Tensor:
        return self._project_users(compute_masked_mean(inputs[:, :-1], history_mask), identity)

    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        query = self.get_factors(self.compute_user_embeddings(inputs, history_mask))
        return query, query

    def score_candidates(self, user_embeddings: Tensor, place_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factorization scores, and the sum of the scores of the branches in `settings.halves`.

        `user_embeddings` is [rows, 2 * width], and `place_embeddings` is [rows, candidates, 2 * width].
        """
        factor_scores = ops.sum(self.get_factors(user_embeddings)[:, None] * self.get_factors(place_embeddings), 2)
        place_inputs = place_embeddings[..., self._branch_dim :] * self._branch_dim**0.5
        user_inputs = user_embeddings[:, None, self._branch_dim :] + ops.zeros_like(place_inputs)
        mlp_scores = self.mlp.call(ops.concatenate([user_inputs, place_inputs], 2))[..., 0]
        scores = mlp_scores + factor_scores if self._branches == "both" else mlp_scores
        return factor_scores, scores


class NeuMfScorer(keras.layers.Layer):
    """The second stage, which adds each candidate's prior to its NeuMF score."""

    def __init__(self, encoder: SequenceEncoder, priors: Tensor) -> None:
        super().__init__()
        self.encoder = encoder
        self.priors = keras.Variable(priors, trainable=False)

    def call(self, history: Tensor, context: Tensor, candidates: Tensor) -> dict[str, Tensor]:
        network = self.encoder.network
        table = self.encoder.table
        user_embeddings = network.compute_user_embeddings(*look_up_history(table, history))
        _, scores = network.score_candidates(user_embeddings, ops.take(table, candidates, axis=0))
        return {"score": scores + ops.take(self.priors, candidates)}
