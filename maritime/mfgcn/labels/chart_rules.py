"""Chart-derived channels, and the deviation and bridge labeling rules."""

from collections.abc import Callable

import numpy as np

from tidetune.maritime.mfgcn.data.grid import Grid
from tidetune.maritime.mfgcn.data.segments import (
    DURATION,
    LABEL_GRID,
    LATERAL_UNIT,
    LONGITUDINAL_UNIT,
    MAX_CLEARANCE,
    VERTICAL_UNIT,
)
from tidetune.maritime.mfgcn.data.series import Series
from tidetune.maritime.mfgcn.data.tracks import Tracks
from tidetune.maritime.mfgcn.labels.rules import Horizon, Rule
from tidetune.maritime.sensors.matching import DEFAULT_LENGTH
from tidetune.maritime.sensors.waterway.chart import MAX_BRIDGE_DISTANCE, Chart, Fairway

_LOOK_AHEAD = 30.0
_MAX_AGE = DURATION
"""Seconds for which a fix in the fairway, or a height measurement, remains valid."""


def list_chart_channels(chart: Chart | None) -> tuple[str, ...]:
    fairway_channels = ("room_to_buoys", "room_ahead") if chart and chart.fairway else ()
    return fairway_channels + (
        ("bridge_distance", "room_to_pier", "deck_height") if chart and chart.spans else ()
    )


def compute_chart_values(
    chart: Chart | None, position: np.ndarray, velocity: np.ndarray, beam: np.ndarray
) -> np.ndarray:
    """Return rows of `list_chart_channels`. An unknown `beam` is treated as 0."""
    half_beam, columns = np.nan_to_num(beam) / 2, [np.empty((len(position), 0))]
    if chart and chart.fairway:
        ahead = position + _LOOK_AHEAD * velocity
        columns += [
            chart.fairway.compute_clearance(point) - half_beam for point in (position, ahead)
        ]
    if chart and chart.spans:
        distance, pier_gap, deck = chart.compute_bridge_approach(position, velocity)
        columns += [np.nan_to_num(distance, nan=MAX_BRIDGE_DISTANCE), pier_gap - half_beam, deck]
    return np.column_stack(columns)


def build_chart_rules(
    chart: Chart,
    tracks: Tracks,
    heights: Series | None,
    get_level: Callable[[np.ndarray], np.ndarray],
    horizon: Horizon,
) -> list[Rule]:
    """`heights` are LiDAR measurements. `get_level` maps timestamps to water levels."""
    fixes = _select_fairway_fixes(chart.fairway, tracks) if chart.fairway else None
    period = f"between {horizon[0]} and {horizon[1]} s later"

    def is_traffic(grid: Grid, ships: np.ndarray) -> np.ndarray:
        """Require a recent fix in the fairway: ships in harbors or side channels are exempt."""
        if fixes is None:
            return grid.fix[ships] >= 0
        vessel = grid.vessels[ships, None]
        return fixes.count_before(vessel, grid.times + 0.5) > fixes.count_before(
            vessel, grid.times - _MAX_AGE
        )

    def measure_deviation(grid: Grid, ships: np.ndarray) -> np.ndarray:
        assert chart.fairway
        position, half_beam = _get_hulls(grid, ships)
        valid, clearance = (
            is_traffic(grid, ships) & np.isfinite(position),
            np.full(position.shape, np.nan),
        )
        clearance[valid] = chart.fairway.compute_clearance(position[valid])
        return np.fmin((clearance - half_beam) / LATERAL_UNIT, MAX_CLEARANCE)

    def measure_bridge(grid: Grid, ships: np.ndarray) -> np.ndarray:
        position, half_beam = _get_hulls(grid, ships)
        velocity, length = (
            grid.gather(field)[ships] for field in (grid.tracks.velocity, grid.tracks.length)
        )
        next_bridge = chart.compute_bridge_approach(position.ravel(), velocity.ravel())
        distance, pier_gap, deck = (values.reshape(position.shape) for values in next_bridge)
        air_gap = (
            deck
            - get_level(grid.times)
            - _estimate_heights(heights, grid.vessels[ships], grid.times)
        )
        bridge_margin = np.fmin((pier_gap - half_beam) / LATERAL_UNIT, air_gap / VERTICAL_UNIT)
        range_margin = (
            np.abs(distance) - np.nan_to_num(length, nan=DEFAULT_LENGTH) / 2
        ) / LONGITUDINAL_UNIT
        return np.where(
            is_traffic(grid, ships),
            np.fmin(np.maximum(bridge_margin, range_margin), MAX_CLEARANCE),
            MAX_CLEARANCE,
        )

    caveat = "labels are rule-derived, not records of accidents"
    deviation_note = (
        f"Deviation {caveat}: part of the ship is outside the fairway's sides {period}."
    )
    bridge_note = f"Bridge {caveat}: the ship is at a bridge {period}, and not within a span"
    bridge_note += ", or higher than its deck as LiDAR measured it." if heights else "."
    rules = (
        [Rule("deviation", measure_deviation, LABEL_GRID, deviation_note)] if chart.fairway else []
    )
    return rules + (
        [Rule("bridge", measure_bridge, LABEL_GRID, bridge_note)] if chart.spans else []
    )


def _get_hulls(grid: Grid, ships: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return grid.predict_positions()[ships], np.nan_to_num(grid.gather(grid.tracks.beam)[ships]) / 2


def _select_fairway_fixes(fairway: Fairway, tracks: Tracks) -> Series:
    inside = fairway.contains_points(tracks.position)
    return Series(tracks.vessel[inside], tracks.time[inside], np.empty(0))


def _estimate_heights(heights: Series | None, vessels: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return [ship, instant] medians of the last three heights, since wheelhouses retract."""
    if not heights or not len(heights.time):
        return np.full((len(vessels), len(times)), np.nan)
    first, end = (
        heights.count_before(vessels[:, None], times + offset) for offset in (-_MAX_AGE, 0.5)
    )
    recent = np.maximum(end[..., None] - [1, 2, 3], first[..., None]).clip(
        max=len(heights.time) - 1
    )
    return np.where(end > first, np.median(heights.values[recent], axis=-1), np.nan)
