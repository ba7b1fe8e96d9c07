"""The sections for input data: `logs`, `checks` and `features`."""

import codecs
from typing import Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from dujour.core.base_model import FrozenModel
from dujour.core.schema import EventKind
from dujour.core.settings.field_types import StringList

_MAX_ABSOLUTE_RATING = 1e9


class LogSettings(FrozenModel):
    """The source files, and how they are parsed."""

    events: str = Field(
        "",
        description="The source of events: a file, a directory or a glob, local or at s3://, or sql: followed by a "
        "table or a query. A relative path starts at the workspace.",
    )
    places: str = Field("", description="The source of the optional places table, in the same form as `logs.events`.")
    users: str = Field("", description="The source of the optional users table, in the same form as `logs.events`.")
    places_complete: bool = Field(
        False, description="Whether the places files list every open place, so that any other place counts as closed."
    )
    timezone: str = Field(
        "UTC",
        description="The time zone of calendar days, and of timestamps with no offset. The first ingest fixes it.",
    )
    source_timezone: str = Field(
        "", description="The time zone of timestamps with no offset, if it differs from `logs.timezone`."
    )
    time_format: str = Field(
        "",
        description='The strptime format of timestamps that are neither ISO 8601 nor epoch numbers, such as "%d/%m/%Y '
        '%H:%M".',
    )
    date_order: Literal["", "day", "month", "year"] = Field(
        "",
        description='The first field of a date such as 01/02/26: "day", "month" or "year". If empty, the order is '
        "inferred from each column.",
    )
    format: Literal["", "csv", "jsonl", "parquet", "xlsx"] = Field(
        "",
        description='The format of files with no extension, an unknown one or .txt: "csv", "jsonl", "parquet" or '
        '"xlsx". If empty, a directory\'s files with an unknown extension are skipped.',
    )
    header: bool = Field(
        True, description="Whether delimited files have a header row. If not, the columns are named 1, 2 and so on."
    )
    delimiter: str = Field(
        "",
        description='The delimiter of text files, such as "::". If empty, it is a comma, a semicolon, a tab or "|".',
    )
    encoding: str = Field("utf-8", description='The encoding of text files with no byte-order mark, such as "cp949".')
    category_separator: str = Field(
        "",
        description='The separator between categories in one cell, such as ",". With "|", commas are part of names. '
        'If empty, it is "|", and a column that looks like comma- or semicolon-separated lists is '
        "rejected.",
    )
    rating_scale: tuple[float, float] = Field((1, 5), description="The minimum and maximum rating.")
    columns: dict[str, StringList] = Field(
        {},
        description='The mapping from dujour\'s column names to yours, such as {place_id = "venue"}. A nested column '
        'is a dotted path, and a key such as "places.place_id" applies to one table.',
    )
    event_words: dict[EventKind, StringList] = Field(
        {}, description='The mapping from dujour\'s event types to yours, such as {click = ["tap", "open"]}.'
    )

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{zone!r} is not a time zone; use a name such as Asia/Seoul") from None
        return zone

    @field_validator("source_timezone")
    @classmethod
    def _validate_source_timezone(cls, zone: str) -> str:
        if zone.isalpha() and zone.isupper() and zone not in ("UTC", "GMT"):
            raise ValueError(f"{zone!r} is an abbreviation; use a name such as Europe/Paris")
        return zone and cls._validate_timezone(zone)

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str) -> str:
        if not set(delimiter).isdisjoint('"\r\n'):
            raise ValueError("a delimiter cannot contain a double quote or a line break")
        return delimiter.replace("\\t", "\t")  # A shell passes the two characters of \t.

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding") from None

    @field_validator("rating_scale")
    @classmethod
    def _validate_rating_scale(cls, scale: tuple[float, float]) -> tuple[float, float]:
        min_rating, max_rating = scale
        if not -_MAX_ABSOLUTE_RATING < min_rating < max_rating < _MAX_ABSOLUTE_RATING:
            raise ValueError("give the minimum rating, then the maximum")
        return scale

    def select_table(self, table: str) -> Self:
        """Return the settings with only the `columns` that apply to `table`, under their unqualified names.

        A key `TABLE.NAME` replaces `NAME`. With no header, an unqualified column number applies only to events.
        """
        keeps_numbers = self.header or table == "events"
        columns = {
            key: [name for name in names if keeps_numbers or not name.isdecimal()]
            for key, names in self.columns.items()
            if "." not in key
        }
        prefix = f"{table}."
        columns |= {key.removeprefix(prefix): names for key, names in self.columns.items() if key.startswith(prefix)}
        return self.replace(columns=columns)


class CheckSettings(FrozenModel):
    """The thresholds of daily validation."""

    max_quarantined: float = Field(
        0.5, ge=0, le=1, description="The maximum fraction of invalid rows in a day. A day with more is rejected."
    )
    volume_ratio: float = Field(
        3,
        gt=1,
        description="The factor by which a day's event count may exceed or fall below the usual count before the day "
        "is rejected. Noisy logs get a wider band.",
    )


class FeatureSettings(FrozenModel):
    """Feature computation and the online store."""

    max_likes: int = Field(1000, ge=2, description="The maximum number of recent likes in a user's history.")
    region_km: float = Field(
        1,
        ge=0,
        le=1000,
        description="The width in kilometres of the grid cell that is the region of a place with coordinates and no "
        "region. 0 disables the grid.",
    )
    min_unlisted_users: int = Field(
        5,
        ge=2,
        description="The number of users who must visit a place that has coordinates and is in no places file before "
        "it stops being private.",
    )
    sql_timeout_seconds: float = Field(
        600, gt=0, le=86_400, description="The maximum time in seconds of one SQL feature view at one cutoff."
    )
    redis: str = Field(
        "",
        pattern=r"^$|^[^,=:\s]+:\d+(,\w+=[^,]*)*$",
        description="The Redis connection string of the online store, such as "
        '"127.0.0.1:6379,db=1,password=${REDIS_PASSWORD}". If empty, the store is SQLite.',
    )
