"""The recipe settings of `ranker`. This module does not import TensorFlow."""

from pydantic import Field, PositiveInt

from dujour_trainers.models.config import LoopSettings


class RankerSettings(LoopSettings):
    learning_rate: float = Field(0.01, gt=0)
    hidden: list[PositiveInt] = Field([64, 32], min_length=1)
    candidates: int = Field(40, ge=1, le=1000)
    max_requests: int = Field(40_000, ge=10)
    # The candidate sources, besides the recipe's `sources`.
    visited_source: bool = True
    covisitation_source: bool = True
    successors_source: bool = True
    trending_source: bool = True
    popular_source: bool = True
    regional_source: bool = True
    nearby_source: bool = True
    cold_start_source: bool = True
    # The feature groups.
    place_features: bool = True
    user_features: bool = True
    covisitation_features: bool = True
    affinity_features: bool = True
    distance_features: bool = True
    revisit_features: bool = True
    time_features: bool = True
    retrievers_features: bool = True
    # The team's own columns: the attributes of places and users, the request context, and SQL feature views.
    attribute_features: bool = True
    context_features: bool = True
    sql_features: bool = True

    def is_source_enabled(self, source_name: str) -> bool:
        return bool(getattr(self, f"{source_name}_source"))

    def is_feature_enabled(self, feature_name: str) -> bool:
        group_name, _, _ = feature_name.partition(":")
        return bool(getattr(self, f"{group_name}_features"))
