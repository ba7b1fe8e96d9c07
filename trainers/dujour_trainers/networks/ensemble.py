"""Combines encoders, so that a place's score is the weighted sum of their scores."""

from collections.abc import Sequence

import keras
from keras import ops

from dujour_trainers.networks.layers import Tensor


class EnsembleEncoder(keras.layers.Layer):
    """Averages the scores of `networks`, and adds those of `components` times `weights`, without their priors.

    The networks' user embeddings together have the same weight as that of each component that has one.
    """

    def __init__(
        self, networks: Sequence[keras.layers.Layer], components: Sequence[keras.layers.Layer], weights: Sequence[float]
    ) -> None:
        super().__init__()
        self.networks = list(networks)
        self.components = list(components)
        self._component_weights = tuple(weights)

    def call(self, history: Tensor, region: Tensor, gaps: Tensor | None = None) -> dict[str, Tensor]:
        queries = []
        user_embeddings = []
        for component, weight in zip(self.components, self._component_weights, strict=True):
            output = component.call(history, region)
            queries.append(weight * output["query"][:, :-1])
            if "taste" in output:
                user_embeddings.append(ops.normalize(output["taste"]))
        outputs = [network.call(history, region, gaps) for network in self.networks]
        queries += [output["query"][:, :-1] / len(outputs) for output in outputs]
        user_embeddings += [ops.normalize(output["taste"]) / len(outputs) ** 0.5 for output in outputs]
        queries.append(outputs[0]["query"][:, -1:])
        return {"query": ops.concatenate(queries, 1), "taste": ops.concatenate(user_embeddings, 1)}
