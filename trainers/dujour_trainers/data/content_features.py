"""Builds a fixed content vector for each place from its text, attributes and image, without using interactions."""

import logging
from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.utils.extmath import randomized_svd

from dujour.core.array_utils import l2_normalize
from dujour.core.schema import VECTOR_PATTERN
from dujour_trainers.data.categorical_features import CategoricalFeature, map_in_batches
from dujour_trainers.data.dataset import TrainingCatalog, encode_categories
from dujour_trainers.data.word_embeddings import TokenizedTexts
from dujour_trainers.models.config import LatentSettings

logger = logging.getLogger(__name__)

PCA_SAMPLE_SIZE = 50_000  # places


def _reduce_with_pca(
    get_rows: Callable[[np.ndarray], np.ndarray], row_count: int, max_dim: int, rng: np.random.Generator
) -> np.ndarray:
    """Project each row onto at most `max_dim` principal components, and L2-normalize it.

    `get_rows` maps place indices to their rows. An all-zero row is a missing value, and stays zero.
    """
    nonzero_places = np.flatnonzero(map_in_batches(lambda places: get_rows(places).any(1), np.arange(row_count)))
    if not len(nonzero_places):
        return np.empty((row_count, 0), np.float32)
    sample = l2_normalize(get_rows(rng.permutation(nonzero_places)[:PCA_SAMPLE_SIZE]))
    mean = sample.mean(0)
    components = randomized_svd(sample - mean, min(max_dim, *sample.shape), random_state=0)[2].T

    def project_rows(places: np.ndarray) -> np.ndarray:
        return l2_normalize((l2_normalize(get_rows(places)) - mean) @ components)

    projections = np.zeros((row_count, components.shape[1]), np.float32)
    projections[nonzero_places] = map_in_batches(project_rows, nonzero_places)
    return projections


def _build_attribute_matrix(catalog: TrainingCatalog, settings: LatentSettings) -> sp.csr_array:
    attributes = (
        (settings.categories, catalog.categories),
        (settings.regions, catalog.regions[:, None]),
        (settings.providers, catalog.read_providers()[:, None]),
    )
    features = [CategoricalFeature.from_indices(indices) for is_enabled, indices in attributes if is_enabled]
    if settings.attributes:
        features += map(CategoricalFeature.from_indices, catalog.read_attribute_codes())
    return CategoricalFeature.concatenate_features(features, catalog.size).to_matrix()


def read_image_vectors(catalog: TrainingCatalog) -> tuple[np.ndarray, np.ndarray]:
    """Return each place's row index in the image vectors, and the vectors, whose row 0 is zero.

    Only finite vectors of the most common dimension are kept. A place without one has row index 0.
    """
    table = pq.read_table(catalog.directory / "images.parquet")
    table = table.filter(pc.match_substring_regex(table["vector"], VECTOR_PATTERN))
    components = pc.split_pattern_regex(pc.utf8_trim(table["vector"], "[] \t\r\n"), r"[,;|\s]+")
    dims = pc.list_value_length(components).to_numpy()
    vector_dim = int(np.bincount(dims, minlength=1).argmax())
    has_vector_dim = dims == vector_dim
    vectors = pc.list_flatten(components.filter(has_vector_dim)).cast("float32").to_numpy()
    vectors = vectors.reshape(np.count_nonzero(has_vector_dim), vector_dim)
    is_finite = np.isfinite(vectors).all(1)
    place_ids = table["place_id"].filter(has_vector_dim).filter(is_finite)
    if len(place_ids) < len(table):
        logger.warning(
            "%d places have a `vector` that is not %d finite numbers, and count as having none.",
            len(table) - len(place_ids),
            vector_dim,
        )
    row_indices = np.append(0, encode_categories(catalog.place_ids, place_ids.combine_chunks()))
    return row_indices, np.pad(vectors[is_finite], ((1, 0), (0, 0)))


def build_content_vectors(catalog: TrainingCatalog, settings: LatentSettings, rng: np.random.Generator) -> np.ndarray:
    """Return [places + 1, dim]: the concatenated PCA projections of each place's attributes, text and image.

    A text is represented by the TF-IDF-weighted mean of its word vectors.
    """
    max_dim = settings.content_width
    attributes = _build_attribute_matrix(catalog, settings)
    components = randomized_svd(attributes, min(max_dim + 1, *attributes.shape), random_state=0)[2].T
    modalities = [lambda places: attributes[places] @ components]
    texts = TokenizedTexts.from_catalog(catalog, settings)
    if texts:
        tfidf_weights = TfidfTransformer().fit_transform(texts.count_tokens())
        modalities.append(lambda places: tfidf_weights[places] @ texts.vectors)
    if settings.images:
        image_rows, image_vectors = read_image_vectors(catalog)
        modalities.append(lambda places: image_vectors[image_rows[places]])
    return np.hstack([_reduce_with_pca(get_rows, catalog.size, max_dim, rng) for get_rows in modalities])
