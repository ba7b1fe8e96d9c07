"""Converts a sheet of an Excel workbook to CSV, so that the CSV reader can parse it."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import date, datetime
from itertools import islice
from typing import Any
from zipfile import BadZipFile, ZipFile

import openpyxl

from dujour.core.errors import DataValidationError
from dujour.data.readers.limits import check_expansion

MAX_EXPANDED_BYTES = 4 << 30  # A full sheet of twenty columns expands to about 1 GB.
_HEADER_SEARCH_ROWS = 50
_ZERO_PADDED_FORMAT = re.compile("0+")


def _format_cell(cell: Any) -> str:
    """Return the value of `cell` as text.

    A spreadsheet keeps 15 digits of a number. A longer integer is written in scientific notation, as the spreadsheet
    displays it, so that the row rules reject it as an id.
    """
    value = cell.value
    if isinstance(value, datetime) and value.time() == datetime.min.time():
        value = value.date()
    if value is None or isinstance(value, date | bool | str):
        return "" if value is None else str(value)
    if isinstance(value, int | float) and value % 1 == 0:
        if abs(value) >= 1e15:
            return f"{value:.14E}"
        digit_count = len(cell.number_format) if _ZERO_PADDED_FORMAT.fullmatch(cell.number_format) else 1
        return f"{int(value):0{digit_count}}"
    return str(value)


def convert_sheet_to_csv(path: object, content: bytes, table: str, is_header: Callable[[Sequence[str]], bool]) -> bytes:
    """Return one sheet of the workbook `content` as UTF-8 CSV.

    Among the sheets with a row that satisfies `is_header`, it selects the one named `table`, or else the only one. If
    no sheet has such a row, it selects the first. `path` is used in error messages.

    Raises:
        DataValidationError: If the workbook is too large or corrupt, or if several sheets match.
    """
    try:
        expanded_size = sum(part.file_size for part in ZipFile(io.BytesIO(content)).infolist())
        check_expansion(path, len(content), expanded_size)
        if expanded_size > MAX_EXPANDED_BYTES:
            raise DataValidationError(f"{path} expands to over {MAX_EXPANDED_BYTES >> 30} GB.", "Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, which are not read.
            sheets = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs write incorrect dimensions.
            candidates = [
                sheet
                for sheet in sheets
                if any(is_header(list(map(_format_cell, row))) for row in islice(sheet.rows, _HEADER_SEARCH_ROWS))
            ]
            candidates = [sheet for sheet in candidates if sheet.title.strip().casefold() == table] or candidates
            if len(candidates) > 1:
                titles = ", ".join(sheet.title for sheet in candidates)
                raise DataValidationError(
                    f"{path} has {len(candidates)} sheets that could be the {table}: {titles}.",
                    f'Rename the correct sheet to "{table}", or save each as a file.',
                )
            selected_sheet = (candidates or sheets)[0]
            rows = [[_format_cell(cell).replace("\n", " ") for cell in row] for row in selected_sheet.rows]
    except (BadZipFile, KeyError, IndexError, ValueError, SyntaxError, EOFError) as error:
        raise DataValidationError(f"{path} cannot be read: {error}.", "Save it again as .xlsx, or as CSV.") from None
    column_count = max(map(len, rows), default=0)
    buffer = io.StringIO()
    csv.writer(buffer).writerows(row + [""] * (column_count - len(row)) for row in rows)
    return buffer.getvalue().encode()
