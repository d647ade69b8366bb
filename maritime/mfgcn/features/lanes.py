"""A chart of traffic lanes, fitted to AIS tracks without labels.

On a winding river, the error of linear extrapolation after two minutes exceeds the warning
distance. The chart supplies the curvature.
"""

import base64
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from tidetune.maritime.mfgcn.data.sensors import PATH_POINTS, PATH_STEP, STALENESS
from tidetune.maritime.mfgcn.data.tracks import Tracks

_CELL_SIZE = 100.0
_SECTOR_COUNT = 8
_BANDWIDTH = 90.0
_METERS_PER_RADIAN = 250.0
"""Weight of course difference relative to position difference in the waypoint lookup."""
_NEIGHBOR_COUNT = 8
_MIN_TRAVEL = 400.0
"""Minimum weighted travel in meters for a lane to be `known`: two or three passages."""
_MAX_WAYPOINTS = 20_000
_OFFSET_DECAY = 0.95
"""Fraction of the cross-track offset retained per leg: ships revert to the centerline."""


@dataclass(frozen=True)
class Lane:
    """Lane properties at each queried position. Other fields are invalid where not `known`."""

    known: np.ndarray
    direction: np.ndarray
    offset: np.ndarray
    """Meters to port of the centerline."""
    spread: np.ndarray
    speed: np.ndarray


class LaneChart:
    """Rows of `waypoints` are x, y, course, spread, speed and meters traveled."""

    def __init__(self, waypoints: np.ndarray) -> None:
        self._waypoints = waypoints.astype("<f4")
        # Append a zero-travel sentinel row, which `KDTree.query` indexes for missing neighbors.
        padded = np.vstack([self._waypoints, np.zeros(6)]).T
        x, y, course, self._spread, self._speed, self._travel = padded
        self._position, self._direction = x + 1j * y, np.exp(1j * course)
        self._tree = KDTree(_embed_points(self._position, self._direction)[:-1])

    @classmethod
    def fit(cls, tracks: Tracks, mask: np.ndarray) -> LaneChart:
        """Fit a chart to the fixes selected by `mask`."""
        # Weighting by distance makes passages count equally, regardless of speed or report rate.
        travel = np.minimum(tracks.compute_report_gaps(), STALENESS["ais"]) * tracks.speed
        mask = mask & tracks.moving & (travel > 0)
        position, speed, travel = tracks.position[mask], tracks.speed[mask], travel[mask]
        direction = tracks.velocity[mask] / speed
        cell = _assign_cells(position, direction)
        total = np.bincount(cell, travel)

        def average_cells(values: np.ndarray) -> np.ndarray:
            return np.bincount(cell, values * travel) / total

        center = average_cells(position.real) + 1j * average_cells(position.imag)
        course = np.arctan2(average_cells(direction.imag), average_cells(direction.real))
        position -= center[cell]  # in place: there may be millions of fixes
        position *= np.exp(-1j * course)[cell]
        cross_track = position.imag
        columns = [
            center.real,
            center.imag,
            course,
            np.sqrt(average_cells(cross_track**2)),
            average_cells(speed),
        ]
        top_cells = np.sort(np.argsort(-total, kind="stable")[:_MAX_WAYPOINTS])
        return cls(np.column_stack([*columns, total])[top_cells])

    @classmethod
    def from_text(cls, text: str) -> LaneChart:
        return cls(np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, 6))

    def to_text(self) -> str:
        return base64.b64encode(self._waypoints.tobytes()).decode()

    def query_lane(self, position: np.ndarray, direction: np.ndarray) -> Lane:
        distance, indices = self._tree.query(
            _embed_points(position, direction), _NEIGHBOR_COUNT, distance_upper_bound=3 * _BANDWIDTH
        )
        weight = self._travel[indices] * np.exp(-0.5 * (distance / _BANDWIDTH) ** 2)
        travel = weight.sum(axis=1)
        weight /= travel[:, None] + 1e-9
        lane = _normalize_vector((weight * self._direction[indices]).sum(axis=1))
        # The chord of an arc bisects the courses at its endpoints.
        chord = _normalize_vector(self._direction[indices] + lane[:, None])
        offsets = ((position[:, None] - self._position[indices]) * chord.conj()).imag
        offset = (weight * offsets).sum(axis=1)
        variance = (offsets - offset[:, None]) ** 2 + self._spread[indices] ** 2
        spread = np.sqrt((weight * variance).sum(axis=1) + 1)
        speed = (weight * self._speed[indices]).sum(axis=1) + 1e-9
        return Lane(travel >= _MIN_TRAVEL, lane, offset, spread, speed)

    def predict_path(
        self, position: np.ndarray, velocity: np.ndarray
    ) -> tuple[Lane, np.ndarray, np.ndarray]:
        """Return the lane at `position`, and the [ship, point] displacement and spread along it.

        Outside charted lanes, a ship keeps its course.
        """
        speed, direction = np.abs(velocity), _normalize_vector(velocity)
        lane = initial = self.query_lane(position, direction)
        current, on_lane = position, initial.known
        path = np.empty((len(position), PATH_POINTS), complex)
        spread = np.empty(path.shape)
        for point in range(PATH_POINTS):
            direction = np.where(on_lane, lane.direction, direction)
            speed_ratio = np.where(on_lane, (lane.speed / initial.speed).clip(0.7, 1.4), 1)
            current = current + direction * speed * speed_ratio * PATH_STEP
            lane = self.query_lane(current, direction)
            on_lane = on_lane & lane.known
            spread_ratio = np.sqrt(lane.spread / initial.spread)
            target = initial.offset * _OFFSET_DECAY ** (point + 1) * spread_ratio
            current = current + np.where(on_lane, 1j * lane.direction * (target - lane.offset), 0)
            path[:, point] = current - position
            spread[:, point] = np.where(on_lane, lane.spread, np.nan)
        return initial, path, spread


def _assign_cells(position: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Return each fix's index among the occupied (grid cell, course sector) bins."""
    keys = np.floor(position.real / _CELL_SIZE).astype(np.int64) * 2**20
    keys += np.floor(position.imag / _CELL_SIZE).astype(np.int64)
    keys *= 2 * _SECTOR_COUNT
    keys += np.floor(np.angle(direction) / (2 * np.pi) % 1 * _SECTOR_COUNT).astype(np.int64)
    return np.unique(keys).searchsorted(keys)


def _embed_points(position: np.ndarray, direction: np.ndarray) -> np.ndarray:
    course = direction * _METERS_PER_RADIAN
    return np.column_stack([position.real, position.imag, course.real, course.imag])


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / (np.abs(vector) + 1e-12)
