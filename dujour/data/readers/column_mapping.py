"""Maps a file's headers to the canonical columns, and suggests mappings for the columns that are not found."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dujour.core.columns import Column, TableSchema
from dujour.core.errors import DataValidationError
from dujour.core.schema import OWN_COLUMN_NAMES, SCHEMA
from dujour.core.settings import LogSettings


class ColumnMapping(NamedTuple):
    """How a file's headers were mapped to the canonical columns."""

    mapping: dict[str, str]  # The file's header for each canonical column that it has.
    unused: Sequence[str] = ()  # The headers that are not read.
    date_order: str = ""  # Set if exactly one order parses the file's numeric dates.


def normalize_header(header: str) -> str:
    """Return `header` case-folded, with each run of whitespace, `_` and `-` replaced by one underscore."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def suggest_columns(missing_columns: Iterable[Column], unused_headers: Sequence[str]) -> dict[str, str]:
    """Map each of `missing_columns` to the first of `unused_headers` that is a common name for it, if there is one.

    A type suffix, which some exports add as in `rating:float`, is ignored.
    """
    bare_names = {
        header: normalize_header(header).partition(":")[0].replace("_", "") for header in reversed(unused_headers)
    }
    patterns = {
        column.public_name: column.header_pattern or column.public_name.replace("_", "") for column in missing_columns
    }
    return {
        column: header
        for column, pattern in patterns.items()
        for header in bare_names
        if re.fullmatch(pattern, bare_names[header])
    }


def format_mapping_options(mapping: dict[str, str], option: str = "--column") -> str:
    """Return `mapping` as shell-quoted command-line options, such as `--column user_id=customer`."""
    return " ".join(
        f"{option} {shlex.quote(f'{canonical_name}={source_name}')}" for canonical_name, source_name in mapping.items()
    )


def is_log_table(schema: TableSchema) -> bool:
    """Return whether `schema` is that of the events, the places or the users, to which `logs.columns` applies."""
    return any(schema.name == table.name for table in SCHEMA.input_tables)


def match_columns(path: object, headers: Sequence[str], schema: TableSchema, settings: LogSettings) -> dict[str, int]:
    """Return the index in `headers` of each canonical column of `schema` that the file at `path` has.

    Raises:
        DataValidationError: If a matching header is duplicated, or a required column is missing.
    """
    names = [normalize_header(header) for header in headers]
    # A header that is mapped to one of dujour's columns is not also read as the own column of that name.
    mapped_names = {normalize_header(name) for column in OWN_COLUMN_NAMES for name in settings.columns.get(column, [])}
    indices = {}
    for column in schema:
        candidates = [normalize_header(name) for name in settings.columns.get(column.public_name, [])]
        if column.name not in mapped_names:
            candidates.append(column.public_name)
        name = next((candidate for candidate in candidates if candidate in names), None)
        if name:
            if names.count(name) > 1:
                raise DataValidationError(f"{path} has {names.count(name)} columns named {name}.", "Keep one of them.")
            indices[column.name] = names.index(name)
    missing_columns = [group[0] for group in schema.required_groups if not indices.keys() & set(group)]
    if missing_columns:
        unused_headers = [header for index, header in enumerate(headers) if index not in indices.values()]
        suggestions = {
            column: [*difflib.get_close_matches(column, unused_headers, n=1, cutoff=0.8), "YOURS"][0]
            for column in missing_columns
        }
        suggestions |= suggest_columns((column for column in schema if column.name not in indices), unused_headers)
        options = format_mapping_options(suggestions)
        mapping_hint = f"Map the file's headers with `{options}` or with `logs.columns` in dujour.toml."
        raise DataValidationError(
            f"{path} has no column for {', '.join(missing_columns)}. Its columns are: {', '.join(headers)[:500]}.",
            mapping_hint if is_log_table(schema) else "Rename the file's headers, or add the missing columns.",
        )
    return indices
