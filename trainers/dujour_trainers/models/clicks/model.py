"""The click network with its embedding table of places and users: the loss, prediction and the serving tables."""

import keras
import numpy as np
import tensorflow as tf

from dujour.snapshot.example_schema import MAX_POSITION
from dujour_trainers.data.categorical_features import map_in_batches
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.data.word_embeddings import TokenizedTexts
from dujour_trainers.models.clicks.batches import ClickShard
from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.clicks.dataset import ImpressionDataset
from dujour_trainers.models.clicks.network import ClickNetwork, FeatureSpec, ServingTables, get_context_column
from dujour_trainers.networks.base import DropoutFn
from dujour_trainers.networks.layers import PooledDropout, Tensor, identity
from dujour_trainers.training.train_step import StepInputs

CATEGORIES_PER_PLACE = 3
EXPORT_BATCH_SIZE = 2048  # places
NORMALIZER_SAMPLE_SIZE = 20_000  # impressions
FULL_WEIGHT_COVERAGE = 0.5  # the fraction of impressions with replayed features, below which those are scaled down


def build_place_attributes(catalog: TrainingCatalog, settings: ClickSettings) -> np.ndarray:
    """Return [places + 1, slots]: indices of the region, provider, categories and attributes, in one vocabulary.

    A slot that is empty for every place is dropped, except for the region's.
    """
    features = (
        catalog.regions[:, None] * settings.regions,
        catalog.read_providers()[:, None] * settings.providers,
        catalog.categories[:, :CATEGORIES_PER_PLACE] * settings.categories,
        *(catalog.read_attribute_codes() if settings.attribute_features else ()),
    )
    offsets = np.cumsum([0, *(indices.max() for indices in features)])
    attributes = np.hstack(
        [np.where(indices > 0, indices + offset, 0) for indices, offset in zip(features, offsets, strict=False)]
    )
    keep_mask = attributes.any(0) | (np.arange(attributes.shape[1]) == 0)
    return attributes[:, keep_mask].astype(np.int32)


