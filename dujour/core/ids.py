"""The rules for ids, which ingest, the API and the commands share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StringConstraints, TypeAdapter, ValidationError

from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.schema import MAX_ID_LENGTH

# How databases and data frames export an empty cell. Letter case counts in ids, so that a user may be called "nan".
NULL_MARKERS = ("NA", "N/A", "NaN", "NULL", "null", "None", "\\N")
# Amplitude writes -1 for an event outside any session.
NULL_SESSION_IDS = (*NULL_MARKERS, "-1")
# Scientific notation or an error value. The pattern must mean the same in Python and in DuckDB's RE2.
CORRUPTED_ID_PATTERN = r"-?[0-9]([.,][0-9]+)?[eE]\+[0-9][0-9]|#(N/A|NAME\?|(REF|VALUE|NUM|DIV/0)!)"
CORRUPTED_ID_MESSAGE = "a spreadsheet has made an id into something like 1.2E+18 or #N/A (format its column as text)"

_CORRUPTED_ID = re.compile(CORRUPTED_ID_PATTERN)


def _convert_integer(value: object) -> object:
    return str(value) if type(value) is int else value


def _reject_corrupted_id(identifier: str) -> str:
    if _CORRUPTED_ID.fullmatch(identifier):
        raise ValueError(CORRUPTED_ID_MESSAGE)
    return identifier


Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_LENGTH),
    BeforeValidator(_convert_integer),
]
EntityId = Annotated[Name, AfterValidator(_reject_corrupted_id)]

ID_ADAPTER = TypeAdapter[str](EntityId)


def parse_id(text: str, parameter_name: str) -> str:
    """Return `text` as ingest would store it.

    Raises:
        UsageError: If ingest would quarantine a row with that id.
    """
    try:
        return ID_ADAPTER.validate_python(text)
    except ValidationError as error:
        cause = f"{parameter_name} is not a valid id: {format_validation_errors(error.errors())}."
        raise UsageError(cause, "Pass the id as it is in the logs.") from None
