"""Turns a trained model into a release: validates it, caches its queries, builds indexes and aligns embeddings."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.inference import vector_index
from dujour.inference.embedding_alignment import align_embeddings
from dujour.inference.export_validation import build_sample_requests, validate_export
from dujour.inference.loaded_model import LoadedModel
from dujour.inference.query_cache import QueryCache
from dujour.recommend.user_embeddings import encode_all_users, iter_indexed_inputs, write_user_embeddings
from dujour.registry.artifacts import ModelInfo, get_source_filename
from dujour.storage.atomic_files import read_record

_PLACE_INDEX_FILE = "places.faiss"


class SourceRelease(NamedTuple):
    """The release of a ranker's retriever, from the same run."""

    directory: Path
    place_recall: float


def _concatenate_query_caches(model: LoadedModel, users: pa.Table, source_directories: Sequence[Path]) -> QueryCache:
    """Return the query cache of the ranker `model`, for those of `users` that are in the caches of all its sources."""
    sources = [
        (QueryCache.read_file(directory), read_record(directory / "model.json", ModelInfo))
        for directory in source_directories
    ]
    input_hashes, queries = [], []
    for inputs in iter_indexed_inputs(model, users):
        lookups = [cache.find_queries(inputs.narrow_to_source(info).compute_hashes()) for cache, info in sources]
        source_queries, hit_masks = zip(*lookups, strict=True)
        is_hit = np.all(hit_masks, 0)
        input_hashes.append(inputs.compute_hashes()[is_hit])
        queries.append(np.hstack(source_queries)[is_hit])
    return QueryCache.from_queries(np.concatenate(input_hashes), np.concatenate(queries))


def _reuse_source_releases(model: LoadedModel, users: pa.Table, source_releases: Sequence[SourceRelease]) -> float:
    """Write a ranker's query cache and place indexes from those of `source_releases`, and return the lowest recall."""
    directories, recalls = zip(*source_releases, strict=True)
    _concatenate_query_caches(model, users, directories).write_file(model.directory)
    for index, directory in enumerate(directories):
        if (directory / _PLACE_INDEX_FILE).exists():
            index_path = model.directory / get_source_filename(_PLACE_INDEX_FILE, index)
            shutil.copyfile(directory / _PLACE_INDEX_FILE, index_path)
    return float(min(recalls))


def finalize_release(
    staging_directory: Path,
    users: pa.Table,
    with_user_index: bool,
    previous_directory: Path | None,
    source_releases: Sequence[SourceRelease] = (),
) -> dict[str, Any]:
    """Add the serving files to the model in `staging_directory`, and return the manifest's `recall` and `drift`.

    Args:
        staging_directory: The unpublished release.
        users: The user features. Only users with a like are encoded.
        with_user_index: Whether to build the indexes for similar users and similar places.
        previous_directory: The release whose embeddings are currently published, to align with, or None.
        source_releases: One for each candidate source of a ranker, if they all have been published.
    """
    model = LoadedModel(staging_directory)
    validate_export(model)
    from dujour.inference.tf_serving_client import write_warmup_requests

    write_warmup_requests(staging_directory, build_sample_requests(model))
    users = users.filter(pc.greater(users["like_count"], 0))
    if source_releases and not with_user_index:
        return {"recall": {"places": _reuse_source_releases(model, users, source_releases)}}
    encoded, input_hashes = encode_all_users(model, users)
    QueryCache.from_queries(input_hashes, encoded.queries).write_file(staging_directory)
    source_recalls = []
    for index, source in enumerate(model.sources):
        index_path = staging_directory / get_source_filename(_PLACE_INDEX_FILE, index)
        source_recalls.append(vector_index.build_index(source.vectors, encoded.queries[:, source.columns], index_path))
    recall = {"places": min(source_recalls)}
    if not with_user_index:
        return {"recall": recall}
    recall["similar_places"] = vector_index.build_index(
        model.place_directions, model.place_directions, staging_directory / "directions.faiss"
    )
    recall["users"] = write_user_embeddings(model, users, encoded, input_hashes)
    drift = align_embeddings(staging_directory, previous_directory, model.info.one_space) if previous_directory else {}
    return {"recall": recall, "drift": drift}
