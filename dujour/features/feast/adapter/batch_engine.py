"""A Feast batch engine that replaces a view in the online store with one day of the offline store."""

import logging
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from feast import FeatureStore
from feast.infra.common.materialization_job import MaterializationJobStatus, MaterializationTask
from feast.infra.compute_engines.local.compute import LocalComputeEngine
from feast.infra.compute_engines.local.job import LocalMaterializationJob

from dujour.features.delta_files import OfflineDay
from dujour.features.feast.adapter.base import OnlineStore
from dujour.features.feast.adapter.encoding import encode_offline_day
from dujour.features.feast.view_specs import is_managed_view

logger = logging.getLogger(__name__)


class BulkEngine(LocalComputeEngine):
    """Loads `offline_days`, which maps a view to its rows, into `target_store`.

    The `feast` command passes neither, so it cannot overwrite dujour's views with an earlier day.
    """

    def __init__(
        self,
        *,
        offline_days: Mapping[str, OfflineDay] | None = None,
        target_store: OnlineStore | None = None,
        **feast_options: Any,
    ) -> None:
        super().__init__(**feast_options)
        self._offline_days = offline_days or {}
        self._target_store = target_store

    def _materialize_one(self, registry: Any, task: MaterializationTask, **options: Any) -> LocalMaterializationJob:
        view = task.feature_view.name
        if not is_managed_view(view, task.feature_view.tags):
            return super()._materialize_one(registry, task, **options)
        if self._target_store:
            batches = encode_offline_day(view, self._offline_days[view])
            self._target_store.replace_view(view, batches, int(task.end_time.timestamp()))
        else:
            logger.warning("The view %s is left unchanged: `dujour run` loads it into the online store.", view)
        return LocalMaterializationJob(view, MaterializationJobStatus.SUCCEEDED)


BATCH_ENGINE_CONFIG = {"type": f"{__name__}.{BulkEngine.__name__}"}


def materialize_days(
    repository_directory: Path, offline_days: Mapping[str, OfflineDay], target_store: OnlineStore, timestamp: datetime
) -> None:
    """Load `offline_days`, by view and in order, into `target_store`, with `timestamp` as their event timestamp.

    This calls Feast's provider, because `FeatureStore.materialize` rewrites the registry while servers read it.
    """
    store = FeatureStore(str(repository_directory))
    store.config.batch_engine_config = BATCH_ENGINE_CONFIG | {
        "offline_days": offline_days,
        "target_store": target_store,
    }
    materialize = store.provider.materialize_single_feature_view
    for view in map(store.get_feature_view, offline_days):
        materialize(store.config, view, timestamp, timestamp, store.registry, store.project, None)  # type: ignore[arg-type]
