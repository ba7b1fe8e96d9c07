"""Validates the arguments of the Python API, and converts NumPy and pandas values to those of a request."""

from collections.abc import Iterable, Mapping
from datetime import date
from functools import cache
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, ValidationError

from dujour.core.answers import find_list_fields
from dujour.core.base_model import FrozenModel
from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.ids import parse_id
from dujour.core.time_units import MAX_DURATION_SECONDS, MIN_YEAR
from dujour.notebook.frame_conversion import format_scalar

ModelT = TypeVar("ModelT", bound=BaseModel)

Ids: TypeAlias = str | int | Iterable[str | int | float]

_find_list_fields = cache(find_list_fields)


class RunArguments(FrozenModel):
    day: date | None = Field(None, ge=date(MIN_YEAR, 1, 1))
    budget: float | None = Field(None, gt=0, lt=MAX_DURATION_SECONDS)


class EvaluateArguments(RunArguments):
    model: str
    split: Literal["time", "last"]
    task: Literal["discovery", "next-visit"]


def _convert_to_list(values: Any, parameter_name: str) -> list[Any]:
    if isinstance(values, pd.DataFrame):
        raise UsageError(f"`{parameter_name}` is a DataFrame.", "Pass one of its columns.")
    return list(values) if pd.api.types.is_list_like(values) else [values]


def parse_ids(values: Ids, parameter_name: str) -> list[str]:
    """Return the distinct ids of `values` as ingest stores them, in the order of their first occurrence.

    Raises:
        UsageError: If a value is null, is a collection, or is not a valid id.
    """
    texts: dict[str, None] = {}
    for value in _convert_to_list(values, parameter_name):
        text = None if pd.api.types.is_list_like(value) else format_scalar(value)
        if text is None:
            raise UsageError(f"`{parameter_name}` has {value!r}, which is not an id.", "Pass strings or integers.")
        texts[text] = None
    return list(dict.fromkeys(parse_id(text, f"A value of `{parameter_name}`") for text in texts))


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _convert_numpy_value(item) for name, item in value.items()}
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def parse_arguments(model: type[ModelT], /, **arguments: Any) -> ModelT:
    """Validate `arguments` as the fields of `model`. None selects the default, and a list field accepts one value.

    Raises:
        UsageError: If an argument is unknown or invalid.
    """
    values = {name: _convert_numpy_value(value) for name, value in arguments.items() if value is not None}
    for name in _find_list_fields(model) & values.keys():
        values[name] = list(map(format_scalar, _convert_to_list(values[name], name)))
    try:
        return model.model_validate(values)
    except ValidationError as error:
        cause = f"An argument is invalid: {format_validation_errors(error.errors())}."
        raise UsageError(cause, f"The options are: {', '.join(model.model_fields)}.") from None
