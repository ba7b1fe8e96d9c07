"""Converts users and place ids to the input tensors of a model's signatures."""

import hashlib
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dujour.core.like_gaps import UNKNOWN_GAP, compute_gaps
from dujour.ranking.history import UserHistory
from dujour.registry.artifacts import CONTEXT_COLUMNS, ModelInfo

Tensors = dict[str, np.ndarray]

USER_COLUMNS = ("user_id", "liked", "liked_at", "home_region", "age", "gender")  # the stored fields of a UserContext
_REMOTE_SLATE_SIZE = 128  # the number of candidates in each row of a request to a model server


class UserContext(NamedTuple):
    """The values of one user that a model's signatures read."""

    liked: Sequence[str] = ()  # oldest first
    home_region: str | None = None
    user_id: str | None = None
    age: float | None = None
    gender: str | None = None
    hour: int | None = None  # the local hour of the request
    liked_at: Sequence[int] = ()  # epoch seconds, aligned with `liked`, or empty if they are unknown
    time: float | None = None  # the epoch seconds of the request

    @classmethod
    def from_history(
        cls, history: UserHistory, user_id: str | None = None, hour: int | None = None, time: float | None = None
    ) -> "UserContext":
        return cls(
            history.liked, history.home_region, user_id, history.age, history.gender, hour, history.liked_at, time
        )


def build_user_contexts(users: pa.Table) -> list[UserContext]:
    """Return one context per row of `users`, which must have USER_COLUMNS."""
    return [UserContext(**row) for row in users.select(USER_COLUMNS).to_pylist()]


class IndexedInputs(NamedTuple):
    """Each user's history and region, as vocabulary indices, and the history's time gaps if the model reads them."""

    histories: list[list[int]]
    regions: list[int]
    gaps: list[list[int]]

    def select_users(self, user_indices: Sequence[int]) -> "IndexedInputs":
        histories, gaps = ([rows[index] for index in user_indices] for rows in (self.histories, self.gaps))
        return IndexedInputs(histories, [self.regions[index] for index in user_indices], gaps)

    def narrow_to_source(self, info: ModelInfo) -> "IndexedInputs":
        """Return the part of a ranker's inputs that its source, which `info` describes, reads."""
        histories = [history[-info.max_history :] for history in self.histories]
        reads_gaps = info.trained_until is not None
        gaps = [user_gaps[-info.max_history :] if reads_gaps else [] for user_gaps in self.gaps]
        return IndexedInputs(histories, self.regions, gaps)

    def compute_hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each user's inputs."""
        digests = (
            hashlib.blake2b(array("i", [*history, region, *gaps]), digest_size=8).digest()
            for history, region, gaps in zip(*self, strict=True)
        )
        return np.frombuffer(b"".join(digests), np.int64)


def _build_vocabulary(values: Sequence[str]) -> dict[str | None, int]:
    """Map each of `values` to its index plus one, which leaves 0 for unknown values."""
    return {value: index for index, value in enumerate(values, 1)}


def _pad_slates(arrays: Sequence[np.ndarray], padded_length: int, slate_size: int, dtype: type) -> np.ndarray:
    """Zero-pad the first axis of each of `arrays` to `padded_length`, and split it into rows of `slate_size`."""
    item_shape = arrays[0].shape[1:]
    padded: np.ndarray = np.zeros((len(arrays), padded_length, *item_shape), dtype)
    for padded_row, values in zip(padded, arrays, strict=True):
        padded_row[: len(values)] = values
    return padded.reshape(-1, slate_size, *item_shape)


