"""Reads a team's own Great Expectations suites from `checks/*.json`, in the format in which that library saves them."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from dujour.core.columns import DataType, TableSchema
from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.schema import Schema
from dujour.core.workspace import Workspace

MAX_FILE_BYTES = 8 << 20
MAX_EXPECTATIONS = 2000  # in one file
_MAX_REASON_LENGTH = 300
_COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")
_FORMAT_HINT = 'Save a suite of Great Expectations 1.x, such as {"expectations": [{"type": "...", "kwargs": {...}}]}.'


class _ExpectationEntry(BaseModel, extra="allow"):  # type: ignore[no-redef]  # The plugin adds its own `**kwargs`.
    type: str
    kwargs: dict[str, Any] = {}


class _SuiteDocument(BaseModel):
    name: str | None = None
    expectations: list[_ExpectationEntry] = Field(max_length=MAX_EXPECTATIONS, fail_fast=True)
    meta: dict[str, Any] | None = None
    suite_parameters: dict[str, Any] | None = None


class CustomSuite(NamedTuple):
    """One file of `checks/`."""

    origin: str  # its path in the workspace
    table: TableSchema  # with only the columns that the suite may read
    expectations: list[Any]
    parameters: dict[str, Any]


def list_suite_files(workspace: Workspace) -> list[Path]:
    """Return the files `checks/*.json`, without the hidden ones that editors and macOS create."""
    return sorted(workspace.paths.checks.glob("[!.]*.[jJ][sS][oO][nN]"))


def _read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.", "Make it readable, or remove it.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB.", "Split the suite into several files.")
    return content


def compute_suite_digests(workspace: Workspace) -> list[tuple[str, str]]:
    """Return the name and the content hash of each suite file."""
    return [(path.name, hashlib.sha256(_read_content(path)).hexdigest()) for path in list_suite_files(workspace)]


def _parse_document(content: bytes, origin: str) -> _SuiteDocument:
    try:
        return _SuiteDocument.model_validate(json.loads(content))
    except ValidationError as error:
        reason = re.sub(r" or instance of \w+", "", format_validation_errors(error.errors()))
        raise UsageError(f"{origin} is not an expectation suite: {reason}.", _FORMAT_HINT) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid JSON: {error}.", "Correct it, and save it as UTF-8.") from None


def list_column_names(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Yield the columns that an expectation with the keyword `arguments` is about."""
    for key in _COLUMN_ARGUMENTS:
        value = arguments.get(key)
        yield from (name for name in (value if isinstance(value, list | tuple) else [value]) if isinstance(name, str))


def _select_table(document: _SuiteDocument, path: Path, origin: str, schema: Schema) -> TableSchema:
    """Return the table that `meta.table`, the file's name or the suite's name has, or the only one with its columns."""
    tables = {table.name: table for table in (schema.events, schema.places, schema.users)}
    declared_name = (document.meta or {}).get("table")
    if declared_name is not None:
        if str(declared_name) not in tables:
            raise UsageError(f"{origin} has the unknown `meta.table` {declared_name!r}.", f"Use {', '.join(tables)}.")
        return tables[declared_name]
    column_names = {name for entry in document.expectations for name in list_column_names(entry.kwargs)}
    match_counts = {name: len(column_names.intersection(table.names)) for name, table in tables.items()}
    for candidate_names in (
        tables.keys() & re.findall("[a-z]+", path.stem.lower()),
        tables.keys() & re.findall("[a-z]+", (document.name or "").lower()),
        {name for name, count in match_counts.items() if count == max(match_counts.values())},
    ):
        if len(candidate_names) == 1:
            return tables[candidate_names.pop()]
    columns = f" Its columns are {', '.join(sorted(column_names))[:_MAX_REASON_LENGTH]}." if column_names else ""
    raise UsageError(
        f"{origin} does not say whether it checks events, places or users.{columns}",
        f'Put the table in its name, as in places_{path.name}, or add "meta": {{"table": "places"}}.',
    )


