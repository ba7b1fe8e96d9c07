"""dujour's Feast objects. Your own files in this directory can import them: `from dujour_definitions import user`.

Each workspace's `feature_repo` has a copy of this file, and `dujour_views.json` beside it with that workspace's views.
dujour overwrites both, so do not edit them. Source paths are relative to that directory.
"""

import json
from pathlib import Path
from typing import Any

from feast import Entity, FeatureService, FeatureView, Field, FileSource, ValueType
from feast.types import Array, Bool, FeastType, Float32, Float64, Int32, Int64, String, UnixTimestamp

_FEAST_TYPES: dict[str, FeastType] = {
    "VARCHAR": String,
    "BOOLEAN": Bool,
    "INTEGER": Int32,
    "BIGINT": Int64,
    "DOUBLE": Float64,
    "TIMESTAMPTZ": UnixTimestamp,
    "VARCHAR[]": Array(String),
    "BIGINT[]": Array(Int64),
    "FLOAT[]": Array(Float32),
}

user = Entity(name="user", join_keys=["user_id"], value_type=ValueType.STRING)
place = Entity(name="place", join_keys=["place_id"], value_type=ValueType.STRING)


def _build_view(spec: dict[str, Any]) -> FeatureView:
    return FeatureView(
        name=spec["name"],
        entities=[entity for entity in (place, user) if entity.join_key in spec["columns"]],
        schema=[Field(name=name, dtype=_FEAST_TYPES[data_type]) for name, data_type in spec["columns"].items()],
        source=FileSource(**spec["source"]),
        tags=spec["tags"],
    )


_specs = json.loads(Path(__file__).with_name("dujour_views.json").read_text(encoding="utf-8"))
_views = {spec["name"]: _build_view(spec) for spec in _specs}

user_profile = FeatureService(name="user_profile", features=[_views["users"], _views["user_vectors"]])
place_profile = FeatureService(name="place_profile", features=[_views["places"], _views["place_vectors"]])

# Feast collects a module's variables. Each view is the variable of its name.
globals().update(_views)
