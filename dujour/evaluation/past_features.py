"""Computes the features at an earlier cutoff, from only what was known at that time."""

from dataclasses import replace
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from dujour.features.compute import FeatureSource, FeatureTables


def _close_unknown_places(source: FeatureSource, places: pa.Table) -> pa.Table:
    """Return `places`, in which a place is open only if it has a visitor or an `opened_at`."""
    dated_rows = source.engine.fetch_rows("SELECT place_id FROM places WHERE opened_at IS NOT NULL")
    dated_ids = pa.array([place_id for (place_id,) in dated_rows], pa.string())
    is_known = pc.or_(pc.greater(places["visitors"], 0), pc.is_in(places["place_id"], dated_ids))
    return places.set_column(places.column_names.index("open"), "open", pc.and_(places["open"], is_known))


def compute_past_features(
    source: FeatureSource, cutoff: datetime, event_filter: str = "true", *, include_training_tables: bool = True
) -> FeatureTables:
    """Return `source.compute_features` at `cutoff`, with the places and users tables that had been ingested by then.

    If the first places table is later, it may list places that did not exist at `cutoff`. As candidates, they would
    reveal where the later visits are, so they are closed.
    """
    features = source.compute_features(
        cutoff,
        event_filter,
        dimension_batch=source.log.find_batch_number(cutoff),
        include_training_tables=include_training_tables,
    )
    if source.log.find_batch_number(cutoff, tables=("places",)):
        return features
    return replace(features, places=_close_unknown_places(source, features.places))
