"""Distances to places, and radius search over their positions."""

import numpy as np

from dujour.core.geography import EARTH_RADIUS_KM, Point, to_unit_vectors
from dujour.recommend.row_sets import RowOrder, RowSet


def compute_distance_decay(distances_km: np.ndarray) -> np.ndarray:
    """Return the factor by which distance reduces the probability of a visit: 1 / (1 + km) ** 2."""
    return 1 / (1 + distances_km) ** 2


class GeoIndex:
    """The positions of the catalog's rows, in degrees. A place with no position has NaN."""

    def __init__(self, latitudes: np.ndarray, longitudes: np.ndarray) -> None:
        self._positions = to_unit_vectors(latitudes, longitudes)
        self._latitude_order = RowOrder(np.argsort(latitudes), len(latitudes))
        self._sorted_latitudes = latitudes[self._latitude_order.rows]
        self._sorted_positions = self._positions[self._latitude_order.rows]
        self.has_positions = not np.isnan(self._positions[:, 0]).all()

    def compute_distances_km(self, rows: np.ndarray, point: Point) -> np.ndarray:
        """Return the great-circle distance from `point` to each of `rows`, or NaN for a row with no position."""
        chord_lengths = np.linalg.norm(self._positions[rows] - to_unit_vectors(*point), axis=1)
        return np.asarray(2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chord_lengths / 2, 1)))

    def find_rows_within_radius(self, point: Point, radius_km: float, allowed_rows: RowSet | None = None) -> np.ndarray:
        """Return the `allowed_rows`, by default all, within `radius_km` of `point`, in ascending order of latitude."""
        angle = min(radius_km / EARTH_RADIUS_KM, np.pi)
        latitude_bounds = point[0] + np.degrees([-angle, angle]) * (1 + 1e-9)
        start, stop = self._sorted_latitudes.searchsorted(latitude_bounds).tolist()
        band = self._latitude_order.select_ranks(start, stop, allowed_rows)
        # `take` gathers rows several times faster than an index expression does.
        positions = self._sorted_positions[band] if isinstance(band, slice) else self._sorted_positions.take(band, 0)
        is_within_radius = positions @ to_unit_vectors(*point) >= np.cos(angle) - 1e-15
        if isinstance(band, slice):
            return np.asarray(self._latitude_order.rows[band][is_within_radius])
        return np.asarray(self._latitude_order.rows[band[is_within_radius]])
