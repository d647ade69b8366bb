"""Extract digests, features and targets from MAFT rows for the data check."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.maritime.data_check.statistics import Examples, SensorContents, compute_digest
from tidetune.maritime.maft.data.decoding import decode_ais
from tidetune.maritime.maft.data.images import UnreadableImageError, read_image
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS

MAX_SAMPLED_SHARDS = 1000
_MAX_PLACEHOLDER_BYTES = 16_384  # a uniform image compresses to less than this
_MIN_MEASURED_VALUES = 3


def get_content_columns(info: Mapping[str, Any]) -> Sequence[str]:
    return ("group", *SENSORS)


def extract_contents(rows: pa.Table, info: Mapping[str, Any]) -> SensorContents:
    present = _get_presence_masks(rows)
    digests = {
        name: [compute_image_digest(content) for content in rows[name].to_pylist()]
        for name in IMAGE_CHANNELS
    }
    ais_only = ~np.any([present[name] for name in IMAGE_CHANNELS], axis=0)
    digests["ais"] = compute_ais_digests(decode_ais(rows, len(info["ais_features"])), ais_only)
    return SensorContents(present, digests)


def extract_examples(rows: pa.Table, info: Mapping[str, Any]) -> Examples:
    present = _get_presence_masks(rows)
    ais = np.where(present["ais"][:, None], decode_ais(rows, len(info["ais_features"])), np.nan)
    features = dict(zip(info["ais_features"], ais.T, strict=True))
    features |= {f"has_{name}": mask.astype(float) for name, mask in present.items()}
    targets = build_label_targets(rows["label"].to_pylist(), info["classes"])
    return Examples(features, targets, np.array(rows["group"].to_pylist()))


def build_label_targets(labels: Sequence[str], classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Return `labels`, plus each component if all `classes` are like `Dark Vessel-Cargo`."""
    targets = {"the label": np.array(labels)}
    components = {name: re.split(r"\s*[/-]\s*", name) for name in classes}
    if all(len(parts) == 2 for parts in components.values()):
        for index, ordinal in enumerate(("first", "second")):
            targets[f"the label's {ordinal} half"] = np.array(
                [components[n][index] for n in labels]
            )
    return targets


def compute_image_digest(content: bytes | None) -> bytes | None:
    """Return None for an all-black or all-white placeholder, which may occur in any split."""
    if not isinstance(content, bytes):
        return None
    try:
        is_small = len(content) < _MAX_PLACEHOLDER_BYTES
        if is_small and _is_placeholder(content):
            return None
    except UnreadableImageError:
        pass  # `decode_rows` reports the error with its row index
    return compute_digest(content)


def _is_placeholder(content: bytes) -> bool:
    return read_image(content, channels=1).getextrema() in ((0, 0), (255, 255))


def compute_ais_digests(vectors: np.ndarray, ais_only: np.ndarray) -> list[bytes | None]:
    """Hash only `ais_only` rows with measured values: dark vessels have near-identical vectors."""
    is_distinctive = ais_only & ((vectors != vectors.round()).sum(axis=1) >= _MIN_MEASURED_VALUES)
    return [
        compute_digest(row.tobytes()) if include else None
        for row, include in zip(vectors, is_distinctive, strict=True)
    ]


def _get_presence_masks(rows: pa.Table) -> dict[str, np.ndarray]:
    return {name: rows[name].is_valid().to_numpy() for name in SENSORS}
