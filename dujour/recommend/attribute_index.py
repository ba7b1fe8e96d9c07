"""An inverted index from the values of the filterable place columns to catalog rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.array_utils import EMPTY_INDICES
from dujour.recommend.row_sets import unite_rows

FILTER_COLUMNS = ("category", "region", "kind")


def _build_posting_lists(values: pa.Array, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Group `rows` by their case-folded entry in `values`, preserving their order. Null values are dropped."""
    encoded = values.dictionary_encode()
    folded_values = [value.casefold() for value in encoded.dictionary.to_pylist()]
    keys, key_indices = np.unique(folded_values, return_inverse=True)
    group_indices = np.append(key_indices, len(keys))[encoded.indices.fill_null(-1).to_numpy()]
    order = np.argsort(group_indices, kind="stable")
    groups = np.split(rows[order], np.searchsorted(group_indices[order], np.arange(1, len(keys) + 1)))
    return dict(zip(keys.tolist(), groups, strict=False))


class AttributeIndex:
    """Indexes the FILTER_COLUMNS of `places`, ignoring case. A place has one entry for each of its categories."""

    def __init__(self, places: pa.Table) -> None:
        columns = {name: places[name].combine_chunks() for name in FILTER_COLUMNS}
        category_lists = pc.split_pattern(columns.pop("category"), "|")
        category_rows = pc.list_parent_indices(category_lists).to_numpy()
        # Maps a column name and a case-folded value to the matching rows, in ascending order.
        self.posting_lists = {
            name: _build_posting_lists(values, np.arange(len(places))) for name, values in columns.items()
        }
        self.posting_lists["category"] = _build_posting_lists(pc.list_flatten(category_lists), category_rows)

    def find_rows(self, column: str, values: Iterable[str]) -> np.ndarray:
        """Return the distinct rows whose `column` has any of `values`, in ascending order."""
        keys = {value.strip().casefold() for value in values}
        return unite_rows(self.posting_lists[column].get(key, EMPTY_INDICES) for key in keys)