def _suggest_name(name: str, valid_names: list[str] | tuple[str, ...]) -> str:
    similar_names = difflib.get_close_matches(name.lower(), valid_names, 1, cutoff=0.75)
    return f"Did you mean `{similar_names[0]}`? " if similar_names else ""


def _localize_bounds(arguments: dict[str, Any], zone: tzinfo) -> None:
    """Give `zone` to the bounds of a timestamp column that have no offset, which pandas could not compare."""
    for key in ("min_value", "max_value"):
        with suppress(TypeError, ValueError):  # The expectation validates a bound that is not ISO 8601 text.
            bound = datetime.fromisoformat(arguments.get(key, ""))
            arguments[key] = bound.replace(tzinfo=bound.tzinfo or zone).isoformat()


def _build_expectation(entry: _ExpectationEntry, table: TableSchema, zone: tzinfo, location: str) -> Any:
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
    from great_expectations.expectations.registry import list_registered_expectation_implementations

    valid_types = list_registered_expectation_implementations()
    if entry.type not in valid_types:
        raise UsageError(
            f"{location} has an unknown type.",
            f"{_suggest_name(entry.type, valid_types)}Use a built-in expectation of Great Expectations.",
        )
    arguments = {key: value for key, value in entry.kwargs.items() if key not in ("batch_id", "result_format")}
    for name in list_column_names(arguments):
        if name not in table.names:
            raise UsageError(
                f"{location} reads the column `{name}`, which {table.name} does not have.",
                f"{_suggest_name(name, table.names)}Correct the name, or declare it under [attributes.{table.name}].",
            )
        if table.select_columns([name]).columns[0].data_type is DataType.TIMESTAMP:
            _localize_bounds(arguments, zone)
    try:
        fields = entry.model_dump(exclude={"id", "rendered_content"}) | {"kwargs": arguments}
        return ExpectationConfiguration(**fields).to_domain_obj()
    except Exception as error:  # The library raises its own errors, pydantic's and built-in ones.
        reason = format_validation_errors(error.errors()) if hasattr(error, "errors") else str(error)
        reason = reason[:_MAX_REASON_LENGTH].replace("__root__: ", "").rstrip(".")
        raise UsageError(f"{location} is invalid: {reason}.", "Correct its `kwargs` or its `severity`.") from None


def describe_expectation(expectation_type: str, arguments: Mapping[str, Any]) -> str:
    """Return the type and the columns of an expectation, for a message."""
    column_names = ", ".join(f"`{name}`" for name in list_column_names(arguments))
    return f"{expectation_type} on {column_names}" if column_names else expectation_type


def _load_suite(workspace: Workspace, path: Path) -> CustomSuite:
    origin = str(path.relative_to(workspace.root))
    document = _parse_document(_read_content(path), origin)
    table = _select_table(document, path, origin, workspace.settings.schema)
    expectations = []
    for number, entry in enumerate(document.expectations, 1):
        location = f"{origin}: expectation {number} ({describe_expectation(entry.type, entry.kwargs)})"
        expectations.append(_build_expectation(entry, table, workspace.clock.zone, location))
    # A column may also be named in a row condition, in any of several syntaxes.
    words = set(re.findall(r"\w+", document.model_dump_json()))
    if not any(word.startswith("expect_table_column") for word in words):
        table = table.filter_columns(lambda column: column.name in words or column.name == table.key)
    return CustomSuite(origin, table, expectations, document.suite_parameters or {})


def load_suites(workspace: Workspace) -> list[CustomSuite]:
    """Return the suites of `checks/`. Great Expectations must have been imported by `import_great_expectations`.

    Raises:
        UsageError: If a file is malformed, names no table, or has an invalid expectation or an unknown column.
    """
    return [_load_suite(workspace, path) for path in list_suite_files(workspace)]
