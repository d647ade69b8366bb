"""Ship states resampled on a regular time grid, and a spatial search for nearby pairs."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.spatial import KDTree

from tidetune.maritime.mfgcn.data.segments import LABEL_GRID
from tidetune.maritime.mfgcn.data.sensors import STALENESS
from tidetune.maritime.mfgcn.data.tracks import Tracks

_MIN_EXTENT = 100.0


@dataclass(frozen=True)
class Grid:
    """`fix` and `age` are [ship, instant]."""

    tracks: Tracks
    vessels: np.ndarray
    times: np.ndarray
    fix: np.ndarray
    """Index in `tracks` of the latest fix, or -1 if it is stale or absent."""
    age: np.ndarray

    @classmethod
    def from_tracks(cls, tracks: Tracks, start: int, end: int, step: int = LABEL_GRID) -> Grid:
        """Resample [`start`, `end`). `tracks` must include fixes that are fresh at `start`."""
        times = np.arange(start, end, step)
        vessels, ship = np.unique(tracks.vessel, return_inverse=True)
        first = np.ceil((tracks.time - start) / step).clip(0, len(times)).astype(np.intp)
        latest = np.full((len(vessels), len(times) + 1), -1, np.int32)
        np.maximum.at(
            latest.ravel(), ship * latest.shape[1] + first, np.arange(len(ship), dtype=np.int32)
        )
        latest = np.maximum.accumulate(latest[:, :-1], axis=1)
        age = times - tracks.time[latest]
        return cls(tracks, vessels, times, np.where(age <= STALENESS["ais"], latest, -1), age)

    def gather(self, values: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
        """Map per-fix `values` to [ship, instant], with `fill_value` where no fix is fresh."""
        return np.append(values, np.array(fill_value, values.dtype))[self.fix]

    @property
    def moving(self) -> np.ndarray:
        return self.gather(self.tracks.moving, False)

    def predict_positions(self) -> np.ndarray:
        """Return dead-reckoned positions: at 8 m/s, a 30-second-old fix is off by 240 m."""
        return self.gather(self.tracks.position) + self.tracks.velocity[self.fix] * self.age


def find_nearby_pairs(
    points: np.ndarray, is_own: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted pairs of an `is_own` ship and each ship that may come within `radius`.

    `points` is [ship, point], NaN where unknown. Comparing bounding boxes over a whole slot leaves
    a few pairs per ship, whereas a search at each instant costs hundreds.
    """
    known = np.isfinite(points.real)
    ships, parts = (
        np.flatnonzero(known.any(axis=1)),
        (points.real, np.where(known, points.imag, np.nan)),
    )
    low, high = (
        np.column_stack([ufunc.reduce(part, axis=1)[ships] for part in parts])
        for ufunc in (np.fmin, np.fmax)
    )
    center, half_size, own_mask = (low + high) / 2, (high - low) / 2, is_own[ships]
    # The ship with the larger `extent` finds the pair, so a fast ship widens only its own query.
    extent = np.maximum(half_size.max(axis=1, initial=0), _MIN_EXTENT * own_mask)
    queries = np.flatnonzero(extent >= _MIN_EXTENT)
    matches = KDTree(center).query_ball_point(
        center[queries], 2 * extent[queries] + radius, p=np.inf
    )
    source = np.repeat(queries, list(map(len, matches)))
    other = np.fromiter(chain.from_iterable(matches), int, len(source))
    gap = (np.abs(center[source] - center[other]) - half_size[source] - half_size[other]).clip(0)
    near = (source != other) & (np.hypot(*gap.T) <= radius)
    own, other = np.append(source[near], other[near]), np.append(other[near], source[near])
    keys = np.unique((ships[own] * len(points) + ships[other])[own_mask[own]])
    return np.divmod(keys, len(points))
