"""Ray casting against upright boxes, independent of the sensor readers that it tests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Solid:
    center: complex
    axis: complex
    length: float
    width: float
    bottom: float
    top: float
    color: tuple[int, int, int]

    def get_corners(self) -> np.ndarray:
        """Return the eight corners as [corner, (x, y, z)]."""
        signs = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]) / 2
        footprint = self.center + self.axis * (
            signs.real * self.length + 1j * signs.imag * self.width
        )
        return np.array([(p.real, p.imag, z) for p in footprint for z in (self.bottom, self.top)])


def cast_rays(
    origin: complex,
    elevation: float,
    bearings: np.ndarray,
    slopes: np.ndarray,
    solids: Sequence[Solid],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's horizontal distance to its first hit, and the index of that solid.

    `bearings` are unit vectors. `slopes` and both results are [bearing, slope]. A miss is inf, -1.
    """
    distance, hit = np.full(slopes.shape, np.inf), np.full(slopes.shape, -1)
    for index, solid in enumerate(solids):
        start, step = (origin - solid.center) / solid.axis, bearings / solid.axis
        along = _intersect_slab(start.real, step.real, solid.length / 2)
        across = _intersect_slab(start.imag, step.imag, solid.width / 2)
        t_enter, t_exit = np.maximum(along[0], across[0]), np.minimum(along[1], across[1])
        rows = np.flatnonzero((t_enter < t_exit) & (t_exit > 0))
        center, half_extent = (solid.top + solid.bottom) / 2, (solid.top - solid.bottom) / 2
        first, last = _intersect_slab(elevation - center, slopes[rows], half_extent)
        first, last = np.maximum(first, t_enter[rows, None]), np.minimum(last, t_exit[rows, None])
        nearer = (first > 0) & (first < last) & (first < distance[rows])
        distance[rows] = np.where(nearer, first, distance[rows])
        hit[rows] = np.where(nearer, index, hit[rows])
    return distance, hit


def _intersect_slab(
    start: float, step: np.ndarray, half_extent: float
) -> tuple[np.ndarray, np.ndarray]:
    step = np.where(step == 0, 1e-12, step)
    t0, t1 = (-half_extent - start) / step, (half_extent - start) / step
    return np.minimum(t0, t1), np.maximum(t0, t1)
