"""Parses CSV and other delimited text."""

import csv
import itertools
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dujour.core.errors import DataValidationError
from dujour.data.readers.input_files import InputFile
from dujour.data.readers.limits import (
    MAX_LINE_BYTES,
    MAX_MALFORMED_ROWS,
    check_malformed_count,
)
from dujour.data.readers.parsed_file import (
    IsHeader,
    Opener,
    ParsedFile,
    SelectColumns,
    open_text,
)
from dujour.data.readers.temporary_buffer import write_temporary_buffer

_HEADER_SEARCH_LINES = 50
# Arrow splits at one ASCII character, so any other delimiter is first replaced by the ASCII unit separator.
_SUBSTITUTE_DELIMITER = "\x1f"
_COMMON_DELIMITERS = ",;\t|"


class TextLayout(NamedTuple):
    """How a delimited file is written."""

    encoding: str
    delimiter: str  # If it is empty, or is not in the first row, the delimiter is one of _COMMON_DELIMITERS.
    has_header: bool  # If False, the columns are numbered from 1, unless a line satisfies `is_header`.
    is_header: IsHeader
    ends_with_line_break: bool


@lru_cache(256)  # The files of one source usually share their header line.
def _detect_delimiter(line: str) -> str:
    return csv.Sniffer().sniff(line, _COMMON_DELIMITERS).delimiter


def _split_line(line: str, configured_delimiter: str) -> tuple[str, list[str]]:
    """Return the delimiter of `line`, and its fields."""
    try:
        if configured_delimiter and configured_delimiter in line:
            substituted_line = line.replace(configured_delimiter, _SUBSTITUTE_DELIMITER)
            fields = next(csv.reader([substituted_line], delimiter=_SUBSTITUTE_DELIMITER))
            return configured_delimiter, [
                field.replace(_SUBSTITUTE_DELIMITER, configured_delimiter) for field in fields
            ]
        delimiter = _detect_delimiter(line[:1000])
        return delimiter, next(csv.reader([line], delimiter=delimiter))
    except csv.Error:  # The line has one column.
        return ",", [line.strip().strip('"')]


def _is_last_value_short(column: pa.ChunkedArray) -> bool:
    """Return whether the last value is shorter than the others, which have one length as times do."""
    lengths = pc.utf8_length(column[-1000:]).to_numpy()
    return len(lengths) >= 10 and lengths[-1] < lengths[:-1].min() == lengths[:-1].max()


def _select_columns_with_hint(select_columns: SelectColumns, headers: list[str], *, has_header: bool) -> dict[str, int]:
    """Call `select_columns`, and add the options for delimited text to the hint of its error."""
    try:
        return select_columns(headers)
    except DataValidationError as error:
        hints = [error.hint]
        if has_header:
            hints.append("If it has no header row, pass `--no-header` (`logs.header`), and map the column numbers.")
        else:
            hints.append("Map the column numbers of a places or users file as in `--column places.place_id=1`.")
        if len(headers) == 1:
            hints.append("If its delimiter is unusual, pass `--delimiter` (`logs.delimiter`).")
        raise DataValidationError(error.cause, " ".join(hints)) from None


