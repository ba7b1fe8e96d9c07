"""Lists the Feast views that dujour manages in a workspace, from which `feature_repo/definitions.py` builds them."""

from collections.abc import Iterable, Mapping
from typing import Any

from dujour.core.columns import DataType
from dujour.core.schema import Schema
from dujour.core.sql_features import SqlFeature, SqlFeatureType
from dujour.features.offline_store import ENTITY_COLUMNS, TIMESTAMP_COLUMN, get_offline_directory

_MANAGED_TAGS = {"managed_by": "dujour"}
_DATA_TYPES = {
    SqlFeatureType.INTEGER: DataType.INT64,
    SqlFeatureType.FLOAT: DataType.FLOAT64,
    SqlFeatureType.BOOLEAN: DataType.BOOLEAN,
    SqlFeatureType.STRING: DataType.STRING,
}


def is_managed_view(name: str, tags: Mapping[str, str]) -> bool:
    """Return whether the Feast view `name` is dujour's, and not the team's. Release 0.1.0 set no tags."""
    return name in ENTITY_COLUMNS or _MANAGED_TAGS.items() <= dict(tags).items()


def build_view_specs(schema: Schema, sql_features: Iterable[SqlFeature] = ()) -> list[dict[str, Any]]:
    """Return the `name`, `columns`, `source` and `tags` of each view. `columns` maps names to DuckDB types."""
    columns_by_view: dict[str, dict[str, str]] = {
        table.name: {column.name: column.data_type for column in table}
        for table in (schema.user_features, schema.place_features)
    }
    for view in ("user_vectors", "place_vectors"):
        columns_by_view[view] = {ENTITY_COLUMNS[view]: DataType.STRING, "vector": "FLOAT[]", "release": DataType.INT64}
    for feature in sql_features:
        columns = columns_by_view.setdefault(feature.view, dict.fromkeys(feature.entity.key_columns, DataType.STRING))
        columns[feature.column] = _DATA_TYPES[feature.value_type]
    return [
        {
            "name": view,
            "columns": columns,
            "source": {
                "name": view if view in ENTITY_COLUMNS else f"dujour_sql_{view}",
                "path": str(get_offline_directory(view)),
                "timestamp_field": TIMESTAMP_COLUMN,
            },
            "tags": _MANAGED_TAGS,
        }
        for view, columns in columns_by_view.items()
    ]
