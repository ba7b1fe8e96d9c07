"""A loaded model directory: its place vectors, and the signatures of its SavedModel."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from dujour.core.array_utils import l2_normalize
from dujour.core.errors import DujourError
from dujour.core.schema import SCORE_SIGNATURE
from dujour.inference import vector_index
from dujour.inference.backends import RemoteBackend, SessionBackend
from dujour.inference.query_cache import QueryCache
from dujour.ranking.model_inputs import IndexedInputs, InputBuilder, Tensors, UserContext
from dujour.registry.artifacts import KNOWN_USERS_FILE, ModelInfo, get_source_filename
from dujour.storage.atomic_files import read_record

# Up to this many users are run one at a time, because the last bits of an output depend on the rest of its batch.
MAX_SEPARATE_USERS = 16
_BATCH_SIZE = 256


class CandidateSource(NamedTuple):
    """The place vectors and the Faiss index of one retrieval source."""

    vectors: np.ndarray
    index: Any
    columns: slice  # the columns of the query that belong to this source


class EncodedUsers(NamedTuple):
    """The outputs of the signature `encode`, with one row per user."""

    queries: np.ndarray
    user_embeddings: np.ndarray
    has_known_history: np.ndarray  # whether any place of the history is in the model's vocabulary


def _split_users(user_count: int) -> list[slice]:
    batch_size = 1 if user_count <= MAX_SEPARATE_USERS else _BATCH_SIZE
    return [slice(start, start + batch_size) for start in range(0, user_count, batch_size)]


def _load_candidate_sources(directory: Path, source_count: int) -> list[CandidateSource]:
    matrices = [np.load(directory / get_source_filename("place_vectors.npy", index)) for index in range(source_count)]
    # The last source takes all remaining columns, so that vectors of a wrong dimension raise an error instead of
    # matching a part of the query.
    column_offsets = [*accumulate((matrix.shape[1] for matrix in matrices[:-1]), initial=0), None]
    sources = []
    for source_index, (matrix, (start, stop)) in enumerate(zip(matrices, pairwise(column_offsets), strict=True)):
        faiss_index = vector_index.load_index(directory / get_source_filename("places.faiss", source_index))
        sources.append(CandidateSource(matrix, faiss_index, slice(start, stop)))
    return sources


class LoadedModel:
    """The model in `directory`, which runs on `remote_backend` if one is given, or else in this process.

    Its queries and row indices are valid only with its own place vectors. Between models, places are identified by id.
    """

    def __init__(self, directory: Path, remote_backend: RemoteBackend | None = None) -> None:
        self.directory = directory
        self.info = read_record(directory / "model.json", ModelInfo)
        self.place_ids = pq.read_table(directory / "places.parquet")["place_id"]
        self.sources = _load_candidate_sources(directory, self.info.sources)
        self.place_vectors: np.ndarray = self.sources[0].vectors
        self.row_by_place_id = {place_id: row for row, place_id in enumerate(self.place_ids.to_pylist())}
        user_ids = pq.read_table(directory / KNOWN_USERS_FILE)["user_id"].to_pylist() if self.info.candidates else ()
        self.input_builder = InputBuilder(self.info, self.row_by_place_id, user_ids)
        self._remote_backend = remote_backend
        self._query_cache = QueryCache.from_directory(directory)

    @cached_property
    def backend(self) -> SessionBackend | RemoteBackend:
        """The backend, which is created lazily because cached queries and similar places do not need TensorFlow."""
        return self._remote_backend or SessionBackend(self.directory)

    @cached_property
    def place_directions(self) -> np.ndarray:
        """The L2-normalized place vectors without their prior column, by which place similarity is computed."""
        return l2_normalize(self.place_vectors[:, :-1])

    @cached_property
    def direction_index(self) -> Any:
        """The Faiss index of `place_directions`, or None if the search is exact."""
        return vector_index.load_index(self.directory / "directions.faiss")

    def _run_signature(self, signature: str, tensors: Tensors) -> Tensors:
        outputs = self.backend(tensors, signature)
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise DujourError(f"The signature `{signature}` in {self.directory} returns values that are not finite.")
        return outputs

    def encode_indexed(self, inputs: IndexedInputs) -> EncodedUsers:
        """Run the encoder on the result of `input_builder.index_inputs`."""
        lengths = np.array([len(history) for history in inputs.histories])
        order = np.argsort(lengths, kind="stable")  # Batches of similar lengths minimize padding.
        batch_outputs = []
        for users in _split_users(len(order)):
            batch = inputs.select_users(order[users].tolist())
            tensors = self.input_builder.build_encode_tensors(batch, fixed_shape=self._remote_backend is not None)
            batch_outputs.append(self._run_signature(self.info.encode_signature, tensors))
        inverse_order = np.argsort(order)
        queries = np.concatenate([outputs["query"] for outputs in batch_outputs])[inverse_order]
        user_embeddings = np.concatenate([outputs["taste"] for outputs in batch_outputs])[inverse_order]
        return EncodedUsers(queries, user_embeddings, lengths > 0)

    def encode(self, users: Sequence[UserContext]) -> EncodedUsers:
        """Run the encoder for one or more `users`.

        Raises:
            DujourError: If an output is not finite.
        """
        return self.encode_indexed(self.input_builder.index_inputs(users))

    def hash_inputs(self, users: Sequence[UserContext]) -> np.ndarray:
        """Return a 64-bit hash of each user's inputs, as the model receives them."""
        return self.input_builder.index_inputs(users).compute_hashes()

    def get_queries(self, users: Sequence[UserContext], *, bypass_cache: bool = False) -> list[np.ndarray | None]:
        """Return each user's query, or None for a history that has no place in the model's vocabulary.

        Unless `bypass_cache` is set, the release's query cache is read first.
        """
        inputs = self.input_builder.index_inputs(users)
        queries: list[np.ndarray | None] = [None] * len(users)
        if self._query_cache and not bypass_cache:
            cached_queries, is_hit = self._query_cache.find_queries(inputs.compute_hashes())
            queries = [query if hit else None for query, hit in zip(cached_queries, is_hit.tolist(), strict=True)]
        miss_indices = []
        for index, history in enumerate(inputs.histories):
            if not history:
                queries[index] = None
            elif queries[index] is None:
                miss_indices.append(index)
        if miss_indices:
            computed_queries = self.encode_indexed(inputs.select_users(miss_indices)).queries
            for index, query in zip(miss_indices, computed_queries, strict=True):
                queries[index] = query
        return queries

    def score_second_stage(
        self,
        users: Sequence[UserContext],
        candidates: Sequence[np.ndarray],
        output_name: str = "score",
        features: Sequence[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return the output `output_name` of the signature `score` for each user's `candidates`.

        Args:
            users: The users to score for.
            candidates: One array per user, of row indices into the place vectors.
            output_name: `score`, or `chance` for the click probability of a calibrated model.
            features: One matrix per user, of shape [candidates, len(info.features)], if the model reads features.
        """
        padded_scores: list[np.ndarray] = []
        for batch in _split_users(len(users)):
            batch_users = users[batch]
            batch_features = None if features is None else features[batch]
            tensors = self.input_builder.build_score_tensors(
                batch_users, candidates[batch], batch_features, fixed_shape=self._remote_backend is not None
            )
            outputs = self._run_signature(SCORE_SIGNATURE, tensors)
            padded_scores.extend(outputs[output_name].reshape(len(batch_users), -1))
        return [scores[: len(rows)] for scores, rows in zip(padded_scores, candidates, strict=True)]
