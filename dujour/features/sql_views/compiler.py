"""Binds a view's query to the columns of the input tables, which gives its keys and features without reading data."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import duckdb

from dujour.core.errors import UsageError
from dujour.core.schema import Schema
from dujour.core.sql_features import FeatureEntity, SqlFeature, SqlFeatureType
from dujour.data.engines.base import build_empty_query
from dujour.data.engines.user_queries import describe_query_error
from dujour.features.offline_store import TIMESTAMP_COLUMN
from dujour.features.sql_views.files import NAME_PATTERN, NAME_RULE, SqlViewFile
from dujour.features.sql_views.input_tables import get_input_schemas
from dujour.features.sql_views.parser import TABLE_PREFIX, ParsedQuery, parse_view

MAX_FEATURE_COUNT = 100
_KEY_COLUMNS = FeatureEntity.USER_PLACE.key_columns
_INTEGER_TYPES = [sign + name for sign in ("", "u") for name in ("tinyint", "smallint", "integer", "bigint", "hugeint")]
_TIME_TYPES = ("date", "timestamp", "timestamp with time zone", "timestamp_s", "timestamp_ms", "timestamp_ns")
# For each DuckDB type id: the feature's type, and the DuckDB expression that converts the column `{0}` to it.
_CONVERSIONS = {
    **dict.fromkeys(_INTEGER_TYPES, (SqlFeatureType.INTEGER, "{0}::BIGINT")),
    **dict.fromkeys(_TIME_TYPES, (SqlFeatureType.INTEGER, "floor(epoch({0}::TIMESTAMPTZ))::BIGINT")),
    **dict.fromkeys(
        ("float", "double", "decimal"), (SqlFeatureType.FLOAT, "CASE WHEN isfinite({0}::DOUBLE) THEN {0}::DOUBLE END")
    ),
    "boolean": (SqlFeatureType.BOOLEAN, "{0}::BOOLEAN"),
    "varchar": (SqlFeatureType.STRING, "{0}::VARCHAR"),
}


@dataclass(frozen=True)
class SqlView:
    """A view whose query is valid for a workspace's schema.

    Attributes:
        file: The view's name and text.
        query: The parsed text.
        entity: What a row describes.
        features: The result's columns other than the keys, in order.
        conversions: For each column of the result, in order, the DuckDB expression that gives its stored value.
    """

    file: SqlViewFile
    query: ParsedQuery
    entity: FeatureEntity
    features: tuple[SqlFeature, ...]
    conversions: dict[str, str]


def _bind_columns(
    db: duckdb.DuckDBPyConnection, file: SqlViewFile, query: ParsedQuery, schema: Schema
) -> list[tuple[str, duckdb.sqltypes.DuckDBPyType]]:
    """Return the lowercase name and the type of each column of the result."""
    try:
        relation = db.sql(query.format_sql(datetime.fromtimestamp(0, UTC)))
        return list(zip(map(str.lower, relation.columns), relation.types, strict=True))
    except duckdb.Error as error:
        tables = get_input_schemas(schema)
        column_lists = " ".join(f"`{name}` has {', '.join(tables[name].names)}." for name in query.input_tables)
        raise file.create_error(
            f"is invalid: {describe_query_error(error).replace(TABLE_PREFIX, '')}",
            "Correct the query. A mapped column has dujour's name, and any other must be declared under [attributes] "
            f"in dujour.toml. {column_lists}".strip(),
        ) from None


def _check_column(file: SqlViewFile, name: str, data_type: duckdb.sqltypes.DuckDBPyType) -> None:
    if name == TIMESTAMP_COLUMN:
        raise file.create_error(f"selects `{name}`, which dujour adds itself.", "Remove or rename that column.")
    if not NAME_PATTERN.fullmatch(name):
        raise file.create_error(
            f"has a column with the invalid name `{name[:100]}`.", f"Name it with `AS name`, in {NAME_RULE}."
        )
    if name in _KEY_COLUMNS and data_type.id != "varchar":
        raise file.create_error(f"has the key `{name}` of type {data_type}.", "Select it unchanged: ids are text.")
    if data_type.id not in _CONVERSIONS:
        raise file.create_error(
            f"has the column `{name}` of the unsupported type {data_type}.",
            "Convert it to a number, a boolean, text or a timestamp. `epoch(interval)` gives an interval's seconds.",
        )


def _compile_view(db: duckdb.DuckDBPyConnection, file: SqlViewFile, schema: Schema) -> SqlView:
    query = parse_view(file)
    columns = _bind_columns(db, file, query, schema)
    names = [name for name, _ in columns]
    key_columns = tuple(name for name in _KEY_COLUMNS if name in names)
    if not key_columns:
        raise file.create_error("has no key column.", "Select `user_id`, `place_id` or both, under those names.")
    for name, data_type in columns:
        _check_column(file, name, data_type)
        if names.count(name) > 1:
            raise file.create_error(f"has two columns named `{name}`.", "Remove one, or rename it with AS.")
    entity = next(entity for entity in FeatureEntity if entity.key_columns == key_columns)
    features = tuple(
        SqlFeature(view=file.name, column=name, entity=entity, value_type=_CONVERSIONS[data_type.id][0])
        for name, data_type in columns
        if name not in key_columns
    )
    if not 1 <= len(features) <= MAX_FEATURE_COUNT:
        raise file.create_error(
            f"has {len(features)} features.", f"Select 1 to {MAX_FEATURE_COUNT} columns besides the keys."
        )
    conversions = {name: _CONVERSIONS[data_type.id][1].format(f'"{name}"') for name, data_type in columns}
    return SqlView(file, query, entity, features, conversions)


def compile_views(files: Sequence[SqlViewFile], schema: Schema) -> tuple[SqlView, ...]:
    """Validate `files` against the columns of `schema`. DuckDB decides the types, whichever engine runs the views.

    Raises:
        UsageError: If a view is invalid. The message has the first mistake of each such view.
    """
    views = []
    errors = []
    with duckdb.connect(config={"enable_external_access": False}) as db:
        for name, table in get_input_schemas(schema).items():
            db.execute(f"CREATE VIEW {TABLE_PREFIX}{name} AS {build_empty_query(table)}")
        for file in files:
            try:
                views.append(_compile_view(db, file, schema))
            except UsageError as error:
                errors.append(error)
    if errors:
        *earlier_errors, last_error = errors
        raise UsageError("\n".join([*map(str, earlier_errors), last_error.cause]), last_error.hint)
    return tuple(views)
