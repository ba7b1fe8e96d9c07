"""The recipe settings of `clicks`. This module does not import TensorFlow."""

from pydantic import Field

from dujour_trainers.models.config import TextSettings
from dujour_trainers.models.ranker.config import RankerSettings

# Input setting -> substrings of the names (`GROUP:FEATURE`) of the ranker's features that are derived from that input.
_DERIVED_FEATURES = {
    "history": ("user:", "covisitation:", "affinity:", "distance:", "revisit:", "retrievers:"),
    "popularity": ("place:",),
    "categories": ("categor",),
    "regions": ("region",),
    "hour": ("near_hour", "near_minute", "hour_lift"),
}


class ClickSettings(RankerSettings, TextSettings):
    learning_rate: float = Field(0.004, gt=0)
    width: int = Field(32, ge=2, le=1024)
    dropout: float = Field(0.2, ge=0, lt=1)
    id_dropout: float = Field(0.5, ge=0, lt=1)
    batch_events: int | None = Field(None, ge=2)
    weight_by_time: bool = False
    user_ids: bool = True
    demographics: bool = True
    history: bool = True
    hour: bool = True
    position: bool = True
    place_ids: bool = True
    categories: bool = True
    regions: bool = True
    providers: bool = True
    popularity: bool = True

    def is_feature_enabled(self, feature_name: str) -> bool:
        """Also disable a feature that is derived from an input whose setting is false."""
        return super().is_feature_enabled(feature_name) and not any(
            substring in feature_name
            for setting_name, substrings in _DERIVED_FEATURES.items()
            for substring in substrings
            if not getattr(self, setting_name)
        )
