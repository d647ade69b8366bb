"""Real or simulated AIS tracks, and the 12 features computed from them.

No function here receives the ship type or anomaly, so no feature can leak either.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tidetune.core.errors import InputError

# Each feature is divided by its full-scale value below, so that all have comparable ranges.
AIS_FEATURES = {
    "signal_present": 1,
    "speed": 30,  # knots
    "course_sin": 1,
    "course_cos": 1,
    "drift": 30,  # degrees from the course to the heading
    "rate_of_turn": 60,  # degrees per minute
    "speed_spread": 5,  # knots
    "acceleration": 5,  # knots per minute
    "straightness": 1,
    "time_since_report": 12,  # log(1 + seconds)
    "under_way": 1,
    "shore_distance": 100,  # km
}
MOVING_KNOTS = (2, 50)
MAX_REPORTS = 8
MIN_REPORTS = 3
MAX_HISTORY_SECONDS = 900
UNDER_WAY_STATUSES = (0, 8)  # using engine, and sailing

# A track is an array [report, field], oldest report first. Heading and status may be NaN.
FIELDS = ("time", "sog", "cog", "heading", "status")


@dataclass(frozen=True)
class Vessel:
    """`reports` is a track of all the reports in which the vessel was moving."""

    digest: str
    reports: np.ndarray

    def sample_track(self, rng: np.random.Generator) -> np.ndarray:
        end = rng.integers(min(len(self.reports), MIN_REPORTS), len(self.reports) + 1)
        track = self.reports[max(0, end - MAX_REPORTS) : end]
        return track[track[-1, 0] - track[:, 0] <= MAX_HISTORY_SECONDS]


def read_vessels(
    paths: Sequence[Path], options: Mapping[str, Any]
) -> tuple[list[Vessel], dict[str, int]]:
    """Return the moving vessels in the logs at `paths`, and dropped report counts by reason."""
    from tidetune.maritime.ais import read_ais  # slow to import, and only needed for real logs

    log = read_ais(paths, need_times=False, **options)
    reports = np.stack([log.positions[field].to_numpy() for field in FIELDS], axis=1)
    _, speed, course, _, _ = reports.T
    is_moving = (speed >= MOVING_KNOTS[0]) & (speed <= MOVING_KNOTS[1]) & np.isfinite(course)
    if not is_moving.any():
        raise InputError(
            f"No vessel in {', '.join(map(str, paths))} reports a course and a speed of at least "
            f"{MOVING_KNOTS[0]} knots. Give a log of moving vessels, or leave out --ais."
        )
    names = log.positions["vessel"].filter(is_moving).combine_chunks().dictionary_encode()
    tracks = np.split(reports[is_moving], 1 + np.flatnonzero(np.diff(names.indices.to_numpy())))
    vessels = [
        Vessel(hashlib.sha256(name.encode()).hexdigest(), track)
        for name, track in zip(names.dictionary.to_pylist(), tracks, strict=True)
    ]
    return vessels, dict(log.dropped)


def has_history(track: np.ndarray) -> bool:
    return len(track) >= MIN_REPORTS and track[-1, 0] > track[0, 0]


def simulate_track(rng: np.random.Generator, last_report: np.ndarray | None = None) -> np.ndarray:
    """Return a synthetic track that ends at `last_report`, if one is given."""
    if last_report is None:
        status = 0 if rng.random() < 0.9 else 15
        last_report = np.array([0, rng.triangular(4, 12, 22), 0, rng.normal(0, 3), status])
    _, speed, course, heading, status = last_report
    time = np.cumsum(rng.choice([6, 10, 30, 70]) * rng.uniform(0.7, 1.5, MAX_REPORTS))
    minutes = (time - time[-1]) / 60
    speed_delta = rng.normal(0, 0.1) * minutes + rng.normal(0, 0.12, MAX_REPORTS)
    course_delta = rng.laplace(0, 2) * minutes + rng.normal(0, 0.8, MAX_REPORTS)
    course_delta -= course_delta[-1]
    speeds = (speed + speed_delta - speed_delta[-1]).clip(0.5)
    statuses = np.full(MAX_REPORTS, status)
    return np.stack([time, speeds, course + course_delta, heading + course_delta, statuses], axis=1)


def compute_track_features(
    track: np.ndarray, course: float, shore_km: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the features of `track`, rotated to end on `course`, with 1 to 5% jitter."""
    time, speeds, courses, headings, statuses = track.T
    minutes = max(time[-1] - time[0], 1) / 60
    drift = np.nan_to_num(_wrap_degrees(headings[-1] - courses[-1]))
    jitter = rng.uniform(0.01, 0.05)
    bearing = np.radians(course) + rng.uniform(-jitter, jitter)
    measurements = [
        speeds[-1],
        drift,
        _wrap_degrees(np.diff(courses)).sum() / minutes,
        speeds.std(),
        (speeds[-1] - speeds[0]) / minutes,
        shore_km,
    ]
    speed, drift, turn_rate, speed_std, acceleration, shore = measurements * rng.normal(
        1, jitter, 6
    )
    return _build_feature_vector(
        signal_present=1,
        speed=speed,
        course_sin=np.sin(bearing),
        course_cos=np.cos(bearing),
        drift=drift,
        rate_of_turn=turn_rate,
        speed_spread=speed_std,
        acceleration=acceleration,
        straightness=np.abs(np.exp(1j * np.radians(courses)).mean()),
        time_since_report=np.log1p(rng.random() * (time[-1] - time[-2])),
        under_way=statuses[-1] in UNDER_WAY_STATUSES,
        shore_distance=shore,
    )


def sample_dark_vessel_features(shore_km: float, rng: np.random.Generator) -> np.ndarray:
    """Return the features of a vessel whose last report is 30 minutes to 24 hours old."""
    return _build_feature_vector(
        speed=abs(rng.normal(0, 0.1)),
        straightness=1,
        time_since_report=rng.uniform(np.log(1800), np.log(86_400)),
        shore_distance=shore_km,
    )


def _build_feature_vector(**features: float) -> np.ndarray:
    scaled_values = [
        features.get(name, 0) / full_scale for name, full_scale in AIS_FEATURES.items()
    ]
    return np.array(scaled_values, np.float32).clip(-1, 1)


def _wrap_degrees(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180
