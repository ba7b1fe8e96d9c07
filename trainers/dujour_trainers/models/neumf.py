"""`neumf`: the factorization branch retrieves candidates, and the branches in the setting `halves` rank them."""

from dataclasses import replace

import keras
import numpy as np
from keras import ops

from dujour_trainers.data.sequence_batches import SequenceBatch, SequenceShard
from dujour_trainers.models.base import SecondStage, ServableModel
from dujour_trainers.models.config import NeuMfSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import PlaceEmbeddingParts, SequenceNetwork
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.networks.neumf import NeuMfNetwork, NeuMfScorer
from dujour_trainers.training.losses import SampledLogits, cross_entropy_loss, softmax_loss

MLP_QUERY_STRIDE = 4  # The MLP branch trains on every fourth query.
MLP_NEGATIVE_COUNT = 6


class NeuMfTrainer(SequenceTrainer):
    settings: NeuMfSettings
    embeddings_per_place = 2

    def build_network(self, max_length: int) -> SequenceNetwork:
        return NeuMfNetwork(self.settings)

    def compute_losses(
        self, queries: Tensor, parts: PlaceEmbeddingParts, priors: Tensor, shard: SequenceShard, batch: SequenceBatch
    ) -> Tensor:
        """Add the MLP branch's loss to the factorization branch's.

        The MLP's negatives are sampled from the factorization softmax, so they resemble the candidates that it ranks.
        """
        network = self.network
        place_embeddings = parts.sum_embeddings()
        logits = SampledLogits.from_batch(
            network.get_factors(queries), network.get_factors(place_embeddings), priors, shard, batch
        )
        if self.settings.halves == "factors":
            return cross_entropy_loss(logits)
        subset = slice(None, None, MLP_QUERY_STRIDE)
        cdf = ops.cumsum(ops.stop_gradient(ops.softmax(logits.compute_corrected_logits()[subset])), 1)
        sample_shape = (ops.shape(cdf)[0], MLP_NEGATIVE_COUNT)
        quantiles = keras.random.uniform(sample_shape, seed=network.seed_generator) * cdf[:, -1:]
        negative_indices = ops.sum(ops.cast(cdf[:, None, :-1] <= quantiles[:, :, None], "int32"), 2)
        candidates = ops.concatenate([shard.targets[subset, None], ops.take(batch.negatives, negative_indices)], 1)
        factor_scores, scores = network.score_candidates(
            queries[subset], ops.take(place_embeddings, candidates, axis=0)
        )
        mlp_losses = ops.repeat(softmax_loss(scores - ops.stop_gradient(factor_scores)), MLP_QUERY_STRIDE)
        return cross_entropy_loss(logits) + mlp_losses[: ops.shape(queries)[0]]

    def build_servable(self) -> ServableModel:
        servable = super().build_servable()
        if self.settings.halves == "factors":
            return servable
        priors = np.pad(servable.place_vectors[:, -1], (1, 0))
        scorer = NeuMfScorer(servable.encoder, priors)
        return replace(servable, second_stage=SecondStage(scorer, self.settings.candidates))
