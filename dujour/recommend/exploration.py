"""Epsilon-greedy exploration: gives each slot of a list to a random new place with a fixed probability."""

from collections.abc import Sequence
from random import Random

import numpy as np

from dujour.recommend.row_sets import find_members


class ExplorationPool:
    """The ascending `new_rows` without the ascending `excluded_rows`. Its cost does not grow with the former."""

    def __init__(self, new_rows: np.ndarray, excluded_rows: np.ndarray) -> None:
        self._new_rows = new_rows
        excluded_indices = new_rows.searchsorted(excluded_rows[find_members(excluded_rows, new_rows)])
        self._preceding_counts = excluded_indices - np.arange(len(excluded_indices))  # of rows that are in the pool

    def __len__(self) -> int:
        return len(self._new_rows) - len(self._preceding_counts)

    def sample_rows(self, count: int, rng: Random) -> list[int]:
        """Return `count` distinct rows, uniformly at random and in random order."""
        ranks = np.array(rng.sample(range(len(self)), count), np.int64)
        return list(self._new_rows[ranks + self._preceding_counts.searchsorted(ranks, "right")].tolist())


def explore_slots(
    ranked_rows: Sequence[int], pool: ExplorationPool, share: float, rng: Random
) -> list[tuple[int, float]]:
    """Return (row, probability) for as many slots as there are `ranked_rows`, none of which may be in `pool`.

    With probability `share`, a slot gets a row of `pool` if one is left. Otherwise it gets the next of `ranked_rows`.
    The probability is the marginal one: that of this row in this slot, over all outcomes of the other slots.
    """
    max_count = min(len(pool), len(ranked_rows))
    new_rows = pool.sample_rows(max_count, rng)
    # Both arrays are indexed by the number of earlier slots that were explored.
    exploration_rates = np.append(np.full(max_count, share), 0)
    count_probabilities = np.append(1.0, np.zeros(max_count))
    explored_count = 0
    slots = []
    for index in range(len(ranked_rows)):
        explored_probabilities = count_probabilities * exploration_rates
        count_probabilities -= explored_probabilities
        if rng.random() < exploration_rates[explored_count]:
            slots.append((new_rows[explored_count], float(explored_probabilities.sum()) / len(pool)))
            explored_count += 1
        else:
            slots.append((ranked_rows[index - explored_count], float(count_probabilities[explored_count])))
        count_probabilities[1:] += explored_probabilities[:-1]
    return slots
