"""Exact nearest-neighbor search in three dimensions.

SciPy orders the points. Its own search is not used, because the overhead of one call is several times this search.
"""

import numpy as np
from scipy.spatial import cKDTree

from dujour.ranking.kernels import Float64Matrix, Int64Vector, define_kernel

_MAX_LEAF_SIZE = 32
_MAX_DEPTH = 64


@define_kernel
def _find_nearest(
    points: Float64Matrix, leaf_starts: Int64Vector, boxes: Float64Matrix, queries: Float64Matrix, count: int
) -> np.ndarray:
    """Search depth-first, nearer child first, and skip each node whose box is farther than the last neighbor."""
    first_leaf = len(leaf_starts) - 1
    neighbors = np.zeros((count, len(queries)), np.int64)
    neighbor_distances = np.empty(count)  # Every distance is squared.
    node_stack = np.empty(_MAX_DEPTH, np.int64)

    def measure_to_box(node: int, query: int) -> float:
        distance = 0.0
        for axis in range(3):
            coordinate = queries[query, axis]
            distance += max(boxes[node, axis] - coordinate, coordinate - boxes[node, 3 + axis], 0.0) ** 2
        return distance

    for query in range(len(queries)):
        for rank in range(count):
            neighbor_distances[rank] = np.inf
        node_stack[0] = 1
        stack_size = 1
        while stack_size:
            stack_size -= 1
            node = node_stack[stack_size]
            if measure_to_box(node, query) >= neighbor_distances[-1]:
                continue
            if node < first_leaf:
                is_left_nearer = measure_to_box(2 * node, query) <= measure_to_box(2 * node + 1, query)
                node_stack[stack_size] = 2 * node + is_left_nearer
                node_stack[stack_size + 1] = 2 * node + 1 - is_left_nearer
                stack_size += 2
                continue
            for point in range(leaf_starts[node - first_leaf], leaf_starts[node - first_leaf + 1]):
                distance = 0.0
                for axis in range(3):
                    distance += (points[point, axis] - queries[query, axis]) ** 2
                rank = count - 1
                if distance >= neighbor_distances[rank]:
                    continue
                while rank and neighbor_distances[rank - 1] > distance:
                    neighbor_distances[rank] = neighbor_distances[rank - 1]
                    neighbors[rank, query] = neighbors[rank - 1, query]
                    rank -= 1
                neighbor_distances[rank] = distance
                neighbors[rank, query] = point
    return neighbors


class KdTree:
    """A balanced k-d tree over the `rows` of `positions` [n, 3], which must be finite.

    The root is node 1, and node `i` has the children `2 * i` and `2 * i + 1`, each with half of its points.
    """

    def __init__(self, positions: np.ndarray, rows: np.ndarray) -> None:
        self._rows = rows[cKDTree(positions[rows], _MAX_LEAF_SIZE // 2, compact_nodes=False).indices]
        self._points = positions[self._rows]
        starts = np.array([0, len(rows)])
        while np.diff(starts).max() > _MAX_LEAF_SIZE:
            starts = np.sort(np.append(starts, (starts[:-1] + starts[1:]) // 2))
        self._leaf_starts = starts
        leaf_count = len(starts) - 1
        self._boxes = np.zeros((2 * leaf_count, 6))  # each node's three minimums, then its three maximums
        lower = upper = self._points
        group_starts = starts[:-1]
        while len(rows) and len(group_starts):  # Each level's boxes enclose pairs of those below.
            lower, upper = np.minimum.reduceat(lower, group_starts), np.maximum.reduceat(upper, group_starts)
            self._boxes[len(lower) : 2 * len(lower)] = np.hstack([lower, upper])
            group_starts = np.arange(0, len(lower) - 1, 2)

    def find_nearest_rows(self, positions: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` rows nearest to each of `positions` [n, 3]: all first, then all second, and so on."""
        count = min(count, len(self._rows))
        if not count:
            return self._rows[:0]
        return self._rows.take(_find_nearest(self._points, self._leaf_starts, self._boxes, positions, count).ravel())
