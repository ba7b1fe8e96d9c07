"""The similarity of two places, by which lists are diversified and explained."""

from collections.abc import Sequence

import numpy as np

from dujour.core.array_utils import l2_normalize
from dujour.recommend.catalog import Catalog
from dujour.recommend.recommender import Recommender


def _encode_categories(catalog: Catalog, rows: Sequence[int]) -> np.ndarray:
    """Return a multi-hot matrix of shape [row, category], over the categories that occur in `rows`."""
    category_lists = [(summary["category"] or "").split("|") for summary in catalog.get_place_summaries(rows)]
    distinct_categories = {category for categories in category_lists for category in categories if category}
    column_by_category = {category: index for index, category in enumerate(distinct_categories)}
    multi_hot = np.zeros((len(rows), len(column_by_category)), np.float32)
    for index, categories in enumerate(category_lists):
        multi_hot[index, [column_by_category[category] for category in categories if category]] = 1
    return multi_hot


def compute_similarity(recommender: Recommender, rows: Sequence[int], other_rows: Sequence[int]) -> np.ndarray:
    """Return similarities from 0 to 1 between catalog rows, of shape [len(rows), len(other_rows)].

    Half of each value is the cosine of the place embeddings, and half is the cosine of the category vectors.
    """
    all_rows = [*rows, *other_rows]
    representations = [l2_normalize(_encode_categories(recommender.catalog, all_rows))]
    if recommender.model:
        model_rows = recommender.model_rows[all_rows]
        embeddings = l2_normalize(recommender.model.place_vectors[model_rows, :-1])
        representations.append(embeddings * (model_rows >= 0)[:, None])
    row_count = len(rows)
    cosines = (np.maximum(vectors[:row_count] @ vectors[row_count:].T, 0) for vectors in representations)
    return np.asarray(sum(cosines) / 2)
