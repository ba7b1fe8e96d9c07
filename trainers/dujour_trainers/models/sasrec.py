"""SASRec (Kang and McAuley 2018): the encoder of `bert`, trained to predict the next place at every position."""

from dujour_trainers.models.config import TransformerSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import SequenceNetwork
from dujour_trainers.networks.transformer import CausalNetwork


class SasRecTrainer(SequenceTrainer):
    settings: TransformerSettings

    def build_network(self, max_length: int) -> SequenceNetwork:
        return CausalNetwork(self.settings, max_length)
