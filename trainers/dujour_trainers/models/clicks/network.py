"""Buzzvil's click network: embeddings, a bidirectional LSTM and the ranker's features, then feed-forward layers."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from dujour.registry.artifacts import CONTEXT_COLUMNS
from dujour.snapshot.example_schema import MAX_RECENT_LIKES
from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.ranker.network import FeatureNormalizer
from dujour_trainers.networks.base import DropoutFn
from dujour_trainers.networks.layers import MLP, Linear, Tensor, identity

YEARS_PER_AGE_BUCKET = 5
AGE_BUCKET_COUNT = 32
HOUR_BUCKET_COUNT = 25  # 0 is unknown.
RECENCY_DECAY = 0.7  # In the recency-weighted mean of a history, each later like multiplies a like's weight by this.
_EMBEDDED_CONTEXT = ("region", "age", "gender", "hour")  # the columns of CONTEXT_COLUMNS that share one table
_BIAS_SCALE = 5.0  # Scales the effective learning rate of the position biases and of the click lift's weight.


class TextEncoder(keras.layers.Layer):
    def __init__(self, word_vectors: np.ndarray, mean_text_length: float, embedding_dim: int) -> None:
        super().__init__()
        self.word_vectors = keras.Variable(word_vectors, trainable=False)
        self._mean_text_length = mean_text_length
        word_dim = word_vectors.shape[1]
        self.input_projection = Linear(word_dim, embedding_dim, init_scale=word_dim**0.5 / 32)
        self.lstm = keras.layers.Bidirectional(keras.layers.LSTM(embedding_dim, return_sequences=True))
        self.lstm.build((None, None, embedding_dim))
        self.output_projection = Linear(3 * embedding_dim, embedding_dim)

    def call(self, tokens: Tensor, dropout_fn: DropoutFn) -> Tensor:
        """Sum-pool the word embeddings and the LSTM's outputs. Mean pooling would lose a text's length."""
        word_embeddings = dropout_fn(self.input_projection(ops.take(self.word_vectors, tokens, axis=0)))
        states = self.lstm.call(word_embeddings)
        pooling_weights = ops.cast(tokens > 0, "float32")[:, None] * self._mean_text_length**-0.5
        pooled_states = ops.matmul(pooling_weights, ops.concatenate([word_embeddings, states], 2))[:, 0]
        return self.output_projection(pooled_states)


def get_context_column(context: Tensor, name: str) -> Tensor:
    """Return the column `name` of `context` [users, CONTEXT_COLUMNS]."""
    return context[:, CONTEXT_COLUMNS.index(name)]


class FeatureSpec(NamedTuple):
    """The properties of the data that the network is built for."""

    region_count: int
    gender_count: int
    attribute_count: int
    named_feature_count: int
    position_count: int
    mean_text_length: float  # in tokens
    has_home_regions: bool  # whether any example has a home region


class ClickNetwork(keras.layers.Layer):
    """Place attributes share one vocabulary, in which 0 is missing. The context has a second embedding table."""

    def __init__(self, settings: ClickSettings, spec: FeatureSpec, word_vectors: np.ndarray | None) -> None:
        super().__init__()
        embedding_dim = settings.width
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        # Context column -> its number of values, and whether the model reads it.
        context_specs = {
            "region": (spec.region_count + 1, settings.regions and spec.has_home_regions),
            "age": (AGE_BUCKET_COUNT, settings.demographics),
            "gender": (spec.gender_count + 1, settings.demographics),
            "hour": (HOUR_BUCKET_COUNT, settings.hour),
        }
        value_counts, enabled_flags = np.array([context_specs[name] for name in _EMBEDDED_CONTEXT], np.int32).T
        self._context_offsets = np.cumsum(value_counts, dtype=np.int32) - value_counts
        self._enabled_context = enabled_flags
        self.attribute_table = self.add_weight(shape=(spec.attribute_count + 1, embedding_dim), initializer=initializer)
        context_row_count = int(value_counts.sum())
        self.context_table = self.add_weight(shape=(context_row_count, embedding_dim), initializer=initializer)
        self.position_biases = self.add_weight(shape=(spec.position_count,), initializer="zeros")
        self.lift_weight = self.add_weight(shape=(1,), initializer=keras.initializers.Constant(1 / _BIAS_SCALE))
        self.bias = self.add_weight(shape=(2,), initializer="zeros")
        self.text_encoder = (
            None if word_vectors is None else TextEncoder(word_vectors, spec.mean_text_length, embedding_dim)
        )
        self.user_projection = Linear(3 * embedding_dim, embedding_dim)
        self.normalizer = FeatureNormalizer(spec.named_feature_count)
        head_input_dim = 3 * embedding_dim + spec.named_feature_count
        self.deep_head = MLP(head_input_dim, settings.hidden, 2, output_init_scale=0.1)
        self.wide_head = Linear(head_input_dim, 2, init_scale=0.01)
        # The named features start with no effect, because few impressions may have them.
        is_embedding_input = np.arange(head_input_dim, dtype=np.float32)[:, None] < 3 * embedding_dim
        for layer in (self.deep_head.hidden_layers[0], self.wide_head):
            layer.kernel.assign(layer.kernel.numpy() * is_embedding_input)
        self._main_effect_kernel = np.zeros((head_input_dim, 2), np.float32)

    def initialize_wide_head(self, features: np.ndarray, columns: np.ndarray, logits: np.ndarray) -> None:
        """Fit the linear weights of the named features `columns` to `logits`, which has one per row of `features`."""
        inputs = np.asarray(self.normalizer.call(features), np.float64)[:, columns]
        weights = np.linalg.solve(inputs.T @ inputs + np.eye(len(columns)), inputs.T @ (logits - logits.mean()))
        self._main_effect_kernel[columns - features.shape[1]] = weights[:, None]
        self.wide_head.kernel.assign(self.wide_head.kernel.numpy() + self._main_effect_kernel)

    def scale_residual(self, factor: float) -> None:
        """Multiply by `factor` the distance of the output weights from those that give only the main effects."""
        origins: list[tuple[keras.Variable, float | np.ndarray]] = [
            (weight, 0.0) for weight in self.deep_head.output_layer.weights
        ]
        origins += [(self.wide_head.kernel, self._main_effect_kernel), (self.lift_weight, 1 / _BIAS_SCALE)]
        for weight, origin in origins:
            weight.assign(origin + factor * (weight.numpy() - origin))

    def embed_places(self, id_embeddings: Tensor, attributes: Tensor) -> Tensor:
        """Add the embeddings of `attributes` to `id_embeddings`. The result represents a place in a history."""
        attribute_sums = ops.sum(ops.take(self.attribute_table, attributes, axis=0), 1)
        return id_embeddings + attribute_sums * attributes.shape[1] ** -0.5

    def add_text_embeddings(self, place_embeddings: Tensor, tokens: Tensor, dropout_fn: DropoutFn = identity) -> Tensor:
        """Return the embeddings of places as candidates. The export precomputes these, so no request runs the LSTM."""
        if not self.text_encoder:
            return place_embeddings
        return place_embeddings + self.text_encoder.call(tokens, dropout_fn)

    def _encode_context(self, context: Tensor) -> Tensor:
        """Return [users, _EMBEDDED_CONTEXT], with the age as a bucket, and with 0 in a disabled column."""
        columns = {name: get_context_column(context, name) for name in _EMBEDDED_CONTEXT}
        age_bucket = (columns["age"] + YEARS_PER_AGE_BUCKET - 1) // YEARS_PER_AGE_BUCKET
        columns["age"] = ops.minimum(age_bucket, AGE_BUCKET_COUNT - 1)
        return ops.stack(list(columns.values()), 1) * self._enabled_context

    def impute_missing(self, train_context: np.ndarray) -> None:
        """Give each context value that is absent from `train_context` its feature's count-weighted mean embedding."""
        table = np.array(self.context_table)
        feature_tables = np.split(table, self._context_offsets[1:])
        feature_columns = np.array(self._encode_context(train_context)).T
        for embeddings, values in zip(feature_tables, feature_columns, strict=True):
            counts = np.bincount(values, minlength=len(embeddings))
            embeddings[counts == 0] = np.average(embeddings, 0, counts)
        self.context_table.assign(table)

    def encode_users(
        self, user_id_embeddings: Tensor, context: Tensor, history_embeddings: Tensor, history_mask: Tensor
    ) -> Tensor:
        """Return [users, embedding_dim]. `history_embeddings` is [users, length, embedding_dim]."""
        context_indices = self._encode_context(context)
        context_embeddings = ops.take(self.context_table, context_indices + self._context_offsets, axis=0)
        profile_embeddings = user_id_embeddings + ops.sum(context_embeddings, 1) / 2
        embedding_dim = profile_embeddings.shape[1]

        # The history is pooled twice: with uniform weights, and with weights that decay with distance from its end.
        distances = ops.cast(ops.flip(ops.arange(ops.shape(history_mask)[1]), 0), "float32")
        decay_rates = np.array([[1], [RECENCY_DECAY]], np.float32)
        pooling_weights = ops.cast(history_mask, "float32")[:, None] * ops.power(decay_rates, distances)
        pooling_weights /= ops.maximum(ops.sum(pooling_weights, 2, keepdims=True), 1e-9)
        history_means = ops.reshape(ops.matmul(pooling_weights, history_embeddings), (-1, 2 * embedding_dim))
        recent_mean = history_means[:, embedding_dim:]
        return recent_mean + self.user_projection(ops.concatenate([profile_embeddings, history_means], 1))

    def compute_logits(self, user_vectors: Tensor, place_vectors: Tensor, features: Tensor) -> Tensor:
        """Return [users, candidates, 2]: the log-odds of a click, and the log of the dwell time.

        Args:
            user_vectors: [users, embedding_dim], from `encode_users`.
            place_vectors: [users, candidates, embedding_dim].
            features: [users, candidates, named features], with NaN where a value is unknown.
        """
        user_vectors = user_vectors[:, None] + ops.zeros_like(place_vectors)
        products = 4 * user_vectors * place_vectors
        inputs = ops.concatenate([user_vectors, place_vectors, products, self.normalizer.call(features)], 2)
        return self.deep_head.call(inputs) + self.wide_head(inputs) + self.bias

    def get_position_bias(self, positions: Tensor) -> Tensor:
        """Return the logit biases of `positions`. They are additive, so fixing one in serving changes no ranking."""
        return ops.take(self.position_biases, positions) * _BIAS_SCALE

    def compute_lift_bias(self, click_lifts: Tensor) -> Tensor:
        """Return the logit biases for `click_lifts`, which are places' main effects."""
        return self.lift_weight * _BIAS_SCALE * click_lifts


