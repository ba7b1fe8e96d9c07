"""Aligns the embeddings that other services read with those of the previous release.

Training from scratch rotates the embedding space arbitrarily, so each release stores a rotation that undoes this. It is
the orthogonal Procrustes solution over the users, or places, that both releases have. It preserves cosine similarities.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dujour.core.array_utils import l2_normalize
from dujour.data.deleted_users import ERASED_ID
from dujour.registry.artifacts import USERS_FILE
from dujour.registry.releases import USER_VECTORS_FILE

VECTOR_VIEWS = ("user_vectors", "place_vectors")
MAX_SAMPLE_SIZE = 100_000


def _get_rotation_path(directory: Path, view: str) -> Path:
    return directory / f"{view}_turn.npy"


def _load_vectors(directory: Path, view: str) -> tuple[pa.Table, np.ndarray]:
    """Return the id column of `view`, and its unit vectors after the release's rotation, if it has one."""
    if view == "user_vectors":
        entities = pq.read_table(directory / USERS_FILE)
        vectors = np.load(directory / USER_VECTORS_FILE)
        keep_mask = pc.not_equal(entities["user_id"], ERASED_ID).to_numpy()
        entities = entities.filter(keep_mask)
        vectors = vectors[keep_mask]
    else:
        entities = pq.read_table(directory / "places.parquet")
        vectors = l2_normalize(np.load(directory / "place_vectors.npy")[:, :-1])
    rotation_path = _get_rotation_path(directory, view)
    if rotation_path.exists():
        vectors = vectors @ np.load(rotation_path)
    return entities.select([0]), vectors


def _compute_cross_covariance(directory: Path, previous_directory: Path, view: str) -> np.ndarray | None:
    """Return the mean outer product of each entity's new and old vector, over a sample of the common entities.

    Returns None if the releases have no entity in common, or differ in embedding dimension.
    """
    new_ids, new_vectors = _load_vectors(directory, view)
    old_ids, old_vectors = _load_vectors(previous_directory, view)
    old_rows = pc.index_in(new_ids[0], value_set=old_ids[0]).fill_null(-1).to_numpy()
    sampled_rows = np.random.default_rng(0).permutation(np.flatnonzero(old_rows >= 0))[:MAX_SAMPLE_SIZE]
    if not len(sampled_rows) or new_vectors.shape[1] != old_vectors.shape[1]:
        return None
    return new_vectors[sampled_rows].T @ old_vectors[old_rows[sampled_rows]] / len(sampled_rows)


def align_embeddings(directory: Path, previous_directory: Path, one_space: bool = False) -> dict[str, float]:
    """Store the rotations that align the release in `directory` with that in `previous_directory`.

    If `one_space` is set, users and places share an embedding space, and get the same rotation.

    Returns:
        The drift of each view: one minus the mean cosine similarity of an entity's old and new vector.
    """
    covariances = {}
    for view in VECTOR_VIEWS:
        covariance = _compute_cross_covariance(directory, previous_directory, view)
        if covariance is not None:
            covariances[view] = covariance
    view_groups = [VECTOR_VIEWS] if one_space else [(view,) for view in VECTOR_VIEWS]
    drift: dict[str, float] = {}
    for views in view_groups:
        comparable_views = [view for view in views if view in covariances]
        if not comparable_views:
            continue
        left_vectors, _, right_vectors = np.linalg.svd(sum(covariances[view] for view in comparable_views))
        rotation = left_vectors @ right_vectors
        for view in views:
            np.save(_get_rotation_path(directory, view), rotation)
        drift |= {view: float(1 - np.sum(rotation * covariances[view])) for view in comparable_views}
    return drift


def build_vector_tables(directory: Path, release: int) -> dict[str, pa.Table]:
    """Return a table for each view of the release in `directory`, with the id, the aligned `vector` and `release`."""

    def build_table(ids: pa.Table, vectors: np.ndarray) -> pa.Table:
        vector_column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        table = ids.append_column("vector", vector_column.cast(pa.list_(pa.float32())))
        return table.append_column("release", pa.repeat(release, len(ids)))

    return {view: build_table(*_load_vectors(directory, view)) for view in VECTOR_VIEWS}
