"""Causal node features: each step uses each sensor's latest reading at or before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidetune.maritime.mfgcn.data.encounters import (
    ENCOUNTER_FEATURES,
    NEIGHBOR_RADIUS,
    Fixes,
    compute_encounter_features,
    compute_threat_distance,
)
from tidetune.maritime.mfgcn.data.segments import HISTORY, Arrays, pack_keys, unpack_keys
from tidetune.maritime.mfgcn.data.sensors import GEOMETRY

WATER_SUMMARY = ("age", "level", "trend")
WATER_READINGS = 6
_FLOAT16_MAX = np.finfo(np.float16).max


@dataclass(frozen=True)
class NodeKind:
    """`count` nodes that share a projection. Their columns are contiguous, starting at `first`."""

    name: str
    features: tuple[str, ...]
    count: int
    first_column: int

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.count * len(self.features))

    @property
    def sensor(self) -> str:
        return "ais" if self.name == "traffic" else self.name


def build_node_kinds(info: Mapping[str, Any], params: Mapping[str, Any]) -> list[NodeKind]:
    """Return a step's column layout. Missing features, and all of an absent node's, are NaN."""
    key_features = info.get("key_features", {}) if params["features"] == "key" else {}
    counts = dict.fromkeys(info["sensors"], 1)
    if "ais" in counts and params["neighbours"]:
        counts["traffic"] = params["neighbours"]
    kinds: list[NodeKind] = []
    for name, count in counts.items():
        features = tuple(key_features.get(name, _list_features(name, info)))
        kinds.append(NodeKind(name, features, count, kinds[-1].columns.stop if kinds else 0))
    return kinds


def _list_features(name: str, info: Mapping[str, Any]) -> tuple[str, ...]:
    if name == "traffic":
        return ENCOUNTER_FEATURES
    if name == "water":
        return (*WATER_SUMMARY, *(f"level_{index}" for index in range(WATER_READINGS)))
    # Exclude `GEOMETRY`: absolute position and course would let the model memorize locations.
    return ("age", *info["sensors"][name]["channels"][len(GEOMETRY) if name == "ais" else 0 :])


def build_windows(
    arrays: Arrays,
    info: Mapping[str, Any],
    params: Mapping[str, Any],
    segment: np.ndarray,
    step: np.ndarray,
) -> np.ndarray:
    """Return [sample, window, feature] for windows ending `step * interval` s into `segment`."""
    return build_windows_and_neighbors(arrays, info, params, segment, step)[0]


def build_windows_and_neighbors(
    arrays: Arrays,
    info: Mapping[str, Any],
    params: Mapping[str, Any],
    segment: np.ndarray,
    step: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `build_windows` and each neighbor's track index as [sample, slot], -1 if empty."""
    interval, window = params["interval"], params["window"]
    kinds = build_node_kinds(info, params)
    history_steps = min(window - 1, HISTORY // interval)
    # Compute only the requested range of steps, since streaming requests one at a time.
    first, last = (int(step.min()), int(step.max())) if len(step) else (0, 0)
    times = np.arange(first - history_steps, last + 1) * interval
    steps = (step - first)[:, None] + np.arange(history_steps + 1)

    nodes = np.full((len(segment), window, kinds[-1].columns.stop), np.nan, np.float16)
    neighbors = np.empty((len(segment), 0), int)
    for kind in kinds:
        staleness = info["sensors"][kind.sensor]["staleness"]
        names = _list_features(kind.name, info)
        if kind.name == "traffic":
            present, values, ranked = _encode_traffic(
                arrays, times, staleness, info["horizon"], kind.count
            )
            # A slot holds the same ship for the whole window, selected at the last step.
            tracks = neighbors = ranked[segment, steps[:, -1]]
        else:
            present, values = _encode_sensor(arrays, kind.name, len(names), times, staleness)
            tracks = segment[:, None]
        # Empty slots have index -1, which selects the extra all-NaN track.
        features = np.full((len(present) + 1, len(times), len(kind.features)), np.nan, np.float16)
        selected_values = values[:, [names.index(name) for name in kind.features]]
        features[:-1][present] = selected_values.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
        target = nodes[:, window - 1 - history_steps :, kind.columns]
        target[:] = features[tracks[:, None, :], steps[:, :, None]].reshape(target.shape)
    return nodes, neighbors


def _encode_sensor(
    arrays: Arrays, name: str, feature_count: int, times: np.ndarray, staleness: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a [segment, time] presence mask and the features of the present nodes."""
    latest, age = _find_latest(
        arrays[f"{name}_keys"], np.arange(len(arrays["start"])), times, staleness
    )
    present = latest >= 0
    if name == "water":
        values = _encode_water(arrays, latest[present])
    else:
        values = arrays[f"{name}_values"][latest[present], 1 - feature_count :]
    return present, np.column_stack([age[present], values])


def _find_latest(
    keys: np.ndarray, tracks: np.ndarray, times: np.ndarray, staleness: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return [track, time] indices of the latest reading (-1 if stale or absent), and its age."""
    query_keys = pack_keys(tracks[:, None], times * 1000)
    latest = np.searchsorted(keys, query_keys, side="right") - 1
    # An earlier track's key, or the sentinel at index -1, gives an age of weeks and so is stale.
    age = query_keys - np.append(keys, -(2**32))[latest]
    fresh = age <= round(staleness * 1000)
    return np.where(fresh, latest, -1), (age / 1000).astype(np.float32)


def _encode_water(arrays: Arrays, latest: np.ndarray) -> np.ndarray:
    """Return the level, its trend in meters per hour, and the recent levels, oldest first."""
    track, milliseconds = unpack_keys(arrays["water_keys"])
    first = np.searchsorted(track, track[latest])
    recent = np.maximum(latest[:, None] + np.arange(1 - WATER_READINGS, 1), first[:, None])
    levels = arrays["water_values"][recent, 0]
    hours = (milliseconds[latest] - milliseconds[recent[:, 0]]) / 3.6e6
    trend = (levels[:, -1] - levels[:, 0]) / np.where(hours > 0, hours, np.nan)
    return np.column_stack([levels[:, -1], trend, levels])


def _encode_traffic(
    arrays: Arrays, times: np.ndarray, staleness: float, horizon: list[float], slot_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return other ships' presence mask and features, and track indices [segment, time, slot]."""
    segment_of = arrays["traffic_segment"]
    own_latest, own_age = _find_latest(arrays["ais_keys"], segment_of, times, staleness)
    latest, age = _find_latest(arrays["traffic_keys"], np.arange(len(segment_of)), times, staleness)
    fresh_pairs = (own_latest >= 0) & (latest >= 0)
    track, step = np.nonzero(fresh_pairs)
    own = Fixes(arrays["ais_values"][own_latest[fresh_pairs]], own_age[fresh_pairs])
    other = Fixes(arrays["traffic_values"][latest[fresh_pairs]], age[fresh_pairs])

    distance = compute_threat_distance(own, other, horizon)
    graph = segment_of[track] * len(times) + step
    order = np.lexsort((distance, graph))
    graph, track, distance = graph[order], track[order], distance[order]
    slot = np.arange(len(graph)) - np.searchsorted(graph, graph)
    selected = (slot < slot_count) & (distance < NEIGHBOR_RADIUS)
    ranked = np.full((len(arrays["start"]) * len(times), slot_count), -1)
    ranked[graph[selected], slot[selected]] = track[selected]
    return (
        fresh_pairs,
        compute_encounter_features(own, other, horizon),
        ranked.reshape(-1, len(times), slot_count),
    )
