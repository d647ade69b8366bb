"""Pairwise encounter features: relative position, and closest point of approach (CPA)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tidetune.maritime.mfgcn.data.segments import GRID
from tidetune.maritime.mfgcn.data.sensors import (
    AIS_CHANNELS,
    AIS_FEATURES,
    PATH_POINTS,
    PATH_SPREAD,
    PATH_STEP,
    PATH_X,
    PATH_Y,
    POSITION,
    VELOCITY,
)

NEIGHBOR_RADIUS = 600.0
"""A ship whose predicted distance stays above this, in meters, is not a neighbor."""
MAX_NEIGHBORS = 6

_PAIRED_TRAITS = ("speed", "length", "beam", "lane_offset", "lane_drift", "report_gap")
ENCOUNTER_FEATURES = (
    "age",
    "own_age",
    "range",
    "ahead",
    "abeam",
    "closing_speed",
    "crossing_speed",
    "course_agreement",
    "straight_closest",
    "straight_closest_time",
    "straight_closest_in_horizon",
    "closest_in_horizon",
    "closest_on_grid",
    "pass_time",
    "pass_side",
    "pass_distance",
    "ahead_at_horizon_start",
    "ahead_at_horizon_end",
    "pass_spread",
    "own_pass_spread",
    *_PAIRED_TRAITS,
    *(f"own_{name}" for name in _PAIRED_TRAITS),
)


@dataclass(frozen=True)
class Fixes:
    """Each ship's latest AIS reading and its age in seconds. Points and vectors are complex."""

    values: np.ndarray
    age: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Fixes:
        return Fixes(self.values[rows], self.age[rows])

    @property
    def velocity(self) -> np.ndarray:
        return _to_complex(self.values[:, VELOCITY])

    def predict_linear(self, seconds: np.ndarray) -> np.ndarray:
        """Return [ship, time] positions `seconds` ahead, at constant course and speed."""
        elapsed = self.age[:, None] + seconds
        return _to_complex(self.values[:, POSITION])[:, None] + self.velocity[:, None] * elapsed

    def predict_path(self, seconds: np.ndarray) -> np.ndarray:
        """Return [ship, time] positions `seconds` ahead, along each ship's lane."""
        path = np.pad(self.values[:, PATH_X] + 1j * self.values[:, PATH_Y], ((0, 0), (1, 0)))
        displacement = _interpolate_rows(path, (self.age[:, None] + seconds) / PATH_STEP)
        return _to_complex(self.values[:, POSITION])[:, None] + displacement

    def predict_spread(self, seconds: np.ndarray) -> np.ndarray:
        point = ((self.age + seconds) / PATH_STEP - 1).clip(0, PATH_POINTS - 1)
        return _interpolate_rows(self.values[:, PATH_SPREAD], point[:, None])[:, 0]

    def get_channel(self, name: str) -> np.ndarray:
        return self.values[:, AIS_CHANNELS.index(name)]


def get_threat_times(horizon: Sequence[float]) -> np.ndarray:
    return np.linspace(horizon[0], horizon[1], 7, dtype=np.float32)


def compute_threat_distance(own: Fixes, other: Fixes, horizon: Sequence[float]) -> np.ndarray:
    """Minimum distance within `horizon`. Current range would favor ships that just passed."""
    times = get_threat_times(horizon)
    return np.abs(other.predict_path(times) - own.predict_path(times)).min(axis=1)


def compute_encounter_features(own: Fixes, other: Fixes, horizon: Sequence[float]) -> np.ndarray:
    """Return [pair, ENCOUNTER_FEATURES]. Distances are compressed to emphasize short ranges."""
    bounds = np.array(horizon, np.float32)
    path_times = np.linspace(0, PATH_POINTS * PATH_STEP, PATH_POINTS + 1, dtype=np.float32)
    horizon_times = np.arange(bounds[0], bounds[1] + 1, GRID, dtype=np.float32)

    heading = _normalize_vector(own.velocity)
    linear_offsets = other.predict_linear(path_times[[0, -1]]) - own.predict_linear(
        path_times[[0, -1]]
    )
    offset, rel_velocity = (
        linear_offsets[:, 0] / heading,
        (other.velocity - own.velocity) / heading,
    )
    linear_cpa, linear_tcpa, _ = _find_cpa(linear_offsets, path_times[[0, -1]])
    linear_horizon_cpa, _, _ = _find_cpa(
        other.predict_linear(bounds) - own.predict_linear(bounds), bounds
    )

    own_path = own.predict_path(path_times)
    path_cpa, pass_time, leg = _find_cpa(other.predict_path(path_times) - own_path, path_times)
    path_cpa = path_cpa / _normalize_vector(np.diff(own_path)[np.arange(len(leg)), leg])
    offsets = other.predict_path(horizon_times) - own.predict_path(horizon_times)
    horizon_cpa, _, _ = _find_cpa(offsets, horizon_times)
    features = {
        "age": other.age,
        "own_age": own.age,
        "range": _compress_distance(np.abs(offset)),
        "ahead": _compress_distance(offset.real),
        "abeam": _compress_distance(offset.imag),
        "closing_speed": -(rel_velocity / _normalize_vector(offset)).real,
        "crossing_speed": rel_velocity.imag,
        "course_agreement": (_normalize_vector(other.velocity) / heading).real,
        "straight_closest": _compress_distance(np.abs(linear_cpa)),
        "straight_closest_time": linear_tcpa,
        "straight_closest_in_horizon": _compress_distance(np.abs(linear_horizon_cpa)),
        "closest_in_horizon": _compress_distance(np.abs(horizon_cpa)),
        "closest_on_grid": _compress_distance(np.abs(offsets).min(axis=1)),
        "pass_time": pass_time,
        "pass_side": _compress_distance(path_cpa.imag),
        "pass_distance": _compress_distance(np.abs(path_cpa)),
        "ahead_at_horizon_start": _compress_distance((offsets[:, 0] / heading).real),
        "ahead_at_horizon_end": _compress_distance((offsets[:, -1] / heading).real),
        "pass_spread": other.predict_spread(pass_time),
        "own_pass_spread": own.predict_spread(pass_time),
        **{name: other.get_channel(name) for name in AIS_FEATURES},
        **{f"own_{name}": own.get_channel(name) for name in AIS_FEATURES},
    }
    return np.column_stack([features[name] for name in ENCOUNTER_FEATURES])


def _find_cpa(offsets: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the minimum of the piecewise-linear `offsets`, its time and its leg index."""
    start, delta = offsets[:, :-1], np.diff(offsets)
    fraction = (-(start * delta.conj()).real / (np.abs(delta) ** 2 + 1e-6)).clip(0, 1)
    nearest = start + fraction * delta
    rows, leg = np.arange(len(offsets)), np.abs(nearest).argmin(axis=1)
    return nearest[rows, leg], times[leg] + fraction[rows, leg] * np.diff(times)[leg], leg


def _interpolate_rows(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Interpolate each row of `points` at fractional `indices`, extrapolating the last leg."""
    leg = np.minimum(np.floor(indices), points.shape[1] - 2)
    index = leg.astype(np.intp) + points.shape[1] * np.arange(len(points))[:, None]
    start = points.ravel()[index]
    return start + (points.ravel()[index + 1] - start) * (indices - leg)


def _to_complex(pairs: np.ndarray) -> np.ndarray:
    return pairs[:, 0] + 1j * pairs[:, 1]


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    norm = np.abs(vector)
    return np.divide(vector, norm, out=np.ones_like(vector), where=norm > 1e-6)


def _compress_distance(meters: np.ndarray) -> np.ndarray:
    return np.arcsinh(meters / 50)
