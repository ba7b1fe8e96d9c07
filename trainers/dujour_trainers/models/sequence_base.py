"""The base trainer of sequence networks, which builds, trains and validates them."""

import logging
from abc import abstractmethod

import keras
import numpy as np
from keras import ops

from dujour.core.ragged_array import RaggedHistories
from dujour_trainers.data.categorical_features import CategoricalFeature, build_anchor_feature
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.objectives import Objective, build_next_place_examples
from dujour_trainers.data.packed_log import BatchShape
from dujour_trainers.data.popularity_trend import compute_popularity_trend
from dujour_trainers.data.sequence_batches import BatchSampler, SequenceBatch, SequenceShard
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.config import MIN_EPOCHS_TO_AVERAGE, DerivedHyperparameters, GapSettings, SequenceSettings
from dujour_trainers.networks.base import PlaceEmbeddingParts, SequenceEncoder, SequenceNetwork, look_up_history
from dujour_trainers.networks.gap_embeddings import GapEmbeddings
from dujour_trainers.networks.layers import PooledDropout, Tensor, build_attention_mask
from dujour_trainers.networks.place_embeddings import PlaceAttributes, PlaceEmbeddings
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.loop import TrainingLoop
from dujour_trainers.training.losses import SampledLogits, cross_entropy_loss
from dujour_trainers.training.lr_schedule import WARMUP_STEPS, LearningRateSchedule
from dujour_trainers.training.sequence_inputs import SequenceInputPipeline
from dujour_trainers.training.svd_init import compute_svd_embeddings
from dujour_trainers.training.train_step import DeviceDataset, TrainStep
from dujour_trainers.training.validation import ValidationSet
from dujour_trainers.training.weight_average import WeightAverage

logger = logging.getLogger(__name__)

PLACES_PER_ANCHOR = (16, 256)  # a fine and a coarse resolution
RANDOM_INIT_STDDEV = 0.02
MAX_FINE_TUNE_EPOCHS = 8
FINE_TUNE_STEP_FRACTION = 0.125  # of the steps so far
FINE_TUNE_LR_MULTIPLIER = 0.5


