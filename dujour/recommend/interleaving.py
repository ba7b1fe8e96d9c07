"""Team-draft interleaving (Radlinski, Kurup and Joachims 2008) merges two rankings, so that each user compares both."""

from collections.abc import Hashable, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def interleave_team_draft(rankings: tuple[Sequence[T], Sequence[T]], k: int, rng: Random) -> dict[T, int | None]:
    """Return up to `k` items in order, each with its team: the index of the ranking that contributed it.

    In each round, both rankings propose their best remaining item, in random order. The team is None if both propose
    the same item or if the other ranking is exhausted, because a response to that item is evidence for neither.
    """
    team_by_item: dict[T, int | None] = {}
    iterators = [iter(ranking) for ranking in rankings]
    while len(team_by_item) < k:
        proposals = {}
        for team in rng.sample((0, 1), 2):
            proposal = next((item for item in iterators[team] if item not in team_by_item), None)
            if proposal is not None:
                proposals[team] = proposal
        if not proposals:
            break
        is_contested = len(set(proposals.values())) == 2
        team_by_item |= {item: team if is_contested else None for team, item in proposals.items()}
    return dict(list(team_by_item.items())[:k])
