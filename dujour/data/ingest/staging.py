"""Loads input files and journal entries as the parts of one table, and applies the row rules to each row."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import duckdb
import pyarrow as pa

from dujour.core.columns import get_public_name
from dujour.core.errors import DataValidationError
from dujour.core.schema import SERVED_COLUMNS, Schema
from dujour.core.settings import LogSettings
from dujour.data.deleted_users import DeletedUsers
from dujour.data.engines.base import QueryEngine, TablePart
from dujour.data.readers.column_mapping import ColumnMapping
from dujour.data.readers.file_reader import read_files
from dujour.data.readers.input_files import InputFile, get_file_version
from dujour.data.readers.parsed_file import FILE_INDEX
from dujour.data.readers.value_macros import install_macros
from dujour.data.stored_tables import CONTENT_HASH, CONTENT_HASH_SQL, DAY, EVENTS
from dujour.data.user_deletion import format_deleted_user_condition
from dujour.data.validation import row_rules
from dujour.data.validation.quarantine_codes import QuarantineCode

JournalEntries = Sequence[tuple[int, str]]

SEQ_BITS = 40  # The low bits of `seq`, which number the rows of one batch.
JOURNAL_PART_BYTES = 32 << 20
# The limits of a group of consecutive files that are loaded together. A larger file is a group of its own.
MAX_GROUP_BYTES = 8 << 20
MAX_GROUP_FILE_COUNT = 500
_JOURNAL_COLUMNS = (*SERVED_COLUMNS.names, "stamped")  # `stamped` marks a timestamp that the server set.


def _format_incoming_ddl(schema: Schema) -> str:
    events = EVENTS.add_columns(*schema.events.declared_columns, CONTENT_HASH, DAY)
    return f"""{events.format_ddl()}, part INTEGER, row BIGINT, entry BIGINT, code VARCHAR, reason VARCHAR,
        text VARCHAR, is_date_only BOOLEAN, is_stamped BOOLEAN, has_invalid_attribute BOOLEAN,
        attribute_reason VARCHAR, attributes STRUCT({schema.observed_place_columns.format_ddl()})"""


def _build_entry_rows_query(entries_table: str, schema: Schema) -> str:
    """Return SQL for the text rows, numbered from 1, in the JSON arrays of the column `rows` of `entries_table`."""
    keys = {name: get_public_name(name) for name in schema.event_file.names + _JOURNAL_COLUMNS}
    json_structure = json.dumps([dict.fromkeys(keys.values(), "VARCHAR")])
    values = ", ".join(f"fields['{key}'] AS {name}" for name, key in keys.items())
    return f"""SELECT row_number() OVER () AS row, NULL::VARCHAR AS malformed_text, entry, {values}
        FROM (SELECT entry, unnest(from_json(rows, '{json_structure}')) AS fields
            FROM (SELECT row_number() OVER () AS entry, rows FROM {entries_table}))"""


@dataclass(frozen=True)
class _PartReader:
    """Prepares the parts of `incoming`.

    `seq` orders events with equal timestamps by batch, part and row. Each part has `seq_range_size` values of its own.
    """

    schema: Schema
    settings: LogSettings
    now: datetime
    batch_number: int
    seq_range_size: int
    deleted_users: DeletedUsers

    def _build_query(self) -> str:
        """Return SQL for the rows of `incoming` from the view `_text`, which has the text rows and their `part`."""
        validation_query = row_rules.build_event_validation_query(
            "_text", self.schema, self.settings, self.now, file_key="part"
        )
        attributes = ", ".join(self.schema.observed_place_columns.names)
        return f"""SELECT * EXCLUDE ({attributes}, stamped), struct_pack({attributes}) AS attributes,
                {CONTENT_HASH_SQL} AS content_hash, stamped IS NOT NULL AS is_stamped,
                row + {self.batch_number << SEQ_BITS} + part::BIGINT * {self.seq_range_size} AS seq,
                CASE WHEN code IS DISTINCT FROM '{QuarantineCode.FUTURE_TIMESTAMP}' THEN local_day(timestamp) END AS day
            FROM ({validation_query})
            WHERE NOT {format_deleted_user_condition(self.deleted_users)}"""

    def _check_row_count(self, row_count: int, source_name: object) -> None:
        if row_count >= self.seq_range_size:
            raise DataValidationError(
                f"{source_name} has {row_count:,} rows, and the limit for each file of this ingest "
                f"is {self.seq_range_size - 1:,}.",
                "Ingest fewer files at a time.",
            )

    def prepare_files(
        self, first_part: int, files: Sequence[InputFile], db: duckdb.DuckDBPyConnection
    ) -> Iterator[tuple[str, list[ColumnMapping]]]:
        """Yield a query and the column mappings for each chunk of `files`, which are the parts from `first_part` on."""
        null_columns = ", ".join(f"NULL::VARCHAR AS {column}" for column in _JOURNAL_COLUMNS)
        offset = 0
        for rows, column_mappings in read_files(db, files, self.schema.event_file, self.settings):
            db.register("_file_rows", rows)
            last_rows = db.sql(f"SELECT {FILE_INDEX}, max(row) FROM _file_rows GROUP BY 1 ORDER BY 1").fetchall()
            for file_index, last_row in last_rows:
                self._check_row_count(last_row, files[offset + file_index])
            db.execute(
                f"""CREATE OR REPLACE TEMP VIEW _text AS
                SELECT *, {null_columns}, 0 AS entry, {first_part + offset} + {FILE_INDEX} AS part FROM _file_rows"""
            )
            yield self._build_query(), column_mappings
            offset += len(column_mappings)

    def prepare_journal(
        self, part: int, texts: list[str], db: duckdb.DuckDBPyConnection
    ) -> Iterator[tuple[str, list[ColumnMapping]]]:
        self._check_row_count(sum(text.count("{") for text in texts), "The journal")
        db.register("_entries", pa.table({"rows": pa.array(texts, pa.large_string())}))
        rows_query = _build_entry_rows_query("_entries", self.schema)
        db.execute(f"CREATE OR REPLACE TEMP VIEW _text AS SELECT *, {part} AS part FROM ({rows_query})")
        yield self._build_query(), [ColumnMapping({})]


def _group_files(file_sizes: Sequence[int]) -> Iterator[slice]:
    """Yield the indices of each group of consecutive files, within MAX_GROUP_BYTES and MAX_GROUP_FILE_COUNT."""
    start = group_size = 0
    for index, file_size in enumerate(file_sizes):
        if index > start and (group_size + file_size > MAX_GROUP_BYTES or index - start == MAX_GROUP_FILE_COUNT):
            yield slice(start, index)
            start, group_size = index, 0
        group_size += file_size
    if file_sizes:
        yield slice(start, len(file_sizes))


def _chunk_entries(entries: JournalEntries) -> Iterator[list[str]]:
    """Yield the JSON texts of `entries` in chunks of about JOURNAL_PART_BYTES."""
    texts: list[str] = []
    size = 0
    for _, text in entries:
        texts.append(text)
        size += len(text)
        if size >= JOURNAL_PART_BYTES:
            yield texts
            texts = []
            size = 0
    if texts:
        yield texts


def load_incoming(
    engine: QueryEngine,
    files: Sequence[InputFile],
    entries: JournalEntries,
    schema: Schema,
    settings: LogSettings,
    now: datetime,
    batch_number: int,
    deleted_users: DeletedUsers,
) -> list[ColumnMapping]:
    """Create the table `incoming`, with a part for each file and then the journal's parts.

    `schema` must have the stored names.

    Returns:
        The column mapping of each part.
    """
    chunks = list(_chunk_entries(entries))
    seq_range_size = (1 << SEQ_BITS) // max(1, len(files) + len(chunks))
    reader = _PartReader(schema, settings, now, batch_number, seq_range_size, deleted_users)
    file_sizes = [int(get_file_version(file)[0]) for file in files]
    file_parts = [
        TablePart(partial(reader.prepare_files, group.start, files[group]), sum(file_sizes[group]))
        for group in _group_files(file_sizes)
    ]
    journal_parts = [
        TablePart(partial(reader.prepare_journal, part, texts), sum(map(len, texts)))
        for part, texts in enumerate(chunks, len(files))
    ]
    parts = [*file_parts, *journal_parts]
    mappings_by_chunk = engine.load_parts(
        "incoming", _format_incoming_ddl(schema), parts, partial(install_macros, settings=settings)
    )
    return [column_mapping for column_mappings in mappings_by_chunk for column_mapping in column_mappings]
