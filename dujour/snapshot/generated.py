"""Writes a small snapshot with planted clusters, for the contract tests and for `dujour doctor`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.columns import AttributeType, DataType, TableSchema
from dujour.core.settings import AttributeSettings
from dujour.snapshot.layout import INFO_FILE, PLACES_FILE, USERS_FILE, SnapshotInfo

CLUSTER_COUNT = 8
PLACE_COUNT = 320
_COLD_PLACE_COUNT = 8  # The last places have no likes, and their optional columns are null.
_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
_DURATION_SECONDS = 30 * 86_400
_ARROW_TYPES = {
    DataType.STRING: pa.string(),
    DataType.BOOLEAN: pa.bool_(),
    DataType.INT64: pa.int64(),
    DataType.FLOAT64: pa.float64(),
    DataType.TIMESTAMP: pa.timestamp("us", "UTC"),
    DataType.STRING_LIST: pa.list_(pa.string()),
    DataType.INT64_LIST: pa.list_(pa.int64()),
}
_DEFAULT_VALUES = {DataType.INT64: 0, DataType.FLOAT64: 0.0, DataType.BOOLEAN: False}


def get_cluster(indices: Any) -> Any:
    """Return the cluster of each 0-based place or user index. A user likes only the places of their cluster."""
    return indices % CLUSTER_COUNT


def _generate_value(attribute_type: AttributeType, cluster: int) -> Any:
    return {
        AttributeType.NUMBER: cluster + 1.0,
        AttributeType.BOOLEAN: cluster % 2 == 0,
        AttributeType.CATEGORY: f"value{cluster}",
        AttributeType.CATEGORIES: f"common|value{cluster}",
        AttributeType.TEXT: f"Common words and topic{cluster}",
        AttributeType.TIMESTAMP: _START_TIME - timedelta(days=cluster),
    }[attribute_type]


def _generate_attributes(attribute_types: dict[str, AttributeType], cluster: int) -> dict[str, Any]:
    return {name: _generate_value(attribute_type, cluster) for name, attribute_type in attribute_types.items()}


def _write_table(path: Path, schema: TableSchema, rows: list[dict[str, Any]]) -> None:
    """Write `rows`. A computed feature that a row lacks is zero, and an attribute is null."""
    defaults = {column.name: _DEFAULT_VALUES.get(column.data_type) for column in schema if not column.is_feature}
    arrow_schema = pa.schema({column.name: _ARROW_TYPES[column.data_type] for column in schema})
    pq.write_table(pa.Table.from_pylist([defaults | row for row in rows], arrow_schema), path)


def write_generated_snapshot(
    output_directory: Path, attributes: AttributeSettings, user_count: int = 800, likes_per_user: int = 12
) -> None:
    """Write the places, the users and the description of a snapshot. Each attribute is a function of the cluster."""
    rng = np.random.default_rng(0)
    start_seconds = int(_START_TIME.timestamp())
    place_ids = np.array([f"place{index:03}" for index in range(PLACE_COUNT)])
    liked_indices = np.arange(PLACE_COUNT - _COLD_PLACE_COUNT)
    like_counts = np.zeros(PLACE_COUNT, int)
    users = []
    for index in range(user_count):
        cluster = get_cluster(index)
        liked = rng.choice(liked_indices[get_cluster(liked_indices) == cluster], likes_per_user, replace=False)
        like_counts[liked] += 1
        users.append(
            {
                "user_id": f"user{index:05}",
                "liked": place_ids[liked].tolist(),
                "liked_at": np.sort(start_seconds + rng.integers(_DURATION_SECONDS, size=likes_per_user)).tolist(),
                "like_count": likes_per_user,
                "event_count": likes_per_user,
                "age": 20.0 + cluster,
                **_generate_attributes(attributes.users, cluster),
            }
        )
    count_names = ("visitors", "visitors_28d", "visit_count", "like_count")
    places: list[dict[str, Any]] = [
        {"place_id": place_id, "open": True} | dict.fromkeys(count_names, like_count)
        for place_id, like_count in zip(place_ids.tolist(), like_counts.tolist(), strict=True)
    ]
    own_types = {"category": AttributeType.CATEGORIES, "description": AttributeType.TEXT}
    for index in liked_indices.tolist():
        cluster = get_cluster(index)
        places[index] |= {"name": f"Place {index}", "region": f"region{index % 3}", "lat": cluster / 10, "lon": 0.0}
        places[index] |= _generate_attributes(own_types | attributes.places, cluster)

    output_directory.mkdir(parents=True, exist_ok=True)
    _write_table(output_directory / PLACES_FILE, attributes.schema.place_features, places)
    _write_table(output_directory / USERS_FILE, attributes.schema.user_features, users)
    info = SnapshotInfo(
        as_of=start_seconds + _DURATION_SECONDS,
        timezone="UTC",
        rating_scale=(1, 5),
        max_likes=likes_per_user,
        attributes=attributes.replace(weight=""),
    )
    (output_directory / INFO_FILE).write_text(info.model_dump_json())
