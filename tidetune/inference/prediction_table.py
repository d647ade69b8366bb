"""Convert model outputs to a table of sample identifiers, labels and predictions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.inference.adapter import InferenceAdapter
from tidetune.inference.batching import Chunk
from tidetune.inference.calibration import compute_probabilities
from tidetune.storage.exports import ExportMetadata
from tidetune.training.shard_cache import Arrays

NORMAL_LABEL = "normal"


def build_prediction_table(
    export: ExportMetadata,
    adapter: InferenceAdapter,
    chunk: Chunk,
    arrays: Arrays,
    compute_outputs: Callable[[Arrays], np.ndarray],
) -> pa.Table:
    """Return one row per sample of `arrays`, the decoded rows of `chunk`."""
    rows, indices = chunk.rows, chunk.indices
    samples = adapter.build_view(dict(arrays))
    sources, id_columns = adapter.identify_samples(rows, arrays, samples)
    columns: dict[str, Any] = {}
    if sources is not None:
        columns = {name: indices[name].take(sources) for name in indices.column_names}
    labels = {}
    if (mask := adapter.get_label_mask(rows)) is not None:
        unknown = (
            np.full(len(samples["group"]), not mask.all()) if sources is None else ~mask[sources]
        )
        labels = _format_labels(export, adapter.get_targets(samples), unknown)
    columns |= id_columns | {name: labels[name] for name in labels if name not in id_columns}
    results = _format_predictions(export, compute_outputs(samples))
    return pa.table({name: columns[name] for name in columns if name not in results} | results)


def _format_predictions(export: ExportMetadata, outputs: np.ndarray) -> dict[str, pa.Array]:
    """Samples with non-finite outputs get nulls, since argmax would select class 0."""
    outputs = outputs.reshape(len(outputs), len(export.classes))
    non_finite = ~np.isfinite(outputs).all(axis=1)
    columns: dict[str, np.ndarray]
    if export.output_kind == "values":
        columns = _split_columns("prediction", export.classes, outputs)
    else:
        probs = compute_probabilities(
            np.nan_to_num(outputs), export.output_kind, export.temperature
        )
        columns = _split_columns("probability", export.classes, probs)
        if export.output_kind == "classes":
            names, confidence = (np.array(export.classes)[probs.argmax(1)], probs.max(1))
        else:
            alarms = probs > np.array([export.thresholds[name] for name in export.classes])
            names = _join_flags(export.classes, alarms)
            confidence = np.where(alarms, probs, 1 - probs).min(1)
            columns |= _split_columns("alarm", export.classes, alarms)
        columns = {"prediction": names, "confidence": confidence} | columns
    return {name: pa.array(column, mask=non_finite) for name, column in columns.items()}


def _format_labels(
    export: ExportMetadata, targets: np.ndarray, unknown: np.ndarray
) -> dict[str, pa.Array]:
    kind, classes = export.output_kind, export.classes
    if kind == "classes":
        unknown = unknown | ~np.isin(targets, range(len(classes)))
        columns = {"label": np.array(classes)[np.where(unknown, 0, targets).astype(int)]}
    elif kind == "flags":
        flags = targets.reshape(len(targets), len(classes)).astype(bool)
        columns = {"label": _join_flags(classes, flags)} | _split_columns("label", classes, flags)
    else:
        width = int(np.prod(targets.shape[1:]))
        names = classes if width == len(classes) else list(map(str, range(width)))
        columns = _split_columns("label", names, targets.reshape(len(targets), width))
    return {name: pa.array(column, mask=unknown) for name, column in columns.items()}


def _split_columns(prefix: str, names: Sequence[str], values: np.ndarray) -> dict[str, np.ndarray]:
    if len(names) == 1 and prefix in ("prediction", "label") and values.dtype != bool:
        return {prefix: values[:, 0]}
    return {f"{prefix}_{name}": values[:, column] for column, name in enumerate(names)}


def _join_flags(names: Sequence[str], flags: np.ndarray) -> np.ndarray:
    """Join the names of each row's true flags with "+", or use NORMAL_LABEL if there are none."""
    patterns, pattern_indices = np.unique(flags, axis=0, return_inverse=True)
    pattern_names = ["+".join(np.compress(pattern, names)) or NORMAL_LABEL for pattern in patterns]
    return np.array(pattern_names, str)[pattern_indices.ravel()]
