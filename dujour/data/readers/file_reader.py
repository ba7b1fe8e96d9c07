"""Reads input files as text under the canonical column names, with each row's number."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import duckdb
import pyarrow as pa

from dujour.core.columns import TableSchema
from dujour.core.errors import DujourError
from dujour.core.settings import LogSettings
from dujour.data.readers.column_mapping import ColumnMapping, is_log_table, match_columns, normalize_header
from dujour.data.readers.database.batch_reader import read_partition
from dujour.data.readers.database.partition import DatabasePartition
from dujour.data.readers.file_formats import parse_file, translate_read_errors
from dujour.data.readers.input_files import InputFile, ReadableFile, get_partition
from dujour.data.readers.json_lines import JsonLinesFile, parse_json_lines
from dujour.data.readers.parsed_file import FILE_INDEX, ParsedFile
from dujour.data.readers.text_conversion import MappedFile, TextRows, convert_to_text

MAX_CHUNK_BYTES = 32 << 20  # A chunk ends with the file at which its decompressed content reaches this size.


class _LoadedFile(NamedTuple):
    path: ReadableFile
    content: ParsedFile | JsonLinesFile

    @property
    def byte_count(self) -> int:
        content = self.content
        if isinstance(content, JsonLinesFile):
            return int(content.lines.nbytes)
        column_bytes = sum(column.get_total_buffer_size() for column in content.columns.values())
        return int(column_bytes) + content.row_numbers.nbytes + sum(map(len, content.malformed_rows.values()))


@contextmanager
def _translate_memory_errors(path: InputFile) -> Iterator[None]:
    try:
        yield
    except (MemoryError, duckdb.OutOfMemoryException):
        raise DujourError(f"{path} does not fit in memory.", "Split it into smaller files, or add memory.") from None


def _add_partition_keys(path: ReadableFile, headers: Sequence[str]) -> list[str]:
    """Return `headers` followed by the partition keys of `path` that no column of the file already names."""
    normalized_headers = set(map(normalize_header, headers))
    return [*headers, *(key for key in get_partition(path) if normalize_header(key) not in normalized_headers)]


@dataclass(frozen=True)
class _ChunkReader:
    """Reads consecutive files as one chunk of rows. `schema` has the stored names, and `settings` are its table's."""

    db: duckdb.DuckDBPyConnection
    schema: TableSchema
    settings: LogSettings

    def _load_file(self, path: ReadableFile) -> _LoadedFile:
        def select_columns(headers: Sequence[str]) -> dict[str, int]:
            indices = match_columns(path, _add_partition_keys(path, headers), self.schema, self.settings)
            return {name: index for name, index in indices.items() if index < len(headers)}

        with _translate_memory_errors(path):
            return _LoadedFile(path, parse_file(self.db, path, self.schema, self.settings, select_columns))

    def _map_columns(self, path: ReadableFile, parsed: ParsedFile) -> MappedFile:
        headers = _add_partition_keys(path, parsed.headers) if parsed.headers else []
        indices = match_columns(path, headers, self.schema, self.settings) if headers else {}
        constants = {
            name: pa.repeat(pa.scalar(get_partition(path)[headers[index]], pa.string()), len(parsed.row_numbers))
            for name, index in indices.items()
            if name not in parsed.columns
        }
        unused_headers = [
            header
            for index, header in enumerate(headers)
            if index not in indices.values() and header not in parsed.parent_headers
        ]
        return MappedFile(
            path,
            pa.table({"row": parsed.row_numbers} | parsed.columns | constants),
            parsed.malformed_rows,
            ColumnMapping({name: headers[index] for name, index in indices.items()}, unused_headers),
            constant_names=tuple(constants) if parsed.columns else (),
        )

    def _convert_files(self, files: Sequence[_LoadedFile]) -> TextRows:
        """Convert `files` together. An error is certain to name the correct file only if there is one file."""
        json_files = {index: content for index, (_, content) in enumerate(files) if isinstance(content, JsonLinesFile)}
        with _translate_memory_errors(files[0].path):
            with translate_read_errors(files[0].path, self.settings.encoding):
                parsed_json = parse_json_lines(self.db, json_files)
            mapped_files = [
                self._map_columns(path, content if isinstance(content, ParsedFile) else parsed_json[index])
                for index, (path, content) in enumerate(files)
            ]
            return convert_to_text(self.db, mapped_files, self.schema, self.settings)

    def _read_file(self, path: ReadableFile) -> tuple[pa.Table, ColumnMapping]:
        table, [column_mapping] = self._convert_files([self._load_file(path)])
        return table, column_mapping

    def read_chunk(self, paths: deque[InputFile]) -> TextRows:
        """Remove files from the start of `paths` up to MAX_CHUNK_BYTES, and read them. A partition is a whole chunk."""
        first_path = paths.popleft()
        if isinstance(first_path, DatabasePartition):
            with _translate_memory_errors(first_path):
                table, column_mapping = read_partition(first_path, self._read_file)
            return TextRows(table, [column_mapping])
        files = [self._load_file(first_path)]
        byte_count = files[0].byte_count
        if not paths or byte_count >= MAX_CHUNK_BYTES:
            return self._convert_files(files)
        try:
            while paths and byte_count < MAX_CHUNK_BYTES:
                path = paths[0]
                if isinstance(path, DatabasePartition):
                    break
                paths.popleft()
                files.append(self._load_file(path))
                byte_count += files[-1].byte_count
            return self._convert_files(files)
        except DujourError:
            for file in files:  # Each stage covers all the files, so an earlier file may fail in a later stage.
                self._convert_files([file])
            raise


def read_files(
    db: duckdb.DuckDBPyConnection, paths: Iterable[InputFile], schema: TableSchema, settings: LogSettings
) -> Iterator[TextRows]:
    """Yield the rows of `paths` in chunks of consecutive files. Each file's rows are those that `read_rows` returns.

    Raises:
        DujourError: The error of `read_rows` for the first file that has one.
    """
    table_settings = (
        settings.select_table(schema.name) if is_log_table(schema) else settings.replace(columns={}, header=True)
    )
    reader = _ChunkReader(db, schema.use_stored_names(), table_settings)
    remaining_paths = deque(paths)
    while remaining_paths:
        yield reader.read_chunk(remaining_paths)


def read_rows(
    db: duckdb.DuckDBPyConnection, path: InputFile, schema: TableSchema, settings: LogSettings
) -> tuple[pa.Table, ColumnMapping]:
    """Read the file at `path` as text, and return its rows and its column mapping.

    The table has `row`, `malformed_text` (the text of a row that cannot be split) and every column of `schema` under
    its stored name. Row numbers are those that a spreadsheet shows. Empty rows are omitted.

    Raises:
        DataValidationError: If the file cannot be parsed, exceeds a limit or lacks a required column.
        DujourError: If the file does not fit in memory.
    """
    [(table, [column_mapping])] = read_files(db, [path], schema, settings)
    return table.drop_columns(FILE_INDEX), column_mapping
