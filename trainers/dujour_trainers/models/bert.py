"""BERT over places (Sun et al. 2019), as Naver Place used it to find similar users."""

from dujour_trainers.data.objectives import Objective, create_masked_objective
from dujour_trainers.models.config import BertSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import SequenceNetwork
from dujour_trainers.networks.transformer import MaskedNetwork


class BertTrainer(SequenceTrainer):
    settings: BertSettings
    predicts_own_position = True

    def build_network(self, max_length: int) -> SequenceNetwork:
        return MaskedNetwork(self.settings, max_length)

    def create_objective(self) -> Objective:
        settings = self.settings
        return create_masked_objective(settings.mask_share, settings.last_mask_share, settings.backward_share)
