"""Reads one day of a view from its offline files.

A day's file is a full file, with every row, or a delta file, with the rows that are new or have changed since the day
that its metadata names. A chain is a day's file and its bases, back to a full file. No key leaves within a chain, so
the day's rows are the newest row of each key, which is also what Feast's point-in-time join selects.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

CHUNK_ROW_COUNT = 20_000
_BASE_DAY_KEY = b"dujour.base_day"
_READ_BUFFER_BYTES = 1 << 20
_POSITION_COLUMN = "_position"


def mark_as_delta(table: pa.Table, base_day: date) -> pa.Table:
    """Return `table` with the metadata of a delta file whose base is the file of `base_day`."""
    return table.replace_schema_metadata({_BASE_DAY_KEY: base_day.isoformat()})


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with exactly `schema`. A new or retyped column is null, but integers are converted to floats."""
    stored_types = dict(zip(table.column_names, table.schema.types, strict=True))
    columns = []
    for field in schema:
        stored_type = stored_types.get(field.name)
        if stored_type == field.type:
            columns.append(table[field.name])
        elif (stored_type, field.type) == (pa.int64(), pa.float64()):
            columns.append(table[field.name].cast(field.type, safe=False))
        else:
            columns.append(pa.nulls(len(table), field.type))
    return pa.table(columns, schema=schema)


class OfflineFile:
    """An open offline file. Its contents stay readable after its path is replaced or removed.

    Attributes:
        base_day: The day that a delta file is relative to, or None for a full file.
    """

    def __init__(self, path: Path) -> None:
        self.parquet = pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        metadata = self.parquet.metadata
        self.row_count: int = metadata.num_rows
        base_day = (self.parquet.schema_arrow.metadata or {}).get(_BASE_DAY_KEY)
        self.base_day = date.fromisoformat(base_day.decode()) if base_day else None
        group_sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self._group_offsets = np.cumsum([0, *group_sizes])

    def locate_rows(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the row group of each of `row_indices`, and the row's index within that group."""
        group_indices = np.searchsorted(self._group_offsets, row_indices, side="right") - 1
        return group_indices, row_indices - self._group_offsets[group_indices]


class _RowCursor:
    """Reads rows of `file` by index. It caches one row group, so ascending indices decode each group once."""

    def __init__(self, file: OfflineFile, schema: pa.Schema) -> None:
        self._file = file
        self._get_row_group = lru_cache(1)(
            lambda group_index: conform_table(file.parquet.read_row_group(group_index, schema.names), schema)
        )

    def read_rows(self, row_indices: np.ndarray) -> Iterator[pa.Table]:
        """Yield the rows at the ascending `row_indices`, as a table for each row group."""
        group_indices, group_rows = self._file.locate_rows(row_indices)
        for group_index in np.unique(group_indices).tolist():
            yield self._get_row_group(group_index).take(group_rows[group_indices == group_index])


class OfflineDay:
    """The rows of one view on one day. Those of a delta file are read in key order.

    Args:
        files: The day's chain, newest first.
        schema: The columns to expose. Older files are conformed to it, as a migration that is in progress will do.
        key_columns: The view's key.
    """

    def __init__(self, files: Sequence[OfflineFile], schema: pa.Schema, key_columns: Sequence[str]) -> None:
        self.files = files
        self.schema = schema
        self.key_columns = list(key_columns)
        # A position is a row's index in the concatenation of `files`.
        self._file_offsets = np.cumsum([0, *(file.row_count for file in files)])

    @property
    def stored_row_count(self) -> int:
        """The number of rows in the chain, including the superseded ones."""
        return int(self._file_offsets[-1])

    @property
    def row_count(self) -> int:
        return self.stored_row_count if len(self.files) == 1 else len(self._index)

    @cached_property
    def _index(self) -> pa.Table:
        """Each key in order, with the position of its newest row."""
        keys = pa.concat_tables(file.parquet.read(self.key_columns) for file in self.files)
        rows = keys.append_column(_POSITION_COLUMN, pa.arange(0, len(keys)))
        newest_rows = rows.group_by(self.key_columns).aggregate([(_POSITION_COLUMN, "min")])
        index = newest_rows.rename_columns({f"{_POSITION_COLUMN}_min": _POSITION_COLUMN})
        return index.sort_by([(name, "ascending") for name in self.key_columns])

    def _select_schema(self, columns: Sequence[str] | None) -> pa.Schema:
        return self.schema if columns is None else pa.schema(map(self.schema.field, columns))

    def _read_positions(self, positions: np.ndarray, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows at `positions`, in that order and in tables of up to CHUNK_ROW_COUNT rows."""
        cursors = [_RowCursor(file, schema) for file in self.files]
        for start in range(0, len(positions), CHUNK_ROW_COUNT):
            sorted_positions, order = np.unique(positions[start : start + CHUNK_ROW_COUNT], return_inverse=True)
            positions_by_file = np.split(sorted_positions, np.searchsorted(sorted_positions, self._file_offsets[1:-1]))
            tables: list[pa.Table] = []
            for cursor, file_positions, offset in zip(cursors, positions_by_file, self._file_offsets[:-1], strict=True):
                tables.extend(cursor.read_rows(file_positions - offset))
            yield pa.concat_tables(tables).take(order)

    def iter_batches(
        self, columns: Sequence[str] | None = None, batch_size: int = CHUNK_ROW_COUNT, *, use_threads: bool = True
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns`, by default all, in batches of up to `batch_size` rows."""
        schema = self._select_schema(columns)
        if len(self.files) == 1:
            yield from self.files[0].parquet.iter_batches(batch_size, columns=schema.names, use_threads=use_threads)
            return
        for table in self._read_positions(self._index[_POSITION_COLUMN].to_numpy(), schema):
            yield from table.to_batches(batch_size)

    def read_table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return `columns`, by default all."""
        return pa.Table.from_batches(self.iter_batches(columns), self._select_schema(columns))

    def read_matching_rows(self, key_column: str, ids: Sequence[str], columns: Sequence[str]) -> pa.Table:
        """Return `columns` of the rows whose `key_column` is in `ids`. Only their row groups are decoded."""
        schema = self._select_schema(columns)
        is_matching = pc.is_in(self._index[key_column], pa.array(ids, self._index[key_column].type))
        positions = self._index[_POSITION_COLUMN].filter(is_matching).to_numpy()
        return pa.concat_tables([schema.empty_table(), *self._read_positions(positions, schema)])
