"""The time gaps between a user's likes, as an input of the networks. A like's gap is the time until the next one."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from dujour.core.time_units import SECONDS_PER_DAY

UNKNOWN_GAP = -1
# The lower bound of each bucket, in seconds. The long buckets are wide, so that a cached query stays valid for days.
GAP_BOUNDS = (0, *(2**exponent for exponent in range(15)), 7 * SECONDS_PER_DAY, 60 * SECONDS_PER_DAY)
DEFAULT_GAP_SECONDS = SECONDS_PER_DAY // 2  # from a daily run's cutoff to the middle of the day that it serves


def compute_gaps(liked_at: Sequence[float], request_time: float | None, trained_until: float) -> list[int]:
    """Return the gap of each like, rounded down to one of GAP_BOUNDS. The last like's gap ends at the request.

    A request is taken to be at most DEFAULT_GAP_SECONDS after the later of `trained_until` and the last like, so the
    inputs of an idle user stop changing. All times are in epoch seconds.

    Args:
        liked_at: The time of each like, oldest first.
        request_time: The time of the request, or None for that limit.
        trained_until: The time of the latest like that the model was trained on.
    """
    if not liked_at:
        return []
    time_limit = max(trained_until, liked_at[-1]) + DEFAULT_GAP_SECONDS
    times = [*liked_at, time_limit if request_time is None else min(request_time, time_limit)]
    return [GAP_BOUNDS[bisect_right(GAP_BOUNDS, end - start, 1) - 1] for start, end in pairwise(times)]
