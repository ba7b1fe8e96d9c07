"""Computes the features of attributes, request context and SQL feature views for every logged impression.

They need no replay: an example record has the user's likes and each impression's context, and the other values come
from the latest window before the impression. Before the oldest window, only the declared attributes are known.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.columns import AttributeType
from dujour.core.sql_features import is_sql_column
from dujour.ranking.attributes.features import AttributeFeatures, AttributeRequests
from dujour.snapshot.layout import read_snapshot_info
from dujour_trainers.models.clicks.dataset import ImpressionDataset
from dujour_trainers.models.ranker.attributes import SnapshotAttributes, drop_out_context, list_cutoff_directories

MAX_STORED_VALUES = 400_000_000  # impressions times features. Older impressions have unknown features.
MAX_CONTEXT_SAMPLE_SIZE = 200_000  # impressions, to which the context's encodings are fitted
_DROPOUT_DRAW_COUNT = 32
_MAX_BATCH_SIZE = 8192  # impressions
_MAX_COUNTS_PER_BATCH = 1 << 23  # impressions times the codes of place columns


def build_context_table(dataset: ImpressionDataset, snapshot: Path, rng: np.random.Generator) -> pa.Table:
    """Return the context of a sample of impressions, with a code for each one's subject as `user_id`."""
    sample = rng.permutation(len(dataset.context_indices))[:MAX_CONTEXT_SAMPLE_SIZE]
    columns = {"user_id": pa.array(dataset.subject_indices[dataset.rows.record[sample]])}
    for name, value_type in read_snapshot_info(snapshot).attributes.context_types.items():
        values = pa.array([context.get(name) for context in dataset.contexts])
        if value_type is AttributeType.TIMESTAMP:
            values = values.cast(pa.timestamp("us", "UTC"))
        columns[name] = values.take(dataset.context_indices[sample])
    return pa.table(columns)


def _drop_sql_columns(table: pa.Table) -> pa.Table:
    return table.drop_columns(list(filter(is_sql_column, table.column_names)))


def _sample_contexts(
    dataset: ImpressionDataset, context_indices: np.ndarray, is_training: np.ndarray, rng: np.random.Generator
) -> list[Mapping[str, Any]]:
    """Return the contexts at `context_indices`, with dropout where `is_training`.

    Equal contexts share a few draws of the dropout, so that few distinct objects have to be encoded.
    """
    draws = is_training * rng.integers(1, _DROPOUT_DRAW_COUNT, size=len(context_indices))  # The draw 0 drops nothing.
    keys, key_indices = np.unique(context_indices * _DROPOUT_DRAW_COUNT + draws, return_inverse=True)
    contexts = [
        drop_out_context(dataset.contexts[index], rng) if draw else dataset.contexts[index]
        for index, draw in zip(*np.divmod(keys, _DROPOUT_DRAW_COUNT), strict=True)
    ]
    return [contexts[index] for index in key_indices.tolist()]


def _compute_period(
    dataset: ImpressionDataset,
    attributes: SnapshotAttributes,
    directory: Path,
    indices: np.ndarray,
    rng: np.random.Generator,
    *,
    is_before_cutoff: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the ascending impression `indices` with their features, from the tables in `directory`."""
    place_ids = attributes.catalog.place_ids
    user_ids = dataset.feature_keys["user_id"].take(indices).combine_chunks().dictionary_encode()
    places = attributes.read_places(directory, place_ids)
    users = attributes.read_users(directory, pa.chunked_array([user_ids.dictionary]))
    artifacts = attributes.build_artifacts(directory)
    if is_before_cutoff:  # What derives from events would include the labels.
        places, users = _drop_sql_columns(places), _drop_sql_columns(users)
        artifacts = artifacts._replace(segment_counts=0 * artifacts.segment_counts)
    row_by_id = {place_id: row for row, place_id in enumerate(place_ids.to_pylist())}
    features = AttributeFeatures(artifacts, places, row_by_id, np.arange(len(places)), np.zeros(len(places), bool))
    user_values = users.to_pylist()
    user_indices = user_ids.indices.to_numpy()

    rows = dataset.rows
    times = np.nan_to_num(dataset.feature_keys["time"].to_numpy(), nan=read_snapshot_info(directory).as_of)
    is_validation = dataset.get_validation_mask()
    # A request is a record's impressions in one hour with one context.
    request_keys = np.ravel_multi_index(
        (rows.record[indices], rows.hour[indices], dataset.context_indices[indices]),
        (len(dataset.history), rows.hour.max() + 1, len(dataset.contexts)),
    )
    batch_size = min(_MAX_BATCH_SIZE, _MAX_COUNTS_PER_BATCH // features.place_columns.code_count)
    for batch in np.array_split(request_keys.argsort(kind="stable"), len(indices) // batch_size + 1):
        _, starts, request_indices = np.unique(request_keys[batch], return_index=True, return_inverse=True)
        first_indices = indices[batch[starts]]
        records = rows.record[first_indices]
        requests = AttributeRequests(
            liked_rows=dataset.history[records] - 1,
            times=times[first_indices],
            users=[user_values[index] for index in user_indices[batch[starts]].tolist()],
            contexts=_sample_contexts(dataset, dataset.context_indices[first_indices], ~is_validation[records], rng),
        )
        yield indices[batch], features.compute_features(requests, request_indices, rows.place[indices[batch]] - 1)


def join_attribute_features(
    dataset: ImpressionDataset, attributes: SnapshotAttributes, rng: np.random.Generator
) -> ImpressionDataset:
    """Return a copy of `dataset` with `attribute_features`."""
    directories = list_cutoff_directories(attributes.catalog.directory)
    row_count = len(dataset.rows.place)
    skipped_count = max(0, row_count - MAX_STORED_VALUES // len(attributes.feature_names))
    values = np.full((row_count - skipped_count + 1, len(attributes.feature_names)), np.nan, ml_dtypes.bfloat16)
    value_rows = np.maximum(0, np.arange(row_count, dtype=np.int32) + 1 - skipped_count)
    cutoffs = [read_snapshot_info(directory).as_of for directory in directories]
    periods = np.searchsorted(cutoffs, pc.fill_null(dataset.feature_keys["time"], 0).to_numpy(), "right")
    for period in np.unique(periods[skipped_count:]):
        indices = np.flatnonzero((periods == period) & (value_rows > 0))
        directory = directories[max(0, period - 1)]
        for batch, features in _compute_period(
            dataset, attributes, directory, indices, rng, is_before_cutoff=period == 0
        ):
            values[value_rows[batch]] = features
    return replace(dataset, attribute_features=values, rows=dataset.rows._replace(attribute_row=value_rows))
