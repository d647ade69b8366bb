"""Render one scene from a LiDAR scanner and a camera on the bank near its bridge."""

from dataclasses import dataclass

import numpy as np

from tidetune.maritime.mfgcn.simulator.raw_files.ray_casting import Solid, cast_rays
from tidetune.maritime.mfgcn.simulator.traffic import HEADING, TIMES, Fleet, Motion
from tidetune.maritime.mfgcn.simulator.waterway import PIER_WIDTH, Waterway

SCANNER_ELEVATION, CAMERA_ELEVATION = 8.0, 22.0
IMAGE_SIZE, FIELD_OF_VIEW, TILT = (1280, 720), 70.0, -7.0
BRIDGE_WIDTH = 12.0
_SCAN_RANGE = 320.0
_BEARINGS = np.exp(1j * np.radians(np.arange(0, 360, 0.2)))
_SLOPES = np.tan(np.radians(np.linspace(-10, 2.7, 128)))
_FREEBOARD = 1.8
_CONCRETE, _SKY, _WATER = (150, 150, 145), (190, 205, 220), (70, 95, 100)


@dataclass(frozen=True)
class Ship:
    """A ship's ground-truth state at one time."""

    number: int
    position: complex
    heading: complex
    speed: float
    length: float
    beam: float
    height: float

    def build_solids(self, level: float) -> list[Solid]:
        def build_box(aft: float, fore: float, beam: float, top: float, shade: int) -> Solid:
            center = self.position + self.heading * self.length * (aft + fore) / 2
            size = self.length * (fore - aft), self.beam * beam
            return Solid(center, self.heading, *size, level, level + top, (shade,) * 3)

        return [
            build_box(-0.5, 0.44, 1, _FREEBOARD, 40),
            build_box(0.44, 0.5, 0.5, _FREEBOARD + 0.4, 30),
            build_box(-0.26, 0.36, 0.8, _FREEBOARD + 0.6, 110),
            build_box(-0.44, -0.32, 0.7, self.height, 235),
        ]


