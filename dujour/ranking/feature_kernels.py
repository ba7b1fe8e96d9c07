"""The loops behind the features of `features.py`. Each returns a float32 array [features, candidates]."""

import math

import numpy as np

from dujour.ranking.kernels import (
    Float32Matrix,
    Float32Vector,
    Float64Matrix,
    Float64Vector,
    Int32Matrix,
    Int64Vector,
    define_kernel,
)

DENSITY_BANDWIDTHS_KM = (0.2, 1.0, 5.0)


@define_kernel
def compute_category_affinities(
    categories: Int32Matrix, category_shares: Float64Vector, liked_rows: Int64Vector, rows: Int64Vector
) -> np.ndarray:
    """Return the sum of the shares of the user's likes in each candidate's categories, and their highest lift."""
    like_shares = np.zeros(len(category_shares), np.float32)
    for row in liked_rows:
        for slot in range(categories.shape[1]):
            like_shares[categories[row, slot]] += 1
    like_shares[0] = 0  # The index 0 is padding.
    values = np.zeros((2, len(rows)), np.float32)
    for index, row in enumerate(rows):
        for slot in range(categories.shape[1]):
            category = categories[row, slot]
            like_share = like_shares[category] / (len(liked_rows) + 1)
            values[0, index] += like_share
            values[1, index] = max(values[1, index], like_share / (category_shares[category] + 1e-3))
    return values


@define_kernel
def compute_factor_similarities(
    factors: Float32Matrix, model_rows: Int64Vector, liked_rows: Int64Vector, rows: Int64Vector
) -> np.ndarray:
    """Return the cosine between each candidate's `factors` and the sum of the liked places', or NaN if one is zero."""
    dim = factors.shape[1]
    user_factors = np.zeros(dim, np.float32)
    for row in liked_rows:
        for column in range(dim):
            user_factors[column] += factors[model_rows[row] + 1, column]
    user_norm = math.sqrt(np.sum(user_factors * user_factors))
    values = np.full((1, len(rows)), np.nan, np.float32)
    for index, row in enumerate(rows):
        product = squared_norm = np.float32(0)
        for column in range(dim):
            factor = factors[model_rows[row] + 1, column]
            product += factor * user_factors[column]
            squared_norm += factor * factor
        if squared_norm > 0 and user_norm > 0:
            values[0, index] = product / (math.sqrt(squared_norm) * user_norm)
    return values


@define_kernel
def compute_distances(
    positions: Float64Matrix,
    last_row: int,
    frequent_rows: Int64Vector,
    frequent_weights: Float32Vector,
    rows: Int64Vector,
) -> np.ndarray:
    """Return the kilometers to `last_row`, to the first and to the nearest of `frequent_rows`, then their densities.

    `frequent_rows` must have positions, and must not be empty.
    """
    count = len(rows)
    x, y, z = np.empty(count), np.empty(count), np.empty(count)
    for index, row in enumerate(rows):
        x[index], y[index], z[index] = positions[row, 0], positions[row, 1], positions[row, 2]
    squared_km = np.empty(count, np.float32)

    def measure_from(row: int) -> None:
        origin_x, origin_y, origin_z = positions[row, 0], positions[row, 1], positions[row, 2]
        for index in range(count):
            squared_km[index] = (x[index] - origin_x) ** 2 + (y[index] - origin_y) ** 2 + (z[index] - origin_z) ** 2

    values = np.zeros((3 + len(DENSITY_BANDWIDTHS_KM), count), np.float32)
    for feature, row in enumerate((last_row, frequent_rows[0], frequent_rows[0])):
        measure_from(row)
        for index in range(count):
            values[feature, index] = squared_km[index]
    total_weight = 0.0
    for anchor, row in enumerate(frequent_rows):
        measure_from(row)
        for index in range(count):
            values[2, index] = squared_km[index] if squared_km[index] < values[2, index] else values[2, index]
        weight = math.sqrt(frequent_weights[anchor]) + 1e-6
        total_weight += weight
        for feature, bandwidth in enumerate(DENSITY_BANDWIDTHS_KM, 3):
            numerator, squared_bandwidth = np.float32(weight * bandwidth**2), np.float32(bandwidth**2)
            for index in range(count):
                values[feature, index] += numerator / (squared_bandwidth + squared_km[index])
    for feature in range(len(values)):
        for index in range(count):
            value = values[feature, index]
            values[feature, index] = math.sqrt(value) if feature < 3 else value / total_weight
    return values


@define_kernel
def compute_revisits(
    sums: Float32Matrix,
    last_entries: Int64Vector,
    visit_times: Float64Vector,
    time: float,
    liked_columns: Int64Vector,
    columns: Int64Vector,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's `sums` and their shares; and the seconds and visits since its last visit, and its like.

    `sums` and `last_entries` are those of `RankingQuery.own_places`, and `columns` and `liked_columns` index them.
    """
    weighting_count, column_count = sums.shape
    totals = np.zeros(weighting_count)
    for weighting in range(weighting_count):
        for column in range(column_count):
            totals[weighting] += sums[weighting, column]
    is_liked = np.zeros(column_count)
    for column in liked_columns:
        is_liked[column] = 1
    counts = np.zeros((2 * weighting_count, len(columns)), np.float32)
    values = np.zeros((3, len(columns)), np.float32)
    for index, column in enumerate(columns):
        if column < 0:
            values[0, index] = values[1, index] = np.nan
            continue
        for weighting in range(weighting_count):
            counts[weighting, index] = sums[weighting, column]
            counts[weighting_count + weighting, index] = sums[weighting, column] / (totals[weighting] + 0.5)
        values[0, index] = time - visit_times[last_entries[column]]
        values[1, index] = len(visit_times) - 1 - last_entries[column]
        values[2, index] = is_liked[column]
    return counts, values


@define_kernel
def compute_retriever_scores(
    vectors: Float32Matrix,
    mean: Float32Vector,
    covariance: Float32Matrix,
    embedding: Float32Vector,
    model_rows: Int64Vector,
) -> np.ndarray:
    """Return the centered score, and its z-score with and without the prior, which is the last column of `vectors`."""
    prior = len(embedding) - 1
    variance = variance_without_prior = 0.0
    for row in range(len(embedding)):
        product = np.float32(0)
        for column in range(prior):
            product += covariance[row, column] * embedding[column]
        variance += embedding[row] * (product + covariance[row, prior] * embedding[prior])
        variance_without_prior += embedding[row] * product * (row < prior)
    values = np.zeros((3, len(model_rows)), np.float32)
    for index, row in enumerate(model_rows):
        affinity = np.float32(0 if row >= 0 else np.nan)
        for column in range(prior):
            affinity += (vectors[row, column] - mean[column]) * embedding[column]
        score = affinity + (vectors[row, prior] - mean[prior]) * embedding[prior]
        values[0, index] = score
        values[1, index] = score / math.sqrt(abs(variance) + 1e-6)
        values[2, index] = affinity / math.sqrt(abs(variance_without_prior) + 1e-6)
    return values
