"""Splits a long table into numbered pages."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Pagination(NamedTuple):
    """One page of `item_count` items. `number` starts at 1, and `end` is exclusive."""

    number: int
    page_count: int
    item_count: int
    start: int
    end: int

    def select_items(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.start : self.end]


def compute_pagination(item_count: int, page_size: int, requested_page: int) -> Pagination:
    """Return the page numbered `requested_page`, or the last page if there are fewer."""
    page_count = max(1, math.ceil(item_count / page_size))
    number = min(requested_page, page_count)
    return Pagination(number, page_count, item_count, (number - 1) * page_size, min(number * page_size, item_count))
