"""Turns the tables and the keywords of a call into source files and settings."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.columns import TextFormat
from dujour.core.errors import DataValidationError, DujourError, UsageError
from dujour.core.schema import SCHEMA
from dujour.core.settings import LogSettings, Settings
from dujour.data.readers.column_mapping import normalize_header
from dujour.data.readers.sources import resolve_source
from dujour.notebook.frame_conversion import convert_frame, format_label, get_max_exact_integer

TableSource: TypeAlias = pd.DataFrame | str | os.PathLike[str]

KEYWORD_ORIGIN = "the keyword arguments"
KEYWORD_HINT = (
    'In Python, options are keywords of `dujour.init`, such as columns={"place_id": "venue"}, '
    'event_words={"click": "tap"} and attributes={"places": {"price_level": "number"}}.'
)

_ID_COLUMNS = {column.name for table in SCHEMA.input_tables for column in table if column.text_format is TextFormat.ID}


@dataclass(frozen=True)
class StagedSources:
    """The tables of a call by name: `files` has the caller's paths, and `frames` a temporary file for each frame."""

    files: dict[str, str]
    frames: dict[str, Path]

    def replace_frame_paths(self, text: str) -> str:
        """Return `text` with the name of each frame in place of its temporary path."""
        for table_name, path in self.frames.items():
            text = text.replace(str(path), f"`{table_name}`")
        return text


def build_setting_values(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return unvalidated settings by section. A keyword is a key of `[logs]`, or the name of a section.

    Raises:
        UsageError: If a keyword is neither, or a section or `columns` is not a dict.
    """
    values: dict[str, Any] = {"logs": {}}
    for name, value in keywords.items():
        is_log_setting = name in LogSettings.model_fields
        if not is_log_setting and name not in Settings.model_fields:
            valid_names = ", ".join(dict.fromkeys([*LogSettings.model_fields, *Settings.model_fields]))
            raise UsageError(f"Unknown keyword argument `{name}`.", f"The settings are: {valid_names}.")
        if value is None:
            continue
        if (name == "columns" or not is_log_setting) and not isinstance(value, Mapping):
            raise UsageError(f"`{name}` must be a dict, got {value!r}.", KEYWORD_HINT)
        if is_log_setting:
            values["logs"][name] = value
        else:
            values[name] = values.get(name, {}) | dict(value)
    values["logs"]["columns"] = {
        name: [format_label(label) for label in (labels if isinstance(labels, list) else [labels])]
        for name, labels in values["logs"].get("columns", {}).items()
    }
    return values


def _reject_rounded_ids(table: pa.Table, description: str, columns: Mapping[str, list[str]]) -> None:
    """Raise DataValidationError if an id column is of a float type that cannot hold its values exactly."""
    id_headers = {normalize_header(header) for name in _ID_COLUMNS for header in columns.get(name, [name])}
    for header, column in zip(table.column_names, table.columns, strict=True):
        if normalize_header(header) in id_headers and pa.types.is_floating(column.type):
            float_type = column.type.to_pandas_dtype()
            if (pc.max(pc.abs(column)).as_py() or 0) >= get_max_exact_integer(float_type):
                raise DataValidationError(
                    f"{description} has ids in the column {header} that {float_type.__name__} has rounded.",
                    'Load that column with the dtype "string" or "Int64".',
                )


@contextmanager
def stage_sources(
    sources: Mapping[str, TableSource | None], columns: Mapping[str, list[str]]
) -> Iterator[StagedSources]:
    """Write each frame of `sources` to a temporary Parquet file. An error in the block names the frame, not the file.

    Args:
        sources: By table name, a frame, a path, or None.
        columns: The setting `logs.columns`.

    Raises:
        UsageError: If a source is neither a frame nor a path.
        DataValidationError: If a frame cannot be stored.
    """
    with tempfile.TemporaryDirectory(prefix="dujour-") as directory:
        staged = StagedSources({}, {})
        for table_name, source in sources.items():
            if isinstance(source, pd.DataFrame):
                table = convert_frame(source, f"`{table_name}`")
                _reject_rounded_ids(table, f"`{table_name}`", columns)
                staged.frames[table_name] = Path(directory).resolve() / f"{table_name}.parquet"
                pq.write_table(table, staged.frames[table_name])
            elif isinstance(source, str | os.PathLike):
                staged.files[table_name] = resolve_source(os.fspath(source))
            elif source is not None:
                raise UsageError(
                    f"`{table_name}` must be a pandas DataFrame or a path, got {type(source).__name__}.",
                    "Convert it, for example with `to_pandas()`.",
                )
        try:
            yield staged
        except DujourError as error:
            raise type(error)(staged.replace_frame_paths(error.cause), error.hint) from None
