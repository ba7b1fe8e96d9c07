"""Reads a partition of any size in bounded memory."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dujour.data.readers.column_mapping import ColumnMapping
from dujour.data.readers.database.partition import DatabaseBatch, DatabasePartition
from dujour.data.readers.temporary_buffer import write_temporary_buffer


def read_partition(
    partition: DatabasePartition, read_batch: Callable[[DatabaseBatch], tuple[pa.Table, ColumnMapping]]
) -> tuple[pa.Table, ColumnMapping]:
    """Apply `read_batch` to each batch, and return all the rows as one memory-mapped table, with their mapping."""
    from dujour.data.readers.database.queries import fetch_batches  # Importing SQLAlchemy slows start-up.

    column_mappings: list[ColumnMapping] = []

    def serialize_batches() -> Iterator[pa.Buffer]:
        """Yield the messages of an Arrow IPC stream."""
        row_offset = 0
        for batch in fetch_batches(partition):
            rows, column_mapping = read_batch(batch)
            if not column_mappings:
                yield rows.schema.serialize()
            column_mappings.append(column_mapping)
            row_numbers = pc.add(rows["row"], row_offset)
            row_offset = pc.max(row_numbers).as_py() or row_offset
            for record_batch in rows.set_column(rows.schema.get_field_index("row"), "row", row_numbers).to_batches():
                yield record_batch.serialize()

    table = pa.ipc.open_stream(write_temporary_buffer(serialize_batches())).read_all()
    mapping = {name: header for batch_mapping in column_mappings for name, header in batch_mapping.mapping.items()}
    return table, column_mappings[0]._replace(mapping=mapping)
