"""Hazard labels, computed from the ground truth over the prediction horizon."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tidetune.maritime.mfgcn.data.segments import (
    GRID,
    HORIZON,
    LABEL_TIMES,
    LATERAL_UNIT,
    LONGITUDINAL_UNIT,
    MAX_CLEARANCE,
    NORMAL,
    VERTICAL_UNIT,
)
from tidetune.maritime.mfgcn.simulator.traffic import OWN, TIMES, Fleet, Motion
from tidetune.maritime.mfgcn.simulator.waterway import Waterway

TASKS = ("deviation", "bridge", "collision")
_SAFE_ABEAM, _SAFE_AHEAD = 5.0, 10.0


def compute_clearance(waterway: Waterway, fleet: Fleet, motion: Motion) -> np.ndarray:
    """Return the own ship's clearance as [scene, time, task]. Negative values are hazards."""
    along, across = motion.along[:, OWN], motion.across[:, OWN]
    half_length, half_beam = fleet.length[:, [OWN]] / 2, fleet.beam[:, [OWN]] / 2
    to_buoys = (waterway.get_half_width(along) - np.abs(across) - half_beam) / LATERAL_UNIT

    to_pier = (
        waterway.half_span - np.abs(across - waterway.span_center) - half_beam
    ) / LATERAL_UNIT
    to_deck = (
        waterway.deck - waterway.get_water_level(TIMES) - motion.height[:, OWN]
    ) / VERTICAL_UNIT
    bridge_distance = (np.abs(along - waterway.bridge) - half_length) / LONGITUDINAL_UNIT
    to_bridge = np.maximum(np.minimum(to_pier, to_deck), bridge_distance)

    ahead = np.abs(motion.along - along[:, None]) - (half_length + fleet.length / 2)[:, :, None]
    abeam = np.abs(motion.across - across[:, None]) - (half_beam + fleet.beam / 2)[:, :, None]
    separation = np.maximum(
        (ahead - _SAFE_AHEAD) / LONGITUDINAL_UNIT, (abeam - _SAFE_ABEAM) / LATERAL_UNIT
    )
    to_ships = np.where(fleet.present[:, :, None], separation, MAX_CLEARANCE)[:, OWN + 1 :].min(
        axis=1
    )
    return np.stack([to_buoys, to_bridge, to_ships], axis=-1).clip(max=MAX_CLEARANCE)


def compute_horizon_labels(clearance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `margins` and `waits` at `LABEL_TIMES`, each as [scene, label time, task]."""
    windows = sliding_window_view(clearance, HORIZON[1] - HORIZON[0] + 1, axis=1)
    future = windows[:, LABEL_TIMES + HORIZON[0] - TIMES[0]]
    margins = future.min(axis=-1)
    return margins, np.where(margins < 0, HORIZON[0] + (future < 0).argmax(axis=-1), np.nan)


def classify_segment(margins: np.ndarray) -> str:
    """Return a segment's class: the first task with a negative margin at a scored time."""
    _, tasks = np.nonzero(margins[LABEL_TIMES % GRID == 0] < 0)
    return TASKS[tasks[0]] if len(tasks) else NORMAL
