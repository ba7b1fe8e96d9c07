"""Declared attributes: the rules for their names and labels, and the schema that includes them."""

import re
import unicodedata
from functools import cache

from dujour.core.columns import AttributeType, Column, DataType, TextFormat, UpdateCheck
from dujour.core.schema import SCHEMA, Schema

MAX_ATTRIBUTES = 200  # For each of the three tables.
MAX_NAME_LENGTH = 64
_NAME_PATTERN = re.compile(rf"(?!.*__)[a-z][a-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}")

# How exports write a missing label. NA, N/A and None are not among them, because they are also real labels.
NULL_LABELS = ("NULL", "null", "\\N", "NaN", "nan", "<NA>", "#N/A")
INTEGRAL_FLOAT_PATTERN = r"^(-?[0-9]+)\.0+$"

_STORAGE_BY_TYPE = {
    AttributeType.NUMBER: (DataType.FLOAT64, TextFormat.PLAIN),
    AttributeType.BOOLEAN: (DataType.BOOLEAN, TextFormat.PLAIN),
    AttributeType.CATEGORY: (DataType.STRING, TextFormat.NORMALIZED),
    AttributeType.CATEGORIES: (DataType.STRING, TextFormat.CATEGORIES),
    AttributeType.TEXT: (DataType.STRING, TextFormat.WORDS),
    AttributeType.TIMESTAMP: (DataType.TIMESTAMP, TextFormat.PLAIN),
}

# The columns that the log, the snapshots, the feature queries and Feast keep next to those of the schema.
_INTERNAL_NAMES = (
    *("day", "batch", "file", "filename", "seq", "content_hash", "stamped", "targets", "is_organic"),
    *("event_micros", "epoch_seconds", "event_timestamp", "created_timestamp", "occurred_at"),
)
_OWN_TABLES = {
    "places": (SCHEMA.places, SCHEMA.place_features, SCHEMA.stored_events),
    "users": (SCHEMA.users, SCHEMA.user_features),
    "events": (SCHEMA.stored_events, SCHEMA.event_file),
}

Declarations = tuple[tuple[str, AttributeType], ...]


def normalize_label(text: str) -> str | None:
    """Return the value of a category attribute as ingest stores it, or None if `text` marks a missing value.

    A data frame or a spreadsheet may rewrite 2 as 2.0, and true as TRUE. Each of those pairs is one label.
    """
    text = text.strip()
    if not text or text in NULL_LABELS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(INTEGRAL_FLOAT_PATTERN, r"\1", unicodedata.normalize("NFC", text))


def convert_to_attribute_name(header: str) -> str:
    """Return `header` in snake case, without the characters that a name cannot have. The result may be empty."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", header).lower())
    return "_".join(words).lstrip("0123456789_")[:MAX_NAME_LENGTH]


def is_reserved_name(table_name: str, name: str) -> bool:
    """Return whether dujour has a column or a feature `name` next to the attributes of the table `table_name`."""
    return name in _INTERNAL_NAMES or any(name in table.names for table in _OWN_TABLES[table_name])


def validate_attribute_name(table_name: str, name: str) -> None:
    """Raise ValueError if an attribute of the table `table_name` cannot be named `name`."""
    alternative = convert_to_attribute_name(name) or "my_column"
    if is_reserved_name(table_name, alternative):
        alternative = f"{table_name.removesuffix('s')}_{alternative}"
    remedy = f'name it {alternative}, and map its header with {alternative} = "{name}" in `logs.columns`'
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"{name!r} is not an attribute name, which has at most {MAX_NAME_LENGTH} lowercase ASCII letters, digits "
            f"and single underscores, and starts with a letter; {remedy}"
        )
    if is_reserved_name(table_name, name):
        raise ValueError(f"{name!r} is the name of one of dujour's own columns or features; remove it, or {remedy}")


def _declare_column(name: str, attribute_type: AttributeType, *, is_feature: bool, in_event_files: bool) -> Column:
    data_type, text_format = _STORAGE_BY_TYPE[attribute_type]
    has_labels = attribute_type in (AttributeType.CATEGORY, AttributeType.CATEGORIES)
    update_check = UpdateCheck.CHANGED if has_labels else UpdateCheck.EMPTIED
    return Column(
        name,
        data_type,
        text_format,
        in_event_files=in_event_files,
        is_feature=is_feature,
        update_check=update_check if is_feature else UpdateCheck.NONE,
        attribute_type=attribute_type,
    )


@cache
def build_schema(places: Declarations, users: Declarations, events: Declarations) -> Schema:
    """Return dujour's own columns, followed in each table by the declared ones.

    If places and events declare the same name, the column of an events file is the event attribute.
    """
    event_names = dict(events)
    return Schema(
        events=SCHEMA.events.add_columns(
            *(_declare_column(*item, is_feature=False, in_event_files=False) for item in events)
        ),
        places=SCHEMA.places.add_columns(
            *(_declare_column(*item, is_feature=True, in_event_files=item[0] not in event_names) for item in places)
        ),
        users=SCHEMA.users.add_columns(
            *(_declare_column(*item, is_feature=True, in_event_files=False) for item in users)
        ),
    )
