"""Opens an input file, and calls the parser of its format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa

from dujour.core.columns import TableSchema, TextFormat
from dujour.core.encoding import detect_encoding
from dujour.core.errors import DataValidationError
from dujour.core.settings import LogSettings
from dujour.data.readers.archives import extract_zip_member
from dujour.data.readers.column_mapping import normalize_header
from dujour.data.readers.database.partition import DatabaseBatch
from dujour.data.readers.delimited import TextLayout, parse_delimited
from dujour.data.readers.input_files import (
    JSON_LINES,
    SUFFIXES,
    SUPPORTED_FORMATS,
    UNSUPPORTED_SUFFIXES,
    ReadableFile,
    get_codec,
    get_file_version,
    get_format_suffix,
    is_zip_archive,
)
from dujour.data.readers.json_lines import JsonLinesFile, read_json_lines
from dujour.data.readers.limits import (
    CHUNK_BYTES,
    check_expansion,
    check_text_stream,
)
from dujour.data.readers.parquet import parse_parquet
from dujour.data.readers.parsed_file import (
    ColumnSelector,
    Opener,
    ParsedFile,
    SelectColumns,
)


def _create_opener(path: ReadableFile, table: str) -> tuple[str, Opener]:
    """Return the name of the file in `path`, and a function that opens it as a decompressed stream.

    A file on S3 is downloaded only once, and the file for `table` in a zip archive is extracted only once.
    """
    name = path.name
    source = str(path) if isinstance(path, Path) else pa.py_buffer(path.read_bytes())
    if is_zip_archive(name):
        with pa.input_stream(source, compression=None) as stream:
            name, source = extract_zip_member(path, stream, table)
    return name, partial(pa.input_stream, source, compression=get_codec(name))


def _resolve_suffix(path: ReadableFile, name: str, configured_format: str) -> str:
    """Return the extension of the file `name`, or that of `configured_format` if it does not determine the format."""
    suffix = get_format_suffix(name)
    if suffix in UNSUPPORTED_SUFFIXES or is_zip_archive(name):
        raise DataValidationError(
            f"{path} is a {suffix or 'nested .zip'} file.", f"Extract or convert it: {SUPPORTED_FORMATS}"
        )
    return suffix if suffix in SUFFIXES - {".txt"} else f".{configured_format}"


def _open_seekable(path: ReadableFile, file_size: int, opener: Opener) -> pa.NativeFile:
    """Open a binary format, which needs random access. A compressed file is expanded into memory."""
    stream = opener()
    if stream.seekable():
        return stream
    buffer = pa.BufferOutputStream()
    while chunk := stream.read(CHUNK_BYTES):
        buffer.write(chunk)
        check_expansion(path, file_size, buffer.tell())
    return pa.BufferReader(buffer.getvalue())


@contextmanager
def translate_read_errors(path: object, encoding: str) -> Iterator[None]:
    """Translate a library's error for the file at `path`, which is decoded as `encoding`, to DataValidationError."""
    try:
        yield
    except MemoryError:
        raise  # Arrow's MemoryError is also an ArrowException, but it does not indicate a malformed file.
    except (UnicodeError, pa.ArrowException, duckdb.InvalidInputException, OSError) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise DataValidationError(
                f"{path} is not {encoding} text.",
                'Save it as CSV in UTF-8, or name its encoding with `logs.encoding` or `--encoding`, such as "cp949". '
                "If it is Parquet or a workbook with no extension, set `logs.format` or pass `--format`.",
            ) from None
        raise DataValidationError(
            f"{path} cannot be read: {str(error).splitlines()[0]}.",
            "It must be a complete CSV, TSV, JSON Lines, Parquet or .xlsx file. Export or copy it again.",
        ) from None


def parse_file(
    db: duckdb.DuckDBPyConnection,
    path: ReadableFile,
    schema: TableSchema,
    settings: LogSettings,
    select_columns: SelectColumns,
) -> ParsedFile | JsonLinesFile:
    """Parse `path` in the format that its extension names, or else in `settings.format`.

    JSON Lines is only decoded, so that the caller can parse several files with one set of queries.
    """
    encoding = "utf-8" if isinstance(path, DatabaseBatch) else settings.encoding
    required_names = [
        name for group in schema.required_groups for column in group for name in settings.columns.get(column, [])
    ]
    selector = ColumnSelector(
        select_columns,
        [name for names in settings.columns.values() for name in names],
        schema.filter_columns(lambda column: column.text_format is TextFormat.CATEGORIES).names,
        # A day of a table may have only NULL in a JSON column. Those rows are quarantined, and ingest continues.
        required_names if isinstance(path, DatabaseBatch) else (),
    )
    header_groups = [
        {
            normalize_header(name)
            for column_name in group
            for name in (column_name, *settings.columns.get(column_name, []))
            if settings.header or not name.isdecimal()
        }
        for group in schema.required_groups
    ]

    def has_required_column(cells: Sequence[str], quantifier: Callable[..., bool] = any) -> bool:
        return quantifier(group.intersection(map(normalize_header, cells)) for group in header_groups)

    has_all_required_columns = partial(has_required_column, quantifier=all)
    is_header = has_required_column if settings.header else has_all_required_columns
    layout = TextLayout(encoding, settings.delimiter, settings.header, is_header, ends_with_line_break=True)
    with translate_read_errors(path, encoding):
        file_size = int(get_file_version(path)[0])
        name, opener = _create_opener(path, schema.name)
        suffix = _resolve_suffix(path, name, settings.format)
        if suffix == ".parquet":
            return parse_parquet(db, path, file_size, _open_seekable(path, file_size, opener), selector)
        if suffix == ".xlsx":
            from dujour.data.readers.excel import convert_sheet_to_csv

            content = _open_seekable(path, file_size, opener).read()
            text = convert_sheet_to_csv(path, content, schema.name, has_all_required_columns)
            layout = layout._replace(encoding="utf-8", delimiter="")
            return parse_delimited(path, partial(pa.BufferReader, text), layout, select_columns)
        ends_with_line_break = check_text_stream(path, file_size, opener(), is_json=suffix in JSON_LINES)
        encoding = detect_encoding(opener().read(3), encoding)
    with translate_read_errors(path, encoding):
        if suffix in JSON_LINES:
            return read_json_lines(path, opener, encoding, selector)
        layout = layout._replace(encoding=encoding, ends_with_line_break=ends_with_line_break)
        return parse_delimited(path, opener, layout, select_columns)
