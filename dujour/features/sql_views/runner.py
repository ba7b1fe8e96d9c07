"""Runs the views on a query engine, and checks their results."""

from datetime import datetime
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import duckdb
import pyarrow as pa

from dujour.core.errors import QueryError
from dujour.core.sql_features import FeatureEntity
from dujour.data.engines.user_queries import describe_query_error
from dujour.features.sql_views.compiler import SqlView
from dujour.features.sql_views.input_tables import EVENT_SOURCE_TABLE, build_input_queries
from dujour.features.sql_views.parser import TABLE_PREFIX

if TYPE_CHECKING:
    from dujour.features.compute import FeatureSource

MAX_ROW_COUNT = 20_000_000
MAX_PLACES_PER_USER = 100_000  # A request reads all of its user's rows.
_RESULT_TABLE = "_sql_view_result"


def _check_keys(db: duckdb.DuckDBPyConnection, view: SqlView, table: pa.Table) -> None:
    """The messages quote no id, because they are stored and sent to the webhook."""
    keys = ", ".join(view.entity.key_columns)
    rows = db.from_arrow(table)
    [(duplicate_count,)] = rows.aggregate("count(*) AS n", keys).filter("n > 1").count("*").fetchall()
    if duplicate_count:
        raise view.file.create_error(
            f"returns several rows for {duplicate_count:,} values of its key ({keys}).",
            f"Return one row for each, for example with `GROUP BY {keys}`.",
        )
    if view.entity is FeatureEntity.USER_PLACE and len(table) > MAX_PLACES_PER_USER:
        [(place_count,)] = rows.aggregate("count(*) AS n", "user_id").max("n").fetchall()
        if place_count > MAX_PLACES_PER_USER:
            raise view.file.create_error(
                f"returns {place_count:,} values of place_id for one user, and the limit is {MAX_PLACES_PER_USER:,}.",
                "Keep each user's top rows with `QUALIFY row_number() OVER (PARTITION BY user_id ORDER BY ...)`.",
            )


def _fetch_result(db: duckdb.DuckDBPyConnection, view: SqlView) -> pa.Table:
    """Return the rows of _RESULT_TABLE that have their keys, in the stored types, sorted by key."""
    if len(db.table(_RESULT_TABLE)) > MAX_ROW_COUNT:
        raise view.file.create_error(
            f"returns more than {MAX_ROW_COUNT:,} rows.", "Check its joins, or restrict it to recent events."
        )
    key_columns = view.entity.key_columns
    names = [*key_columns, *(feature.column for feature in view.features)]
    columns = ", ".join(f'{view.conversions[name]} AS "{name}"' for name in names)
    aliases = ", ".join(f'"{name}"' for name in view.conversions)
    has_keys = " AND ".join(f"{name} IS NOT NULL" for name in key_columns)
    query = f"SELECT {columns} FROM {_RESULT_TABLE} result({aliases}) WHERE {has_keys} ORDER BY ALL"
    try:
        return db.sql(query).to_arrow_table()
    except duckdb.ConversionException as error:
        raise QueryError(describe_query_error(error)) from None


def _run_view(source: "FeatureSource", view: SqlView, as_of: datetime) -> pa.Table:
    engine = source.engine
    timeout_seconds = source.settings.features.sql_timeout_seconds
    query = f"SELECT * FROM ({view.query.format_sql(as_of)}) AS result LIMIT {MAX_ROW_COUNT + 1}"
    try:
        with engine.collect_user_query(_RESULT_TABLE, query, timeout_seconds):
            table = _fetch_result(engine.db, view)
    except TimeoutError:
        raise view.file.create_error(
            f"did not finish within {timeout_seconds:g} seconds.",
            "Check its joins, or raise `features.sql_timeout_seconds`.",
        ) from None
    except QueryError as error:
        raise view.file.create_error(
            f"failed as of {as_of.isoformat()}: {error.cause.replace(TABLE_PREFIX, '')}",
            "Correct the query. `TRY_CAST` gives NULL for a value that cannot be converted.",
        ) from None
    _check_keys(engine.db, view, table)
    return table


def run_views(
    source: "FeatureSource", end: datetime, event_filter: str = "true", dimension_batch: int | None = None
) -> dict[str, pa.Table]:
    """Return the result of each of `source.sql_views` as of `end`, by name. A table has its keys first.

    The places and users tables are read as of the batch `dimension_batch`, or as of `end` if it is None.

    Raises:
        UsageError: If a query fails, exceeds a limit or returns duplicate keys.
    """
    views = source.sql_views
    if not views:
        return {}
    engine = source.engine
    log = source.log
    if dimension_batch is None:
        dimension_batch = log.find_batch_number(end)
    log.register_events(engine, EVENT_SOURCE_TABLE, source.days, (*source.settings.schema.events.names, "seq"))
    # Only each day's last observation of a place is stored, so one from the cutoff's day would depend on later events.
    cutoff_day = end.astimezone(ZoneInfo(source.settings.logs.timezone)).date()
    complete_days = [day for day in source.days if day < cutoff_day]
    log.register_tables(engine, complete_days, ("sightings", "places", "users"), dimension_batch=dimension_batch)
    required_tables = {"events"}.union(*(view.query.input_tables for view in views))
    for name, query in build_input_queries(source.settings, round(end.timestamp() * 1e6), event_filter).items():
        if name in required_tables:
            engine.define_table(TABLE_PREFIX + name, query, as_view=True)
    return {view.file.name: _run_view(source, view, end) for view in views}
