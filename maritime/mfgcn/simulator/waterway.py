"""Curved fairways with buoys, a bridge and a water level: one per scene of a batch.

Positions are `along` the fairway's centerline and `across` it, positive to the left.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

PIER_WIDTH = 8.0
_CENTERLINE_GRID = np.arange(-3000.0, 6000.0, 10.0)


@dataclass(frozen=True)
class SceneBatch:
    """Arrays whose first axis is the scene."""

    def get_scene(self, index: int) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class Waterway(SceneBatch):
    """Each field is [scene, 1], so that it broadcasts over ships or times."""

    bearing: np.ndarray
    bend_amplitude: np.ndarray
    wavenumber: np.ndarray
    phase: np.ndarray
    mean_half_width: np.ndarray
    bridge: np.ndarray
    span_center: np.ndarray
    half_span: np.ndarray
    deck: np.ndarray
    """The height of the bridge's underside above the gauge datum."""
    level: np.ndarray
    rise_rate: np.ndarray
    """The rate of change of `level`, in m/s."""

    @classmethod
    def sample_batch(cls, rng: np.random.Generator, bridge: np.ndarray) -> Self:
        def sample_uniform(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, bridge.shape)

        return cls(
            bearing=sample_uniform(0, 2 * np.pi),
            bend_amplitude=sample_uniform(0.1, 0.5),
            wavenumber=2 * np.pi / sample_uniform(2200, 4500),
            phase=sample_uniform(0, 2 * np.pi),
            mean_half_width=sample_uniform(60, 90),
            bridge=bridge,
            span_center=sample_uniform(-10, 10),
            half_span=sample_uniform(36, 46),
            deck=sample_uniform(9, 12),
            level=sample_uniform(0.5, 4),
            rise_rate=sample_uniform(-0.4, 0.4) / 3600,
        )

    def get_direction(self, along: np.ndarray) -> np.ndarray:
        return self.bearing + self.bend_amplitude * np.sin(self.wavenumber * along + self.phase)

    def get_curvature(self, along: np.ndarray) -> np.ndarray:
        return self.bend_amplitude * self.wavenumber * np.cos(self.wavenumber * along + self.phase)

    def get_half_width(self, along: np.ndarray) -> np.ndarray:
        """Return the distance from the centerline to each buoy line."""
        return self.mean_half_width * (1 + 0.1 * np.sin(1.7 * self.wavenumber * along - self.phase))

    def get_lane_offset(self, along: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        """Return `across` for a lane at `fraction` of the half width, narrowed near the bridge."""
        bridge_weight = np.exp(-(((along - self.bridge) / 330) ** 4))
        open_water = fraction * self.get_half_width(along)
        return open_water + bridge_weight * (
            self.span_center + fraction * self.half_span - open_water
        )

    def get_water_level(self, time: np.ndarray) -> np.ndarray:
        return self.level + self.rise_rate * time

    def compute_centerline(self) -> np.ndarray:
        """Return one scene's centerline as complex coordinates, for `to_map`."""
        centerline = np.exp(1j * self.get_direction(_CENTERLINE_GRID - 5)).cumsum() * 10
        return centerline - centerline[np.searchsorted(_CENTERLINE_GRID, 0)]

    def to_map(self, centerline: np.ndarray, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        return np.interp(along, _CENTERLINE_GRID, centerline) + 1j * across * np.exp(
            1j * self.get_direction(along)
        )
