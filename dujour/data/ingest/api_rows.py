"""Validates a posted place or user with the same rules as a row of a file, before it is acknowledged."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack

import pyarrow as pa

from dujour.core.attributes import MAX_NAME_LENGTH
from dujour.core.columns import Column, DataType, TableSchema, TextFormat
from dujour.core.errors import DataValidationError
from dujour.core.ids import NULL_MARKERS
from dujour.core.workspace import Workspace
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.ingest.dimension_tables import build_value_rules
from dujour.data.journal.posted_rows import RowValues
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.categories import LIST_PREFIX, format_categories_sql
from dujour.data.readers.value_macros import install_macros

_REJECTION_HINT = "Nothing was stored. Correct the row, and send it again."
_LIST_FORMATS = (TextFormat.CATEGORIES, TextFormat.VECTOR)


def _format_text(column: Column, value: object) -> str | None:
    """Return `value` as the readers would give it from a JSON Lines file."""
    if isinstance(value, list):
        if column.text_format not in _LIST_FORMATS:
            raise DataValidationError(f"{column.public_name} is a list, and it takes one value.", _REJECTION_HINT)
        prefix = LIST_PREFIX if column.text_format is TextFormat.CATEGORIES else ""
        return prefix + "|".join(map(str, value)) or None
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text or None


def _describe_expected_value(column: Column) -> str:
    if column.data_type is DataType.FLOAT64:
        return "a number from {:g} to {:g}".format(*column.value_range)
    if column.data_type is DataType.TIMESTAMP:
        return "ISO 8601 or an epoch number"
    if column.data_type is DataType.BOOLEAN:
        return "true or false"
    return "a list of two or more numbers" if column.text_format is TextFormat.VECTOR else "text"


def _format_json_value(column: Column) -> str:
    value = format_column_sql(column, "_text")
    return f"epoch_us({value})" if column.data_type is DataType.TIMESTAMP else value


class PostedRowValidator(ExitStack):
    """Validates posted places and users in a DuckDB connection, which stays open until the context exits."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        logs = workspace.settings.logs
        schema = workspace.settings.schema.use_stored_names()
        self._schemas = {table.name: table for table in (schema.places, schema.users)}
        self._category_separator = logs.category_separator
        self._lock = threading.Lock()
        self._db = self.enter_context(open_duckdb(logs.timezone))
        install_macros(self._db, logs)
        self._db.execute("SET threads = 1; PRAGMA disable_optimizer")  # For one row, planning takes most of the time.

    def _parse_texts(self, columns: TableSchema, texts: Mapping[str, str | None]) -> RowValues:
        """Return the value of each of `columns`, from its entry in `texts`."""
        rules = build_value_rules(columns)
        expressions = [*map(_format_json_value, columns), *(rule.condition for rule in rules.values())]
        with self._lock:
            projection = ", ".join(
                f"{format_categories_sql(column.name, self._category_separator)} AS {column.name}"
                if column.text_format is TextFormat.CATEGORIES
                else column.name
                for column in columns
            )
            self._db.register("_row", pa.table({name: pa.array([text], pa.string()) for name, text in texts.items()}))
            self._db.execute(f"CREATE OR REPLACE TEMP TABLE _text AS SELECT {projection} FROM _row")
            [results] = self._db.execute(f"SELECT {', '.join(expressions)} FROM _text").fetchall()
        column_count = len(columns.names)
        errors = [
            f"{rules[column.name].reason} (expected {_describe_expected_value(column)})"
            for column, has_failed in zip(columns.select_columns(rules), results[column_count:], strict=True)
            if has_failed
        ]
        if errors:
            raise DataValidationError(f"{'; '.join(errors[:10])}.", _REJECTION_HINT)
        return dict(zip(columns.names, results[:column_count], strict=True))

    def validate_row(self, table: str, entity_id: str, body: Mapping[str, object]) -> RowValues:
        """Return the row `body` of the places or users `table` for `Journal.append_row`.

        Raises:
            DataValidationError: If a key is unknown, or a value would be quarantined in a file.
        """
        schema = self._schemas[table]
        if entity_id in NULL_MARKERS:
            raise DataValidationError(f"{schema.key} is {entity_id}, which means a missing value.", _REJECTION_HINT)
        columns_by_name = {column.public_name: column for column in schema}
        texts: dict[str, str | None] = {}
        for name, value in body.items():
            if name not in columns_by_name:
                raise DataValidationError(
                    f"{name[:MAX_NAME_LENGTH]}: unknown key.",
                    f"Remove it, or declare it under [attributes.{table}]. {_REJECTION_HINT}",
                )
            if value is not None:
                texts[columns_by_name[name].name] = _format_text(columns_by_name[name], value)
        if texts.setdefault(schema.key, entity_id) != entity_id:
            raise DataValidationError(f"{schema.key} in the body differs from the id in the path.", _REJECTION_HINT)
        values = self._parse_texts(schema.filter_columns(lambda column: column.name in texts), texts)
        return {name: value for name, value in values.items() if value is not None}
