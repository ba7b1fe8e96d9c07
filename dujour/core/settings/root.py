"""The model that combines the sections, and the rules that span several of them."""

from typing import Self

from pydantic import model_validator

from dujour.core.base_model import FrozenModel
from dujour.core.schema import Schema
from dujour.core.settings.attributes import AttributeSettings
from dujour.core.settings.data import CheckSettings, FeatureSettings, LogSettings
from dujour.core.settings.database import DatabaseSettings
from dujour.core.settings.improvement import ImprovementSettings
from dujour.core.settings.infrastructure import (
    RetentionSettings,
    SageMakerSettings,
    ScheduleSettings,
    SparkSettings,
    StorageSettings,
)
from dujour.core.settings.lifecycle import ExperimentSettings, ServingSettings, TrainingSettings, WatchSettings
from dujour.core.settings.metrics import validate_attribute_references
from dujour.core.settings.scenarios import Scenarios

SETTINGS_FORMAT = 1
ENVIRONMENT_PREFIX = "DUJOUR__"


class Settings(FrozenModel):
    """All of `dujour.toml`, with one field for each section."""

    format: int = SETTINGS_FORMAT
    logs: LogSettings = LogSettings()
    database: DatabaseSettings = DatabaseSettings()
    attributes: AttributeSettings = AttributeSettings()
    checks: CheckSettings = CheckSettings()
    features: FeatureSettings = FeatureSettings()
    training: TrainingSettings = TrainingSettings()
    experiment: ExperimentSettings = ExperimentSettings()
    improvement: ImprovementSettings = ImprovementSettings()
    watch: WatchSettings = WatchSettings()
    serving: ServingSettings = ServingSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    retention: RetentionSettings = RetentionSettings()
    storage: StorageSettings = StorageSettings()
    sagemaker: SageMakerSettings = SageMakerSettings()
    spark: SparkSettings = SparkSettings()
    scenarios: Scenarios = {}

    @property
    def schema(self) -> Schema:  # type: ignore[override]  # pydantic has a deprecated method of this name.
        """dujour's own columns and the declared attributes."""
        return self.attributes.schema

    @model_validator(mode="after")
    def _validate_column_names(self) -> Self:
        column_names = dict.fromkeys(name for table in self.schema.input_tables for name in table.names)
        qualified_names = {f"{table.name}.{name}" for table in self.schema.input_tables for name in table.names}
        for name in self.logs.columns:
            if name not in column_names and name not in qualified_names:
                raise ValueError(
                    f"logs.columns: {name!r} is not one of dujour's columns or a declared attribute, which are "
                    f"{', '.join(column_names)}"
                )
        return self

    @model_validator(mode="after")
    def _validate_experiment_attributes(self) -> Self:
        validate_attribute_references(self.experiment.metrics, self.experiment.breakdowns, self.attributes)
        return self

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        if self.storage.url and not self.features.redis:
            raise ValueError("`storage.url` needs `features.redis`, where hosts share features and posted events")
        if self.sagemaker.image and not (self.storage.url and self.sagemaker.role):
            raise ValueError("`sagemaker.image` needs `sagemaker.role` and `storage.url`")
        return self
