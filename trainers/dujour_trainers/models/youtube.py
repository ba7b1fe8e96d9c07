"""`youtube`: a pooling network, trained to predict the next place from every prefix of a history."""

from dujour_trainers.models.config import YouTubeSettings
from dujour_trainers.models.sequence_base import SequenceTrainer
from dujour_trainers.networks.base import SequenceNetwork
from dujour_trainers.networks.youtube_dnn import PooledNetwork


class YouTubeTrainer(SequenceTrainer):
    settings: YouTubeSettings

    def build_network(self, max_length: int) -> SequenceNetwork:
        return PooledNetwork(self.settings, max_length)
