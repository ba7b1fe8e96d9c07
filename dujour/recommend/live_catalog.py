"""Derives a catalog with posted places from an earlier one. Rows keep their numbers, and new ones are appended.

This runs on a background thread. The indexes that are built by Python loops are patched. The others are rebuilt by
NumPy and Arrow, which release the GIL, so requests continue on the earlier catalog meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dujour.core.array_utils import replace_elements
from dujour.core.columns import DataType
from dujour.core.schema import SCHEMA
from dujour.recommend.attribute_index import FILTER_COLUMNS
from dujour.recommend.catalog import Catalog
from dujour.recommend.proxy_places import find_proxy_rows
from dujour.recommend.search_keys import normalize_search_text

# The features that are 0 for a place with no event. The others are null.
_COUNT_COLUMNS = frozenset(
    column.name
    for column in SCHEMA.place_features
    if column.data_type is DataType.INT64 or column.name.startswith("first_visits_")
)


def _replace_values(chunks: Sequence[pa.Array], rows: np.ndarray, values: pa.Array, row_count: int) -> pa.Array:
    """Return the array of `chunks`, extended to `row_count`, with `values` at `rows`."""
    stored_count = sum(map(len, chunks))
    indices = np.arange(row_count)
    indices[rows] = stored_count + np.arange(len(rows))
    return pa.concat_arrays([*chunks, values]).take(indices)


def _update_features(
    base: Catalog, catalog: Catalog, rows: np.ndarray, places: pa.Table, row_count: int
) -> tuple[pa.Table, set[str]]:
    """Return the features of `catalog` with `places` at `rows`, and the names of the posted columns that differ."""
    new_count = row_count - len(base.features)
    columns = {}
    changed_names = set()
    for field in base.features.schema:
        name = field.name
        column = catalog.features[name]
        if name not in places.column_names:
            filler = pa.repeat(pa.scalar(0 if name in _COUNT_COLUMNS else None, field.type), new_count)
            column = pa.chunked_array([*base.features[name].chunks, *([filler] if new_count else [])], field.type)
        elif row_count > len(column) or not column.take(rows).equals(places[name]):
            column = _replace_values(column.chunks, rows, places[name].combine_chunks(), row_count)
            changed_names.add(name)
        columns[name] = column
    return pa.table(columns), changed_names


def _patch_indexes(
    catalog: Catalog, updated: Catalog, rows: np.ndarray, places: pa.Table, changed_names: set[str]
) -> dict[str, Any]:
    """Return the cached properties of `updated` that can be derived from those that `catalog` has built."""
    row_count = len(updated.features)
    added_ids = updated.features["place_id"][len(catalog.features) :].to_pylist()
    added_rows = dict(zip(added_ids, range(len(catalog.features), row_count), strict=True))
    indexes: dict[str, Any] = {
        "ids": catalog.ids + added_ids if added_ids else catalog.ids,
        "rows": catalog.rows | added_rows if added_ids else catalog.rows,
    }
    built_indexes = vars(catalog)
    if "summary_columns" in built_indexes:
        indexes["summary_columns"] = {
            name: replace_elements(values, rows, places[name].to_pandas().to_numpy(), row_count)
            if name in changed_names
            else values
            for name, values in catalog.summary_columns.items()
        }
    if "id_hashes" in built_indexes:
        indexes["id_hashes"] = catalog.id_hashes.add_ids(added_ids)
    if "name_search_keys" in built_indexes:
        name_keys = normalize_search_text(places["name"].combine_chunks())
        indexes["name_search_keys"] = _replace_values([catalog.name_search_keys], rows, name_keys, row_count)
    if changed_names.isdisjoint(FILTER_COLUMNS):
        indexes["attributes"] = catalog.attributes
    if changed_names.isdisjoint(("lat", "lon")):
        indexes["positions"] = catalog.positions
    return indexes


def _retain_barred_categories(base: Catalog, places: pa.Table) -> pa.Table:
    """Give each of `places` that is barred in `base` and has no category its category there.

    The next run may restore that category from the event files, so the place must not be shown until then.
    """
    categories = places["category"].to_pylist()
    for index, place_id in enumerate(places["place_id"].to_pylist()):
        row = base.rows.get(place_id)
        if categories[index] is None and row is not None and base.exclusions.is_barred[row]:
            categories[index] = base.features["category"][row].as_py()
    field = places.schema.field("category")
    return places.set_column(places.schema.get_field_index(field.name), field, pa.array(categories, field.type))


def update_catalog(catalog: Catalog, places: pa.Table) -> tuple[Catalog, np.ndarray]:
    """Return `catalog` with `places` in place of their earlier rows, and the row of each of `places`.

    Args:
        catalog: The catalog of the last run, or an earlier result of this function.
        places: The distinct places, with `open` and each of the feature columns that a places file provides. A column
            is ignored if its attribute was declared or retyped after the last run.
    """
    base = catalog.base or catalog
    schema = base.features.schema
    places = _retain_barred_categories(base, places).append_column("private", pa.repeat(False, len(places)))
    places = places.select([field.name for field in places.schema if field in schema])
    rows = np.array([catalog.rows.get(place_id, -1) for place_id in places["place_id"].to_pylist()], np.int64)
    is_added = rows < 0
    row_count = len(catalog.features) + int(is_added.sum())
    rows[is_added] = np.arange(len(catalog.features), row_count)

    is_new = rows >= len(base.features)
    source_rows = rows.copy()
    source_rows[is_new] = find_proxy_rows(base, places.filter(is_new))
    proxy_rows = replace_elements(
        catalog.proxy_rows, rows[is_new] - len(base.features), source_rows[is_new], row_count - len(base.features)
    )
    features, changed_names = _update_features(base, catalog, rows, places, row_count)
    is_open = replace_elements(catalog.is_open, rows, places["open"].to_numpy(), row_count)
    updated = replace(catalog, features=features, is_open=is_open, proxy_rows=proxy_rows, base=base)
    # `cached_property` reads the instance's dict.
    vars(updated).update(_patch_indexes(catalog, updated, rows, places, changed_names))
    if "place_table" in vars(catalog):
        vars(updated)["place_table"] = catalog.place_table.replace_rows(
            rows, places, source_rows, updated.is_eligible, updated.rows
        )
    return updated, rows
