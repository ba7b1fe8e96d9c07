"""The transformer encoder that `bert` and `sasrec` share."""

from collections.abc import Callable
from functools import partial

import keras
from keras import ops

from dujour_trainers.models.config import TransformerSettings
from dujour_trainers.networks.base import DropoutFn, SequenceNetwork
from dujour_trainers.networks.layers import (
    Linear,
    RelativePositionBias,
    Tensor,
    build_attention_mask,
    compute_masked_mean,
    create_rms_norm,
    identity,
    matmul,
)

LAYER_DROP_STEPS = 200  # the time constant of the keep probability's decay towards `layer_keep`
_OPEN_GATE_LOGIT = 1.278  # The SiLU of this is 1.


class TransformerBlock(keras.layers.Layer):
    """Gated attention, as in HSTU (Zhai et al. 2024), and a SwiGLU feed-forward layer (Shazeer 2020).

    States are flat, [rows * length, embedding_dim], which saves a reshape in each matrix product.
    """

    def __init__(self, settings: TransformerSettings, max_length: int) -> None:
        super().__init__()
        embedding_dim = settings.width
        feed_forward_dim = settings.width * settings.feed_forward // 2  # The gates take the other half.
        self._head_count = settings.heads
        self._embedding_dim = embedding_dim
        self.attention_norm = create_rms_norm(embedding_dim)
        self.feed_forward_norm = create_rms_norm(embedding_dim)
        self.position_bias = RelativePositionBias(settings.heads, max_length) if settings.positions else None
        self.qkv_projections = [Linear(embedding_dim, embedding_dim, init_scale=0.3) for _ in range(3)]
        self.output_projection = Linear(embedding_dim, embedding_dim)
        # Attention is initialized to average the nearby positions, which is a reasonable recommender before training.
        self.qkv_projections[2].kernel.assign(ops.eye(embedding_dim))
        self.output_projection.kernel.assign(ops.eye(embedding_dim) / 2)
        self.attention_gate = Linear(embedding_dim, embedding_dim, init_scale=0.3)
        self.feed_forward_gate = Linear(embedding_dim, feed_forward_dim, use_bias=True)
        self.up_projection = Linear(embedding_dim, feed_forward_dim)
        self.down_projection = Linear(feed_forward_dim, embedding_dim, init_scale=0.5)

    def apply_attention(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        """Keras's MultiHeadAttention takes no additive bias, and `ops.dot_product_attention` slows `bert` by 5%."""
        head_dim = self._embedding_dim // self._head_count
        per_head_shape = (-1, ops.shape(attention_mask)[-1], self._head_count, head_dim)
        query, key, value = (
            ops.swapaxes(ops.reshape(projection(states), per_head_shape), 1, 2) for projection in self.qkv_projections
        )
        logits = matmul(query * head_dim**-0.5, ops.swapaxes(key, 2, 3))
        biases = self.position_bias.call(attention_mask) if self.position_bias else attention_mask
        head_outputs = matmul(ops.softmax(logits + biases), value)
        outputs = ops.reshape(ops.swapaxes(head_outputs, 1, 2), (-1, self._embedding_dim))
        return self.output_projection(outputs * ops.silu(self.attention_gate(states) + _OPEN_GATE_LOGIT))

    def apply_feed_forward(self, states: Tensor) -> Tensor:
        return self.down_projection(ops.silu(self.feed_forward_gate(states)) * self.up_projection(states))


class LayerDrop(keras.layers.Layer):
    """Progressive layer dropping (Zhang and He 2020).

    Layer l of L is kept with probability 1 - (l / L)(1 - theta), where theta decays exponentially from 1 to
    `min_keep_probability`.
    """

    def __init__(self, layer_count: int, min_keep_probability: float) -> None:
        super().__init__()
        self._layer_count = layer_count
        self._min_keep_probability = min_keep_probability
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self) -> Tensor:
        """Return each layer's scale for one training step: 0 if it is dropped, or else 1 / its keep probability."""
        self.steps.assign_add(1.0)
        min_theta = self._min_keep_probability
        theta = min_theta + (1 - min_theta) * ops.exp(-self.steps / LAYER_DROP_STEPS)
        relative_depths = ops.arange(1, self._layer_count + 1, dtype="float32") / self._layer_count
        keep_probabilities = 1 - relative_depths * (1 - theta)
        keep_mask = keras.random.uniform((self._layer_count,), seed=self.seed_generator) < keep_probabilities
        return ops.cast(keep_mask, "float32") / keep_probabilities


