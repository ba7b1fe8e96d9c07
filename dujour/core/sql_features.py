"""Describes the features that a workspace's SQL feature views produce, and how the feature tables carry them.

The feature `column` of the view `NAME` is the column `NAME:column` of one of the two feature tables:

    entity       table    value
    place        places   a scalar, which is null if the view has no row for the place
    user         users    a scalar, which is null if the view has no row for the user
    user_place   users    a list that is aligned with the list column `NAME:place_id`; both are null without a row
"""

from collections.abc import Iterable
from enum import StrEnum

from dujour.core.base_model import FrozenModel


class FeatureEntity(StrEnum):
    """What one row of a view describes."""

    USER = "user"
    PLACE = "place"
    USER_PLACE = "user_place"

    @property
    def key_columns(self) -> tuple[str, ...]:
        return tuple(f"{name}_id" for name in self.split("_"))


class SqlFeatureType(StrEnum):
    """The type of a feature's values, with their Arrow type in the feature tables."""

    INTEGER = "integer"  # int64
    FLOAT = "float"  # float64, never NaN or infinite
    BOOLEAN = "boolean"  # bool
    STRING = "string"  # string


class SqlFeature(FrozenModel):
    """One column of a view, other than its keys."""

    view: str
    column: str
    entity: FeatureEntity
    value_type: SqlFeatureType

    @property
    def name(self) -> str:
        """The reference in Feast, which is also the column's name in its feature table."""
        return f"{self.view}:{self.column}"

    @property
    def place_ids_column(self) -> str:
        """The column of the users table that lists the places of a `user_place` feature."""
        return f"{self.view}:place_id"


def is_sql_column(name: str) -> bool:
    """Return whether the column `name` of a feature table comes from a SQL feature view."""
    return ":" in name


def list_user_columns(features: Iterable[SqlFeature]) -> list[str]:
    """Return the columns of the users table that hold those of `features` that depend on the user."""
    names = []
    for feature in features:
        if feature.entity is FeatureEntity.USER_PLACE:
            names.append(feature.place_ids_column)
        if feature.entity is not FeatureEntity.PLACE:
            names.append(feature.name)
    return list(dict.fromkeys(names))