class ClickModel:
    """`table` has a row per place, then a row per user. The last column of a place's row is its logit bias."""

    def __init__(
        self,
        settings: ClickSettings,
        catalog: TrainingCatalog,
        dataset: ImpressionDataset,
        texts: TokenizedTexts | None,
        rng: np.random.Generator,
    ) -> None:
        self.settings = settings
        self._catalog = catalog
        self._click_lifts = dataset.click_lifts
        self.place_attributes = build_place_attributes(catalog, settings)
        self.tokens = texts.tokens if texts else np.zeros((catalog.size, 0), np.int32)
        feature_spec = FeatureSpec(
            region_count=len(catalog.region_names),
            gender_count=len(dataset.genders),
            attribute_count=int(self.place_attributes.max()),
            named_feature_count=dataset.features.shape[1] + dataset.attribute_features.shape[1],
            position_count=MAX_POSITION + 2,
            mean_text_length=np.count_nonzero(self.tokens) / max(1, self.tokens.any(1).sum()),
            has_home_regions=bool(dataset.user_context["region"].any()),
        )
        self.network = ClickNetwork(settings, feature_spec, texts.vectors if texts else None)
        self.network.normalizer.adapt(dataset.sample_features(NORMALIZER_SAMPLE_SIZE, rng))
        # Serving always has the replayed features. Weights that few impressions train are noisy, so they are shrunk.
        scales = np.ones(feature_spec.named_feature_count, np.float32)
        scales[: dataset.features.shape[1]] = min(1, np.mean(dataset.rows.feature_row > 0) / FULL_WEIGHT_COVERAGE)
        self.network.normalizer.inverse_deviations.assign(self.network.normalizer.inverse_deviations * scales)
        user_row_count = len(dataset.user_ids) + 1
        initial_table = np.zeros((catalog.size + user_row_count, settings.width + 1), np.float32)
        self.table = keras.Variable(initial_table, dtype="float32", trainable=False)
        self.user_biases = keras.Variable(np.zeros(user_row_count, np.float32), trainable=False)
        self.dropout = PooledDropout(settings.dropout, settings.width, rng)
        self.seconds_per_click = max(float(dataset.rows.dwell_seconds.sum() / dataset.rows.click_count.sum()), 1e-9)
        self._predict_fn = tf.function(self._compute_logits, reduce_retracing=True, autograph=False)

    def _compute_logits(
        self, table_rows: Tensor, attributes: Tensor, shard: ClickShard, dropout_fn: DropoutFn = identity
    ) -> Tensor:
        """Return [rows, 2]: the click logit and the dwell-time logit. `attributes` is aligned with `table_rows`."""
        network = self.network
        rows = shard.rows
        id_scale = float(self.settings.place_ids)
        place_embeddings = network.embed_places(table_rows[:, :-1] * id_scale, attributes)

        candidate_rows = tf.gather(table_rows, shard.places) * id_scale
        candidate_rows *= tf.cast(~shard.is_id_dropped[:, None], tf.float32)
        candidate_attributes = tf.gather(attributes, shard.places)
        candidate_embeddings = network.embed_places(candidate_rows[:, :-1], candidate_attributes)
        candidate_embeddings = network.add_text_embeddings(candidate_embeddings, shard.tokens, dropout_fn)
        candidate_embeddings = tf.gather(candidate_embeddings, shard.candidate_indices)

        user_id_embeddings = tf.gather(table_rows[:, :-1], shard.users)
        history_embeddings = tf.gather(place_embeddings, shard.history)
        user_vectors = network.encode_users(user_id_embeddings, shard.context, history_embeddings, shard.history_mask)
        logits = network.compute_logits(
            dropout_fn(user_vectors), dropout_fn(candidate_embeddings)[:, None], shard.features[:, None]
        )
        position_biases = network.get_position_bias(rows.position * self.settings.position)
        user_biases = tf.gather(self.user_biases.value, get_context_column(shard.context, "user"))
        logits = logits[:, 0]
        place_biases = tf.gather(candidate_rows[:, -1], shard.candidate_indices)
        keeps_lift = ~tf.gather(shard.is_id_dropped, shard.candidate_indices) & self.settings.popularity
        place_biases += network.compute_lift_bias(rows.click_lift * tf.cast(keeps_lift, tf.float32))
        return logits + (place_biases + position_biases + user_biases)[:, None]

    def compute_loss(self, table_rows: Tensor, shared_inputs: tuple[Tensor, Tensor], shard: ClickShard) -> Tensor:
        """Return the shard's logistic loss, divided by the impression count of the whole batch.

        With `weight_by_time`, a weighted logistic loss is added: each impression is a negative and each second of
        dwell time a positive, so the odds estimate the expected dwell time.
        """
        attributes, batch_impression_count = shared_inputs
        rows = shard.rows
        logits = self._compute_logits(table_rows, attributes, shard, self.dropout.call)
        click_logits, dwell_logits = tf.unstack(logits, axis=1)
        losses = rows.impression_count * tf.nn.softplus(click_logits) - rows.click_count * click_logits
        if self.settings.weight_by_time:
            negative_losses = rows.impression_count * tf.nn.softplus(dwell_logits)
            positive_losses = rows.dwell_seconds / self.seconds_per_click * tf.nn.softplus(-dwell_logits)
            losses += negative_losses + positive_losses
        return tf.reduce_sum(losses) / batch_impression_count

    def predict(self, inputs: StepInputs) -> np.ndarray:
        """Return the [rows, 2] logits of `inputs`, which must have one shard."""
        table_rows = tf.gather(self.table.value, inputs.row_indices)
        attributes, _ = inputs.shared_inputs
        return np.asarray(self._predict_fn(table_rows, attributes, *inputs.shards))

    def scale_residual(self, factor: float) -> None:
        """Multiply by `factor` the part of each logit that training has added to the main effects."""
        self.network.scale_residual(factor)
        self.table.assign(self.table.value * np.append(np.ones(self.settings.width), factor).astype(np.float32))

    def build_serving_tables(self) -> ServingTables:
        """Precompute the tables of the export."""
        catalog_size = self._catalog.size
        table = self.table.numpy()
        place_rows = table[:catalog_size] * self.settings.place_ids
        user_rows = table[catalog_size:]
        places = np.arange(catalog_size)
        history_embeddings = map_in_batches(
            lambda batch: self.network.embed_places(place_rows[batch, :-1], self.place_attributes[batch]), places
        )
        add_text_fn = tf.function(self.network.add_text_embeddings, reduce_retracing=True, autograph=False)

        place_rows[:, :-1] = map_in_batches(
            lambda batch: add_text_fn(history_embeddings[batch], self.tokens[batch]), places, EXPORT_BATCH_SIZE
        )
        place_rows[:, -1] += np.asarray(self.network.compute_lift_bias(self._click_lifts)) * self.settings.popularity
        return ServingTables(
            users=np.column_stack([user_rows[:, :-1], self.user_biases.numpy()]),
            history_places=history_embeddings,
            candidate_places=place_rows,
        )
