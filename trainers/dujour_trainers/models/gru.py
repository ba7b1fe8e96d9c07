"""GRU4Rec (Hidasi et al. 2016): predicts the next place of a session, regardless of its user."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.data.sequence_batches import SequenceBatch, SequenceShard
from dujour_trainers.data.sessions import read_sessions
from dujour_trainers.models.base import ServableModel
from dujour_trainers.models.config import GruSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import PlaceEmbeddingParts, SequenceNetwork
from dujour_trainers.networks.gru import RecurrentNetwork
from dujour_trainers.networks.layers import Tensor
from dujour_trainers.training.losses import LOSSES, SampledLogits

logger = logging.getLogger(__name__)

DEFAULT_GAP_MINUTES = 30
# The default gap is used only if sessions keep this fraction of the place-to-place transitions of whole histories.
MIN_TRANSITION_FRACTION = 0.25
SESSION_LENGTH_QUANTILE = 0.9


def _count_transitions(likes: LikeDataset) -> int:
    return int(np.maximum(likes.histories.lengths - 1, 0).sum())


def _compute_session_length_limit(sessions: LikeDataset) -> int:
    """Return the SESSION_LENGTH_QUANTILE of session lengths, weighted by transitions, or 2 if there are none."""
    if not _count_transitions(sessions):
        return 2
    lengths = sessions.histories.lengths
    return int(np.quantile(np.repeat(lengths, np.maximum(lengths - 1, 0)), SESSION_LENGTH_QUANTILE))


class GruTrainer(SequenceTrainer):
    settings: GruSettings
    _splits_at_gaps: bool | None = None  # decided on the first snapshot that is read

    def read_likes(self, snapshot: Path) -> LikeDataset:
        """Return a dataset with one history per session."""
        likes = super().read_likes(snapshot)
        gap_minutes = self.settings.session_minutes
        sessions = read_sessions(snapshot, self.catalog, likes, gap_minutes or DEFAULT_GAP_MINUTES)
        if self._splits_at_gaps is None:
            min_transitions = MIN_TRANSITION_FRACTION * _count_transitions(likes)
            self._splits_at_gaps = bool(gap_minutes) or _count_transitions(sessions) >= min_transitions
            self.details["sessions"] = "by id or gap" if self._splits_at_gaps else "by id or user"
            if not self._splits_at_gaps:
                logger.info(
                    "Too few consecutive likes are within %d minutes, so histories are not split into sessions.",
                    DEFAULT_GAP_MINUTES,
                )
        if not self._splits_at_gaps:
            sessions = read_sessions(snapshot, self.catalog, likes, math.inf)
        self._session_length_limit = _compute_session_length_limit(sessions)
        return sessions

    def get_max_history(self) -> int:
        """Truncate histories to the 90th-percentile session length, minus one for the target."""
        return min(super().get_max_history(), self._session_length_limit - 1)

    def build_network(self, max_length: int) -> SequenceNetwork:
        return RecurrentNetwork(self.settings)

    def compute_losses(
        self, queries: Tensor, parts: PlaceEmbeddingParts, priors: Tensor, shard: SequenceShard, batch: SequenceBatch
    ) -> Tensor:
        logits = SampledLogits.from_batch(queries, parts.sum_embeddings(), priors, shard, batch)
        return LOSSES[self.settings.loss](logits)

    def build_servable(self) -> ServableModel:
        servable = super().build_servable()
        return replace(servable, score_type="relative" if self.settings.loss == "cross_entropy" else "order")
