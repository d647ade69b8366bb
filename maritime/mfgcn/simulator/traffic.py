"""Ship dynamics: inertia, following, overtaking, head-on encounters and attention lapses."""

from dataclasses import dataclass

import numpy as np

from tidetune.maritime.mfgcn.data.segments import DURATION, HISTORY, HORIZON
from tidetune.maritime.mfgcn.simulator.waterway import SceneBatch, Waterway

TIMES = np.arange(-HISTORY - 40, DURATION + HORIZON[1] + 1)
"""Simulation times in seconds. A segment starts at 0, with the own ship near `along` = 0."""
OWN, ONCOMING, LEADER, SECOND_ONCOMING = range(4)
HEADING = np.array([1, -1, 1, -1])
"""Each ship's direction of travel along the fairway, +1 or -1."""

_LOOK_AHEAD, _STEERING_LAG, _YAW_LAG, _ENGINE_LAG = 70.0, 9.0, 4.0, 25.0
_FOLLOWING_GAP = 70.0


@dataclass(frozen=True)
class Fleet(SceneBatch):
    """Ship dimensions and behavior parameters, as [scene, ship]."""

    present: np.ndarray
    length: np.ndarray
    beam: np.ndarray
    height: np.ndarray
    """Air draft, with the wheelhouse raised."""
    start_position: np.ndarray
    """The `along` position at time 0, assuming constant `cruise_speed`."""
    cruise_speed: np.ndarray
    lane_fraction: np.ndarray
    """Lane position, as a fraction of the distance from the centerline to the left edge."""
    overtakes: np.ndarray
    lapse_start: np.ndarray
    lapse_end: np.ndarray
    lapse_drift: np.ndarray
    """Leftward drift in m/s during a lapse, in which the ship ahead is also ignored."""
    lowering_distance: np.ndarray
    """The distance before the bridge at which the ship starts to lower its wheelhouse."""


@dataclass(frozen=True)
class Motion(SceneBatch):
    """The ground truth, as [scene, ship, time]."""

    along: np.ndarray
    across: np.ndarray
    speed: np.ndarray
    relative_heading: np.ndarray
    """The heading relative to the fairway in radians, positive toward increasing `across`."""
    height: np.ndarray


def simulate_motion(rng: np.random.Generator, waterway: Waterway, fleet: Fleet) -> Motion:
    shape = fleet.cruise_speed.shape
    along = fleet.start_position + HEADING * fleet.cruise_speed * TIMES[0]
    across = waterway.get_lane_offset(along, fleet.lane_fraction)
    speed, angle, yaw = fleet.cruise_speed, np.zeros(shape), np.zeros(shape)
    steering_noise, speed_noise = rng.normal(size=(2, *shape))
    states = np.empty((4, len(TIMES), *shape))
    for index, time in enumerate(TIMES):
        states[:, index] = along, across, speed, angle
        lapsing = (fleet.lapse_start <= time) & (time < fleet.lapse_end)
        fraction, target_speed = _compute_maneuvers(fleet, along, lapsing[:, OWN])
        # Steering and throttle noise: unit-variance AR(1) with a time constant of about 1 min.
        steering_noise, speed_noise = 0.985 * np.array(
            [steering_noise, speed_noise]
        ) + 0.17 * rng.normal(size=(2, *shape))
        target = (
            waterway.get_lane_offset(along + HEADING * _LOOK_AHEAD, fraction) + 2.5 * steering_noise
        )
        target += lapsing * fleet.lapse_drift * (time - fleet.lapse_start)

        target_angle = np.arctan((target - across) / _LOOK_AHEAD).clip(-0.25, 0.25)
        yaw = yaw + ((target_angle - angle) / _STEERING_LAG - yaw) / _YAW_LAG
        angle = angle + yaw
        speed = speed + (target_speed * (1 + 0.03 * speed_noise) - speed) / _ENGINE_LAG
        across = across + speed * np.sin(angle)
        along = along + HEADING * speed * np.cos(angle) / (
            1 - waterway.get_curvature(along) * across
        )
    along, across, speed, angle = states.transpose(0, 2, 3, 1)
    to_bridge = (waterway.bridge[:, :, None] - along) * HEADING[:, None]
    height_reduction = 1.5 * ((fleet.lowering_distance[:, :, None] - to_bridge) / 80).clip(0, 1)
    return Motion(along, across, speed, angle, fleet.height[:, :, None] - height_reduction)


def _compute_maneuvers(
    fleet: Fleet, along: np.ndarray, lapsing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return lane fractions and target speeds, with the own ship overtaking or following."""
    fraction, speed = fleet.lane_fraction.copy(), fleet.cruise_speed.copy()
    contact_distance = (fleet.length[:, OWN] + fleet.length[:, LEADER]) / 2
    ahead = np.where(fleet.present[:, LEADER], along[:, LEADER] - along[:, OWN], np.inf)
    passing = fleet.overtakes[:, OWN] & (np.abs(ahead) < contact_distance + 160)
    fraction[passing, OWN], fraction[passing, LEADER] = -0.02, -0.62
    following = ~fleet.overtakes[:, OWN] & ~lapsing & (ahead > 0)
    safe_speed = (
        fleet.cruise_speed[:, LEADER] + (ahead - contact_distance - _FOLLOWING_GAP) / 50
    ).clip(min=0.5)
    speed[following, OWN] = np.minimum(speed[:, OWN], safe_speed)[following]
    return fraction, speed
