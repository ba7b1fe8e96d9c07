"""The lists that scenarios with `fatigue` have served. Unlike the journal's entries, they outlast an ingest."""

from collections.abc import Sequence
from typing import NamedTuple

from dujour.core.settings.scenarios import MAX_FATIGUE_DAYS
from dujour.core.time_units import SECONDS_PER_DAY

MAX_SHOWN_LISTS = 200  # for each subject, over all scenarios
MAX_SHOWN_PLACES = 100  # from the start of each list
SHOWN_LIST_TTL_SECONDS = MAX_FATIGUE_DAYS * SECONDS_PER_DAY


class ShownList(NamedTuple):
    """One page that was served. `timestamp` is in seconds since the epoch."""

    scenario: str
    timestamp: float
    place_ids: Sequence[str]
