"""Stores user embeddings in a release, and searches them for nearest neighbors."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dujour.core.array_utils import l2_normalize
from dujour.core.exact_search import SearchResult
from dujour.core.settings import ServingSettings
from dujour.inference import vector_index
from dujour.inference.loaded_model import EncodedUsers, LoadedModel
from dujour.ranking.model_inputs import IndexedInputs, UserContext, build_user_contexts
from dujour.registry.artifacts import USERS_FILE
from dujour.registry.releases import USER_VECTORS_FILE

USER_INDEX_FILE = "users.faiss"
USER_FINGERPRINTS_FILE = "user_marks.npy"
_USER_CENTER_FILE = "user_centre.npy"
_ENCODE_BATCH_SIZE = 20_000


def iter_indexed_inputs(model: LoadedModel, users: pa.Table) -> Iterator[IndexedInputs]:
    """Yield the encoder's inputs for the rows of `users`, in batches."""
    for start in range(0, len(users), _ENCODE_BATCH_SIZE):
        yield model.input_builder.index_inputs(build_user_contexts(users.slice(start, _ENCODE_BATCH_SIZE)))


def encode_all_users(model: LoadedModel, users: pa.Table) -> tuple[EncodedUsers, np.ndarray]:
    """Return the encoder's outputs for every row of `users`, and a fingerprint (hash) of each user's inputs."""
    batch_results = [
        (model.encode_indexed(inputs), inputs.compute_hashes()) for inputs in iter_indexed_inputs(model, users)
    ]
    encoded_batches, fingerprint_batches = zip(*batch_results, strict=True)
    encoded_users = EncodedUsers(*map(np.concatenate, zip(*encoded_batches, strict=True)))
    return encoded_users, np.concatenate(fingerprint_batches)


