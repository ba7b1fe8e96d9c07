"""Reads the example files that `features.examples` writes, for training and for the offline gate."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.process import import_tensorflow
from dujour.snapshot.example_schema import EXAMPLE_FIELDS

_PARSE_BATCH_SIZE = 8192


def read_examples(files: Sequence[Path]) -> pa.Table | None:
    """Return a row per record of the TFRecord `files`, with a list column per field, or None if there is no record."""
    if not files:
        return None
    tf = import_tensorflow()
    dtypes = {"bytes": tf.string, "float": tf.float32, "int64": tf.int64}
    features = {name: tf.io.RaggedFeature(dtypes[kind]) for name, kind in EXAMPLE_FIELDS.items()}
    tables = []
    for records in tf.data.TFRecordDataset(list(map(str, files))).batch(_PARSE_BATCH_SIZE):
        columns = {}
        for name, ragged in tf.io.parse_example(records, features).items():
            values = pa.array(ragged.values.numpy(), pa.string() if ragged.dtype == tf.string else None)
            columns[name] = pa.ListArray.from_arrays(ragged.row_splits.numpy().astype(np.int32), values)
        tables.append(pa.table(columns))
    return pa.concat_tables(tables) if tables else None


def parse_contexts(records: pa.Table) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Return the distinct request contexts in the result of `read_examples`, and each impression's index in them."""
    texts = pc.list_flatten(records["context"]).combine_chunks()
    if not len(texts):
        return [{}], np.zeros(len(pc.list_flatten(records["place_id"])), np.int32)
    encoded_texts = texts.dictionary_encode()
    return list(map(json.loads, encoded_texts.dictionary.to_pylist())), encoded_texts.indices.to_numpy()
