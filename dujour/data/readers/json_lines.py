"""Parses JSON Lines. Each query covers several files, and a file's result does not depend on the others."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from dujour.core.errors import DataValidationError
from dujour.data.readers.limits import check_malformed_count
from dujour.data.readers.nested_paths import SAMPLE_ROW_COUNT, KeyPath, PathFinder, extract_values, list_parent_headers
from dujour.data.readers.parsed_file import (
    FILE_INDEX,
    ColumnSelector,
    Opener,
    ParsedFile,
    create_nested_id_error,
    open_text,
    repeat_file_indices,
)

_OBJECTS = "(FROM _lines WHERE is_object)"
_WHITESPACE = re.compile(r"\s*")


class JsonLinesFile(NamedTuple):
    """A file that is decoded and split into lines, but not parsed."""

    path: object
    lines: pa.Array
    selector: ColumnSelector


class _FileLayout(NamedTuple):
    """The keys and paths of one file."""

    paths: dict[str, KeyPath]  # By header.
    mapping: dict[str, str]  # The header of each canonical column.
    array_prefix: KeyPath


def _split_joined_objects(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines`, with each line of the form `{...}{...}`, as Amazon Data Firehose writes, split into objects."""
    decoder = json.JSONDecoder()
    for line in lines:
        start = 0
        if "}{" in line:
            while line.startswith("{", start):
                try:
                    _, end = decoder.raw_decode(line, start)
                except (ValueError, RecursionError):
                    break
                yield line[start:end]
                start = _WHITESPACE.match(line, end).end()  # type: ignore[union-attr]
        if start < len(line):
            yield line[start:]


def read_json_lines(path: object, opener: Opener, encoding: str, selector: ColumnSelector) -> JsonLinesFile:
    """Decode the file, and split it into lines for `parse_json_lines`."""
    with open_text(opener, encoding) as lines:
        return JsonLinesFile(path, pa.array(_split_joined_objects(lines), pa.large_string()), selector)


def _load_lines(db: duckdb.DuckDBPyConnection, files: Mapping[int, JsonLinesFile]) -> None:
    """Create the table `_lines` (FILE_INDEX, row, line, is_object) from the lines that are not blank."""
    line_counts = [len(file.lines) for file in files.values()]
    columns = {
        FILE_INDEX: repeat_file_indices(files, line_counts),
        "row": np.concatenate([np.arange(1, line_count + 1) for line_count in line_counts]),
        "line": pa.chunked_array(file.lines for file in files.values()),
    }
    db.register("_texts", pa.table(columns))
    db.execute("""
        CREATE OR REPLACE TEMP TABLE _lines AS
        SELECT *, coalesce(json_type(try_cast(line AS JSON)) = 'OBJECT', false) AS is_object
        FROM _texts WHERE trim(line, E' \\t\\n') <> ''""")
    db.unregister("_texts")


def _aggregate_by_file(db: duckdb.DuckDBPyConnection, aggregate: str, source: str) -> dict[int, Any]:
    return dict(db.sql(f"SELECT {FILE_INDEX}, {aggregate} FROM {source} GROUP BY 1").fetchall())


