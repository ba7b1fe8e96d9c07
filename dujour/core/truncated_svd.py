"""A truncated SVD of a sparse matrix, by randomized subspace iteration (Halko, Martinsson and Tropp 2011).

On sparse logs, scikit-learn's `randomized_svd` takes over twice as long, and its import a further second.
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

OVERSAMPLING_DIM = 16
MIN_RELATIVE_EIGENVALUE = 1e-5


def _orthonormalize_columns(matrix: np.ndarray) -> np.ndarray:
    """Orthonormalize through the Gram matrix, which is much faster than QR for a tall matrix. Drop null directions."""
    eigenvalues, eigenvectors = scipy.linalg.eigh((matrix.T @ matrix).astype(np.float64))
    keep_mask = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    return matrix @ (eigenvectors[:, keep_mask] / np.sqrt(eigenvalues[keep_mask])).astype(np.float32)


def compute_place_factors(
    matrix: sp.csr_array, dim: int, popularity_exponent: float, iteration_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return [places, dim]: the leading right singular vectors of `matrix` [users, places], padded with zeros.

    Each row is first divided by the square root of its sum, and each column by its sum to `popularity_exponent`.
    """
    row_scales = sp.diags_array(np.maximum(matrix.sum(1), 1) ** -0.5, dtype=np.float32)
    column_scales = sp.diags_array(np.maximum(matrix.sum(0), 1) ** -popularity_exponent, dtype=np.float32)
    matrix = (row_scales @ matrix @ column_scales).tocsr()
    basis = rng.standard_normal((matrix.shape[1], dim + OVERSAMPLING_DIM), np.float32)
    if matrix.nnz:
        for _ in range(iteration_count):
            basis = _orthonormalize_columns(matrix.T @ (matrix @ basis))
        projection = matrix @ basis
        _, eigenvectors = scipy.linalg.eigh(projection.T @ projection)
        basis = basis @ eigenvectors[:, ::-1]
    return np.pad(basis[:, :dim], ((0, 0), (0, max(0, dim - basis.shape[1]))))
