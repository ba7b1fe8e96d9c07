"""Positions on the Earth."""

import numpy as np

EARTH_RADIUS_KM = 6371

Point = tuple[float, float]  # latitude and longitude, in degrees


def to_unit_vectors(lat: np.ndarray | float, lon: np.ndarray | float) -> np.ndarray:
    """Convert degrees to 3D unit vectors, whose dot product is the cosine of the angle between two points.

    A missing coordinate gives NaN.
    """
    lat, lon = np.radians(lat), np.radians(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)
