"""Embeds the source recipes' exports in the ranker's, so that both stages are one release and change together."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dujour.core.schema import TIMED_ENCODE_SIGNATURE
from dujour.registry.artifacts import ModelInfo
from dujour.storage.atomic_files import read_record
from dujour_trainers.models.base import ServableModel
from dujour_trainers.networks.layers import Tensor


class MultiSourceEncoder(keras.layers.Layer):
    """Concatenates the queries of several exported models. The user embedding is that of the first."""

    def __init__(self, model_directories: Sequence[Path]) -> None:
        super().__init__()
        self.source_models = [tf.saved_model.load(str(directory)) for directory in model_directories]

    def call(self, history: Tensor, region: Tensor, gaps: Tensor | None = None) -> dict[str, Tensor]:
        """Encode `history`. `gaps` is required if any source reads them."""
        outputs = [
            model.encode_timed(history, region, gaps)
            if TIMED_ENCODE_SIGNATURE in model.signatures
            else model.encode(history, region)
            for model in self.source_models
        ]
        return {"query": tf.concat([output["query"] for output in outputs], 1), "taste": outputs[0]["taste"]}


def load_retrievers(sources: Mapping[str, Path], stage_name: str) -> ServableModel:
    """Combine the models that `sources` (a `TrainingStage.sources`) exported in the stage `stage_name`.

    They were trained on one snapshot, and so share their place and region indices.
    """
    model_directories = [directory / stage_name for directory in sources.values()]
    first_vectors, *extra_vectors = (np.load(directory / "place_vectors.npy") for directory in model_directories)
    infos = [read_record(directory / "model.json", ModelInfo) for directory in model_directories]
    return ServableModel(
        MultiSourceEncoder(model_directories),
        first_vectors,
        max(info.max_history for info in infos),
        extra_place_vectors=extra_vectors,
        source_names=list(sources),
        trained_until=max((info.trained_until for info in infos if info.trained_until is not None), default=None),
    )
