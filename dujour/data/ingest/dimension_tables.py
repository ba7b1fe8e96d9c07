"""Updates the places and users tables. A later file overwrites the rows and columns that it has."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import duckdb
import pyarrow.compute as pc

from dujour.core.columns import Column, DataType, TableSchema
from dujour.core.errors import DataValidationError
from dujour.core.schema import MAX_ID_LENGTH, SCHEMA
from dujour.core.settings import LogSettings
from dujour.data.readers.attribute_values import format_column_sql
from dujour.data.readers.file_reader import read_rows
from dujour.data.readers.input_files import InputFile
from dujour.data.validation.quarantine_codes import QuarantineCode
from dujour.data.validation.row_rules import (
    CORRUPTED_ID_REASON,
    MALFORMED_ROW_RULE,
    RowRule,
    build_attribute_rule,
    format_row_text,
    format_rule_columns,
    format_rule_index,
)

_TOTAL_ROW_LABELS = ("total", "totals", "grand total", "sum", "합계")
DELISTED_TIMESTAMP = "to_timestamp(0)"


class DimensionRead(NamedTuple):
    row_count: int
    columns: list[str]


def _quarantine_rows(db: duckdb.DuckDBPyConnection, schema: TableSchema, path: InputFile, rules: list[RowRule]) -> None:
    db.execute(
        f"""INSERT INTO new_quarantine BY NAME
        SELECT '{schema.name}' AS source, ? AS file, row, {format_row_text(schema.names)} AS text,
            {format_rule_columns(rules)}
        FROM (SELECT *, {format_rule_index(rules)} FROM _text) WHERE rule_index IS NOT NULL""",
        [str(path)],
    )


def _build_value_rule(column: Column) -> RowRule:
    condition = f"is_present({column.name}) AND {format_column_sql(column, '_text')} IS NULL"
    if column.attribute_type:
        return build_attribute_rule(column, condition)
    return RowRule(condition, QuarantineCode.INVALID_VALUE, f"{column.name} cannot be read")


def build_value_rules(columns: TableSchema) -> dict[str, RowRule]:
    """Return, by column name, the rule for an unparsable value in the table `_text`. `columns` begins with the id."""
    return {
        column.name: _build_value_rule(column)
        for column in columns
        if column.name != columns.key and not (column.attribute_type and column.data_type is DataType.STRING)
    }


def _apply_file(
    db: duckdb.DuckDBPyConnection,
    schema: TableSchema,
    path: InputFile,
    index: int,
    settings: LogSettings,
    backfilled_names: Collection[str] | None,
) -> DimensionRead:
    """Merge the file into `new_NAME`, and add its ids to `_file_ids` under `index`."""
    key = schema.key
    rows, column_mapping = read_rows(db, path, schema, settings)
    db.register("_text", rows)
    columns = schema.filter_columns(lambda column: column.name == key or column.name in column_mapping.mapping)
    values = {column.name: format_column_sql(column, "_text") for column in columns}
    is_total_row = f"lower({key}) IN {_TOTAL_ROW_LABELS} AND row = {pc.max(rows['row']).as_py() or 0}"
    has_valid_id = f"length({key}) <= {MAX_ID_LENGTH} AND NOT is_corrupted_id({key}) AND NOT ({is_total_row})"
    value_rules = build_value_rules(columns)
    rules = [
        MALFORMED_ROW_RULE,
        RowRule(is_total_row, QuarantineCode.TOTAL_ROW, "the last line is a total"),
        RowRule(f"is_corrupted_id({key})", QuarantineCode.INVALID_ID, CORRUPTED_ID_REASON),
        RowRule(f"({has_valid_id}) IS NOT TRUE", QuarantineCode.MISSING_ID, f"{key} is empty or too long"),
        *value_rules.values(),
    ]
    _quarantine_rows(db, schema, path, rules)
    for column in columns.filter_columns(lambda column: bool(column.fail_safe_sql)):
        name = column.name
        values[name] = f"CASE WHEN {value_rules[name].condition} THEN {column.fail_safe_sql} ELSE {values[name]} END"
    if backfilled_names is not None:
        values = {name: value for name, value in values.items() if name == key or name in backfilled_names}
    db.execute(f"""
        CREATE OR REPLACE TABLE _latest AS
        SELECT {", ".join(f"{value} AS {name}" for name, value in values.items())}
        FROM _text WHERE {has_valid_id} QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY row DESC) = 1;
        INSERT INTO _file_ids SELECT {key}, {index} FROM _latest;
        MERGE INTO new_{schema.name} USING _latest USING ({key})
        WHEN MATCHED THEN UPDATE SET {", ".join(f"{name} = _latest.{name}" for name in values)}
        WHEN NOT MATCHED THEN INSERT BY NAME""")
    return DimensionRead(len(rows), list(column_mapping.mapping))


def _drop_superseded_snapshots(db: duckdb.DuckDBPyConnection, file_count: int) -> None:
    """Remove from `_file_ids` each file that later files mostly repeat. The parts of one snapshot share few ids."""
    for index in reversed(range(file_count - 1)):
        [(file_id_count, later_id_count, shared_count)] = db.execute(
            """SELECT count_if(is_in_file), count_if(is_in_later_file), count_if(is_in_file AND is_in_later_file) FROM (
                SELECT bool_or(file_index = $1) AS is_in_file, bool_or(file_index > $1) AS is_in_later_file
                FROM _file_ids WHERE file_index >= $1 GROUP BY id)""",
            [index],
        ).fetchall()
        if shared_count and 2 * shared_count >= min(file_id_count, later_id_count):
            db.execute("DELETE FROM _file_ids WHERE file_index = ?", [index])


def update_dimension_table(
    db: duckdb.DuckDBPyConnection,
    schema: TableSchema,
    base_query: str,
    files: Sequence[InputFile],
    settings: LogSettings,
    backfilled_names: Collection[str] | None = None,
) -> list[DimensionRead]:
    """Build the table `new_NAME` from the rows of `base_query` and from `files`, which are oldest first.

    A row with an unparsable value is kept without it, and recorded in `new_quarantine`. With `backfilled_names`, only
    those attributes are taken from the files, so that the other columns keep their updates from other sources.
    """
    db.execute(f"CREATE TABLE new_{schema.name} AS {base_query}")
    db.execute("CREATE OR REPLACE TABLE _file_ids (id VARCHAR, file_index INTEGER)")
    reads = [_apply_file(db, schema, path, index, settings, backfilled_names) for index, path in enumerate(files)]
    if schema.name != SCHEMA.places.name or backfilled_names is not None:
        return reads
    db.execute(
        f"""UPDATE new_places SET closed_at = NULL
        WHERE closed_at = {DELISTED_TIMESTAMP} AND place_id IN (SELECT id FROM _file_ids)"""
    )
    if settings.places_complete:
        if not db.sql("FROM _file_ids LIMIT 1").fetchall():
            raise DataValidationError(
                f"{files[0]} lists no place, and with `logs.places_complete` that would close them all.",
                "Export the file again.",
            )
        _drop_superseded_snapshots(db, len(files))
        db.execute(
            f"UPDATE new_places SET closed_at = {DELISTED_TIMESTAMP} WHERE place_id NOT IN (SELECT id FROM _file_ids)"
        )
    return reads
