"""The declared place attributes, in the form in which a listed place has them."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.columns import AttributeType

_IS_STORED_TYPE = {
    AttributeType.NUMBER: pa.types.is_floating,
    AttributeType.BOOLEAN: pa.types.is_boolean,
    AttributeType.CATEGORY: pa.types.is_string,
    AttributeType.CATEGORIES: pa.types.is_string,
    AttributeType.TEXT: pa.types.is_string,
    AttributeType.TIMESTAMP: pa.types.is_timestamp,
}


def build_attribute_array(features: pa.Table, types: Mapping[str, AttributeType]) -> pa.StructArray | None:
    """Return one struct per row of `features` with the attributes of `types`, or None if `features` has none of them.

    Categories become a list. An attribute that was declared or retyped after `features` were computed is omitted.
    """
    columns = {}
    for name, attribute_type in types.items():
        if name not in features.column_names or not _IS_STORED_TYPE[attribute_type](features[name].type):
            continue
        column = features[name]
        values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # The latter always copies.
        columns[name] = pc.split_pattern(values, "|") if attribute_type is AttributeType.CATEGORIES else values
    return pa.StructArray.from_arrays(list(columns.values()), list(columns)) if columns else None
