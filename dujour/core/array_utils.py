"""Small NumPy operations on embedding matrices and score vectors."""

import numpy as np

EMPTY_INDICES = np.empty(0, np.int64)

_MIN_NORM = 1e-9


def l2_normalize(matrix: np.ndarray) -> np.ndarray:
    """Scale each row of `matrix` to unit L2 norm. A row of zeros stays zero."""
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), _MIN_NORM)


def top_k_indices(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` highest `scores` in descending order, omitting scores of minus infinity.

    Ties are broken by the lower index.
    """
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    is_candidate = scores >= threshold if threshold > -np.inf else scores > threshold
    candidate_indices = is_candidate.nonzero()[0]  # Array methods skip the Python wrappers of NumPy's functions.
    return candidate_indices[(-scores[candidate_indices]).argsort(kind="stable")[:k]]


def replace_elements(array: np.ndarray, indices: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array` whose first axis is extended with zeros to `length`, with `values` at `indices`."""
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    result[indices] = values
    return result