class Transformer(SequenceNetwork):
    def __init__(self, settings: TransformerSettings, max_length: int) -> None:
        super().__init__()
        self._embedding_dim = settings.width
        self._pre_norm = settings.pre_norm
        self._use_mean_pooling = settings.mean_taste
        self.input_norm = create_rms_norm(settings.width)
        self.output_norm = create_rms_norm(settings.width)
        self.blocks = [TransformerBlock(settings, max_length) for _ in range(settings.layers)]
        self.layer_drop = LayerDrop(settings.layers, settings.layer_keep) if settings.layer_keep < 1 else None

    def _apply_residual(
        self,
        states: Tensor,
        norm: keras.layers.Layer,
        sublayer: Callable[[Tensor], Tensor],
        layer_scale: Tensor | None,
        dropout_fn: DropoutFn,
    ) -> Tensor:
        def run_sublayer() -> Tensor:
            return sublayer(norm(states) if self._pre_norm else states)

        if layer_scale is None:
            update = run_sublayer()
        else:
            update = ops.cond(layer_scale > 0, lambda: layer_scale * run_sublayer(), lambda: 0 * states)
        update = dropout_fn(update)  # Sampling inside `cond` would update the seed there, which JAX does not allow.
        return states + update if self._pre_norm else norm(states + update)

    def _compute_states(
        self,
        inputs: Tensor,
        attention_mask: Tensor,
        positions: Tensor | None,
        dropout_fn: DropoutFn,
        layer_scales: Tensor | None,
    ) -> Tensor:
        """Return the flat final states at `positions`, or at every position if it is None."""
        states = dropout_fn(self.input_norm(ops.reshape(inputs, (-1, self._embedding_dim))))
        for index, block in enumerate(self.blocks):
            scale = None if layer_scales is None else layer_scales[index]
            attention_fn = partial(block.apply_attention, attention_mask=attention_mask)
            states = self._apply_residual(states, block.attention_norm, attention_fn, scale, identity)
            if block is self.blocks[-1] and positions is not None:
                states = ops.take(states, positions, axis=0)
            states = self._apply_residual(states, block.feed_forward_norm, block.apply_feed_forward, scale, dropout_fn)
        return self.output_norm(states)

    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        layer_scales = self.layer_drop.call() if self.layer_drop else None
        return self._compute_states(inputs, attention_mask, positions, dropout_fn, layer_scales)

    def compute_outputs(self, inputs: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the final states without dropout, as [rows, length, embedding_dim]."""
        states = self._compute_states(inputs, attention_mask, None, identity, None)
        return ops.reshape(states, (-1, ops.shape(inputs)[1], self._embedding_dim))

    def compute_user_embedding(self, query: Tensor, inputs: Tensor, outputs: Tensor, history_mask: Tensor) -> Tensor:
        """Return the normalized next-place `query` plus the normalized mean of the history's `inputs`.

        With the setting `mean_taste`, return the mean of `outputs` instead, as Naver Place did.
        """
        if self._use_mean_pooling:
            return compute_masked_mean(outputs, history_mask)
        return ops.normalize(query) + ops.normalize(compute_masked_mean(inputs[:, :-1], history_mask))


class MaskedNetwork(Transformer):
    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Use the output at the mask token after the history as the query."""
        segment_ids = ops.pad(ops.cast(history_mask, "int32"), ((0, 0), (0, 1)), constant_values=1)
        outputs = self.compute_outputs(inputs, build_attention_mask(segment_ids, causal=False))
        query = outputs[:, -1]
        return query, self.compute_user_embedding(query, inputs, outputs[:, :-1], history_mask)


class CausalNetwork(Transformer):
    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Use the output at the last place of the history as the query."""
        outputs = self.compute_outputs(inputs[:, :-1], build_attention_mask(history_mask, causal=True))
        query = outputs[:, -1]
        return query, self.compute_user_embedding(query, inputs, outputs, history_mask)
