"""Computes the statistics of one day's events, each relative to the preceding days."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from dujour.core.columns import get_public_name
from dujour.core.schema import EVENT_KINDS
from dujour.data.event_log import count_user_events

MIN_HISTORY_DAYS = 3  # The days needed to estimate the expected volume, and for a level shift to count as persistent.
WINDOW_DAYS = 56
_SAME_WEEKDAY_SAMPLES = 4
_MAX_STANDARD_DEVIATIONS = 4
_MIN_EXPECTED_VALUE_COUNT = 30  # With fewer expected values of an attribute, a loss of half may be chance.
_MEDIAN_DIFFERENCE_TO_STD = 1.05  # Converts the median absolute difference of normal samples to a standard deviation.


class DailyStatistics(NamedTuple):
    """One day's statistics. The field names are the columns and message placeholders in `expectations`."""

    event_count: int
    quarantined_fraction: float
    expected_event_count: float
    volume_distance: float  # The distance from the expected volume, where 1 is the maximum allowed.
    unknown_place_fraction: float
    event_kind_shift: float  # The total variation distance from the historical distribution of event kinds.
    rated_shift: float  # The change in the fraction of events with a rating.
    attribute_loss: float  # The largest fraction of an event attribute's expected values that is missing.
    lost_attribute: str  # The name of that attribute.


def _compare_volume(
    day: date, event_count: int, history: Sequence[tuple[date, int]], volume_ratio: float
) -> tuple[float, float]:
    """Return the expected event count of `day`, and the normalized distance of `event_count` from it.

    `history` includes the days that failed validation, so a persistent level shift becomes the expected volume.
    """
    if len(history) < MIN_HISTORY_DAYS or not event_count:
        return event_count, 0.0
    log_counts = [math.log(count) for _, count in history]
    weekday_log_counts = [math.log(count) for past_day, count in history if past_day.weekday() == day.weekday()]
    weekday_log_counts = weekday_log_counts[-_SAME_WEEKDAY_SAMPLES:]
    expected_log_count = statistics.median(weekday_log_counts if len(weekday_log_counts) >= 2 else log_counts)
    # Day-to-day differences keep a trend or a level shift from inflating the standard deviation.
    differences = (abs(current - previous) for previous, current in itertools.pairwise(log_counts))
    standard_deviation = _MEDIAN_DIFFERENCE_TO_STD * statistics.median(differences)
    tolerance = max(
        math.log(volume_ratio),
        _MAX_STANDARD_DEVIATIONS * standard_deviation,
        _MAX_STANDARD_DEVIATIONS / math.sqrt(math.exp(expected_log_count)),
    )
    distance = abs(math.log(event_count) - expected_log_count)
    recent_log_counts = log_counts[-MIN_HISTORY_DAYS:]
    recent_distance = max(abs(math.log(event_count) - log_count) for log_count in recent_log_counts)
    if all(abs(log_count - expected_log_count) > tolerance / 2 for log_count in recent_log_counts):
        distance = min(distance, recent_distance)
    return math.exp(expected_log_count), distance / tolerance


def compute_daily_statistics(
    day: date, counts_by_day: Mapping[date, Counter[str]], volume_ratio: float, attributes: Sequence[str] = ()
) -> DailyStatistics:
    """Return the statistics of `day`, relative to at most WINDOW_DAYS earlier days with events in `counts_by_day`.

    `volume_ratio` is the factor by which the volume may always differ from the expected volume. `attributes` has the
    stored names of the event attributes to check.
    """
    counts = counts_by_day.get(day, Counter())
    event_count = count_user_events(counts)
    history = [(past_day, count_user_events(counts_by_day[past_day])) for past_day in counts_by_day if past_day < day][
        -2 * WINDOW_DAYS :
    ]
    history = [(past_day, count) for past_day, count in history if count][-WINDOW_DAYS:]
    history_counts: Counter[str] = Counter()
    for past_day, _ in history:
        history_counts.update(counts_by_day[past_day])

    def compute_fraction_shift(name: str) -> float:
        if not (event_count and history):
            return 0.0
        return abs(counts[name] / event_count - history_counts[name] / count_user_events(history_counts))

    expected_value_counts = {
        name: history_counts[name] * event_count / count_user_events(history_counts) for name in attributes if history
    }
    losses = [
        (1 - counts[name] / value_count, get_public_name(name))
        for name, value_count in expected_value_counts.items()
        if value_count >= _MIN_EXPECTED_VALUE_COUNT
    ]
    attribute_loss, lost_attribute = max([(0.0, ""), *losses])
    expected_count, volume_distance = _compare_volume(day, event_count, history, volume_ratio)
    return DailyStatistics(
        event_count=event_count,
        quarantined_fraction=counts["quarantined"] / max(1, event_count + counts["quarantined"]),
        expected_event_count=expected_count,
        volume_distance=volume_distance,
        unknown_place_fraction=counts["unknown_place"] / max(1, event_count),
        event_kind_shift=sum(compute_fraction_shift(kind) for kind in EVENT_KINDS if kind != "impression") / 2,
        rated_shift=compute_fraction_shift("rated"),
        attribute_loss=attribute_loss,
        lost_attribute=lost_attribute,
    )
