"""The schema of `dujour.toml`.

`dujour init` writes each field's description into that file as a comment, and docs/settings.md repeats it.
"""

from dujour.core.settings.attributes import AttributeSettings
from dujour.core.settings.data import CheckSettings, FeatureSettings, LogSettings
from dujour.core.settings.database import DatabaseSettings
from dujour.core.settings.field_types import RecipeName
from dujour.core.settings.improvement import ImprovementSettings
from dujour.core.settings.infrastructure import (
    RetentionSettings,
    SageMakerSettings,
    ScheduleSettings,
    SparkSettings,
    StorageSettings,
)
from dujour.core.settings.lifecycle import (
    MAX_CHALLENGERS,
    ExperimentSettings,
    ServingSettings,
    TrainingSettings,
    WatchSettings,
)
from dujour.core.settings.metrics import Metric, MetricSettings
from dujour.core.settings.root import ENVIRONMENT_PREFIX, Settings
from dujour.core.settings.toml_file import parse_settings, read_toml, render_settings

__all__ = [
    "ENVIRONMENT_PREFIX",
    "MAX_CHALLENGERS",
    "AttributeSettings",
    "CheckSettings",
    "DatabaseSettings",
    "ExperimentSettings",
    "FeatureSettings",
    "ImprovementSettings",
    "LogSettings",
    "Metric",
    "MetricSettings",
    "RecipeName",
    "RetentionSettings",
    "SageMakerSettings",
    "ScheduleSettings",
    "ServingSettings",
    "Settings",
    "SparkSettings",
    "StorageSettings",
    "TrainingSettings",
    "WatchSettings",
    "parse_settings",
    "read_toml",
    "render_settings",
]
