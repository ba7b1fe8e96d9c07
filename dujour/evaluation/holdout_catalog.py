"""Builds the catalog on which a model is scored."""

import pyarrow as pa

from dujour.core.settings import Settings
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.snapshot.layout import SnapshotInfo


def build_holdout_catalog(places: pa.Table, info: SnapshotInfo, settings: Settings) -> Catalog:
    """Return the catalog that the API would have served from `places`, the place features that `info` describes."""
    return Catalog.from_table(places, settings.serving.barred_categories, FeatureCutoff(info.as_of, info.timezone))