def _find_layouts(db: duckdb.DuckDBPyConnection, files: Mapping[int, JsonLinesFile]) -> dict[int, _FileLayout]:
    """Return the layout of each file in `_lines`, or raise DataValidationError for a file that is unusable."""
    keys_by_file = _aggregate_by_file(
        db, "list(key ORDER BY key)", f"(SELECT DISTINCT {FILE_INDEX}, unnest(json_keys(line)) AS key FROM {_OBJECTS})"
    )
    malformed_counts = _aggregate_by_file(db, "count(*)", "_lines WHERE NOT is_object")
    sample_rows = _aggregate_by_file(db, f"min(row, {SAMPLE_ROW_COUNT})", _OBJECTS)
    path_finder = PathFinder(db, _OBJECTS)
    layouts = {}
    for file_index, (path, lines, selector) in files.items():
        keys = keys_by_file.get(file_index, [])
        malformed_count = malformed_counts.get(file_index, 0)
        if malformed_count and not keys:
            raise DataValidationError(
                f"No line of {path} is a JSON object.", "Save it as JSON Lines: one object per line."
            )
        check_malformed_count(path, malformed_count)
        sample_lines = (lines[row - 1].as_py() for row in sample_rows.get(file_index, []))
        paths: dict[str, KeyPath] = {key: (key,) for key in keys}
        paths |= path_finder.find_nested_paths(file_index, sample_lines, set(keys), selector)
        headers = list(paths)
        indices = selector.select_columns(headers) if keys else {}
        mapping = {name: headers[index] for name, index in indices.items()}
        column_paths = {name: paths[header] for name, header in mapping.items()}
        layouts[file_index] = _FileLayout(paths, mapping, path_finder.find_array_prefix(file_index, column_paths))
    return layouts


def _extract_tables(
    db: duckdb.DuckDBPyConnection, files: Mapping[int, JsonLinesFile], layouts: Mapping[int, _FileLayout]
) -> dict[int, pa.Table]:
    """Return the result of `extract_values` for each file, with one query for the files that map the same paths."""
    groups = defaultdict(list)
    for file_index, (paths, mapping, array_prefix) in layouts.items():
        groups[tuple((name, paths[header]) for name, header in mapping.items()), array_prefix].append(file_index)
    tables = {}
    for (column_paths, array_prefix), file_indices in groups.items():
        documents = f"(FROM {_OBJECTS} WHERE list_contains({file_indices}, {FILE_INDEX}))"
        category_columns = files[file_indices[0]].selector.category_columns
        table = extract_values(db, documents, dict(column_paths), array_prefix, category_columns)
        # DuckDB preserves the order of `_lines`, so each file's rows are consecutive.
        ends = np.searchsorted(table[FILE_INDEX].to_numpy(), file_indices, "right").tolist()
        for file_index, (start, end) in zip(file_indices, pairwise([0, *ends]), strict=True):
            tables[file_index] = table.slice(start, end - start)
    return tables


def _build_parsed_file(
    file: JsonLinesFile, layout: _FileLayout, table: pa.Table, malformed_numbers: Iterable[int]
) -> ParsedFile:
    """`malformed_numbers` are the rows that are no object. Those whose id is a list or an object are added."""
    nested_rows = table.select(["row", "_nested_id"]).drop_null()
    if 2 * len(nested_rows) > len(table):
        name = nested_rows["_nested_id"][0].as_py()
        raise create_nested_id_error(file.path, layout.mapping[name], name)
    if len(nested_rows):
        table = table.filter(table["_nested_id"].is_null())
    malformed_rows = {
        row: file.lines[row - 1].as_py().rstrip("\n")
        for row in sorted({*malformed_numbers, *nested_rows["row"].to_pylist()})
    }
    columns = {name: table[name] for name in layout.mapping}
    parent_headers = list_parent_headers(layout.paths)
    parsed = ParsedFile(list(layout.paths), columns, table["row"].to_numpy(), malformed_rows, parent_headers)
    return parsed.renumber_repeated_rows()


def parse_json_lines(db: duckdb.DuckDBPyConnection, files: Mapping[int, JsonLinesFile]) -> dict[int, ParsedFile]:
    """Extract the mapped keys and paths of `files`, which are of one table and are keyed by ascending index.

    A line that is no object, or whose id is a list or an object, is malformed.
    """
    if not files:
        return {}
    _load_lines(db, files)
    layouts = _find_layouts(db, files)
    tables = _extract_tables(db, files, layouts)
    malformed_numbers = _aggregate_by_file(db, "list(row)", "_lines WHERE NOT is_object")
    db.execute("DROP TABLE _lines")
    return {
        index: _build_parsed_file(file, layouts[index], tables[index], malformed_numbers.get(index, []))
        for index, file in files.items()
    }
