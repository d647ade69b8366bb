"""Samples from a shard: one per step for training, one per `GRID` instant for scoring."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tidetune.maritime.mfgcn.data.nodes import build_windows
from tidetune.maritime.mfgcn.data.segments import DURATION, GRID, LABEL_GRID, Arrays

LOW_RISK_MARGIN = 4.0
"""An instant is low-risk if its margin is at least this in every task."""


def build_scoring_samples(
    arrays: Arrays, info: Mapping[str, Any], params: Mapping[str, Any]
) -> Arrays:
    """Sample the same instants for every `interval`, each with its latest available step."""
    label_rows = np.flatnonzero(arrays["instants"] % GRID == 0)
    step = arrays["instants"][label_rows] // params["interval"]
    return _build_samples(arrays, info, params, label_rows, step, np.ones(len(step)))


def build_training_samples(
    arrays: Arrays, info: Mapping[str, Any], params: Mapping[str, Any]
) -> Arrays:
    """Sample each step once, labeled at the midpoint of the scored instants that it covers."""
    interval, keep_rate = params["interval"], params["calm_share"]
    midpoints = np.arange(0, DURATION, interval) + max(0, (interval - GRID) / 2)
    slots = np.ceil(midpoints / LABEL_GRID).astype(int).clip(max=DURATION // LABEL_GRID - 1)
    index = np.full((len(arrays["start"]), DURATION // LABEL_GRID), -1)
    coordinates = (arrays["instant_segment"], arrays["instants"] // LABEL_GRID)
    index[coordinates] = np.arange(len(arrays["instants"]))
    segment, step = np.nonzero(index[:, slots] >= 0)
    label_rows = index[segment, slots[step]]

    # Low-risk steps dominate and carry little signal: subsample and reweight by 1 / `keep_rate`.
    low_risk = arrays["margins"][label_rows].min(axis=1) >= LOW_RISK_MARGIN
    selected = ~low_risk | (np.random.default_rng(0).random(len(low_risk)) < keep_rate)
    weight = np.where(low_risk, 1 / keep_rate, 1)
    return _build_samples(
        arrays, info, params, label_rows[selected], step[selected], weight[selected]
    )


def _build_samples(
    arrays: Arrays,
    info: Mapping[str, Any],
    params: Mapping[str, Any],
    label_rows: np.ndarray,
    step: np.ndarray,
    weight: np.ndarray,
) -> Arrays:
    segment = arrays["instant_segment"][label_rows]
    return {
        "nodes": build_windows(arrays, info, params, segment, step),
        "margins": arrays["margins"][label_rows],
        "waits": arrays["waits"][label_rows],
        "weight": weight.astype(np.float32),
        "ship": arrays["ship"][segment],
        "time": arrays["start"][segment] + arrays["instants"][label_rows],
        "group": arrays["group"][segment],
    }
