"""YouTube's candidate model (Covington, Adams and Sargin 2016), with learned recency weights in its pooling."""

from keras import ops

from dujour_trainers.models.config import YouTubeSettings
from dujour_trainers.networks.base import DropoutFn, PlaceEmbeddingParts, SequenceNetwork
from dujour_trainers.networks.layers import (
    MLP,
    Linear,
    RelativePositionBias,
    Tensor,
    build_attention_mask,
    create_rms_norm,
    identity,
    matmul,
)


class PooledNetwork(SequenceNetwork):
    def __init__(self, settings: YouTubeSettings, max_length: int) -> None:
        super().__init__()
        embedding_dim = settings.width
        self._pooled_dim = settings.pools * embedding_dim
        self.input_projection = Linear(3 * embedding_dim, embedding_dim)
        self.input_norm = create_rms_norm(embedding_dim)
        self.recency_bias = RelativePositionBias(settings.pools, max_length)
        self.mlp = MLP(self._pooled_dim, settings.hidden, embedding_dim)
        self.output_norm = create_rms_norm(embedding_dim)
        self.skip_projection = Linear(self._pooled_dim, embedding_dim, init_scale=0.5)

    def compute_input_embeddings(self, parts: PlaceEmbeddingParts) -> Tensor:
        """Project the three concatenated embeddings. This commutes with pooling, so it is done once per place."""
        embedding_sum = parts.sum_embeddings()
        embeddings = ops.concatenate([parts.id_embeddings, parts.category_embeddings, parts.location_embeddings], 1)
        return self.input_norm(embedding_sum + self.input_projection(embeddings))

    def _run_tower(self, pools: Tensor, dropout_fn: DropoutFn) -> Tensor:
        flat_pools = ops.reshape(pools, (-1, self._pooled_dim))
        residual = ops.mean(pools, 1) + self.skip_projection(flat_pools)
        return self.output_norm(residual + dropout_fn(self.mlp.call(flat_pools)))

    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        pooling_weights = ops.softmax(self.recency_bias.call(attention_mask))
        pools = ops.transpose(matmul(pooling_weights, dropout_fn(inputs)[:, None]), (0, 2, 1, 3))
        pools = ops.take(ops.reshape(pools, (-1, *pools.shape[2:])), positions, axis=0)
        return self._run_tower(pools, dropout_fn)

    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last layer's output as both the query and the user embedding."""
        attention_mask = build_attention_mask(history_mask, causal=True)
        pooling_weights = ops.softmax(self.recency_bias.call(attention_mask)[:, :, -1])
        query = self._run_tower(matmul(pooling_weights, inputs[:, :-1]), identity)
        return query, query
