"""Explain one MAFT sample: its prediction, attention weights and per-sensor ablations."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tidetune.core.errors import InputError
from tidetune.inference.model import Model
from tidetune.maritime.explain.sensor_mask import get_sensor_states
from tidetune.maritime.maft.data.classes import SHIP_TYPES
from tidetune.maritime.maft.nn.attention import compute_attention_weights
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS, parse_sensors
from tidetune.maritime.maft.statistics import build_label_targets
from tidetune.training.shard_cache import Arrays


def explain_row(
    model: Model, row: pa.Table, without: Collection[str]
) -> tuple[dict[str, Any], Arrays]:
    """Return the explanation's values and the decoded input images."""
    arrays = model.decode_rows(row)
    supported = parse_sensors(model.settings["sensors"])
    present = [name for name in supported if arrays["present"][0, SENSORS.index(name)]]
    states = get_sensor_states(supported, present, without)
    enabled = [name for name in present if states[name] == "on"]
    sample = model.adapter.build_view(dict(arrays))
    probs = _compute_probabilities(model, sample, enabled)
    top = int(probs.argmax())

    def predict_with(sensors: Sequence[str]) -> dict[str, Any]:
        ablated = _compute_probabilities(model, sample, sensors)
        effect = {"probability": ablated[top].item(), "change": (ablated - probs)[top].item()}
        return _get_top_class(model.classes, ablated) | effect

    compared = enabled if len(enabled) > 1 else []
    probabilities = dict(zip(model.classes, probs.tolist(), strict=True))
    ais = zip(model.info["ais_features"], arrays["ais"][0].tolist(), strict=True)
    values = {
        **_get_top_class(model.classes, probs),
        "probabilities": probabilities,
        "breakdowns": compute_marginals(probabilities),
        "sensors": states,
        "ais": dict(ais) if "ais" in present else None,
        **_compute_attention(model, sample, supported, enabled),
        "without": {name: predict_with([s for s in enabled if s != name]) for name in compared},
        "alone": {name: predict_with([name]) for name in compared},
        "with_all": predict_with(present) if enabled != present else None,
        "modality_dropout": model.settings["modality_dropout"],
    }
    return values, {name: arrays[name][0] for name in present if name in IMAGE_CHANNELS}


def compute_marginals(probabilities: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Marginalize over each component of class names like `spoofing/tug`, if classes share it."""
    classes = list(probabilities)
    _, *components = (names.tolist() for names in build_label_targets(classes, classes).values())
    if not components:
        return {}
    has_ship_types = any(name.lower().startswith(SHIP_TYPES) for name in components[1])
    titles = ("anomaly_type", "ship_type") if has_ship_types else ("first_half", "second_half")
    marginals = {}
    for title, names in zip(titles, components, strict=True):
        sums: dict[str, float] = defaultdict(float)
        for name, probability in zip(names, probabilities.values(), strict=True):
            sums[name] += probability
        if 1 < len(sums) < len(classes):
            marginals[title] = dict(sums)
    return marginals


def _mask_sensors(sample: Arrays, sensors: Collection[str]) -> Arrays:
    return sample | {"present": np.array([[name in sensors for name in SENSORS]])}


def _compute_probabilities(model: Model, sample: Arrays, sensors: Collection[str]) -> np.ndarray:
    outputs = model.outputs(_mask_sensors(sample, sensors))
    if not np.isfinite(outputs).all():
        raise InputError(
            "The model's outputs for this row are not finite. Check it for extreme AIS values."
        )
    return model.calibrate_outputs(outputs)[0]


def _get_top_class(classes: Sequence[str], probs: np.ndarray) -> dict[str, Any]:
    return {"prediction": classes[int(probs.argmax())], "confidence": probs.max().item()}


def _compute_attention(
    model: Model, sample: Arrays, supported: Sequence[str], enabled: Sequence[str]
) -> dict[str, Any]:
    weights = compute_attention_weights(
        model.module,
        lambda: model.outputs(_mask_sensors(sample, enabled)),
        np.isin(supported, enabled),
    )
    if weights is None:
        return {"attention": None, "importance": None}
    layers = weights.mean(axis=1)
    # The paper's "modality importance": the last layer's [CLS] row, without [CLS] itself.
    cls_row = layers[-1, 0, 1:]
    return {
        "attention": {"tokens": ["[CLS]", *enabled], "layers": layers.tolist()},
        "importance": dict(zip(enabled, (cls_row / cls_row.sum()).tolist(), strict=True)),
    }
