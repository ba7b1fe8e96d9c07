"""Checks that an exported model can be served, and builds sample requests for a model server."""

import numpy as np

from dujour.core.errors import DujourError
from dujour.core.process import import_tensorflow
from dujour.core.schema import ENCODE_SIGNATURE, SCORE_SIGNATURE
from dujour.inference.backends import SessionBackend
from dujour.inference.loaded_model import MAX_SEPARATE_USERS, LoadedModel
from dujour.ranking.model_inputs import Tensors, UserContext

_SAMPLE_PLACE_COUNT = 8
_BATCH_TOLERANCE = 1e-2
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def _get_sample_place_ids(model: LoadedModel) -> list[str]:
    return list(model.place_ids.slice(0, _SAMPLE_PLACE_COUNT).to_pylist())


def _build_sample_features(model: LoadedModel, candidates: list[np.ndarray]) -> list[np.ndarray] | None:
    """Return a deterministic feature matrix for each array of `candidates`, or None if `model` reads no features."""
    feature_count = len(model.info.features)
    if not feature_count:
        return None
    return [np.random.default_rng(0).random((len(rows), feature_count), np.float32) for rows in candidates]


def build_sample_requests(model: LoadedModel) -> dict[str, Tensors]:
    """Return sample inputs by signature, to warm up a model server and to verify that it runs `model`."""
    place_ids = _get_sample_place_ids(model)
    inputs = model.input_builder.index_inputs([UserContext(place_ids)])
    tensors = model.input_builder.build_encode_tensors(inputs, fixed_shape=True)
    requests = {ENCODE_SIGNATURE: {name: tensors[name] for name in ("history", "region")}}
    requests[model.info.encode_signature] = tensors
    if model.info.candidates:
        candidates = [np.arange(len(place_ids))]
        requests[SCORE_SIGNATURE] = model.input_builder.build_score_tensors(
            [UserContext(liked=place_ids)], candidates, _build_sample_features(model, candidates), fixed_shape=True
        )
    return requests


def _compute_first_outputs(model: LoadedModel, histories: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Run `histories` as one batch, and return the first one's query and its second-stage scores, if any."""
    region = next(iter(model.info.regions), None)
    users = [UserContext(history, region, liked_at=range(len(history))) for history in histories]
    query = model.encode(users).queries[0]
    if not model.info.candidates:
        return query, np.empty(0)
    # The candidate counts differ, so that the first user's row is padded in a batch.
    candidates = [np.arange(len(model.place_ids))[: 3 + index] for index in range(len(users))]
    features = _build_sample_features(model, candidates)
    return query, model.score_second_stage(users, candidates, features=features)[0]


def validate_export(model: LoadedModel) -> None:
    """Check that an unmodified TensorFlow Serving can run `model` in batches, with valid results.

    Raises:
        DujourError: If a check fails.
    """
    tf = import_tensorflow()
    session = model.backend if isinstance(model.backend, SessionBackend) else SessionBackend(model.directory)
    graph = session.meta_graph.graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    attribute_maps = [definition.attr for definition in (*nodes, *graph.library.function)]
    place_ids = _get_sample_place_ids(model)
    histories: list[list[str]] = [place_ids[:1], place_ids, place_ids * model.info.max_history, []]
    histories += [place_ids] * MAX_SEPARATE_USERS  # Fewer users would be run one at a time.
    try:
        batched_outputs = _compute_first_outputs(model, histories)
        single_outputs = _compute_first_outputs(model, histories[:1])
    except tf.errors.OpError as error:
        raise DujourError(f"The export in {model.directory} fails in a graph session: {error.message}") from error

    matrices = [source.vectors for source in model.sources]
    dimensions_match = sum(matrix.shape[1] for matrix in matrices) == len(single_outputs[0])
    row_counts_match = all(len(matrix) == len(model.row_by_place_id) for matrix in matrices)
    outputs_match = np.allclose(
        np.hstack(batched_outputs), np.hstack(single_outputs), rtol=_BATCH_TOLERANCE, atol=_BATCH_TOLERANCE
    )
    has_defect = {
        "calls Python": any(node.op in _PYTHON_OPS for node in nodes),
        "needs XLA": any("_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b for attrs in attribute_maps),
        "has place vectors whose shape does not match its places and queries": not (
            dimensions_match and row_counts_match
        ),
        "has place vectors that are not finite": not all(np.isfinite(matrix).all() for matrix in matrices),
        "has outputs that depend on the batch": not outputs_match,
    }
    defects = [defect for defect, is_present in has_defect.items() if is_present]
    if defects:
        raise DujourError(f"The export in {model.directory} {' and '.join(defects)}, so it is not published.")
