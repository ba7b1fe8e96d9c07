"""Converts a DataFrame to an Arrow table that ingest reads as it would read a clean file."""

import json
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.errors import DataValidationError

_LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)


def is_missing(value: object) -> bool:
    """Return whether `value` is a scalar null, such as None, NaN or NaT."""
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def get_max_exact_integer(float_type: Any) -> int:
    """Return the magnitude from which `float_type` no longer distinguishes consecutive integers."""
    return 2 ** (int(np.finfo(float_type).nmant) + 1)


def format_scalar(value: object) -> str | None:
    """Return `value` as a file would hold it, or None for a null. A whole number has no decimal point."""
    if is_missing(value):
        return None
    match value:
        case bool() | np.bool_():
            return str(value).lower()
        case float() | np.floating() if abs(float(value)) >= get_max_exact_integer(type(value)):
            return np.format_float_scientific(value, trim="-")  # It may be rounded, so it is not a valid id.
        case float() | np.floating() if float(value).is_integer():
            return str(int(value))
        case date():
            return value.isoformat()
        case bytes():
            return value.decode()
        case dict():
            return json.dumps(value, default=str)
        case _:
            return str(value)


def _format_list(value: Any) -> list[str] | None:
    """Return the non-null elements of `value` as text. A scalar is a list of one element."""
    if is_missing(value):
        return None
    elements = value if isinstance(value, _LIST_TYPES) else [value]
    texts = [text for text in map(format_scalar, elements) if text is not None]
    return sorted(texts) if isinstance(value, set | frozenset) else texts


def _convert_objects(column: pd.Series) -> pa.Array:
    """Convert Python objects to text, lists of text or structs.

    Arrow's own inference would reject mixed types, round large integers, and read naive times as UTC.
    """
    if pd.api.types.infer_dtype(column) == "string":
        return pa.array(column.where(column.notna(), None), pa.large_string())
    values = column.tolist()
    if any(isinstance(value, _LIST_TYPES) for value in values):
        return pa.array(map(_format_list, values), pa.list_(pa.string()))
    if any(isinstance(value, dict) and value for value in values):
        with suppress(pa.ArrowException, OverflowError):  # Dicts that Parquet cannot hold as structs become JSON text.
            structs = pa.array(values, from_pandas=True)
            pq.write_table(pa.table({"structs": structs[:0]}), pa.BufferOutputStream())
            return structs
    return pa.array(map(format_scalar, values), pa.large_string())


def _convert_times(column: pd.Series) -> pa.Array:
    """Convert times to microseconds. Naive times that are all midnight are dates, as in `DataFrame.to_csv`."""
    if column.dt.tz is not None:
        return pa.array(column.dt.tz_convert("UTC").dt.as_unit("us"))
    times = pa.array(column.dt.as_unit("us"))
    present_times = column.dropna()
    return times.cast(pa.date32()) if (present_times == present_times.dt.normalize()).all() else times


def _convert_column(column: pd.Series) -> pa.Array:
    dtype = column.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return _convert_times(column.dt.to_timestamp())
    if isinstance(dtype, pd.SparseDtype):
        return _convert_column(column.sparse.to_dense())
    if isinstance(dtype, pd.CategoricalDtype):  # Only the values in use are stored, and not the list of categories.
        codes = column.cat.codes.to_numpy()
        return _convert_column(pd.Series(dtype.categories)).take(pa.array(codes, mask=codes < 0))
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_timestamp(dtype.pyarrow_dtype):
        return _convert_times(pa.array(column).to_pandas())
    if dtype.kind == "M" and not isinstance(dtype, pd.ArrowDtype):
        return _convert_times(column)
    if dtype.kind == "m":
        return pa.array(column.dt.total_seconds())
    if dtype == np.float16:
        return pa.array(column.astype(np.float32))
    if dtype.kind in "biuf":
        return pa.array(column)
    return _convert_objects(column.astype(object))


def format_label(label: object) -> str:
    """Return a column label as text. The levels of a MultiIndex are joined by dots."""
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def convert_frame(frame: pd.DataFrame, description: str) -> pa.Table:
    """Return the columns and the named index levels of `frame` as a table. `description` names it in errors.

    Raises:
        DataValidationError: If two columns have the same label, or a column has text that is not valid Unicode.
    """
    columns: dict[str, pd.Series] = {}
    for label, column in frame.items():
        name = format_label(label)
        if name in columns:
            raise DataValidationError(f"{description} has several columns named {name}.", "Keep one of them.")
        columns[name] = column
    for level, label in enumerate(frame.index.names):
        if label is not None:
            columns.setdefault(format_label(label), pd.Series(frame.index.get_level_values(level)))
    if not columns:
        raise DataValidationError(f"{description} has no column.", "Pass a frame that has the table's columns.")
    arrays = {}
    for name, column in columns.items():
        try:
            arrays[name] = _convert_column(column)
        except (pa.ArrowException, UnicodeError) as error:
            cause = f"{description} has a value in the column {name} that cannot be stored ({type(error).__name__})."
            raise DataValidationError(cause, "Convert the column to Unicode text, or drop it.") from None
    return pa.table(arrays)