def parse_delimited(path: InputFile, opener: Opener, layout: TextLayout, select_columns: SelectColumns) -> ParsedFile:
    """Parse delimited text, whose header is the first line that satisfies `layout.is_header`."""
    with open_text(opener, layout.encoding) as lines:
        first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    nonempty_indices = [index for index, line in enumerate(first_lines) if line.strip(",;\t \n")]
    if not nonempty_indices:
        return ParsedFile([], {}, np.empty(0, np.int64), {})
    header_indices = (
        index for index in nonempty_indices if layout.is_header(_split_line(first_lines[index], layout.delimiter)[1])
    )
    header_index = next(header_indices, None)
    first_index = nonempty_indices[0] if header_index is None else header_index
    if first_lines[first_index].startswith('{"'):
        raise DataValidationError(
            f"{path} holds JSON, but has no JSON extension.",
            "Give it the extension .jsonl. If it has none, you can instead pass `--format jsonl` (`logs.format`).",
        )
    delimiter, headers = _split_line(first_lines[first_index], layout.delimiter)
    has_header = layout.has_header or header_index is not None
    if not has_header:
        headers = [str(number) for number in range(1, len(headers) + 1)]
    indices = _select_columns_with_hint(select_columns, headers, has_header=has_header)
    if has_header and first_index == nonempty_indices[-1]:
        return ParsedFile(headers, dict.fromkeys(indices, pa.chunked_array([], pa.string())), np.empty(0, np.int64), {})
    read_rows = partial(_read_rows, path, headers=headers, indices=indices, skipped_line_count=first_index + has_header)
    if delimiter in tuple(_COMMON_DELIMITERS):
        return read_rows(opener, layout._replace(delimiter=delimiter))
    with open_text(opener, layout.encoding) as lines:
        text = write_temporary_buffer(line.replace(delimiter, _SUBSTITUTE_DELIMITER).encode() for line in lines)
    parsed = read_rows(
        partial(pa.BufferReader, text), layout._replace(encoding="utf-8", delimiter=_SUBSTITUTE_DELIMITER)
    )
    return replace(
        parsed,
        columns={
            name: pc.replace_substring(column, _SUBSTITUTE_DELIMITER, delimiter)
            for name, column in parsed.columns.items()
        },
        # `dujour forget` finds an id in a malformed row only between common delimiters.
        malformed_rows={
            number: row.replace(_SUBSTITUTE_DELIMITER, "\t") for number, row in parsed.malformed_rows.items()
        },
    )


def _read_rows(
    path: InputFile,
    opener: Opener,
    layout: TextLayout,
    *,
    headers: list[str],
    indices: dict[str, int],
    skipped_line_count: int,
) -> ParsedFile:
    """Read the columns at `indices`. Arrow reports the number of each row that it cannot split."""
    malformed_rows: dict[int, str] = {}

    def record_malformed_row(row: pyarrow.csv.InvalidRow) -> str:
        malformed_rows[row.number] = row.text
        return "skip" if len(malformed_rows) <= MAX_MALFORMED_ROWS else "error"

    # The last column shows whether the file is truncated.
    included_columns = [str(index) for index in sorted({*indices.values(), len(headers) - 1})]
    try:
        table = pyarrow.csv.read_csv(
            opener(),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                skip_rows=skipped_line_count,
                column_names=list(map(str, range(len(headers)))),
                encoding=layout.encoding,
                block_size=MAX_LINE_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=record_malformed_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(included_columns, pa.string()), include_columns=included_columns
            ),
        )
    finally:
        check_malformed_count(path, len(malformed_rows))
    first_row = skipped_line_count + 1
    row_count = len(table) + len(malformed_rows)
    row_numbers = np.delete(
        np.arange(first_row, first_row + row_count), [row_number - first_row for row_number in malformed_rows]
    )
    last_row = first_row + row_count - 1
    if last_row in malformed_rows:
        last_text = malformed_rows[last_row]
    else:
        last_text = table.columns[-1][-1].as_py() if row_count else ""
    if "\n" in last_text.strip() and (last_row in malformed_rows or last_text.endswith("\n")):
        raise DataValidationError(
            f"{path}, row {last_row}: a quote is opened and never closed, so the later rows become part of its value.",
            "Close or remove that quote.",
        )
    if last_row not in malformed_rows and not layout.ends_with_line_break and _is_last_value_short(table.columns[-1]):
        raise DataValidationError(
            f"{path} ends in the middle of row {last_row}, so it may be truncated or still being written.",
            "Copy it again. If that row is complete, end it with a line break.",
        )
    columns = {name: table[str(index)] for name, index in indices.items()}
    nonempty_rows = {row_number: text for row_number, text in malformed_rows.items() if text.strip(",;\t ")}
    return ParsedFile(headers, columns, row_numbers, nonempty_rows)
