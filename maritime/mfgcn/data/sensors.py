"""Supported sensors, and the leading channels of every AIS reading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

STALENESS = {"ais": 30.0, "video": 0.1, "lidar": 0.1, "water": 3600.0}
"""Seconds after which each sensor's latest reading counts as missing."""

PATH_STEP = 30.0
PATH_POINTS = 5
PATH_TIMES = PATH_STEP * np.arange(1, PATH_POINTS + 1)


def _name_points(name: str) -> tuple[str, ...]:
    return tuple(f"{name}_{seconds:.0f}s" for seconds in PATH_TIMES)


# Units are meters and seconds, x east and y north. dx and dy are the predicted displacement from
# this fix along the lane; spread is the lane's cross-track standard deviation at that point.
GEOMETRY = ("x", "y", "vx", "vy", *_name_points("dx"), *_name_points("dy"), *_name_points("spread"))
AIS_FEATURES = (
    "speed",
    "turn",
    "acceleration",
    "report_gap",
    "length",
    "beam",
    "lane_offset",
    "lane_drift",
    "lane_spread",
)
AIS_CHANNELS = GEOMETRY + AIS_FEATURES

POSITION, VELOCITY = slice(0, 2), slice(2, 4)
PATH_X, PATH_Y, PATH_SPREAD = (
    slice(4 + index * PATH_POINTS, 4 + (index + 1) * PATH_POINTS) for index in range(3)
)


def stack_ais_channels(
    position: np.ndarray,
    velocity: np.ndarray,
    path: np.ndarray,
    spread: np.ndarray,
    traits: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return rows of `AIS_CHANNELS`. Points and vectors are complex: x + iy."""
    geometry = [position.real, position.imag, velocity.real, velocity.imag, path.real, path.imag]
    return np.column_stack([*geometry, spread, *(traits[name] for name in AIS_FEATURES)])


def describe_sensors(channels: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    """Return the `sensors` entry of a dataset's `info`."""
    return {
        sensor: {"channels": list(names), "staleness": STALENESS[sensor]}
        for sensor, names in channels.items()
    }
