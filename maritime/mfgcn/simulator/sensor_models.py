"""Sensor models for one scene, with noise, per-sensor sampling rates and dropouts.

AIS has full coverage, but it drifts, has gaps, omits non-transmitting ships and has no height.
Camera and LiDAR pairs are on the bank, at the bridge and at intervals along the fairway.
"""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from tidetune.maritime.mfgcn.data.segments import DURATION, HISTORY, Readings
from tidetune.maritime.mfgcn.data.sensors import AIS_CHANNELS, PATH_TIMES, stack_ais_channels
from tidetune.maritime.mfgcn.simulator.traffic import HEADING, OWN, TIMES, Fleet, Motion
from tidetune.maritime.mfgcn.simulator.waterway import Waterway

_CHART_CHANNELS = ("room_to_buoys", "bridge_distance", "room_to_pier", "deck_height")
_DETECTION_CHANNELS = (
    *_CHART_CHANNELS,
    "offset",
    "drift",
    "speed",
    "height",
    "other_ahead",
    "other_abeam",
    "other_closing",
    "other_drift",
)
CHANNELS = {
    "ais": (*AIS_CHANNELS, *_CHART_CHANNELS),
    "video": _DETECTION_CHANNELS,
    "lidar": _DETECTION_CHANNELS,
    "water": ("level",),
}

LIDAR_RANGE = 300.0
_STATION_SPACING = 800.0
_NO_AIS_FRACTION = 0.1
_BRIDGE_RANGE = 600.0


@dataclass(frozen=True)
class _SensorSpec:
    """A shore sensor's sampling period in seconds and noise standard deviations in meters."""

    period: float
    across: float
    along: float
    drift: float
    height: float


_CAMERA = _SensorSpec(period=0.5, across=2.5, along=12.0, drift=0.1, height=0.3)
_LIDAR = _SensorSpec(period=1.0, across=0.4, along=1.0, drift=0.05, height=0.08)


