"""Builds batches of impressions, grouped by place so that the LSTM encodes few texts in each step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.clicks.dataset import ImpressionDataset, ImpressionRows
from dujour_trainers.training.train_step import InputFn, StepInputs

GROUP_SIZE = 8  # Rows are sorted by place, and shuffled in groups of this size.
_SHUFFLE_STREAM = 0  # The second word of the seed of a random generator.
_STEP_STREAM = 1


class ClickShard(NamedTuple):
    """One device's impressions. `users`, `history` and `places` are indices into the step's gathered table rows."""

    users: np.ndarray
    context: np.ndarray
    history: np.ndarray
    history_mask: np.ndarray
    places: np.ndarray  # the distinct candidate places
    tokens: np.ndarray  # [places, length]
    is_id_dropped: np.ndarray  # [places]: whether the id embedding is zeroed, to simulate a cold place
    candidate_indices: np.ndarray  # [rows]: indices into `places`
    features: np.ndarray  # [rows, the ranker's named features]
    rows: ImpressionRows


_TABLE_INDEX_FIELDS = ("users", "history", "places")


class ClickBatchBuilder:
    """Builds step inputs for a table with a row per place, then a row per user. Row 0 of each part is unknown."""

    def __init__(
        self,
        dataset: ImpressionDataset,
        place_attributes: np.ndarray,
        tokens: np.ndarray,
        settings: ClickSettings,
        seed: int,
    ) -> None:
        self._dataset = dataset
        self._place_attributes = place_attributes
        self._tokens = tokens
        self._settings = settings
        self._seed = seed

    def _build_shard(self, rows: ImpressionRows, rng: np.random.Generator | None) -> ClickShard:
        """Build a shard. With `rng`, apply id dropout, because serving must handle unknown users and places."""
        settings = self._settings

        def sample_keep_mask(count: int, drop_probability: float) -> np.ndarray:
            return rng.random(count) >= drop_probability if rng else np.ones(count, bool)

        places, candidate_indices = np.unique(rows.place, return_inverse=True)
        context = self._dataset.build_context(rows)
        user_keep_mask = sample_keep_mask(len(rows.place), settings.id_dropout)
        place_keep_mask = sample_keep_mask(len(places), settings.id_dropout / 2)
        history = self._dataset.history[rows.record] * settings.history
        return ClickShard(
            users=len(self._place_attributes)
            + self._dataset.user_context["user"][rows.record] * user_keep_mask * settings.user_ids,
            context=context,
            history=history,
            history_mask=history > 0,
            places=places,
            tokens=self._tokens[places],
            is_id_dropped=~place_keep_mask,
            candidate_indices=candidate_indices,
            features=self._dataset.get_features(rows),
            rows=rows,
        )

    def build_inputs(
        self, rows: ImpressionRows, shard_count: int = 1, rng: np.random.Generator | None = None
    ) -> StepInputs:
        """Split `rows` into `shard_count` shards. Pass `rng` for training, and None for inference."""
        row_splits = np.array_split(np.arange(len(rows.place)), shard_count)
        shards = [self._build_shard(rows.select_rows(indices), rng) for indices in row_splits]
        table_rows = np.unique(
            np.concatenate([getattr(shard, name).ravel() for shard in shards for name in _TABLE_INDEX_FIELDS])
        )
        reindexed_shards = tuple(
            shard._replace(**{name: np.searchsorted(table_rows, getattr(shard, name)) for name in _TABLE_INDEX_FIELDS})
            for shard in shards
        )
        is_place_row = table_rows < len(self._place_attributes)
        attributes = self._place_attributes[np.where(is_place_row, table_rows, 0)]
        return StepInputs(table_rows, (attributes, np.float32(rows.impression_count.sum())), reindexed_shards)

    def create_input_fn(self, rows: ImpressionRows, batch_size: int, shard_count: int) -> InputFn:
        """Return a function from a step to its batch of `rows`, which depends only on the seed and the step."""
        steps_per_epoch = -(-len(rows.place) // batch_size)

        @lru_cache(1)
        def shuffle_epoch(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([self._seed, _SHUFFLE_STREAM, epoch])
            order = rng.permutation(np.resize(np.arange(len(rows.place)), steps_per_epoch * batch_size))
            groups = order[np.argsort(rows.place[order], kind="stable")].reshape(-1, GROUP_SIZE)
            return rng.permutation(groups).reshape(-1, batch_size)

        def get_step_inputs(step: int) -> StepInputs:
            epoch, batch_index = divmod(step, steps_per_epoch)
            batch_rows = rows.select_rows(shuffle_epoch(epoch)[batch_index])
            return self.build_inputs(batch_rows, shard_count, np.random.default_rng([self._seed, _STEP_STREAM, step]))

        return get_step_inputs
