"""A sparse group-by whose cost depends on the number of entries, and not on the size of the catalog."""

from typing import NamedTuple

import numpy as np

from dujour.ranking.kernels import Float32Matrix, Int64Vector, define_kernel, define_subroutine

_HASH_MULTIPLIER = 2_654_435_761  # Knuth's multiplicative hash
_HASH_SHIFT = 16


@define_subroutine
def _find_slot(hash_table: Int64Vector, distinct_keys: Int64Vector, key: int) -> int:
    """Return the slot of `hash_table` that has the column of `key`, or else the empty slot where it belongs."""
    mask = len(hash_table) - 1
    slot = (key * _HASH_MULTIPLIER >> _HASH_SHIFT) & mask
    while hash_table[slot] >= 0 and distinct_keys[hash_table[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@define_kernel
def _sum_by_key(keys: Int64Vector, weights: Float32Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    slot_count = 1
    while slot_count <= 4 * len(keys):  # Most look-ups are of absent keys, which a sparse table answers at once.
        slot_count *= 2
    hash_table = np.full(slot_count, -1)
    distinct_keys = np.empty(len(keys), np.int64)
    last_entries = np.empty(len(keys), np.int64)
    columns = np.empty(len(keys), np.int64)
    key_count = 0
    for entry, key in enumerate(keys):
        slot = _find_slot(hash_table, distinct_keys, key)
        if hash_table[slot] < 0:
            hash_table[slot] = key_count
            distinct_keys[key_count] = key
            key_count += 1
        columns[entry] = hash_table[slot]
        last_entries[hash_table[slot]] = entry
    sums = np.zeros((len(weights), key_count + 1), np.float32)
    for weighting in range(len(weights)):
        for entry, column in enumerate(columns):
            sums[weighting, column] += weights[weighting, entry]
    return distinct_keys[:key_count], sums, last_entries[:key_count], hash_table


@define_kernel
def _find_columns(hash_table: Int64Vector, distinct_keys: Int64Vector, keys: Int64Vector) -> np.ndarray:
    columns = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        columns[index] = hash_table[_find_slot(hash_table, distinct_keys, key)]
    return columns


@define_kernel
def _look_up_sums(
    hash_table: Int64Vector, distinct_keys: Int64Vector, sums: Float32Matrix, keys: Int64Vector
) -> np.ndarray:
    values = np.zeros((len(sums), len(keys)), np.float32)
    for index, key in enumerate(keys):
        column = hash_table[_find_slot(hash_table, distinct_keys, key)]
        for weighting in range(len(sums) if column >= 0 else 0):
            values[weighting, index] = sums[weighting, column]
    return values


class KeyedSums(NamedTuple):
    """Distinct keys in order of first occurrence, with the sums of their weights."""

    keys: np.ndarray
    sums: np.ndarray  # [weightings, keys + 1]. The last column is zero, and stands for every absent key.
    last_entries: np.ndarray  # the index of each key's last entry
    hash_table: np.ndarray  # the column of each key, by linear probing; -1 in an empty slot

    @classmethod
    def from_entries(cls, keys: np.ndarray, weights: np.ndarray) -> "KeyedSums":
        """Sum `weights` [weightings, entries] by the integers `keys` [entries]."""
        return cls(*_sum_by_key(np.ascontiguousarray(keys, np.int64), np.ascontiguousarray(weights, np.float32)))

    def find_columns(self, keys: np.ndarray) -> np.ndarray:
        """Return the column of each of `keys`, or -1 if it is absent."""
        return _find_columns(self.hash_table, self.keys, np.ascontiguousarray(keys, np.int64))

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Return [weightings, len(keys)]: the sums of `keys`, or 0 for an absent key."""
        return _look_up_sums(self.hash_table, self.keys, self.sums, np.ascontiguousarray(keys, np.int64))

    def get_top_columns(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` columns whose entry in `scores` is positive, in descending order of it."""
        negated_scores = -scores
        if count < len(scores):
            columns = negated_scores.argpartition(count)[:count]
            columns = columns[negated_scores[columns].argsort()]
        else:
            columns = negated_scores.argsort()
        return np.asarray(columns[: np.count_nonzero(scores)])
