"""Writes a model directory: the SavedModel, the place vocabulary and the place vectors."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from dujour.core.schema import ENCODE_SIGNATURE, SCORE_SIGNATURE, TIMED_ENCODE_SIGNATURE
from dujour.registry.artifacts import CONTEXT_COLUMNS, KNOWN_USERS_FILE, ModelInfo, get_source_filename
from dujour.storage.atomic_files import write_record
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import ServableModel
from dujour_trainers.networks.gap_embeddings import create_unknown_gaps


def _create_int_spec(name: str, *shape: int | None) -> tf.TensorSpec:
    """Return the spec of an int32 input of shape [batch, *shape]."""
    return tf.TensorSpec([None, *shape], tf.int32, name)


def _write_saved_model(servable: ServableModel, output_directory: Path) -> None:
    """Write the signatures with `ExportArchive`, whose named inputs and outputs also run in a graph session."""
    archive = keras.export.ExportArchive()

    def add_signature(
        name: str, layer: keras.layers.Layer, function: Callable[..., object], *input_specs: tf.TensorSpec
    ) -> None:
        layer.built = True  # The layer creates its weights in its constructor.
        archive.track(layer)
        archive.add_endpoint(name, function, input_signature=input_specs)

    history_spec = _create_int_spec("history", None)
    encoder = servable.encoder
    encode_specs = [history_spec, _create_int_spec("region")]
    if servable.trained_until is None:
        add_signature(ENCODE_SIGNATURE, encoder, lambda *inputs: encoder.call(*inputs), *encode_specs)
    else:
        timed_specs = [*encode_specs, _create_int_spec("gaps", None)]
        # Both signatures call this function, so the network is traced once.
        encode_timed = tf.function(lambda *inputs: encoder.call(*inputs), input_signature=timed_specs, autograph=False)

        def encode_untimed(history: tf.Tensor, region: tf.Tensor) -> object:
            return encode_timed(history, region, create_unknown_gaps(history))

        add_signature(ENCODE_SIGNATURE, encoder, encode_untimed, *encode_specs)
        add_signature(TIMED_ENCODE_SIGNATURE, encoder, lambda *inputs: encode_timed(*inputs), *timed_specs)
    second_stage = servable.second_stage
    if second_stage:
        scorer = second_stage.scorer
        specs = [history_spec, _create_int_spec("context", len(CONTEXT_COLUMNS)), _create_int_spec("candidates", None)]
        if second_stage.feature_names:
            specs.append(tf.TensorSpec([None, None, len(second_stage.feature_names)], tf.float32, "features"))
        add_signature(SCORE_SIGNATURE, scorer, lambda *inputs: scorer.call(*inputs), *specs)
    archive.write_out(str(output_directory), verbose=False)


def export_model(servable: ServableModel, catalog: TrainingCatalog, output_directory: Path) -> None:
    """Write `servable`, the place ids of `catalog` and `model.json` to `output_directory`."""
    _write_saved_model(servable, output_directory)
    for source_index, vectors in enumerate([servable.place_vectors, *servable.extra_place_vectors]):
        filename = get_source_filename("place_vectors.npy", source_index)
        np.save(output_directory / filename, np.asarray(vectors, np.float32))
    pq.write_table(pa.table({"place_id": catalog.place_ids}), output_directory / "places.parquet")
    model_info = ModelInfo(
        max_history=servable.max_history,
        regions=catalog.region_names.to_pylist(),
        sources=1 + len(servable.extra_place_vectors),
        meaning=servable.score_type,
        one_space=servable.has_shared_space,
        source_names=list(servable.source_names),
        trained_until=servable.trained_until,
    )
    second_stage = servable.second_stage
    if second_stage:
        known_users = pa.table({"user_id": pa.array(second_stage.user_ids, pa.string())})
        pq.write_table(known_users, output_directory / KNOWN_USERS_FILE)
        model_info = model_info.replace(
            candidates=second_stage.candidate_count,
            genders=list(second_stage.genders),
            features=list(second_stage.feature_names),
            heuristic_sources=list(second_stage.heuristic_sources),
        )
        if second_stage.write_files:
            second_stage.write_files(output_directory)
    write_record(output_directory / "model.json", model_info)
