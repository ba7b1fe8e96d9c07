"""The result of a format's parser, and the types and helpers that the parsers share."""

import io
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dujour.core.encoding import get_bom_stripping_encoding
from dujour.core.errors import DataValidationError

Opener = Callable[[], pa.NativeFile]
IsHeader = Callable[[Sequence[str]], bool]
# Takes a file's headers, and returns the index among them of each canonical column that the file has.
SelectColumns = Callable[[Sequence[str]], dict[str, int]]

FILE_INDEX = "_file_index"  # In a table with the rows of several files, the column with the index of each row's file.
SCALAR_IDS = ("user_id", "place_id", "target_user_id")  # A list or an object in one of these is an error.


class ColumnSelector(NamedTuple):
    """What the parser of a nested format needs to know about the columns to read."""

    select_columns: SelectColumns
    mapped_names: Collection[str]  # The source names in `logs.columns`, which may be dotted paths.
    category_columns: Collection[str]  # The canonical columns whose lists are marked with LIST_PREFIX.
    assumed_names: Collection[str] = ()  # The dotted paths that count as columns if their first key is present.


@dataclass(frozen=True)
class ParsedFile:
    """A parsed file. `columns` has only the mapped columns, by canonical name."""

    headers: Sequence[str]
    columns: dict[str, pa.ChunkedArray]
    row_numbers: np.ndarray
    malformed_rows: dict[int, str]
    parent_headers: Collection[str] = ()  # The headers of nested columns whose values have headers of their own.

    def renumber_repeated_rows(self) -> "ParsedFile":
        """Return the file with unique row numbers: each repeat of a number increments all the later ones."""
        is_repeat = np.diff(self.row_numbers, prepend=0) == 0
        repeated_numbers = self.row_numbers[is_repeat]
        if not len(repeated_numbers):
            return self
        malformed_rows = {
            number + int(np.searchsorted(repeated_numbers, number)): text
            for number, text in self.malformed_rows.items()
        }
        return replace(self, row_numbers=self.row_numbers + is_repeat.cumsum(), malformed_rows=malformed_rows)


def open_text(opener: Opener, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(opener(), encoding=get_bom_stripping_encoding(encoding))


def repeat_file_indices(file_indices: Iterable[int], row_counts: Iterable[int]) -> np.ndarray:
    """Return the column FILE_INDEX for consecutive files that have `row_counts` rows."""
    return np.repeat(np.fromiter(file_indices, np.int32), list(row_counts))


def create_nested_id_error(path: object, header: str, name: str) -> DataValidationError:
    return DataValidationError(
        f"{path}: the column {header} holds lists or objects, which cannot be read as {name}.",
        f"Map {name} to the path of one id, as in `--column {name}={header}.id`, or flatten the file.",
    )
