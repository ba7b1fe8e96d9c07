"""Converts epoch seconds to local time, for whole arrays at once."""

from functools import cache

import numpy as np

from dujour.core.time_units import SECONDS_PER_DAY
from dujour.core.timezones import load_offset_table

_EPOCH_WEEKDAY = 3  # Thursday
_SATURDAY = 5


@cache
def _get_offsets(timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the zone's clock changes in epoch seconds, and the days to add to an epoch day before and after each."""
    table = load_offset_table(timezone)
    return np.array(table.transitions) / 1e6, np.array(table.offsets) / 1e6 / SECONDS_PER_DAY + _EPOCH_WEEKDAY


def to_local_days(timestamps: np.ndarray, timezone: str) -> np.ndarray:
    """Return the fractional local days since midnight on a Monday."""
    transitions, day_offsets = _get_offsets(timezone)
    return np.asarray(timestamps / SECONDS_PER_DAY + day_offsets[transitions.searchsorted(timestamps, "right")])


def is_weekend(local_days: np.ndarray) -> np.ndarray:
    return local_days % 7 >= _SATURDAY
