"""The request option `context`: the values of event attributes that describe the circumstances of one request."""

from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, TypeAdapter, ValidationError

from dujour.core.attributes import normalize_label
from dujour.core.columns import AttributeType
from dujour.core.errors import UsageError
from dujour.core.settings import AttributeSettings

MAX_VALUE_LENGTH = 1000
_MAX_MAGNITUDE = 1e18
_TIMESTAMP_YEARS = range(1972, 9999)  # Ingest accepts these at any UTC offset.

ContextValue = float | bool | str


def _format_scalar(value: object) -> object:
    """Return a JSON number or boolean as the text that a log file has for it."""
    return str(value).lower() if isinstance(value, int | float) else value


def _join_labels(value: object) -> object:
    if isinstance(value, list) and all(isinstance(label, str | int | float) for label in value):
        return "|".join(str(_format_scalar(label)) for label in value)
    return _format_scalar(value)


def _normalize_label(text: str) -> str:
    return normalize_label(text) or ""


def _normalize_labels(text: str) -> str:
    return "|".join(filter(None, map(normalize_label, text.split("|"))))


def _validate_year(timestamp: datetime) -> datetime:
    if timestamp.year not in _TIMESTAMP_YEARS:
        raise ValueError(f"the year must be from {_TIMESTAMP_YEARS[0]} to {_TIMESTAMP_YEARS[-1]}")
    return timestamp


_Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_VALUE_LENGTH)]
_ADAPTER_BY_TYPE: dict[AttributeType, TypeAdapter[Any]] = {
    AttributeType.NUMBER: TypeAdapter(Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]),
    AttributeType.BOOLEAN: TypeAdapter(bool),
    AttributeType.CATEGORY: TypeAdapter(
        Annotated[_Text, BeforeValidator(_format_scalar), AfterValidator(_normalize_label)]
    ),
    AttributeType.CATEGORIES: TypeAdapter(
        Annotated[_Text, BeforeValidator(_join_labels), AfterValidator(_normalize_labels)]
    ),
    AttributeType.TEXT: TypeAdapter(Annotated[_Text, BeforeValidator(_format_scalar)]),
    AttributeType.TIMESTAMP: TypeAdapter(Annotated[datetime, AfterValidator(_validate_year)]),
}


def _build_name_error(name: str, settings: AttributeSettings) -> UsageError:
    if name in settings.outcomes:
        return UsageError(
            f"`context.{name}` is an outcome, which is not known at request time.",
            "Remove it from the request, or from `attributes.outcomes`.",
        )
    if name in settings.events:
        return UsageError(
            f"`context.{name}` is an event attribute of type {settings.events[name]}, and is not request context.",
            "Remove it from the request, or list it in `attributes.context`.",
        )
    valid_names = f" The request context has {', '.join(settings.context_types)}." if settings.context_types else ""
    return UsageError(
        f"`context.{name}` is not a declared event attribute.{valid_names}",
        "Correct the name, or declare it under [attributes.events].",
    )


def parse_context(values: Mapping[str, Any], settings: AttributeSettings, zone: tzinfo) -> dict[str, ContextValue]:
    """Return `values` in the form in which events store them, without the null and empty ones.

    A number is a float, categories are joined by `|`, and a timestamp is ISO 8601 text in UTC. A timestamp with no
    offset is in `zone`.

    Raises:
        UsageError: If a name is not request context in `settings`, or a value does not have its type.
    """
    if not values:
        return {}
    types = settings.context_types
    parsed_values = {}
    for name, value in values.items():
        if name not in types:
            raise _build_name_error(name, settings)
        if value is None or value == "":
            continue
        try:
            parsed_value = _ADAPTER_BY_TYPE[types[name]].validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(
                f"`context.{name}` is invalid: {reason}.", f"Send a value of type {types[name]}, or omit it."
            ) from None
        if isinstance(parsed_value, datetime):
            parsed_value = parsed_value.replace(tzinfo=parsed_value.tzinfo or zone).astimezone(UTC).isoformat()
        if parsed_value != "":
            parsed_values[name] = parsed_value
    return parsed_values
