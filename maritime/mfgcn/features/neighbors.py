"""Selection of the candidate neighbors that a segment stores."""

import numpy as np

from tidetune.maritime.io.parallel import split_sorted
from tidetune.maritime.mfgcn.data.encounters import (
    MAX_NEIGHBORS,
    NEIGHBOR_RADIUS,
    Fixes,
    get_threat_times,
)
from tidetune.maritime.mfgcn.data.grid import Grid, find_nearby_pairs
from tidetune.maritime.mfgcn.data.sensors import PATH_STEP, PATH_TIMES, STALENESS
from tidetune.maritime.mfgcn.labels.rules import Horizon

_PAIR_BATCH_SIZE = 256


def select_neighbors(
    grid: Grid, values: np.ndarray, own_ships: np.ndarray, horizon: Horizon
) -> np.ndarray:
    """Return sorted pairs of an own ship and a ship that may be its neighbor at some step.

    A ship among the k nearest by `compute_threat_distance` is among the k nearest at one threat
    time. So a ship stored for a later step cannot alter the selection at an earlier step.
    """
    # Paths are piecewise linear, so the reachable vertices give their bounding boxes.
    times = PATH_TIMES[horizon[1] + STALENESS["ais"] + PATH_STEP > PATH_TIMES]
    vertices = Fixes(values, np.zeros(len(values), np.float32)).predict_path(np.append(0, times))
    bounds = [
        grid.gather(reduce(vertices.real, axis=1) + 1j * reduce(vertices.imag, axis=1))
        for reduce in (np.min, np.max)
    ]
    own, other = find_nearby_pairs(
        np.hstack(bounds), np.isin(grid.vessels, own_ships), NEIGHBOR_RADIUS
    )
    involved, pair_indices = np.unique([own, other], return_inverse=True)
    x, y = _predict_positions(grid, values, involved, horizon)
    selected = np.zeros(len(own), bool)
    for pairs in split_sorted(own, _PAIR_BATCH_SIZE):
        left, right = pair_indices[:, pairs]
        selected[pairs] = _select_nearest_pairs(
            (x[left] - x[right]) ** 2 + (y[left] - y[right]) ** 2, left
        )
    return grid.vessels[np.column_stack([own[selected], other[selected]])]


def _predict_positions(
    grid: Grid, values: np.ndarray, ships: np.ndarray, horizon: Horizon
) -> np.ndarray:
    """Return [(x, y), ship, instant * threat time], NaN where a ship has no fresh fix."""
    fix, age, times = grid.fix[ships], grid.age[ships], get_threat_times(horizon)
    predicted = np.full((2, *fix.shape, len(times)), np.nan, np.float32)
    for first in range(0, len(ships), _PAIR_BATCH_SIZE):
        batch = slice(first, first + _PAIR_BATCH_SIZE)
        fresh = fix[batch] >= 0
        paths = Fixes(values[fix[batch][fresh]], age[batch][fresh].astype(np.float32)).predict_path(
            times
        )
        predicted[0, batch][fresh], predicted[1, batch][fresh] = paths.real, paths.imag
    return predicted.reshape(2, len(ships), fix.shape[1] * len(times))


def _select_nearest_pairs(squared_distances: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Mask the pairs ever in the top `MAX_NEIGHBORS`. `squared_distances` is [pair, time]."""
    selected = np.fmin.reduce(squared_distances, axis=1) < NEIGHBOR_RADIUS**2
    for ship in np.flatnonzero(np.bincount(own[selected] - own[0]) > MAX_NEIGHBORS) + own[0]:
        rows = np.flatnonzero(selected & (own == ship))
        by_time = squared_distances[rows].T.copy()
        cutoff = np.sort(by_time, axis=1)[:, [MAX_NEIGHBORS - 1]]
        selected[rows] = ((by_time < NEIGHBOR_RADIUS**2) & ~(by_time > cutoff)).any(axis=0)
    return selected
