"""Samples training batches on the training device: packed rows, an objective's targets and shared negatives."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from dujour_trainers.data.index_ops import (
    RANDOM_INTEGER_LIMIT,
    count_less_equal,
    find_distinct_values,
    find_true_indices,
    generate_random_integers,
    take_integers,
)
from dujour_trainers.data.objectives import MASK_INDEX, Objective
from dujour_trainers.data.packed_log import BatchShape, NegativeDistribution, PackedLog
from dujour_trainers.networks.layers import Tensor

_NEVER_LIKED = 2**31 - 1  # a history position after every real one
_CHUNK_SIZE_MULTIPLIER = 2  # With static shapes, histories are read in chunks of this many times a batch's events.


class SequenceShard(NamedTuple):
    """One device's rows of a batch. With static shapes, targets of weight 0 pad it to one target per position."""

    inputs: Tensor  # [rows, length]
    segment_ids: Tensor  # [rows, length]
    is_causal: Tensor  # [rows]
    positions: Tensor  # [targets]: indices into the flattened inputs
    targets: Tensor
    weights: Tensor  # [targets]: the weights in the loss
    exclusion_mask: Tensor  # [targets, negatives]: the pairs that the loss excludes
    gaps: Tensor  # [rows, length]: the seconds until the next like


class SequenceBatch(NamedTuple):
    """The data of one step. Inputs, targets and negatives are indices into `rows`."""

    rows: Tensor  # the distinct places that the step uses, sorted; with static shapes, the last one is repeated
    negatives: Tensor
    log_sampling_probabilities: Tensor  # [negatives]
    shards: tuple[SequenceShard, ...]


class _PackedRows(NamedTuple):
    """The rows of a batch, flattened to [rows * length]. A segment is one history's part of a row."""

    entries: Tensor
    next_entries: Tensor
    history_positions: Tensor
    next_positions: Tensor  # the history position of the next like, or that of the entry if it is the last
    is_segment_end: Tensor
    segment_ids: Tensor  # ascending from 0


