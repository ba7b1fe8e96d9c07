"""A generalized second-price auction (Edelman, Ostrovsky and Schwarz 2007), with bids weighted by click probability."""

import math
from typing import NamedTuple

import numpy as np

from dujour.registry.artifacts import ScoreType


class Auction(NamedTuple):
    """The result of an auction. Each array has one value per candidate, in rank order."""

    order: np.ndarray  # each candidate's index in the input
    bids: np.ndarray
    probabilities: np.ndarray  # of a click
    prices: np.ndarray  # per click; NaN for a candidate that does not participate
    score_type: ScoreType

    @classmethod
    def run(cls, bids: np.ndarray, probabilities: np.ndarray, score_type: ScoreType, reserve: float) -> "Auction":
        """Rank the candidates by bid times click probability. Each pays the lowest bid that would keep its rank.

        Candidates without a positive bid of at least `reserve` come last, in input order.
        """
        is_participant = (bids > 0) & (bids >= reserve)
        probabilities = np.maximum(probabilities, 1e-300)
        order = np.argsort(np.where(is_participant, -bids * probabilities, 1), kind="stable")
        is_participant = is_participant[order]
        auction = cls(order, bids[order], probabilities[order], np.where(is_participant, 0, np.nan), score_type)
        next_expected_values = np.append(auction.expected_values[1:], 0)
        min_bids = np.maximum(next_expected_values / auction.probabilities, reserve)
        return auction._replace(prices=np.where(is_participant, np.minimum(min_bids, auction.bids), np.nan))

    @property
    def expected_values(self) -> np.ndarray:
        """Each bid times its click probability, or 0 for a candidate that does not participate."""
        return np.where(np.isnan(self.prices), 0, self.bids * self.probabilities)

    def get_terms(self) -> list[dict[str, float]]:
        """Return the `bid`, `chance` and `price` response fields of each candidate, omitting NaN values."""
        rows = np.column_stack([self.bids, self.probabilities, self.prices]).tolist()
        return [
            {name: value for name, value in zip(("bid", "chance", "price"), row, strict=True) if not math.isnan(value)}
            for row in rows
        ]
