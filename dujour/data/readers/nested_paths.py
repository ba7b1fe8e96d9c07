"""Reads the values at dotted paths, such as `properties.product_id`, from a table of JSON documents.

The functions query the DuckDB relation `documents`, which has the columns FILE_INDEX, `row` and `line` (one JSON
object). The paths of each file are found independently of the other files.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import duckdb
import pyarrow as pa

from dujour.data.readers.categories import LIST_PREFIX
from dujour.data.readers.parsed_file import FILE_INDEX, SCALAR_IDS, ColumnSelector
from dujour.data.readers.value_macros import quote_literal

KeyPath = tuple[str, ...]

SAMPLE_ROW_COUNT = 200
_MAX_SAMPLE_PATHS = 500
_MAX_SAMPLE_DEPTH = 6


def _walk_paths(value: Any, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of each value in the objects of `value` that is not itself an object."""
    for element in value if isinstance(value, list) and value else [value]:
        if not isinstance(element, dict):
            yield prefix
        elif len(prefix) < _MAX_SAMPLE_DEPTH:
            for key, child in element.items():
                yield from _walk_paths(child, (*prefix, key))


@lru_cache(256)
def _format_pointer(keys: KeyPath) -> str:
    """Return the JSON Pointer of `keys` as a SQL literal."""
    return quote_literal("".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys))


def _format_lookup(document: str, keys: KeyPath) -> str:
    """Return SQL for the JSON at `keys` in `document`. A path through an array gives its elements' values."""
    value = f"json_extract({document}, {_format_pointer(keys[:1])})"
    if len(keys) == 1:
        return value
    matches = f"[{value}]"
    for key in keys[1:]:
        matches = f"""[json_extract(parent, {_format_pointer((key,))})
            FOR parent IN flatten([CASE WHEN node::VARCHAR ^@ '[' THEN node::JSON[] ELSE [node] END
                FOR node IN {matches}])]"""
    return f"""[CASE WHEN len(found) > 1 THEN to_json(found) ELSE found[1] END
        FOR found IN [list_filter({matches}, lambda node: node IS NOT NULL)]][1]"""


class PathFinder:
    """Finds the paths of each file in `documents`. Each query covers all the files, and runs at most once."""

    def __init__(self, db: duckdb.DuckDBPyConnection, documents: str) -> None:
        @cache
        def find_files(condition: str) -> set[int]:
            rows = db.sql(f"SELECT DISTINCT {FILE_INDEX} FROM {documents} WHERE {condition}").fetchall()
            return {file_index for (file_index,) in rows}

        self._find_files = find_files

    def find_nested_paths(
        self, file_index: int, sample_lines: Iterable[str], keys: Collection[str], selector: ColumnSelector
    ) -> dict[str, KeyPath]:
        """Return, by dotted name, the nested paths of `sample_lines`, and each mapped one that any row of the file has.

        A name in `keys`, the top-level keys, is omitted: such a key is read even if it contains a dot.
        """
        sampled_paths: dict[KeyPath, None] = {}
        for line in sample_lines:
            if line.count("{") > 1:  # Otherwise it has no nested object.
                with suppress(ValueError, RecursionError):  # DuckDB's parser accepts more than Python's.
                    sampled_paths |= dict.fromkeys(path for path in _walk_paths(json.loads(line)) if len(path) > 1)
        paths = {".".join(path): path for path in islice(sampled_paths, _MAX_SAMPLE_PATHS)}
        for name in selector.mapped_names:
            path = tuple(name.split("."))
            if name not in paths and len(path) > 1 and path[0] in keys:
                has_path = f"{_format_lookup('line', path)} IS NOT NULL"
                if name in selector.assumed_names or file_index in self._find_files(has_path):
                    paths[name] = path
        return {name: path for name, path in paths.items() if name not in keys}

    def find_array_prefix(self, file_index: int, column_paths: Mapping[str, KeyPath]) -> KeyPath:
        """Return the shortest proper prefix of the path of `place_id` at which the file has an array, or else ()."""
        path = column_paths.get("place_id", ())
        for length in range(1, len(path)):
            if file_index in self._find_files(f"json_type(line, {_format_pointer(path[:length])}) = 'ARRAY'"):
                return path[:length]
        return ()


def list_parent_headers(paths: Mapping[str, KeyPath]) -> set[str]:
    """Return the dotted name of each proper prefix of `paths`."""
    return {".".join(path[:length]) for path in paths.values() for length in range(1, len(path))}


def extract_values(
    db: duckdb.DuckDBPyConnection,
    documents: str,
    paths: Mapping[str, KeyPath],
    prefix: KeyPath,
    category_columns: Collection[str],
) -> pa.Table:
    """Return the text at each of `paths` as a column of that name. The elements of a list are joined by `|`.

    `prefix` is the result of `find_array_prefix`. Each element of the array there gives a row, and `row` is repeated.
    The column `_nested_id` names the id, if any, that is a list or an object in that row.
    """
    if prefix:
        documents = f"""(SELECT {FILE_INDEX}, row, line, unnest(CASE WHEN json_array_length(parent) > 0
                THEN parent::JSON[] ELSE [parent] END) AS element
            FROM (SELECT *, json_extract(line, {_format_pointer(prefix)}) AS parent FROM {documents}))"""
    lookups = [FILE_INDEX, "row"]
    values = [FILE_INDEX, "row"]
    id_cases = []
    for index, (name, path) in enumerate(paths.items()):
        value = f"value_{index}"
        is_in_element = bool(prefix) and path[: len(prefix)] == prefix and path != prefix
        lookup = _format_lookup("element", path[len(prefix) :]) if is_in_element else _format_lookup("line", path)
        lookups.append(f"{lookup} AS {value}")
        list_prefix = LIST_PREFIX if name in category_columns else ""
        values.append(f"""CASE WHEN json_type({value}) = 'ARRAY'
            THEN '{list_prefix}' || array_to_string({value}::VARCHAR[], '|') ELSE {value} ->> '$' END AS "{name}" """)
        if name in SCALAR_IDS:
            id_cases.append(f"WHEN json_type({value}) IN ('ARRAY', 'OBJECT') THEN '{name}'")
    values.append(f"CASE WHEN false THEN '' {' '.join(id_cases)} END AS _nested_id")
    return db.sql(f"SELECT {', '.join(values)} FROM (SELECT {', '.join(lookups)} FROM {documents})").to_arrow_table()
