"""Measures how far a distribution has moved since the previous day, from 0 (equal) to 1 (disjoint constants)."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.workspace import Workspace
from dujour.features.delta_files import OfflineDay
from dujour.features.offline_store import (
    VECTOR_VIEWS,
    MissingOfflineFileError,
    find_adjacent_days,
    list_offline_views,
    open_offline_day,
)

MIN_VALUE_COUNT = 100
MAX_SAMPLE_SIZE = 50_000
QUANTILE_COUNT = 20
MAX_CATEGORY_COUNT = 20  # The most frequent values of each day are compared, and the others count as one.
DRIFT_DECIMALS = 4


def compute_quantiles(values: np.ndarray) -> list[float]:
    """Return QUANTILE_COUNT evenly spaced quantiles of the finite `values`, or none below MIN_VALUE_COUNT values."""
    finite_values = values[np.isfinite(values)]
    if len(finite_values) < MIN_VALUE_COUNT:
        return []
    return list(map(float, np.quantile(finite_values, (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)))


def compute_quantile_drift(previous_quantiles: Sequence[float], quantiles: Sequence[float]) -> float:
    """Return the Wasserstein distance of two distributions, divided by twice their pooled standard deviation."""
    pooled = np.array([previous_quantiles, quantiles])
    if np.allclose(previous_quantiles, quantiles, rtol=1e-9, atol=0):
        return 0
    pooled /= np.abs(pooled).max()  # The variance of very large values would overflow.
    return round(float(np.abs(pooled[1] - pooled[0]).mean() / (2 * pooled.std())), DRIFT_DECIMALS)


def _compute_category_drift(previous_values: pa.ChunkedArray, values: pa.ChunkedArray) -> float:
    """Return the total variation distance of the frequent values. Null is a value."""
    frequencies = []
    frequent_values = set()
    for column in (previous_values, values):
        counts = pc.value_counts(column).sort("descending", by="counts")
        labels = counts.field("values").to_pylist()
        frequencies.append(dict(zip(labels, counts.field("counts").to_numpy() / len(column), strict=True)))
        frequent_values.update(labels[:MAX_CATEGORY_COUNT])
    differences = [frequencies[1].get(value, 0) - frequencies[0].get(value, 0) for value in frequent_values]
    return float(sum(map(abs, differences)) + abs(sum(differences))) / 2


def compute_column_drift(previous_values: pa.ChunkedArray, values: pa.ChunkedArray) -> float:
    """Return the drift of a feature. That of a number is at least the change in its fraction of nulls."""
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return round(_compute_category_drift(previous_values, values), DRIFT_DECIMALS)
    null_drift = abs(values.null_count / len(values) - previous_values.null_count / len(previous_values))
    quantiles = [compute_quantiles(column.drop_null().to_numpy()) for column in (previous_values, values)]
    return max(round(null_drift, DRIFT_DECIMALS), compute_quantile_drift(*quantiles) if all(quantiles) else 0)


def _read_sample(offline_day: OfflineDay, column_name: str) -> pa.ChunkedArray:
    column = offline_day.read_table([column_name]).column(0)
    return column.take(np.arange(0, len(column), math.ceil(len(column) / MAX_SAMPLE_SIZE)))


def _compute_view_drift(previous: OfflineDay, current: OfflineDay, skipped_names: Sequence[str]) -> dict[str, float]:
    """Return the drift of each scalar column that both days have with the same type."""
    if min(previous.row_count, current.row_count) < MIN_VALUE_COUNT:
        return {}
    previous_types = {field.name: field.type for field in previous.schema}
    excluded_names = {*current.key_columns, *skipped_names}
    return {
        field.name: compute_column_drift(_read_sample(previous, field.name), _read_sample(current, field.name))
        for field in current.schema
        if field.name not in excluded_names
        and previous_types.get(field.name) == field.type
        and not pa.types.is_nested(field.type)
    }


def compute_feature_drift(workspace: Workspace, day: date) -> dict[str, float]:
    """Return, by `VIEW:COLUMN`, the drift between the offline features of `day` and the latest earlier ones."""
    text_names = workspace.settings.schema.place_text_columns.names
    drift_by_feature: dict[str, float] = {}
    for view in list_offline_views(workspace):
        previous_day, _ = find_adjacent_days(workspace, view, day)
        if view in VECTOR_VIEWS or previous_day is None:
            continue
        with suppress(MissingOfflineFileError):  # `day` has no features, or the view has been removed.
            current = open_offline_day(workspace, view, day)
            previous = open_offline_day(workspace, view, previous_day)
            drifts = _compute_view_drift(previous, current, text_names if view == "places" else ())
            drift_by_feature |= {f"{view}:{name}": drift for name, drift in drifts.items()}
    return drift_by_feature
