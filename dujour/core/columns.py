"""The types with which `dujour.core.schema` declares columns and tables. It imports only the standard library."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto


class DataType(StrEnum):
    """The type of a column. The value is its name in DuckDB SQL."""

    STRING = "VARCHAR"
    BOOLEAN = "BOOLEAN"
    INT32 = "INTEGER"
    INT64 = "BIGINT"
    FLOAT64 = "DOUBLE"
    DATE = "DATE"
    TIMESTAMP = "TIMESTAMPTZ"
    UUID = "UUID"
    STRING_LIST = "VARCHAR[]"
    INT64_LIST = "BIGINT[]"


class AttributeType(StrEnum):
    """The type of a declared attribute, as it is written in the settings."""

    NUMBER = auto()
    BOOLEAN = auto()
    CATEGORY = auto()
    CATEGORIES = auto()
    TEXT = auto()
    TIMESTAMP = auto()


class TextFormat(Enum):
    """What a string column holds, which determines how it is parsed and how models read it."""

    PLAIN = auto()
    ID = auto()  # Checked for its length, and for corruption by a spreadsheet.
    NORMALIZED = auto()  # Converted to Unicode NFC, so that filters match text that macOS has decomposed.
    CATEGORIES = auto()  # Normalized labels, separated by `|`.
    WORDS = auto()  # Free text, which the models tokenize.
    VECTOR = auto()  # Numbers that match VECTOR_PATTERN.


class UpdateCheck(Enum):
    """The change in most rows of a column for which an update of the places or users table is held."""

    NONE = auto()
    EMPTIED = auto()
    CHANGED = auto()  # Emptied, or different other than in case.
    MOVED = auto()  # Emptied, or a coordinate that is far from its last value.


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: The name in files, SQL and Feast.
        data_type: The stored type.
        text_format: What a string column holds.
        value_range: The inclusive minimum and maximum of a numeric column.
        header_pattern: A regular expression for the headers that `dujour init` suggests for it, without `_`.
        in_event_files: Whether an events file may carry this place column.
        is_feature: Whether this place or user column is copied to the feature table and served by Feast.
        update_check: The check of this place or user column against the table's last version.
        fail_safe_sql: The substitute for an unparsable value, where NULL could expose a place or a user.
        attribute_type: The declared type of an attribute, or None for one of dujour's own columns.
    """

    name: str
    data_type: DataType = DataType.STRING
    text_format: TextFormat = TextFormat.PLAIN
    value_range: tuple[float, float] = (-1e18, 1e18)
    header_pattern: str = ""
    in_event_files: bool = False
    is_feature: bool = False
    update_check: UpdateCheck = UpdateCheck.NONE
    fail_safe_sql: str = ""
    attribute_type: AttributeType | None = None

    @property
    def public_name(self) -> str:
        """The name in settings, messages, requests and features."""
        return get_public_name(self.name)

    @property
    def stored_name(self) -> str:
        """The name in ingest and in the log's files, which is TYPE__NAME for a declared attribute.

        It is never a SQL keyword or another column's name, and a change of type makes it a new column.
        """
        return f"{self.attribute_type}__{self.public_name}" if self.attribute_type else self.name


def get_public_name(stored_name: str) -> str:
    """Return `stored_name` without the type that `Column.stored_name` puts before the name of an attribute."""
    return stored_name.rpartition("__")[2]


@dataclass(frozen=True)
class TableSchema:
    """A table's columns in order. An input file needs one column of each group in `required_groups`."""

    name: str
    columns: tuple[Column, ...]
    required_groups: tuple[tuple[str, ...], ...] = ()

    def __iter__(self) -> Iterator[Column]:
        return iter(self.columns)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def key(self) -> str:
        """The first column, which identifies a row of a table of places or users."""
        return self.columns[0].name

    @property
    def declared_columns(self) -> "TableSchema":
        """The attributes that the settings declare."""
        return self.filter_columns(lambda column: column.attribute_type is not None)

    def filter_columns(self, predicate: Callable[[Column], bool]) -> "TableSchema":
        """Return this table with only the columns that satisfy `predicate`."""
        return replace(self, columns=tuple(filter(predicate, self.columns)))

    def select_columns(self, names: Iterable[str]) -> "TableSchema":
        """Return this table with only the columns `names`, in that order."""
        columns_by_name = dict(zip(self.names, self.columns, strict=True))
        return replace(self, columns=tuple(columns_by_name[name] for name in names))

    def add_columns(self, *columns: Column) -> "TableSchema":
        """Return this table with `columns` appended."""
        return replace(self, columns=(*self.columns, *columns))

    def use_stored_names(self) -> "TableSchema":
        """Return this table with each column renamed to its `stored_name`."""
        return replace(self, columns=tuple(replace(column, name=column.stored_name) for column in self.columns))

    def format_ddl(self) -> str:
        """Return the column definitions in DuckDB SQL, such as `"user_id" VARCHAR, "age" DOUBLE`."""
        return ", ".join(f'"{column.name}" {column.data_type}' for column in self.columns)


def declare_columns(**data_types: DataType) -> tuple[Column, ...]:
    """Return a column with default properties for each keyword."""
    return tuple(Column(name, data_type) for name, data_type in data_types.items())
