"""Estimates changes in popularity, because a network trains on the whole log but predicts the next day."""

import itertools

import numpy as np

from dujour.core.time_units import SECONDS_PER_DAY
from dujour_trainers.data.dataset import LikeDataset

MIN_SPAN_DAYS = 7
HALF_LIVES_DAYS = (3, 10, 30, 100, 300)
PSEUDO_COUNTS = (0.1, 0.3, 1, 3, 10)  # additive smoothing, in likes


def _compute_decayed_counts(
    places: np.ndarray, timestamps: np.ndarray, catalog_size: int, half_life_days: float
) -> np.ndarray:
    weights = np.exp2((timestamps - timestamps.max()) / (half_life_days * SECONDS_PER_DAY))
    return np.bincount(places, weights, catalog_size)


def _compute_trend_ratios(decayed_counts: np.ndarray, total_counts: np.ndarray, pseudo_count: float) -> np.ndarray:
    """Divide `decayed_counts` by the counts that `total_counts` predicts. `pseudo_count` shrinks ratios towards 1."""
    expected_counts = total_counts * decayed_counts.sum() / total_counts.sum()
    return np.asarray((decayed_counts + pseudo_count) / (expected_counts + pseudo_count))


def compute_popularity_trend(likes: LikeDataset, catalog_size: int) -> np.ndarray:
    """Return each place's score offset: the log ratio of its forecast fraction of likes to its fraction so far.

    The half-life and the pseudo-count are those that best forecast the newest likes from the older ones. The offsets
    are zero if no pair beats the all-time fractions, or if the older likes span less than MIN_SPAN_DAYS.
    """
    places = likes.histories.places
    timestamps = likes.timestamps
    zero_offsets = np.zeros(catalog_size, np.float32)
    older_entries, newer_entries = likes.split_by_time()
    if not len(older_entries) or np.ptp(timestamps[older_entries]) < MIN_SPAN_DAYS * SECONDS_PER_DAY:
        return zero_offsets
    older_counts = np.bincount(places[older_entries], minlength=catalog_size)
    newer_places = places[newer_entries]
    targets = newer_places[older_counts[newer_places] > 0]

    def compute_log_likelihood_gain(ratios: np.ndarray) -> float:
        return float(np.log(ratios[targets] / np.average(ratios, weights=older_counts)).sum())

    counts_by_half_life = {
        half_life: _compute_decayed_counts(places[older_entries], timestamps[older_entries], catalog_size, half_life)
        for half_life in HALF_LIVES_DAYS
    }
    gains = {}
    for half_life, pseudo_count in itertools.product(HALF_LIVES_DAYS, PSEUDO_COUNTS):
        ratios = _compute_trend_ratios(counts_by_half_life[half_life], older_counts, pseudo_count)
        gains[half_life, pseudo_count] = compute_log_likelihood_gain(ratios)
    half_life, pseudo_count = max(gains, key=gains.__getitem__)
    if gains[half_life, pseudo_count] <= 0:
        return zero_offsets
    decayed_counts = _compute_decayed_counts(places, timestamps, catalog_size, half_life)
    ratios = _compute_trend_ratios(decayed_counts, np.bincount(places, minlength=catalog_size), pseudo_count)
    return np.log(ratios, dtype=np.float32)