class ServingTables(NamedTuple):
    """The tables that are precomputed for serving. Row 0 of each is for an unknown id."""

    users: Tensor  # each user's id embedding, followed by their logit bias
    history_places: Tensor
    candidate_places: Tensor  # each place's embedding, followed by its logit bias


class ClickScorer(keras.layers.Layer):
    def __init__(
        self,
        network: ClickNetwork,
        tables: ServingTables,
        settings: ClickSettings,
        slope: float,
        intercepts: tuple[float, float],
    ) -> None:
        """`slope` and `intercepts[0]` calibrate the click probability, and `intercepts[1]` the dwell seconds."""
        super().__init__()
        self.network = network
        self._settings = settings
        self._slope = slope
        self._intercepts = intercepts
        self.user_table, self.history_table, self.candidate_table = (
            keras.Variable(table, trainable=False) for table in tables
        )

    def call(
        self, history: Tensor, context: Tensor, candidates: Tensor, features: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Score `candidates`. `features` is None if the recipe disables all named features."""
        history = history[:, -MAX_RECENT_LIKES:] * int(self._settings.history)
        user_rows = ops.take(self.user_table, get_context_column(context, "user"), axis=0)
        history_embeddings = ops.take(self.history_table, history, axis=0)
        user_vectors = self.network.encode_users(user_rows[:, :-1], context, history_embeddings, history > 0)
        candidate_rows = ops.take(self.candidate_table, candidates, axis=0)
        features = candidate_rows[:, :, :0] if features is None else features
        logits = self.network.compute_logits(user_vectors, candidate_rows[:, :, :-1], features)
        logits += candidate_rows[:, :, -1:] + user_rows[:, None, -1:]
        click_probability = ops.sigmoid(self._slope * logits[:, :, 0] + self._intercepts[0])
        dwell_seconds = ops.exp(logits[:, :, 1] + self._intercepts[1])
        score = dwell_seconds if self._settings.weight_by_time else click_probability
        return {"score": score, "chance": click_probability}