class InputBuilder:
    """Holds the vocabularies of one model.

    With `fixed_shape`, every request has the same shape apart from its batch size. A model server needs that, because
    it batches only requests of one shape.
    """

    def __init__(self, info: ModelInfo, row_by_place_id: Mapping[str, int], user_ids: Sequence[str]) -> None:
        self._max_history = info.max_history
        self._trained_until = info.trained_until
        self.row_by_place_id = row_by_place_id
        self._region_vocabulary = _build_vocabulary(info.regions)
        self._gender_vocabulary = _build_vocabulary(info.genders)
        self._user_vocabulary = _build_vocabulary(user_ids)

    def _index_history(self, user: UserContext, trained_until: int | None) -> tuple[list[int], list[int]]:
        """Return the indices of the latest `max_history` known likes, and with `trained_until` their gaps."""
        max_history = self._max_history
        get_row = self.row_by_place_id.get
        rows = list(map(get_row, user.liked[-max_history:]))
        if None in rows:  # Only then are the earlier likes looked up.
            rows = list(map(get_row, user.liked))
        indices = [row + 1 for row in rows if row is not None][-max_history:]
        if trained_until is None:
            return indices, []
        if not user.liked_at:
            return indices, [UNKNOWN_GAP] * len(indices)
        times = [time for time, row in zip(user.liked_at[-len(rows) :], rows, strict=True) if row is not None]
        return indices, compute_gaps(times[-max_history:], user.time, trained_until)

    def _index_inputs(self, users: Sequence[UserContext], trained_until: int | None) -> IndexedInputs:
        results = [self._index_history(user, trained_until) for user in users]
        regions = [self._region_vocabulary.get(user.home_region or "", 0) for user in users]
        return IndexedInputs([indices for indices, _ in results], regions, [gaps for _, gaps in results])

    def index_inputs(self, users: Sequence[UserContext]) -> IndexedInputs:
        """Convert ids to indices. Out-of-vocabulary places are dropped, and histories truncated to `max_history`."""
        return self._index_inputs(users, self._trained_until)

    def _pad_rows(self, rows: list[list[int]], fixed_shape: bool) -> np.ndarray:
        length = self._max_history if fixed_shape else max(1, *map(len, rows))
        return np.array([[0] * (length - len(row)) + row for row in rows], np.int32)

    def build_encode_tensors(self, inputs: IndexedInputs, *, fixed_shape: bool) -> Tensors:
        """Return the inputs of the model's `encode_signature`, with the histories left-padded with zeros."""
        tensors = {
            "history": self._pad_rows(inputs.histories, fixed_shape),
            "region": np.array(inputs.regions, np.int32),
        }
        if self._trained_until is not None:
            tensors["gaps"] = self._pad_rows(inputs.gaps, fixed_shape)
        return tensors

    def _build_context_row(self, user: UserContext, region_index: int) -> list[int]:
        """Return the values of CONTEXT_COLUMNS for `user`, in which 0 means unknown."""
        values = {
            "region": region_index,
            "user": self._user_vocabulary.get(user.user_id, 0),
            "age": 0 if user.age is None else int(user.age) + 1,
            "gender": self._gender_vocabulary.get((user.gender or "").lower(), 0),
            "hour": 0 if user.hour is None else int(user.hour) + 1,
        }
        return [values[name] for name in CONTEXT_COLUMNS]

    def build_score_tensors(
        self,
        users: Sequence[UserContext],
        candidates: Sequence[np.ndarray],
        features: Sequence[np.ndarray] | None,
        *,
        fixed_shape: bool,
    ) -> Tensors:
        """Return the inputs of the signature `score`. Each user has as many rows as the most `candidates` need.

        Args:
            users: The users to score for.
            candidates: Per user, model rows. -1 is a place that is not in the model's vocabulary.
            features: Per user, a matrix of shape [candidates, features], or None if the model reads no features.
            fixed_shape: Whether to pad for a model server.
        """
        inputs = self._index_inputs(users, None)
        max_candidate_count = max(1, *map(len, candidates))
        slate_size = _REMOTE_SLATE_SIZE if fixed_shape else max_candidate_count
        rows_per_user = math.ceil(max_candidate_count / slate_size)
        padded_length = rows_per_user * slate_size
        context = np.array(list(map(self._build_context_row, users, inputs.regions)), np.int32)
        tensors = {
            "history": self._pad_rows(inputs.histories, fixed_shape).repeat(rows_per_user, 0),
            "context": context.repeat(rows_per_user, 0),
            "candidates": _pad_slates([rows + 1 for rows in candidates], padded_length, slate_size, np.int32),
        }
        if features is not None:
            tensors["features"] = _pad_slates(features, padded_length, slate_size, np.float32)
        return tensors
