"""The close-quarters rule: a moving ship, and another within 60 m of it 30 to 120 s later."""

import numpy as np

from tidetune.maritime.io.parallel import split_sorted
from tidetune.maritime.mfgcn.data.grid import Grid, find_nearby_pairs
from tidetune.maritime.mfgcn.data.segments import GRID
from tidetune.maritime.mfgcn.labels.rules import Horizon, Rule

TASK = "close_quarters"
DISTANCE = 60.0
HORIZON = (30, 120)
MARGIN_UNIT = 15.0
"""Meters per unit of stored margin: the scale of a near miss."""
KEY_FEATURES = {
    "ais": ["turn", "acceleration"],
    "traffic": [
        "closing_speed",
        "course_agreement",
        "straight_closest_in_horizon",
        "closest_in_horizon",
        "closest_on_grid",
        "pass_time",
        "pass_distance",
        "pass_spread",
        "own_pass_spread",
    ],
}
"""Excludes sizes and speeds, which let a model memorize the few dozen encounters of a short log."""
_MAX_DISTANCE = 300.0
_PAIR_BATCH_SIZE = 2000


def build_close_quarters_rule(horizon: Horizon) -> Rule:
    description = (
        "Labels are rule-derived, not records of accidents: an instant is close quarters when the "
        f"ship makes over 1 kn and another comes within {DISTANCE:.0f} m of it between "
        f"{horizon[0]} and {horizon[1]} s later."
    )
    return Rule(TASK, _compute_margins, GRID, description)


def _compute_margins(grid: Grid, selected: np.ndarray) -> np.ndarray:
    positions = grid.predict_positions()
    own, other = find_nearby_pairs(positions, selected, _MAX_DISTANCE)
    squared = np.full(positions.shape, _MAX_DISTANCE**2)
    for pairs in split_sorted(own, _PAIR_BATCH_SIZE):
        separation = positions[own[pairs]] - positions[other[pairs]]
        ships, first_indices = np.unique(own[pairs], return_index=True)
        squared[ships] = np.fmin(
            np.fmin.reduceat(separation.real**2 + separation.imag**2, first_indices),
            _MAX_DISTANCE**2,
        )
    return (np.sqrt(squared[selected]) - DISTANCE) / MARGIN_UNIT
