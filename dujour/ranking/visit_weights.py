"""Weights a user's visits by recency, by what preceded them, and by their resemblance to the time of the request.

Summed by place, each weighting is a feature. A decay is measured back from the last visit, so that a user's absence
changes none of them.
"""

import math
from typing import NamedTuple

import numpy as np

from dujour.core.time_units import SECONDS_PER_DAY
from dujour.ranking.kernels import BoolVector, Float64Vector, Int32Vector, Int64Vector, define_kernel
from dujour.ranking.local_time import is_weekend

_NEAR_HOUR_BANDWIDTH_DAYS = 2 / 24
_NEAR_MINUTE_BANDWIDTH_DAYS = 0.5 / 24
_GAP_OFFSET_SECONDS = 60


class _OrderWeights(NamedTuple):
    ever: float
    decayed_1d: float
    decayed_7d: float
    decayed_30d: float
    decayed_4_visits: float
    after_last_place: float
    after_last_category: float
    before_last_place: float


class _TimeWeights(NamedTuple):
    near_hour: float
    near_minute: float
    near_hour_lately: float
    on_day_type: float
    near_hour_on_day_type: float
    near_hour_on_weekday: float
    after_similar_gap: float
    after_last_place_and_similar_gap: float
    after_last_place_near_hour: float


VISIT_WEIGHTINGS = (*_OrderWeights._fields, *_TimeWeights._fields)
_WEIGHTING_COUNT = len(VISIT_WEIGHTINGS)


class Visits(NamedTuple):
    """A user's visits, oldest first."""

    rows: np.ndarray
    categories: np.ndarray
    times: np.ndarray  # epoch seconds
    local_days: np.ndarray


@define_kernel
def _compute_weights(
    rows: Int64Vector,
    categories: Int32Vector,
    times: Float64Vector,
    elapsed_days: Float64Vector,
    is_same_day_type: BoolVector,
    time: float,
) -> np.ndarray:
    weights = np.zeros((_WEIGHTING_COUNT, len(rows)), np.float32)
    last = len(rows) - 1
    for index in range(len(rows)):
        age_days = (times[last] - times[index]) / SECONDS_PER_DAY
        by_order = _OrderWeights(
            ever=1.0,
            decayed_1d=np.exp2(-age_days),
            decayed_7d=np.exp2(-age_days / 7),
            decayed_30d=np.exp2(-age_days / 30),
            decayed_4_visits=np.exp2((index - last) / 4),
            after_last_place=np.float64(index > 0 and rows[index - 1] == rows[last]),
            after_last_category=np.float64(index > 0 and categories[index - 1] == categories[last]),
            before_last_place=np.float64(index < last and rows[index + 1] == rows[last]),
        )
        for weighting, weight in enumerate(by_order):
            weights[weighting, index] = weight
        if math.isnan(time):
            continue

        whole_days = np.rint(elapsed_days[index])
        time_of_day_difference = abs(elapsed_days[index] - whole_days)
        near_hour = math.exp(-time_of_day_difference / _NEAR_HOUR_BANDWIDTH_DAYS)
        gap_similarity = 0.0
        if index > 0:
            visit_gap = _GAP_OFFSET_SECONDS + abs(times[index] - times[index - 1])
            request_gap = _GAP_OFFSET_SECONDS + abs(time - times[last])
            gap_similarity = (min(visit_gap, request_gap) / max(visit_gap, request_gap)) ** 2
        by_time = _TimeWeights(
            near_hour=near_hour,
            near_minute=math.exp(-time_of_day_difference / _NEAR_MINUTE_BANDWIDTH_DAYS),
            near_hour_lately=near_hour * by_order.decayed_30d,
            on_day_type=np.float64(is_same_day_type[index]),
            near_hour_on_day_type=near_hour * is_same_day_type[index],
            near_hour_on_weekday=near_hour * (whole_days % 7 == 0),
            after_similar_gap=gap_similarity,
            after_last_place_and_similar_gap=gap_similarity * by_order.after_last_place,
            after_last_place_near_hour=near_hour * by_order.after_last_place,
        )
        for weighting, weight in enumerate(by_time, len(by_order)):
            weights[weighting, index] = weight
    return weights


def compute_visit_weights(visits: Visits, time: float | None, local_day: np.ndarray) -> np.ndarray:
    """Return [len(VISIT_WEIGHTINGS), visits]. The weightings that need the request's `time` are 0 if it is None."""
    return _compute_weights(
        visits.rows,
        visits.categories,
        visits.times,
        local_day - visits.local_days,
        is_weekend(visits.local_days) == is_weekend(local_day),
        math.nan if time is None else time,
    )
