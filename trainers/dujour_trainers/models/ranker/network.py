"""The ranker's network: a multilayer perceptron over normalized features, added to a linear prior."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from dujour.ranking.attributes.features import LOG_LIFT_SUFFIXES
from dujour.ranking.features import RETRIEVER_GROUP, get_group_name
from dujour_trainers.networks.layers import MLP, Tensor

_SCALE_QUANTILE = 0.1  # A non-negative feature is on a log scale above this quantile of its positive values.
_MIN_SCALE_RATIO = 1e-4  # of a feature's scale to its maximum
_MAX_STANDARD_RANGE = 8  # A rarely non-zero feature is scaled to this range instead of to unit variance.

# The untrained network ranks by these terms, so a log with few labels still gets sensible lists.
# Feature name -> (offset, weight): the term is weight * log(1 + value / offset).
_PRIOR_TERMS = {
    "place:popularity": (1e-6, 0.25),
    "revisit:visits_ever": (0.1, 0.5),
    "time:place_hour_lift": (0.01, 0.5),
}
_RETRIEVER_PRIOR_WEIGHT = 1.5  # of the mean of the retrievers' z-scores
_LOG_LIFT_PRIOR_WEIGHT = 0.7  # of the attributes' log lifts: their sum, divided by the root of their number


class FeatureNormalizer(keras.layers.Layer):
    """Shifts each feature to be non-negative, compresses it with a logarithm, and standardizes it.

    A value is clipped to the range seen in training, and an unknown value becomes the mean.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()

        def add_statistic() -> keras.Variable:
            return self.add_weight(shape=(feature_count,), initializer="zeros", trainable=False)

        self.minimums = add_statistic()
        self.maximums = add_statistic()
        self.inverse_scales = add_statistic()
        self.means = add_statistic()
        self.inverse_deviations = add_statistic()

    def adapt(self, sample: np.ndarray) -> None:
        """Estimate the statistics from `sample` [rows, features]. A constant or absent feature is then ignored."""
        statistics = np.zeros((5, sample.shape[1]), np.float32)
        for index, column in enumerate(sample.T):
            values = column[np.isfinite(column)].astype(np.float64)
            if not len(values) or values.min() == values.max():
                continue
            shifted = values - values.min()
            if values.min() < 0:  # A signed score stays nearly linear.
                scale = 10 * shifted.max()
            else:
                scale = max(np.quantile(shifted[shifted > 0], _SCALE_QUANTILE), _MIN_SCALE_RATIO * shifted.max())
            compressed = np.log1p(shifted / scale)
            deviation = max(compressed.std(), compressed.max() / _MAX_STANDARD_RANGE)
            statistics[:, index] = values.min(), values.max(), 1 / scale, compressed.mean(), 1 / deviation
        for variable, values in zip(self.non_trainable_weights, statistics, strict=True):
            variable.assign(values)

    def call(self, features: Tensor) -> Tensor:
        shifted = ops.minimum(ops.maximum(features, self.minimums), self.maximums) - self.minimums
        standardized = (ops.log(1 + shifted * self.inverse_scales) - self.means) * self.inverse_deviations
        return ops.where(ops.isnan(features), 0.0, standardized)


class LinearPrior(keras.layers.Layer):
    """A weighted sum of a few features, whose initial weights are the constants above."""

    def __init__(self, feature_names: Sequence[str]) -> None:
        super().__init__()
        terms = {name: term for name, term in _PRIOR_TERMS.items() if name in feature_names}
        z_score_names = [
            name
            for name in feature_names
            if get_group_name(name) == RETRIEVER_GROUP and name.endswith("_standard_score")
        ]
        lift_names = [name for name in feature_names if name.endswith(LOG_LIFT_SUFFIXES)]
        self._columns = np.array(
            [feature_names.index(name) for name in (*terms, *z_score_names, *lift_names)], np.int32
        )
        self._offsets = np.array([offset for offset, _ in terms.values()], np.float32)
        initial_weights = [weight for _, weight in terms.values()]
        initial_weights += [_RETRIEVER_PRIOR_WEIGHT / len(z_score_names) for _ in z_score_names]
        initial_weights += [_LOG_LIFT_PRIOR_WEIGHT / len(lift_names) ** 0.5 for _ in lift_names]
        self.term_weights = self.add_weight(shape=(len(initial_weights),), initializer="zeros")
        self.term_weights.assign(np.array(initial_weights, np.float32))

    def call(self, features: Tensor) -> Tensor:
        values = ops.take(features, self._columns, axis=1)
        values = ops.where(ops.isnan(values), 0.0, values)
        term_count = len(self._offsets)
        terms = ops.concatenate([ops.log(1 + values[:, :term_count] / self._offsets), values[:, term_count:]], 1)
        return ops.sum(terms * self.term_weights, 1)


class RankerNetwork(keras.layers.Layer):
    """Scores each candidate from its own features. A score is a log-probability, up to a constant per request."""

    def __init__(self, feature_names: Sequence[str], hidden_dims: Sequence[int]) -> None:
        super().__init__()
        self._feature_count = len(feature_names)
        self.normalizer = FeatureNormalizer(self._feature_count)
        self.prior = LinearPrior(feature_names)
        self.mlp = MLP(self._feature_count, hidden_dims, 1, output_init_scale=0.01)

    def call(self, features: Tensor) -> Tensor:
        """Return the scores [requests, candidates] of `features` [requests, candidates, features]."""
        rows = ops.reshape(ops.cast(features, "float32"), (-1, self._feature_count))
        scores = self.prior.call(rows) + self.mlp.call(self.normalizer.call(rows))[:, 0]
        return ops.reshape(scores, ops.shape(features)[:2])


class RankerScorer(keras.layers.Layer):
    """The signature `score`, of which `ranker` reads only the features."""

    def __init__(self, network: RankerNetwork) -> None:
        super().__init__()
        self.network = network

    def call(self, history: Tensor, context: Tensor, candidates: Tensor, features: Tensor) -> dict[str, Tensor]:
        return {"score": self.network.call(features)}
