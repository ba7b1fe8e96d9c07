"""`latent`: embeds users and places of every kind in one space, from both content and likes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from keras import ops

from dujour_trainers.data.content_features import build_content_vectors
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.sequence_batches import SequenceBatch, SequenceShard
from dujour_trainers.data.word_embeddings import download_word_vectors
from dujour_trainers.models.base import ServableModel
from dujour_trainers.models.config import LatentSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import PlaceEmbeddingParts, SequenceNetwork
from dujour_trainers.networks.layers import Tensor, build_attention_mask, compute_attended_mean
from dujour_trainers.networks.two_tower import TwoTowerNetwork
from dujour_trainers.training.losses import SampledLogits, cross_entropy_loss


class LatentTrainer(SequenceTrainer):
    settings: LatentSettings

    def download_resources(self) -> None:
        download_word_vectors(self.catalog, self.settings)

    def read_likes(self, snapshot: Path) -> LikeDataset:
        """Weight clicks by `click_weight`, conversions by `conversion_weight`, and visits and likes by 1."""
        likes = super().read_likes(snapshot)
        actions = pq.read_table(snapshot / "actions.parquet")
        action_weights = np.where(actions["converted"], self.settings.conversion_weight, self.settings.click_weight)
        action_rows = likes.find_matching_rows(snapshot, self.catalog, actions)
        # An entry without an action has row -1, which selects the appended 1.
        return replace(likes, sample_weights=np.append(action_weights, 1).astype(np.float32)[action_rows])

    def build_content_vectors(self) -> np.ndarray:
        return build_content_vectors(self.catalog, self.settings, self.rng)

    def build_network(self, max_length: int) -> SequenceNetwork:
        return TwoTowerNetwork(self.settings, self.place_embeddings.attributes.content_vectors.shape[1])

    def compute_losses(
        self, queries: Tensor, parts: PlaceEmbeddingParts, priors: Tensor, shard: SequenceShard, batch: SequenceBatch
    ) -> Tensor:
        place_vectors = self.network.compute_place_vectors(parts)
        losses = cross_entropy_loss(SampledLogits.from_batch(queries, place_vectors, priors, shard, batch))
        if not (self.settings.decoding and parts.content_vectors.shape[1]):
            return losses
        attention_mask = build_attention_mask(shard.segment_ids, shard.is_causal)
        input_content = ops.take(parts.content_vectors, shard.inputs, axis=0)
        user_content = compute_attended_mean(input_content, attention_mask, shard.positions)
        target_vectors = ops.take(place_vectors, shard.targets, axis=0)
        target_content = ops.take(parts.content_vectors, shard.targets, axis=0)
        reconstruction_losses = self.network.compute_reconstruction_losses(
            queries, target_vectors, user_content, target_content
        )
        return losses + self.settings.decoding * reconstruction_losses

    def build_servable(self) -> ServableModel:
        return replace(super().build_servable(), has_shared_space=True)
