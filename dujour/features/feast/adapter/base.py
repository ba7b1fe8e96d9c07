"""The interface of an online store, over serialized entity keys and values."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from redis import RedisError

STORE_ERRORS = (sqlite3.Error, RedisError, TimeoutError)
WRITE_TIMEOUT_SECONDS = 60
BATCH_SIZE = 2000


class EncodedBatch(NamedTuple):
    """Rows of one view. Each list in `values_by_feature` is aligned with `entity_keys`."""

    entity_keys: list[bytes]
    values_by_feature: dict[str, list[bytes]]


class OnlineStore(Protocol):
    """Every method may raise one of STORE_ERRORS. Timestamps are epoch seconds."""

    def read_rows(self, view: str, entity_keys: Sequence[bytes], features: Sequence[str]) -> list[dict[str, bytes]]:
        """Return the stored values of `features` for each of `entity_keys`. It is thread-safe."""

    def read_timestamp(self, view: str) -> int:
        """Return the event timestamp of a row of `view`, or 0 if the view is empty or its first load is incomplete."""

    def replace_view(self, view: str, batches: Iterable[EncodedBatch], timestamp: int) -> None:
        """Replace all rows of `view` with `batches`. A reader never gets a partly written row."""

    def erase_entities(self, keys_by_view: dict[str, list[bytes]]) -> None:
        """Remove the rows with these entity keys, and any earlier copies of them."""

    def close(self) -> None:
        """Release the connection."""
