"""Local stereographic projection in meters. Points and directions are complex: east + i north."""

import numpy as np
from numpy.typing import ArrayLike
from pyproj import Geod, Proj


class LocalProjection:
    def __init__(self, lat: float, lon: float) -> None:
        self._proj = Proj(proj="stere", lat_0=lat, lon_0=lon, ellps="WGS84")

    def project_points(self, lon: ArrayLike, lat: ArrayLike) -> np.ndarray:
        x, y = self._proj(np.asarray(lon), np.asarray(lat))
        return np.asarray(x + 1j * y)

    def unproject_points(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the longitudes and latitudes of `points`."""
        return self._proj(np.real(points), np.imag(points), inverse=True)

    def project_bearings(
        self, lon: ArrayLike, lat: ArrayLike, bearing: ArrayLike, points: ArrayLike
    ) -> np.ndarray:
        """Convert the compass `bearing` at `points` to radians from grid east.

        Grid north deviates from true north away from the projection center.
        """
        ahead_lon, ahead_lat, _ = Geod(ellps="WGS84").fwd(lon, lat, bearing, np.ones(np.shape(lat)))
        return np.angle(self.project_points(ahead_lon, ahead_lat) - points)