class SequenceTrainer(Trainer):
    """Trains a `SequenceNetwork`. A subclass implements `build_network`, and may override the methods after it."""

    settings: SequenceSettings
    embeddings_per_place = 1
    predicts_own_position = False  # whether the objective's target is at the input's position, and not the next one

    @abstractmethod
    def build_network(self, max_length: int) -> SequenceNetwork:
        """Create the network, for sequences of up to `max_length` places."""

    def create_objective(self) -> Objective:
        """Return the function that builds examples from packed rows. The default is next-place prediction."""
        return build_next_place_examples

    def build_content_vectors(self) -> np.ndarray:
        """Return [places + 1, content_dim]: a fixed vector for each place. By default `content_dim` is 0."""
        return np.empty((self.catalog.size, 0), np.float32)

    def get_max_history(self) -> int:
        """Return the number of most recent places that the encoder reads."""
        return self.hyperparameters.max_length - 1

    def compute_losses(
        self, queries: Tensor, parts: PlaceEmbeddingParts, priors: Tensor, shard: SequenceShard, batch: SequenceBatch
    ) -> Tensor:
        """Return one loss per query. `parts` and `priors` have a row for each of `batch.rows`."""
        place_vectors = self.network.compute_place_vectors(parts)
        return cross_entropy_loss(SampledLogits.from_batch(queries, place_vectors, priors, shard, batch))

    def _compute_shard_loss(
        self, rows: Tensor, shared_inputs: tuple[SequenceBatch, PlaceAttributes], shard: SequenceShard
    ) -> Tensor:
        batch, attributes = shared_inputs
        parts = self.network.apply_feature_dropout(self.place_embeddings.compute_parts(rows, attributes))
        inputs = ops.take(self.network.compute_input_embeddings(parts), shard.inputs, axis=0)
        if self.gap_embeddings:
            inputs = self.gap_embeddings.call(inputs, shard.gaps)
        attention_mask = build_attention_mask(shard.segment_ids, shard.is_causal)
        queries = self.network.compute_queries(inputs, attention_mask, shard.positions, self.dropout.call)
        priors = rows[:, -1]
        return ops.sum(self.compute_losses(queries, parts, priors, shard, batch) * shard.weights)

    def _build_categorical_features(self) -> list[CategoricalFeature]:
        """Return the category feature and the location feature."""
        settings = self.settings
        catalog = self.catalog
        location_features = [CategoricalFeature.from_indices(catalog.regions[:, None])] if settings.regions else []
        if settings.landmarks:
            for places_per_anchor in PLACES_PER_ANCHOR:
                location_features.append(build_anchor_feature(catalog.coordinates, places_per_anchor, self.rng))
        category_features = [CategoricalFeature.from_indices(catalog.categories)] if settings.categories else []
        return [
            CategoricalFeature.concatenate_features(category_features, catalog.size),
            CategoricalFeature.concatenate_features(location_features, catalog.size),
        ]

    def _build_initial_table(self, histories: RaggedHistories) -> np.ndarray:
        """Return each place's initial id embeddings, followed by its prior: half its centered log like count."""
        settings = self.settings
        catalog_size = self.catalog.size
        if settings.spectral_scale:
            embeddings = compute_svd_embeddings(histories, catalog_size, settings.width, self.rng)
            embeddings = embeddings * settings.spectral_scale
        else:  # With all-zero embeddings, the gradient would be zero.
            embeddings = self.rng.standard_normal((catalog_size, settings.width), np.float32) * RANDOM_INIT_STDDEV
        log_counts = np.log1p(self.like_counts)
        priors = (log_counts - log_counts.mean()).astype(np.float32) / 2
        return np.column_stack([*[embeddings] * self.embeddings_per_place, priors])

    def _build_train_step(self, likes: LikeDataset) -> TrainStep:
        """Select the backend, derive the hyperparameters, and create all variables."""
        settings = self.settings
        histories = likes.histories
        backend = self.backend_factory(settings, settings.xla)
        self.backend = backend
        self.hyperparameters = DerivedHyperparameters.from_data(settings, histories)
        max_length = self.hyperparameters.max_length
        features = self._build_categorical_features()
        attribute_codes = self.catalog.read_attribute_codes() if settings.attributes else []
        attribute_features = list(map(CategoricalFeature.from_indices, attribute_codes))
        self.like_counts = np.bincount(histories.places, minlength=self.catalog.size)
        embedding_dim = settings.width * self.embeddings_per_place
        with backend.create_variable_scope():
            self.place_embeddings = PlaceEmbeddings(
                self._build_initial_table(histories),
                features,
                self.build_content_vectors(),
                attribute_features,
                backend.sum_weighted_rows,
                backend.copy_to_device,
            )
            self.network = self.build_network(max_length)
            self.gap_embeddings = None
            if isinstance(settings, GapSettings) and settings.gaps:
                self.gap_embeddings = GapEmbeddings.from_gaps(
                    likes.compute_gaps(), embedding_dim, self.predicts_own_position
                )
            self.dropout = PooledDropout(self.hyperparameters.dropout, embedding_dim, self.rng)
            other_variables = [
                *self.network.variables,
                *(self.gap_embeddings.variables if self.gap_embeddings else ()),
                *self.place_embeddings.weights,
                self.dropout.seed_generator.state,
            ]
            train_step = TrainStep(
                self._compute_shard_loss, self.place_embeddings.table, other_variables, settings.weight_decay, backend
            )
            self._step_seconds = keras.Variable(np.float32(0), trainable=False)  # 0 unless it is measured
        train_step.variables.append(self._step_seconds)  # A resumed job derives the same hyperparameters.
        self._encode_fn = backend.compile_encoder(self.network.encode, embedding_dim, self.network.variables)
        return train_step

    def _build_input_table(self, places: np.ndarray) -> Tensor:
        """Return the input embeddings of `places`, without their priors."""
        vectors = self.place_embeddings.compute_vectors(places, self.network.compute_input_embeddings)
        return ops.convert_to_tensor(vectors[:, :-1])

    def _build_input_pipeline(self, max_like_count: int) -> None:
        """Create the batch sampler for the current `hyperparameters`, and record them in `details`."""
        settings = self.settings
        backend = self.backend
        hyperparameters = self.hyperparameters
        self.details |= vars(hyperparameters) | {"hardware": str(backend)}
        self.batch_shape = BatchShape.from_event_count(
            hyperparameters.batch_events, hyperparameters.max_length, backend.replica_count
        )
        sampler = BatchSampler(
            self.batch_shape, self.create_objective(), settings.negatives, settings.skip_liked, backend.xla
        )
        self._input_pipeline = SequenceInputPipeline(
            sampler, self.place_embeddings.attributes, hyperparameters.negative_power, max_like_count, backend
        )

    def _create_dataset(self, likes: LikeDataset, like_counts: np.ndarray) -> DeviceDataset:
        return self._input_pipeline.create_dataset(likes, like_counts, int(self.rng.integers(2**31)))

    def _create_schedule(self, train_likes: LikeDataset) -> LearningRateSchedule:
        steps_per_epoch = self.batch_shape.compute_steps_per_epoch(train_likes.histories)
        return LearningRateSchedule.from_step_limit(self.settings.steps, steps_per_epoch)

    def _adapt_to_throughput(
        self, dataset: DeviceDataset, train_likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint
    ) -> bool:
        """Derive the hyperparameters again from the step time, and return whether the input pipeline is outdated.

        The step time is read from `checkpoint`, or else measured on `dataset`. On a CPU with no time limit, nothing is
        measured, so the model does not depend on the clock.
        """
        train_step = self.loop.train_step
        if checkpoint.path.exists():
            checkpoint.restore_variables(train_step.variables)
        elif self.backend.is_accelerated or np.isfinite(budget.seconds):
            self._step_seconds.assign(train_step.measure_step_seconds(dataset))
        step_seconds = float(self._step_seconds.numpy())
        if not step_seconds:
            return False
        initial = self.hyperparameters
        derived = DerivedHyperparameters.from_data(self.settings, train_likes.histories, budget.seconds, step_seconds)
        if derived == initial:
            return False
        self.hyperparameters = derived
        self.details |= vars(derived)
        self.dropout.set_rate(derived.dropout)
        self.loop.learning_rate = derived.learning_rate
        # Under XLA, a compiled loop may hold the dropout masks as constants.
        return self.backend.xla or derived.batch_events != initial.batch_events

    def _compute_validation_score(self, validation_set: ValidationSet) -> float:
        """Score the network on `validation_set`, embedding only the places that occur in it."""
        places = np.unique(np.append(0, validation_set.histories.places))
        table = self._build_input_table(places)

        def encode_histories(histories: np.ndarray, gaps: np.ndarray) -> np.ndarray:
            inputs, history_mask = look_up_history(table, places.searchsorted(histories))
            if self.gap_embeddings:
                inputs = self.gap_embeddings.add_to_history(inputs, history_mask, gaps)
            return np.asarray(self._encode_fn(inputs, history_mask)[0])

        queries = validation_set.encode_users(encode_histories, self.get_max_history())
        queries = np.column_stack([queries, np.ones_like(queries[:, 0])])
        place_vectors = self.place_embeddings.compute_vectors(validation_set.places, self.network.compute_place_vectors)
        return validation_set.compute_ndcg(validation_set.compute_margins(queries, place_vectors))

    def _apply_weight_average(self) -> None:
        if self.loop.weight_average:
            self.loop.weight_average.apply_average()

    def _update_popularity(self, likes: LikeDataset) -> None:
        catalog_size = self.catalog.size
        self._trained_until = int(likes.timestamps.max(initial=0))
        self.like_counts = np.bincount(likes.histories.places, minlength=catalog_size)
        self.trend_offsets = (
            compute_popularity_trend(likes, catalog_size) if self.settings.trend else np.zeros(catalog_size)
        )

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Train at a constant learning rate without the validation targets, and then decay it on all `likes`."""
        settings = self.settings
        validation_set, train_likes = ValidationSet.split_likes(likes, self.catalog.size, self.rng)
        train_step = self._build_train_step(train_likes)
        self._build_input_pipeline(len(likes.timestamps))
        train_like_counts = self.like_counts
        self._update_popularity(likes)
        schedule = self._create_schedule(train_likes)
        loop = TrainingLoop(train_step, schedule, settings.learning_rate, self.report_metrics, self.details)
        self.loop = loop
        if not self.batch_shape.compute_steps_per_epoch(train_likes.histories):
            logger.warning("No user has two likes, so there are no training sequences.")
            self.step_count = 0
            return
        train_dataset = self._create_dataset(train_likes, train_like_counts)
        # With `steps`, the model must not depend on the clock.
        if settings.steps is None and self._adapt_to_throughput(train_dataset, train_likes, budget, checkpoint):
            del train_dataset
            self._build_input_pipeline(len(likes.timestamps))
            train_dataset = self._create_dataset(train_likes, train_like_counts)
            loop.schedule = self._create_schedule(train_likes)
        if self.hyperparameters.average_weights:
            with self.backend.create_variable_scope():
                loop.weight_average = WeightAverage(train_step.weights)
        loop.restore_checkpoint(checkpoint, budget)
        if not loop.schedule.has_started_decay:
            if len(validation_set.targets):
                loop.train_constant_lr(
                    train_dataset, lambda: self._compute_validation_score(validation_set), budget, checkpoint
                )
            else:
                loop.schedule.final_step = settings.steps or 2 * WARMUP_STEPS
            self.place_embeddings.impute_missing(train_like_counts > 0)
        del train_dataset, train_likes
        loop.train_decaying_lr(self._create_dataset(likes, self.like_counts), budget, checkpoint)
        self.step_count = loop.schedule.step
        epoch_count = self.step_count / self.batch_shape.compute_steps_per_epoch(likes.histories)
        if settings.average_weights is None and epoch_count < MIN_EPOCHS_TO_AVERAGE:
            loop.weight_average = None
            self.details["average_weights"] = False
        self._apply_weight_average()

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """Train for a few epochs on the users with new likes, plus as many random users to limit forgetting."""
        histories = likes.histories
        completed_steps = self.loop.schedule.step
        updated_users = np.unique(histories.user_indices[likes.timestamps > cutoff_timestamp])
        replay_users = self.rng.permutation(len(histories.lengths))[: len(updated_users)]
        train_likes = likes.select_users(np.union1d(updated_users, replay_users))
        self.place_embeddings.impute_missing(self.like_counts > 0)
        self._update_popularity(likes)
        steps_per_epoch = self.batch_shape.compute_steps_per_epoch(train_likes.histories)
        if steps_per_epoch:
            epoch_count = np.clip(FINE_TUNE_STEP_FRACTION * completed_steps / steps_per_epoch, 1, MAX_FINE_TUNE_EPOCHS)
            step_count = int(max(2 * WARMUP_STEPS, epoch_count * steps_per_epoch))
            self.loop.schedule = LearningRateSchedule(step=completed_steps, final_step=completed_steps + step_count)
            dataset = self._create_dataset(train_likes, self.like_counts)
            self.loop.train_decaying_lr(dataset, budget, None, peak_multiplier=FINE_TUNE_LR_MULTIPLIER)
            self._apply_weight_average()

    def build_servable(self) -> ServableModel:
        self.place_embeddings.impute_missing(self.like_counts > 0)
        all_places = np.arange(self.catalog.size)
        max_history = self.get_max_history()
        encoder = SequenceEncoder(self.network, self._build_input_table(all_places), max_history, self.gap_embeddings)
        place_vectors = self.place_embeddings.compute_vectors(all_places, self.network.compute_place_vectors)
        place_vectors[:, -1] += self.trend_offsets
        trained_until = self._trained_until if self.gap_embeddings else None
        return ServableModel(encoder, place_vectors[1:], max_history, "relative", trained_until=trained_until)
