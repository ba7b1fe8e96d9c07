"""Finds the rows of a view that differ from those of a stored day."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.features.delta_files import OfflineDay


def _find_differences(old_values: pa.Array, new_values: pa.Array) -> np.ndarray:
    """Return whether each pair of values differs. Floats are compared by their bits, and null equals only null."""
    is_different = np.array(pc.xor(old_values.is_null(), new_values.is_null()))
    if pa.types.is_list(old_values.type):
        old_lengths = np.asarray(old_values.value_lengths().fill_null(0))
        is_different |= old_lengths != np.asarray(new_values.value_lengths().fill_null(0))
        candidates = np.flatnonzero(~is_different)
        differing_items = _find_differences(
            old_values.take(candidates).flatten(), new_values.take(candidates).flatten()
        )
        is_different[np.repeat(candidates, old_lengths[candidates])[differing_items]] = True
        return is_different
    if pa.types.is_floating(old_values.type):
        integer_type = pa.type_for_alias(f"int{old_values.type.bit_width}")
        old_values, new_values = old_values.view(integer_type), new_values.view(integer_type)
    is_different |= np.asarray(pc.not_equal(old_values, new_values).fill_null(False))
    return is_different


def _locate_keys(base: OfflineDay, table: pa.Table) -> np.ndarray | None:
    """Return the index in `table` of each row of `base`, or None unless `table` has each of its keys once."""
    base_keys = base.read_table(base.key_columns)
    base_keys = base_keys.append_column("_base_index", pa.arange(0, len(base_keys)))
    keys = table.select(base.key_columns).append_column("_index", pa.arange(0, len(table)))
    matches = base_keys.join(keys, base.key_columns, join_type="left outer")
    if len(matches) != len(base_keys) or matches["_index"].null_count:
        return None
    return np.asarray(matches.select(["_base_index", "_index"]).sort_by("_base_index")["_index"])


def select_changed_rows(base: OfflineDay, table: pa.Table, max_row_count: int) -> pa.Table | None:
    """Return the rows of `table` that are new or differ from `base`, which is read in batches.

    Returns None if there are over `max_row_count` such rows, or if they cannot express the change: `table` has other
    columns than `base`, or lacks one of its keys.
    """
    row_indices = _locate_keys(base, table) if base.schema.equals(table.schema) else None
    if row_indices is None:
        return None
    is_changed = np.ones(len(table), bool)
    changed_count = len(table) - len(row_indices)
    for old_rows in base.iter_batches():
        batch_indices, row_indices = np.split(row_indices, [len(old_rows)])
        start = batch_indices.min()
        # `take` concatenates a column's chunks, so it gets only the slice that it needs.
        new_rows = table.slice(start, batch_indices.max() - start + 1).take(batch_indices - start)
        differences = [
            _find_differences(old_rows[name], new_rows[name].combine_chunks()) for name in table.column_names
        ]
        is_changed[batch_indices] = np.logical_or.reduce(differences)
        changed_count += int(is_changed[batch_indices].sum())
        if changed_count > max_row_count:
            return None
    return table.filter(is_changed) if changed_count <= max_row_count else None
