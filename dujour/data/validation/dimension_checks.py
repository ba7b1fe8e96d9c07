"""Compares a new places or users table with its last version, to detect a corrupt export before it is served."""

import duckdb

from dujour.core.columns import TableSchema, UpdateCheck
from dujour.core.schema import SCHEMA

MIN_ROW_COUNT = 10  # A column is checked only if at least this many rows have a value.
MAX_CHANGED_FRACTION = 0.5
_MAX_DRIFT_DEGREES = 0.5
CLOSURE_CHECK = "closes"


def _list_checks(schema: TableSchema) -> dict[str, tuple[str, str]]:
    """Return each check's description, with the SQL conditions for the rows that it counts and for a change."""
    checks = {}
    for column in schema.filter_columns(lambda column: column.update_check is not UpdateCheck.NONE):
        name = column.name
        change = f"new.{name} IS NULL"
        if column.update_check is UpdateCheck.CHANGED:
            change = f"lower(new.{name}::VARCHAR) IS DISTINCT FROM lower(old.{name}::VARCHAR)"
        elif column.update_check is UpdateCheck.MOVED:
            change += f" OR abs(new.{name} - old.{name}) > {_MAX_DRIFT_DEGREES}"
        checks[f"changes or empties the {column.public_name} of"] = (f"old.{name} IS NOT NULL", change)
    if schema.name == SCHEMA.places.name:
        checks[CLOSURE_CHECK] = ("coalesce(old.closed_at > $now, true)", "new.closed_at <= $now")
    else:
        checks["makes discoverable"] = ("NOT old.discoverable", "new.discoverable IS NOT false")
    return checks


def check_dimension_update(db: duckdb.DuckDBPyConnection, schema: TableSchema, now: str) -> dict[str, str]:
    """Return the text of each check that `new_NAME` fails against `stored_NAME`. `now` is in ISO 8601."""
    checks = _list_checks(schema)
    counts = ", ".join(
        f"[count(*) FILTER ({scope}), count(*) FILTER (({scope}) AND ({change}))]" for scope, change in checks.values()
    )
    query = f"SELECT {counts} FROM stored_{schema.name} old JOIN new_{schema.name} new USING ({schema.key})"
    [row] = db.sql(query.replace("$now", f"TIMESTAMPTZ '{now}'")).fetchall()
    return {
        check: f"it {check} {changed_count:,} of {row_count:,} {schema.name}"
        for check, (row_count, changed_count) in zip(checks, row, strict=True)
        if row_count >= MIN_ROW_COUNT and changed_count > MAX_CHANGED_FRACTION * row_count
    }


def hold_dimension_update(db: duckdb.DuckDBPyConnection, schema: TableSchema, failed_checks: dict[str, str]) -> None:
    """Reset `new_NAME` to the stored table plus the update's closures and opt-outs, which apply immediately."""
    name = schema.name
    key = schema.key
    db.execute(f"ALTER TABLE new_{name} RENAME TO held_{name}; CREATE TABLE new_{name} AS FROM stored_{name}")
    if name != SCHEMA.places.name:
        db.execute(
            f"""MERGE INTO new_users
            USING (SELECT user_id, discoverable FROM held_users WHERE NOT discoverable) opt_outs
            USING ({key}) WHEN MATCHED THEN UPDATE SET discoverable = false WHEN NOT MATCHED THEN INSERT BY NAME"""
        )
    elif CLOSURE_CHECK not in failed_checks:
        db.execute(
            """UPDATE new_places SET closed_at = least(new_places.closed_at, held_places.closed_at)
            FROM held_places WHERE held_places.place_id = new_places.place_id"""
        )