class SensorSimulator:
    def __init__(
        self, rng: np.random.Generator, waterway: Waterway, fleet: Fleet, motion: Motion
    ) -> None:
        self._rng, self._waterway, self._fleet, self._motion = rng, waterway, fleet, motion
        self._centerline = waterway.compute_centerline()
        self._other_ships = np.flatnonzero(fleet.present)[1:]

    def simulate_readings(self) -> tuple[dict[str, Readings], list[Readings]]:
        """Return the own ship's readings by sensor, and the other ships' AIS readings."""
        rng = self._rng
        night, fog = rng.random() < 0.3, rng.uniform(0.3, 0.9) * (rng.random() < 0.25)
        sensors = {
            "ais": self._simulate_ais(OWN),
            "video": self._simulate_shore_sensor(
                _CAMERA, (120 if night else 700) * (1 - fog), 0.03, occlusion=True
            ),
            "lidar": self._simulate_shore_sensor(
                _LIDAR, LIDAR_RANGE * (1 - fog / 3), fog / 2, occlusion=False
            ),
            "water": self._simulate_gauge(),
        }
        return sensors, [
            self._simulate_ais(ship)
            for ship in self._other_ships
            if rng.random() > _NO_AIS_FRACTION
        ]

    def _interpolate_state(self, ship: int, times: np.ndarray) -> list[np.ndarray]:
        motion = self._motion
        series = (motion.along, motion.across, motion.speed, motion.relative_heading, motion.height)
        return [np.interp(times, TIMES, values[ship]) for values in series]

    def _compute_chart_features(self, along: np.ndarray, across: np.ndarray) -> list[np.ndarray]:
        """Return the values of `_CHART_CHANNELS` at the measured position (`along`, `across`)."""
        waterway, half_beam = self._waterway, self._fleet.beam[OWN] / 2
        distance = waterway.bridge - along
        bridge_mask = np.where((distance > -100) & (distance < _BRIDGE_RANGE), 1, np.nan)
        return [
            waterway.get_half_width(along) - np.abs(across) - half_beam,
            np.where(np.isnan(bridge_mask), _BRIDGE_RANGE, distance),
            bridge_mask * (waterway.half_span - np.abs(across - waterway.span_center) - half_beam),
            bridge_mask * waterway.deck,
        ]

    def _simulate_ais(self, ship: int) -> Readings:
        rng, waterway, sign = self._rng, self._waterway, HEADING[ship]
        period = rng.choice([3.0, 5.0, 10.0])
        times = np.arange(TIMES[0] + rng.uniform(0, period), DURATION, period)
        received = rng.random(len(times)) > 0.08
        if rng.random() < 0.25:
            received &= np.abs(times - rng.uniform(0, DURATION)) > rng.uniform(15, 45)
        correlation = np.exp(-period / 120)
        innovations = rng.normal(size=(2, len(times)))
        innovations[:, 1:] *= np.sqrt(1 - correlation**2)
        error = 3.5 * lfilter([1], [1, -correlation], innovations) + rng.normal(
            size=innovations.shape
        )
        times, error = times[received], error[:, received]

        along, across, speed, angle, _ = self._interpolate_state(ship, times)
        along, across = along + error[0], across + error[1]
        speed, angle = rng.normal(speed, 0.06), rng.normal(angle, 0.025)
        course = waterway.get_direction(along) + sign * angle
        position = waterway.to_map(self._centerline, along, across)
        future_along = along[:, None] + sign * speed[:, None] * PATH_TIMES
        path = waterway.to_map(self._centerline, future_along, across[:, None]) - position[:, None]
        default_fraction = np.array(-0.45 * sign)
        lane = waterway.get_lane_offset(along, default_fraction)
        lane_drift = waterway.get_lane_offset(along + sign * speed, default_fraction) - lane
        gap = np.diff(times, prepend=np.nan)
        features = {
            "speed": speed,
            "turn": np.degrees(np.diff(course, prepend=np.nan)) / gap,
            "acceleration": np.diff(speed, prepend=np.nan) / gap,
            "report_gap": gap,
            "length": np.full(len(times), self._fleet.length[ship].round()),
            "beam": np.full(len(times), self._fleet.beam[ship].round()),
            "lane_offset": sign * (across - lane),
            "lane_drift": sign * (speed * np.sin(angle) - lane_drift),
            "lane_spread": self._compute_lane_spread(along),
        }
        velocity = sign * speed * np.exp(1j * course)
        values = stack_ais_channels(
            position, velocity, path, self._compute_lane_spread(future_along), features
        )
        if ship == OWN:
            values = np.column_stack([values, *self._compute_chart_features(along, across)])
        return Readings(times, values)

    def _compute_lane_spread(self, along: np.ndarray) -> np.ndarray:
        lane = self._waterway.get_lane_offset
        return lane(along, np.array(0.05)) - lane(along, np.array(-0.05))

    def _simulate_shore_sensor(
        self, sensor: _SensorSpec, max_range: float, miss_rate: float, occlusion: bool
    ) -> Readings:
        """`miss_rate` is the fraction of frames dropped. `occlusion` lets ships block the view."""
        rng = self._rng
        # Shore sensors sample 10 to 80 ms before the UTC second.
        times = np.arange(-HISTORY, DURATION, sensor.period) - rng.uniform(0.01, 0.08)
        along, across, speed, angle, height = self._interpolate_state(OWN, times)
        from_bridge = along - self._waterway.bridge + _STATION_SPACING / 2
        from_station = from_bridge % _STATION_SPACING - _STATION_SPACING / 2
        detected = (np.abs(from_station) < max_range) & (rng.random(len(times)) > miss_rate)
        nearest_state = np.full((4, len(times)), np.nan)
        for ship in self._other_ships:
            other_along, other_across, other_speed, other_angle, _ = self._interpolate_state(
                ship, times
            )
            ahead = other_along - along
            if occlusion:
                detected &= (np.abs(ahead) > self._fleet.length[ship] / 2) | (other_across < across)
            visible = (np.abs(from_station + ahead) < max_range) & (ahead > -100)
            nearest = visible & ~(np.abs(nearest_state[0]) < np.abs(ahead))
            closing = speed - HEADING[ship] * other_speed
            other_state = [ahead, other_across - across, closing, other_speed * np.sin(other_angle)]
            nearest_state = np.where(nearest, other_state, nearest_state)

        own_state = [along, across, speed * np.sin(angle), speed, height]
        noise_stds = [sensor.along, sensor.across, sensor.drift, 2 * sensor.drift, sensor.height]
        noise_stds += [sensor.along, sensor.across, 2 * sensor.drift, sensor.drift]
        ground_truth = np.vstack([own_state, nearest_state])[:, detected]
        measured = (
            ground_truth + rng.normal(size=ground_truth.shape) * np.array(noise_stds)[:, None]
        )
        values = np.column_stack(
            [*self._compute_chart_features(measured[0], measured[1]), *measured[1:]]
        )
        # float16 rounding is smaller than the sensor noise, and compresses better in Parquet.
        return Readings(times[detected], values.astype(np.float16))

    def _simulate_gauge(self) -> Readings:
        times = np.arange(-1800, DURATION, 300) + self._rng.uniform(-300, 0)
        level = self._rng.normal(self._waterway.get_water_level(times), 0.02)
        return Readings(times, level[:, None])
