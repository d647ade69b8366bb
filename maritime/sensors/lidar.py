"""Detect ships in a LiDAR scan with the paper's three filters: range, intensity and shape."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

_MIN_RETURN_HEIGHT = 0.4
"""Meters above the water; lower returns are waves and wake."""
_CELL_SIZE = 2.0
_MAX_CELL_GAP = 2
"""Maximum cell gap within a cluster, since returns are sparse at grazing angles."""
_MIN_POINTS = 20
_LENGTH_RANGE, _MAX_BEAM, _MAX_HEIGHT = (8.0, 400.0), 65.0, 75.0
_MIN_ASPECT_RATIO = 2.2
_MIN_HEIGHT_RATIO = 1 / 70
"""Minimum height-to-length ratio: accepts a laden barge and rejects a sandbank."""
_LOW_RETURN_HEIGHT = 3.0
"""A hull has returns below this height, or half its own, along most of its length. A bridge has
them only at its piers."""
_ANGLES = np.exp(1j * np.radians(np.arange(0, 90, 0.5)))
_MAX_FIT_POINTS = 400


@dataclass(frozen=True)
class LidarFilters:
    min_range: float = 2.0
    max_range: float = 300.0
    min_intensity: float = 0.1
    """Returns below this fraction of the scan's peak intensity are spray, rain or fog."""


@dataclass(frozen=True)
class Hull:
    """The visible part of a ship, in meters from the scanner. Points are complex: x + iy."""

    center: complex
    keel: complex
    """Unit vector along the longitudinal axis; its sign is arbitrary."""
    length: float
    beam: float
    height: float
    """Height of the highest point above the water."""
    point_count: int

    def extend_to_size(self, length: float, beam: float, expected_center: complex) -> Hull:
        """Return the hull extended to `length` and `beam`, where those exceed the observed size.

        The far side is self-occluded. Either end may also be occluded, so the center shifts along
        `keel` toward `expected_center`, as far as the observed extent permits.
        """
        extra_length, extra_beam = np.nan_to_num([length - self.length, beam - self.beam]).clip(0)
        axial_shift = np.clip(
            ((expected_center - self.center) / self.keel).real, -extra_length / 2, extra_length / 2
        )
        shift = complex(axial_shift, np.copysign(extra_beam / 2, (self.center / self.keel).imag))
        center = self.center + shift * self.keel
        return replace(
            self, center=center, length=self.length + extra_length, beam=self.beam + extra_beam
        )


def detect_ships(
    points: np.ndarray,
    intensity: np.ndarray | None,
    water_z: float,
    filters: LidarFilters,
    is_open_water: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> tuple[list[Hull], Counter[str]]:
    """Return the hulls in `points`, and the number of points that each filter dropped.

    The scanner is at the origin, z is up, and `water_z` is the surface. `is_open_water` takes
    positions and heights, and returns a mask that excludes banks and bridges.
    """
    dropped: Counter[str] = Counter()
    indices = np.arange(len(points))
    positions, height = points[:, 0] + 1j * points[:, 1], points[:, 2] - water_z

    def apply_filter(mask: np.ndarray, reason: str) -> np.ndarray:
        dropped[reason] += int((~mask).sum())
        return indices[mask]

    distance = np.linalg.norm(points, axis=1)
    indices = apply_filter(
        (distance >= filters.min_range) & (distance <= filters.max_range), "out of range"
    )
    if intensity is not None and len(indices):
        # Use a percentile, since one retroreflector would dominate the maximum.
        peak = np.percentile(intensity[indices], 99)
        indices = apply_filter(~(intensity[indices] < filters.min_intensity * peak), "weak echoes")
    indices = apply_filter(height[indices] > _MIN_RETURN_HEIGHT, "at or below the water")
    if is_open_water:
        indices = apply_filter(
            is_open_water(positions[indices], height[indices]), "on a bank or bridge"
        )
    hulls = [
        _fit_hull(positions[rows], height[rows]) for rows in _cluster_points(positions, indices)
    ]
    ships = [hull for hull in hulls if hull]
    dropped["not shaped like a ship"] = len(indices) - sum(ship.point_count for ship in ships)
    return ships, +dropped


def _cluster_points(positions: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Return the point indices of each connected component of occupied grid cells."""
    if not len(indices):
        return []
    cells = np.floor(
        np.stack([positions[indices].real, positions[indices].imag]) / _CELL_SIZE
    ).astype(int)
    cells -= cells.min(axis=1, keepdims=True)
    occupied = np.zeros(cells.max(axis=1) + _MAX_CELL_GAP, bool)
    occupied[tuple(cells)] = True
    dilated = ndimage.maximum_filter(occupied, _MAX_CELL_GAP)
    labels = ndimage.label(dilated, np.ones((3, 3)))[0][tuple(cells)]
    order = np.argsort(labels, kind="stable")
    groups = np.split(indices[order], np.flatnonzero(np.diff(labels[order])) + 1)
    return [rows for rows in groups if len(rows) >= _MIN_POINTS]


def _fit_hull(positions: np.ndarray, height: np.ndarray) -> Hull | None:
    keel = _estimate_orientation(positions[:: 1 + len(positions) // _MAX_FIT_POINTS])
    if np.ptp((positions / keel).imag) > np.ptp((positions / keel).real):
        keel *= 1j
    local = positions / keel
    length, beam = float(np.ptp(local.real)), float(np.ptp(local.imag))
    top = float(np.partition(height, -3)[-3])  # third highest, to reject outliers
    is_valid = _LENGTH_RANGE[0] <= length <= _LENGTH_RANGE[1] and beam <= min(
        _MAX_BEAM, length / _MIN_ASPECT_RATIO
    )
    bins = (local.real - local.real.min()) // (2 * _CELL_SIZE)
    low_fraction = len(np.unique(bins[height < max(_LOW_RETURN_HEIGHT, top / 2)])) / len(
        np.unique(bins)
    )
    if (
        not is_valid
        or low_fraction < 0.5
        or not _MIN_HEIGHT_RATIO * length < top < min(_MAX_HEIGHT, length)
    ):
        return None
    center = complex(local.real.min() + length / 2, local.imag.min() + beam / 2) * keel
    return Hull(center, keel, length, beam, top, len(positions))


def _estimate_orientation(positions: np.ndarray) -> complex:
    """Return the orientation of the rectangle whose edges are closest to `positions`.

    A scanner sees two sides of a hull, an L shape, and the minimum-area rectangle of an L often
    aligns with its diagonal.
    """
    rotated = (positions - positions.mean())[None, :] / _ANGLES[:, None]
    edge_distances = [
        np.minimum(axis - axis.min(axis=1, keepdims=True), axis.max(axis=1, keepdims=True) - axis)
        for axis in (rotated.real, rotated.imag)
    ]
    return complex(_ANGLES[(1 / np.minimum(*edge_distances).clip(0.1)).sum(axis=1).argmax()])
