"""Explain one MF-GCN segment: its tracks, and each warning's probabilities and targets."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.inference.model import Model
from tidetune.maritime.explain.sensor_mask import get_sensor_states
from tidetune.maritime.mfgcn.data.nodes import NodeKind
from tidetune.maritime.mfgcn.data.segments import DURATION, GRID
from tidetune.maritime.mfgcn.data.track_alignment import align_tracks
from tidetune.training.shard_cache import Arrays


def explain_row(
    model: Model, row: pa.Table, without: Collection[str]
) -> tuple[dict[str, Any], Arrays]:
    """Return the explanation's values and an empty image mapping."""
    arrays = model.decode_rows(row)
    samples = model.adapter.build_view(dict(arrays))
    start = int(arrays["start"][0])
    seconds = samples["time"] - start
    if not len(seconds):
        raise InputError("This segment has no instant that is scored. Choose another row.")
    kinds: list[NodeKind] = model.module.kinds  # type: ignore[assignment]
    presence = _compute_presence(kinds, samples["nodes"])
    states = get_sensor_states(
        list(presence), [name for name in presence if presence[name].any()], without
    )
    enabled = [name for name in states if states[name] == "on"]

    def predict_with(sensors: Collection[str]) -> np.ndarray:
        nodes = samples["nodes"].copy()
        for kind in kinds:
            if kind.sensor not in sensors:
                nodes[..., kind.columns] = np.nan
        return model.probabilities(samples | {"nodes": nodes})

    probabilities = predict_with(enabled)
    ablations = {name: predict_with(set(enabled) - {name}) for name in enabled if len(enabled) > 1}
    targets = (
        model.adapter.get_targets(samples)
        if model.adapter.get_label_mask(row) is not None
        else None
    )
    warnings = {
        task: {
            "threshold": model.thresholds[task],
            "probabilities": probabilities[:, column].tolist(),
            "alarms": find_intervals(seconds, probabilities[:, column] > model.thresholds[task]),
            "abnormal": None if targets is None else find_intervals(seconds, targets[:, column]),
            "without": {name: probs[:, column].tolist() for name, probs in ablations.items()},
        }
        for column, task in enumerate(model.classes)
    }
    values = {
        "start": datetime.fromtimestamp(start, UTC).isoformat(),
        "duration": DURATION,
        "step": GRID,
        "horizon": model.info["horizon"],
        "seconds": seconds.tolist(),
        "warnings": warnings,
        "sensors": states,
        "readings": {name: find_intervals(seconds, mask[:, -1]) for name, mask in presence.items()},
        "tracks": _serialize_tracks(arrays),
    }
    return values, {}


def find_intervals(seconds: np.ndarray, flags: np.ndarray) -> list[list[int]]:
    """Return [start, end) of each contiguous run of flagged instants, each GRID seconds long."""
    flagged = seconds[flags]
    runs = np.split(flagged, np.flatnonzero(np.diff(flagged) != GRID) + 1)
    return [[int(run[0]), int(run[-1]) + GRID] for run in runs if len(run)]


def _compute_presence(kinds: Sequence[NodeKind], nodes: np.ndarray) -> Arrays:
    """Return an [instant, step] mask per sensor, true where it contributes a graph node."""
    presence: Arrays = {}
    for kind in kinds:
        has_node = np.isfinite(nodes[..., kind.columns]).any(axis=-1)
        presence[kind.sensor] = has_node | presence.get(kind.sensor, False)
    return presence


def _serialize_tracks(arrays: Arrays) -> list[dict[str, list[float]]]:
    return [
        {
            "seconds": track.seconds.tolist(),
            "along": track.points.real.round(1).tolist(),
            "across": track.points.imag.round(1).tolist(),
        }
        for track in align_tracks(arrays)
    ]