class SceneRenderer:
    """Times are seconds from `start`, a Unix timestamp. Heights are above the gauge datum."""

    def __init__(
        self,
        name: str,
        start: int,
        origin: complex,
        scene: tuple[Waterway, Fleet, Motion],
        clearance: np.ndarray,
    ) -> None:
        self.name, self.start, self._origin = name, start, origin
        self.waterway, self.fleet, self.motion = scene
        self.clearance = clearance
        self._centerline, bridge = self.waterway.compute_centerline(), self.waterway.bridge
        self.mast = self.to_map(bridge - 40, -self.waterway.get_half_width(bridge) - 20).item()
        view_vector = self.to_map(bridge - 220, np.zeros(1)).item() - self.mast
        self.view_direction = view_vector / abs(view_vector)
        sides = self.waterway.span_center + self.waterway.half_span * np.array([-1, 1])
        self.piers = self.to_map(bridge, sides)

    def to_map(self, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        return self._origin + self.waterway.to_map(self._centerline, along, across)

    def get_water_level(self, time: float) -> float:
        return self.waterway.get_water_level(np.array(time)).item()

    def get_ships(self, time: float) -> list[Ship]:
        motion, ships = self.motion, []
        for ship in np.flatnonzero(self.fleet.present).tolist():
            series = (
                motion.along,
                motion.across,
                motion.speed,
                motion.relative_heading,
                motion.height,
            )
            along, across, speed, angle, height = (np.interp(time, TIMES, s[ship]) for s in series)
            course = self.waterway.get_direction(along) + HEADING[ship] * angle
            heading = HEADING[ship] * np.exp(1j * course).item()
            size = self.fleet.length[ship], self.fleet.beam[ship], height
            ships.append(Ship(ship, self.to_map(along, across).item(), heading, speed, *size))
        return ships

    def build_solids(self, time: float) -> list[Solid]:
        left, right = self.piers
        axis, deck = (right - left) / abs(right - left), self.waterway.deck.item()
        pier_centers = (left - axis * PIER_WIDTH / 2, right + axis * PIER_WIDTH / 2)
        return [
            *(
                part
                for ship in self.get_ships(time)
                for part in ship.build_solids(self.get_water_level(time))
            ),
            *(Solid(m, axis, PIER_WIDTH, BRIDGE_WIDTH, 0, deck, _CONCRETE) for m in pier_centers),
            Solid((left + right) / 2, axis, 300, BRIDGE_WIDTH, deck, deck + 2, _CONCRETE),
        ]

    def render_scan(self, time: float, rng: np.random.Generator) -> np.ndarray:
        """Return [point, (x, y, z, intensity)] in the scanner frame: x forward, y left."""
        slopes = np.broadcast_to(_SLOPES, (len(_BEARINGS), len(_SLOPES)))
        world_bearings = _BEARINGS * self.view_direction
        distance, _ = cast_rays(
            self.mast, SCANNER_ELEVATION, world_bearings, slopes, self.build_solids(time)
        )
        to_water = (SCANNER_ELEVATION - self.get_water_level(time)) / (-slopes).clip(1e-9)
        intensity = np.where(distance < to_water, 120.0, 0)
        # Water reflects most beams specularly. Spray and rain give weak returns at any range.
        noise = rng.random(slopes.shape)
        weak_return = ((noise < 0.01) & (to_water < np.minimum(distance, 80))) | (noise > 0.997)
        distance = np.minimum(distance, to_water)
        in_air = noise > 0.997
        distance[in_air] = np.minimum(distance[in_air], rng.uniform(3, 150, in_air.sum()))
        intensity[weak_return] = 6
        rows, beams = np.nonzero((intensity > 0) & (distance < _SCAN_RANGE))
        ranges = rng.normal(distance[rows, beams], 0.03)
        xy, intensities = (
            _BEARINGS[rows] * ranges,
            intensity[rows, beams] * rng.uniform(0.4, 1.3, len(rows)),
        )
        return np.column_stack([xy.real, xy.imag, _SLOPES[beams] * ranges, intensities])

    def get_bounding_box(self, ship: Ship, time: float) -> np.ndarray | None:
        """Return (left, top, right, bottom), or None if out of frame or behind the camera."""
        corners = np.concatenate(
            [part.get_corners() for part in ship.build_solids(self.get_water_level(time))]
        )
        right, down, ahead = (
            self._compute_camera_axes()
            @ (corners - [self.mast.real, self.mast.imag, CAMERA_ELEVATION]).T
        )
        if ahead.min() < 1:
            return None
        pixels = (
            np.array(IMAGE_SIZE) / 2
            + _compute_focal_length() * np.column_stack([right, down]) / ahead[:, None]
        )
        box = np.concatenate([pixels.min(axis=0), pixels.max(axis=0)]).clip(0, IMAGE_SIZE * 2)
        return box if (box[2:] - box[:2]).min() > 4 else None

    def render_frame(self, time: float, rng: np.random.Generator) -> np.ndarray:
        """Return an RGB image as [row, column, channel]."""
        width, height = IMAGE_SIZE
        columns, rows = np.meshgrid(np.arange(width) - width / 2, np.arange(height) - height / 2)
        x, y, z = self._compute_camera_axes().T @ np.stack(
            [columns.ravel(), rows.ravel(), np.full(rows.size, _compute_focal_length())]
        )
        horizontal_norm = np.hypot(x, y)
        solids, slopes = self.build_solids(time), (z / horizontal_norm)[:, None]
        _, hit = cast_rays(
            self.mast, CAMERA_ELEVATION, (x + 1j * y) / horizontal_norm, slopes, solids
        )
        ripples = np.repeat(rng.normal(0, 4, rows.size // 16), 16)[:, None]
        colors = np.array([solid.color for solid in solids])[hit[:, 0]]
        pixels = np.where(hit >= 0, colors, np.where(slopes > 0, _SKY, _WATER + ripples))
        return pixels.reshape(height, width, 3).astype(np.uint8)

    def _compute_camera_axes(self) -> np.ndarray:
        """Return the camera's right, down and forward unit vectors, as rows."""
        tilt = np.radians(TILT)
        ahead = [
            self.view_direction.real * np.cos(tilt),
            self.view_direction.imag * np.cos(tilt),
            np.sin(tilt),
        ]
        right = [self.view_direction.imag, -self.view_direction.real, 0]
        return np.array([right, np.cross(ahead, right), ahead])


def _compute_focal_length() -> float:
    return IMAGE_SIZE[0] / 2 / np.tan(np.radians(FIELD_OF_VIEW) / 2)