def _center_and_normalize(model: LoadedModel, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean-centered, L2-normalized `embeddings`, and the center that was subtracted.

    Centering removes the component that all users share. The center is zero if users and places are in one embedding
    space, because the two would otherwise not be comparable.
    """
    center = embeddings.mean(0) * (not model.info.one_space)
    return l2_normalize(embeddings - center), center


def write_user_embeddings(
    model: LoadedModel, users: pa.Table, encoded_users: EncodedUsers, fingerprints: np.ndarray
) -> float:
    """Write the user embeddings and their search index to `model.directory`, and return the index's recall@10."""
    embeddings, center = _center_and_normalize(model, encoded_users.user_embeddings)
    np.save(model.directory / USER_FINGERPRINTS_FILE, np.where(encoded_users.has_known_history, fingerprints, 0))
    np.save(model.directory / USER_VECTORS_FILE, embeddings)
    np.save(model.directory / _USER_CENTER_FILE, center)
    pq.write_table(users.select(["user_id", "like_count"]), model.directory / USERS_FILE)
    return vector_index.build_index(embeddings, embeddings, model.directory / USER_INDEX_FILE)


class UserEmbeddingIndex:
    """Finds similar users by the cosine similarity of their embeddings."""

    # The hash of the inputs that each row was encoded from, or 0 if none of its likes was in the model's vocabulary.
    # None disables the reuse of stored rows as queries.
    _fingerprints: np.ndarray | None = None

    def __init__(
        self,
        model: LoadedModel,
        user_ids: pa.ChunkedArray,
        embeddings: np.ndarray,
        center: np.ndarray,
        is_eligible: Any,
        faiss_index: Any,
    ) -> None:
        self.ids: list[str] = user_ids.to_pylist()
        self._row_by_user_id = {user_id: row for row, user_id in enumerate(self.ids)}
        self._model = model
        self._center = center
        self._is_eligible = is_eligible
        self._faiss_index = faiss_index
        self._search = vector_index.VectorSearch(embeddings, is_eligible, faiss_index)

    @classmethod
    def from_users(cls, model: LoadedModel, users: pa.Table) -> "UserEmbeddingIndex":
        """Encode `users` into an index with exact search, in which every user is eligible."""
        encoded_users, _ = encode_all_users(model, users)
        embeddings, center = _center_and_normalize(model, encoded_users.user_embeddings)
        return cls(model, users["user_id"], embeddings, center, np.ones(len(users), bool), None)

    @classmethod
    def from_release(cls, model: LoadedModel, settings: ServingSettings) -> "UserEmbeddingIndex":
        """Load the index from `model.directory`. Users with at least `min_neighbour_likes` likes are eligible."""
        directory = model.directory
        users = pq.read_table(directory / USERS_FILE)
        is_eligible = users["like_count"].to_numpy() >= settings.min_neighbour_likes
        embeddings = np.load(directory / USER_VECTORS_FILE)
        center = np.load(directory / _USER_CENTER_FILE)
        faiss_index = vector_index.load_index(directory / USER_INDEX_FILE)
        user_index = cls(model, users["user_id"], embeddings, center, is_eligible, faiss_index)
        user_index._fingerprints = np.load(directory / USER_FINGERPRINTS_FILE)
        return user_index

    def copy_without_cache(self) -> "UserEmbeddingIndex":
        """Return a copy that runs the network even for a user whose stored embedding is up to date."""
        user_index = copy.copy(self)
        user_index._fingerprints = None
        return user_index

    def _find_rows(self, user_ids: Iterable[str]) -> list[int]:
        return [self._row_by_user_id[user_id] for user_id in user_ids if user_id in self._row_by_user_id]

    def exclude_users(self, user_ids: Iterable[str]) -> "UserEmbeddingIndex":
        """Return a copy that never returns `user_ids` as neighbors."""
        is_eligible = self._is_eligible.copy()
        is_eligible[self._find_rows(user_ids)] = False
        user_index = copy.copy(self)
        user_index._is_eligible = is_eligible
        user_index._search = vector_index.VectorSearch(self._search.vectors, is_eligible, self._faiss_index)
        return user_index

    def sample_user_ids(self, max_count: int) -> list[str]:
        """Return the ids of up to `max_count` eligible users, from evenly spaced rows."""
        rows = np.flatnonzero(self._is_eligible)
        stride = len(rows) // max_count + 1
        return [self.ids[row] for row in rows[::stride]]

    def _embed_users(
        self, rows_by_user: Sequence[list[int]], users: Sequence[UserContext]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's unit embedding, and whether the user has a like in the model's vocabulary.

        `rows_by_user` has zero or one stored row per user. That row is reused if the user's inputs have not changed.
        """
        users = [user._replace(time=None) for user in users]  # Similarity does not depend on the request's time.
        rows = np.array([user_rows[0] if user_rows else -1 for user_rows in rows_by_user])
        has_known_history = np.zeros(len(rows), bool)
        embeddings = np.empty((len(rows), len(self._center)), np.float32)
        if self._fingerprints is not None:
            is_stored = rows >= 0
            fingerprints = self._model.hash_inputs(users)
            has_known_history[is_stored] = self._fingerprints[rows[is_stored]] == fingerprints[is_stored]
            embeddings[has_known_history] = self._search.vectors[rows[has_known_history]]
        uncached_indices = np.flatnonzero(~has_known_history).tolist()
        if uncached_indices:
            encoded_users = self._model.encode([users[index] for index in uncached_indices])
            embeddings[uncached_indices] = l2_normalize(encoded_users.user_embeddings - self._center)
            has_known_history[uncached_indices] = encoded_users.has_known_history
        return embeddings, has_known_history

    def find_nearest(
        self, user_ids: Sequence[str], users: Sequence[UserContext], k: int
    ) -> Iterator[SearchResult | None]:
        """Yield each user's `k` nearest eligible neighbors as indices into `ids`, excluding the user.

        The result is None for a user with no like in the model's vocabulary.
        """
        if not users:
            return
        rows_by_user = [self._find_rows([user_id]) for user_id in user_ids]
        embeddings, has_known_history = self._embed_users(rows_by_user, users)
        results = self._search.search_top_k(embeddings, k, rows_by_user)
        for result, is_known in zip(results, has_known_history, strict=True):
            yield result if is_known else None
