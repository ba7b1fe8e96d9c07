"""Per-query losses against a batch's shared negatives."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from dujour_trainers.data.sequence_batches import SequenceBatch, SequenceShard
from dujour_trainers.networks.layers import MASKED_LOGIT, Tensor, matmul


class SampledLogits(NamedTuple):
    """The logits of each query's target and of the sampled negatives."""

    positive_logits: Tensor  # [queries]
    negative_products: Tensor  # [queries, negatives]: inner products, without the priors
    negative_priors: Tensor  # [negatives]
    exclusion_mask: Tensor  # [queries, negatives]
    log_sampling_probabilities: Tensor  # [negatives]

    @classmethod
    def from_batch(
        cls, queries: Tensor, place_vectors: Tensor, priors: Tensor, shard: SequenceShard, batch: SequenceBatch
    ) -> "SampledLogits":
        """Score `queries` [targets, dim]. `place_vectors` and `priors` have a row for each of `batch.rows`."""
        positive_products = ops.sum(queries * ops.take(place_vectors, shard.targets, 0), 1)
        positive_logits = positive_products + ops.take(priors, shard.targets, 0)
        negative_products = matmul(queries, ops.transpose(ops.take(place_vectors, batch.negatives, 0)))
        negative_priors = ops.take(priors, batch.negatives, 0)
        return cls(
            positive_logits, negative_products, negative_priors, shard.exclusion_mask, batch.log_sampling_probabilities
        )

    def compute_corrected_logits(self) -> Tensor:
        """Return the negatives' logits with the log-Q sampling correction (Jean et al. 2015) and exclusions masked."""
        logits = ops.add(self.negative_products, self.negative_priors - self.log_sampling_probabilities)
        return ops.where(self.exclusion_mask, MASKED_LOGIT, logits)

    def average_pairwise_loss(self, pair_loss_fn: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Average `pair_loss_fn(positive, negative)` over the negatives that are neither excluded nor duplicates."""
        valid_mask = ops.cast(~self.exclusion_mask & (self.log_sampling_probabilities <= 0), "float32")
        losses = pair_loss_fn(self.positive_logits[:, None], ops.add(self.negative_products, self.negative_priors))
        return ops.sum(losses * valid_mask, 1) / ops.maximum(ops.sum(valid_mask, 1), 1)


def softmax_loss(logits: Tensor) -> Tensor:
    """Return the softmax cross-entropy of each row of `logits`, whose column 0 is the true class."""
    return ops.sparse_categorical_crossentropy(ops.zeros(ops.shape(logits)[:1], "int32"), logits, from_logits=True)


def cross_entropy_loss(logits: SampledLogits) -> Tensor:
    """Return the sampled softmax loss of each query."""
    return softmax_loss(ops.concatenate([logits.positive_logits[:, None], logits.compute_corrected_logits()], 1))


def bpr_loss(logits: SampledLogits) -> Tensor:
    """Return the Bayesian personalized ranking loss of each query (Rendle et al. 2009)."""
    return logits.average_pairwise_loss(lambda positive, negative: ops.softplus(negative - positive))


def top1_loss(logits: SampledLogits) -> Tensor:
    """Return the TOP1 loss (Hidasi et al. 2016): a smoothed rank, plus a penalty on nonzero negative logits."""
    return logits.average_pairwise_loss(
        lambda positive, negative: ops.sigmoid(negative - positive) + ops.sigmoid(ops.square(negative))
    )


# The keys are the values of the recipe setting `loss`.
LOSSES = {"cross_entropy": cross_entropy_loss, "bpr": bpr_loss, "top1": top1_loss}