@dataclass(frozen=True)
class BatchSampler:
    """Maps a step to its batch, which depends only on the log and the step, so training can resume at any step."""

    batch_shape: BatchShape
    objective: Objective
    negative_count: int
    skip_liked: bool
    static_shapes: bool

    def _select_rows(self, log: PackedLog, step: Tensor) -> _PackedRows:
        """Return the rows of `step`. Each epoch splits the log from a random offset, and has a random row order."""
        row_count, length, _ = self.batch_shape
        entry_count = ops.cast(log.entry_count, "int32")
        epoch_row_count = ops.cast(log.row_count, "int32")
        steps_per_epoch = epoch_row_count // row_count
        epoch_integers = generate_random_integers(log.epoch_seed, step // steps_per_epoch, 2)
        entry_offset = epoch_integers[0] % entry_count
        rotation = epoch_integers[1] % epoch_row_count
        # A rotation between two applications of one permutation gives a new permutation, with no state to update.
        rows = take_integers(log.row_permutation, step % steps_per_epoch * row_count + ops.arange(row_count))
        rows = take_integers(log.row_permutation, (rows + rotation) % epoch_row_count)

        entries = ops.reshape((entry_offset + rows * length)[:, None] + ops.arange(length), [-1]) % entry_count
        next_entries = (entries + 1) % entry_count
        history_positions = take_integers(log.history_positions, entries)
        is_history_end = ops.equal(take_integers(log.history_positions, next_entries), 0)
        next_positions = ops.where(is_history_end, history_positions, history_positions + 1)
        is_segment_end = ops.logical_or(is_history_end, np.arange(row_count * length) % length == length - 1)
        end_flags = ops.cast(is_segment_end, "int32")
        segment_ids = ops.cumsum(end_flags) - end_flags
        return _PackedRows(entries, next_entries, history_positions, next_positions, is_segment_end, segment_ids)

    def _find_like_positions(self, log: PackedLog, rows: _PackedRows, negatives: Tensor) -> Tensor:
        """Return [segments, negatives]: the position of each negative in the segment's history, or _NEVER_LIKED.

        A history is read from its start to the like after the segment. `negatives` must be sorted.
        """
        row_count, length, _ = self.batch_shape
        prefix_lengths = ops.where(rows.is_segment_end, rows.next_positions + 1, 0)
        prefix_ends = ops.cumsum(prefix_lengths)
        prefix_starts = prefix_ends - prefix_lengths
        history_starts = rows.entries - rows.history_positions
        total_length = prefix_ends[-1]

        def record_likes(offsets: Tensor, like_positions: Tensor) -> Tensor:
            """Update `like_positions` with the likes at `offsets` in the concatenation of the prefixes."""
            segment_ends = count_less_equal(prefix_ends, offsets, self.static_shapes)
            positions = offsets - take_integers(prefix_starts, segment_ends)
            places = take_integers(log.places, take_integers(history_starts, segment_ends) + positions)
            columns = ops.minimum(count_less_equal(negatives, places - 1, self.static_shapes), self.negative_count - 1)
            updates = ops.where(ops.equal(take_integers(negatives, columns), places), positions, _NEVER_LIKED)
            indices = ops.stack([take_integers(rows.segment_ids, segment_ends), columns], 1)
            return ops.scatter_update(like_positions, indices, updates, reduction="min")

        # Only the first and the last segment of a row can have fewer than two entries.
        segment_count = row_count * (length // 2 + 1) if self.static_shapes else rows.segment_ids[-1] + 1
        like_positions = ops.full((segment_count, self.negative_count), _NEVER_LIKED, "int32")
        if not self.static_shapes:
            return record_likes(ops.arange(total_length), like_positions)
        chunk_size = _CHUNK_SIZE_MULTIPLIER * row_count * length

        def record_chunk(chunk_index: Tensor, like_positions: Tensor) -> Tensor:
            offsets = ops.minimum(chunk_index * chunk_size + ops.arange(chunk_size), total_length - 1)
            return record_likes(offsets, like_positions)

        return ops.fori_loop(0, (total_length - 1) // chunk_size + 1, record_chunk, like_positions)

    def sample_batch(self, log: PackedLog, distribution: NegativeDistribution, step: Tensor) -> SequenceBatch:
        """Return the batch of `step`, an int32 scalar."""
        row_count, length, shard_count = self.batch_shape
        event_count = self.batch_shape.event_count
        rows = self._select_rows(log, step)
        random_integers = generate_random_integers(log.step_seed, step, event_count + 1 + self.negative_count)
        noise = ops.cast(random_integers[: event_count + 1], "float32") / float(RANDOM_INTEGER_LIMIT)
        negatives, log_probabilities = distribution.sample_negatives(
            random_integers[event_count + 1 :], self.static_shapes
        )
        # The mask token is the smallest index, so it has the same index in `table_rows` as in the table.
        table_rows, local_indices = find_distinct_values(
            ops.concatenate([take_integers(log.places, rows.entries), negatives, np.array([MASK_INDEX], np.int32)]),
            self.static_shapes,
        )
        local_negatives = local_indices[event_count:-1]
        local_places, is_segment_end, position_noise, segment_ids, gaps = (
            ops.reshape(values[:event_count], (row_count, length))
            for values in (
                local_indices,
                rows.is_segment_end,
                noise,
                rows.segment_ids,
                take_integers(log.gaps, rows.entries),
            )
        )
        examples = self.objective(local_places, is_segment_end, position_noise, noise[-1])
        target_count = ops.maximum(ops.sum(ops.cast(examples.has_target, "float32")), 1.0)
        # Serving filters out liked places, so the network need not learn to.
        like_positions = self._find_like_positions(log, rows, negatives) if self.skip_liked else None

        def build_shard(first_row: int) -> SequenceShard:
            row_range = slice(first_row, first_row + row_count // shard_count)
            has_target = ops.reshape(examples.has_target[row_range], [-1])
            positions = find_true_indices(has_target, self.static_shapes)
            batch_positions = positions + first_row * length
            targets = take_integers(ops.reshape(examples.targets, [-1]), batch_positions)
            is_real_target = ops.arange(ops.shape(positions)[0]) < ops.sum(ops.cast(has_target, "int32"))
            weights = ops.cast(is_real_target, "float32") / target_count
            if log.sample_weights.shape[1]:
                target_entries = take_integers(rows.next_entries, batch_positions)
                weights = weights * ops.take(log.sample_weights, target_entries, axis=0)[:, 0]
            if like_positions is None:
                exclusion_mask = ops.equal(targets[:, None], local_negatives)
            else:
                target_like_positions = take_integers(like_positions, take_integers(rows.segment_ids, batch_positions))
                exclusion_mask = target_like_positions <= take_integers(rows.next_positions, batch_positions)[:, None]
            row_arrays = (values[row_range] for values in (examples.inputs, segment_ids, examples.is_causal))
            inputs, shard_segment_ids, is_causal = row_arrays
            return SequenceShard(
                inputs, shard_segment_ids, is_causal, positions, targets, weights, exclusion_mask, gaps[row_range]
            )

        shards = tuple(map(build_shard, range(0, row_count, row_count // shard_count)))
        return SequenceBatch(table_rows, local_negatives, log_probabilities, shards)
