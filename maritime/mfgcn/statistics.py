"""Adapter that exposes an MF-GCN dataset's segments to the data check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidetune.maritime.data_check.statistics import Examples, SensorContents, compute_digest
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.data.samples import build_scoring_samples
from tidetune.maritime.mfgcn.data.segments import GRID, decode_segments
from tidetune.maritime.mfgcn.data.sensors import POSITION

MAX_SAMPLED_SHARDS = 12
_LATEST_STEP_PARAMS = {"interval": GRID, "window": 1, "neighbours": 1, "features": "all"}


def get_content_columns(info: Mapping[str, Any]) -> Sequence[str]:
    return ("vessel", "ais_values", *(f"{name}_ms" for name in info["sensors"]))


def extract_contents(rows: pa.Table, info: Mapping[str, Any]) -> SensorContents:
    present = {
        name: pc.list_value_length(rows[f"{name}_ms"]).to_numpy() > 0 for name in info["sensors"]
    }
    return SensorContents(present, {"ais": list(compute_track_digests(rows, info))})


def compute_track_digests(rows: pa.Table, info: Mapping[str, Any]) -> list[bytes]:
    """Hash each row's vessel and positions. Times are excluded, so time-shifted copies match."""
    lists = rows["ais_values"].combine_chunks()
    width = len(info["sensors"]["ais"]["channels"])
    positions = (
        lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)[:, POSITION].copy()
    )
    ends = (lists.value_lengths().to_numpy().cumsum() // width).tolist()
    return [
        compute_digest(vessel.encode() + positions[start:end].tobytes())
        for vessel, start, end in zip(rows["vessel"].to_pylist(), [0, *ends], ends, strict=False)
    ]


def extract_examples(rows: pa.Table, info: Mapping[str, Any]) -> Examples:
    arrays = decode_segments(rows, info) | {"group": np.array(rows["group"].to_pylist())}
    samples = build_scoring_samples(arrays, info, _LATEST_STEP_PARAMS)
    names = [
        f"{kind.name}.{feature}"
        for kind in build_node_kinds(info, _LATEST_STEP_PARAMS)
        for feature in kind.features
    ]
    features = dict(zip(names, samples["nodes"][:, -1].T.astype(np.float32), strict=True))
    targets = dict(zip(info["tasks"], samples["margins"].T < 0, strict=True))
    return Examples(features, targets, samples["group"])
