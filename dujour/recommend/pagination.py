"""Stage 6, paginate: cuts a list to one page, and encodes the cursor of the next.

A cursor holds hashes of place ids rather than an offset, so that no page repeats a place even if the ranking changes.
"""

import base64
import copy
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dujour.core.errors import DataValidationError
from dujour.core.schema import MAX_K


class Page(NamedTuple):
    place_ids: list[str]
    offset: int  # the number of places on earlier pages
    next_cursor: str | None


def _hash_ids(place_ids: Iterable[str]) -> Iterator[int]:
    """Return the 32-bit hash that represents each of `place_ids` in a cursor."""
    return map(zlib.crc32, map(str.encode, place_ids))


class IdHashIndex:
    """Finds the rows of `place_ids` by their hashes."""

    def __init__(self, place_ids: Sequence[str]) -> None:
        hashes = np.array(list(_hash_ids(place_ids)), np.uint32)
        self._rows = np.argsort(hashes)
        self._sorted_hashes = hashes[self._rows]

    def add_ids(self, place_ids: Sequence[str]) -> "IdHashIndex":
        """Return a copy in which `place_ids` follow the existing rows."""
        added = IdHashIndex(place_ids)
        indices = np.searchsorted(self._sorted_hashes, added._sorted_hashes)
        index = copy.copy(self)
        index._rows = np.insert(self._rows, indices, added._rows + len(self._rows))
        index._sorted_hashes = np.insert(self._sorted_hashes, indices, added._sorted_hashes)
        return index

    def find_rows(self, hashes: Sequence[int]) -> list[int]:
        """Return every row whose hash is in `hashes`, including collisions."""
        query_hashes = np.array(hashes, np.uint32)
        starts = np.searchsorted(self._sorted_hashes, query_hashes, "left")
        stops = np.searchsorted(self._sorted_hashes, query_hashes, "right")
        return [row for start, stop in zip(starts, stops, strict=True) for row in self._rows[start:stop].tolist()]


def decode_cursor(cursor: str | None) -> list[int]:
    """Return the id hashes of the places on earlier pages.

    Raises:
        DataValidationError: If `cursor` is malformed.
    """
    try:
        return array("I", base64.b64decode(cursor, b"-_", validate=True)).tolist() if cursor else []
    except ValueError:
        raise DataValidationError("`cursor` is malformed.", "Pass the previous page's `next` unchanged.") from None


def paginate_list(place_ids: Sequence[str], k: int, previous_hashes: Sequence[int]) -> Page:
    """Return the first `k` of the ranked `place_ids`, which follow the pages of `previous_hashes`.

    There is no next cursor after a short page, or once MAX_K places have been returned.
    """
    page_ids = list(place_ids[:k])
    hashes = array("I", [*previous_hashes, *_hash_ids(page_ids)])
    has_next_page = len(page_ids) == k and len(hashes) < MAX_K
    return Page(page_ids, len(previous_hashes), base64.urlsafe_b64encode(hashes).decode() if has_next_page else None)
