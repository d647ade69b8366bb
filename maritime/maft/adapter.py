"""Inference adapter for an exported MAFT: frozen backbone and dataset compatibility checks."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.torch
from torch import Tensor, nn

from tidetune.maritime.maft.data.images import find_depth_mismatches
from tidetune.maritime.maft.nn.backbone import (
    Backbone,
    build_backbone,
    compute_pooled_features,
    fuse_batch_norms,
)
from tidetune.maritime.maft.preprocessing import preprocess_sample
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS, parse_sensors
from tidetune.maritime.maft.task import Arrays, MaftTask
from tidetune.storage.exports import ExportMetadata

BACKBONE_FILE = "backbone.safetensors"
_ID_COLUMNS = ("id", "group", "given_group", "line", "label")


def _get_image_sensors(settings: Mapping[str, Any]) -> list[str]:
    return [sensor for sensor in parse_sensors(settings["sensors"]) if sensor in IMAGE_CHANNELS]


class Adapter:
    def __init__(self, task: MaftTask, export: ExportMetadata, files: Mapping[str, bytes]) -> None:
        self._task, self._info, self._settings = task, export.info, export.settings
        self.sensors = parse_sensors(export.settings["sensors"])
        self._backbone: nn.Module | None = None
        if BACKBONE_FILE in files:
            backbone = build_backbone(None)
            backbone.resnet.load_state_dict(safetensors.torch.load(files[BACKBONE_FILE]))
            self._backbone = fuse_batch_norms(backbone)
        self.limitations = [
            f"It reads {', '.join(self.sensors)}. Any may be absent, but the scores are for the "
            "sensors that the test rows have, and will be lower with fewer.",
            "It always predicts one of its classes, even for a scene that fits none.",
        ]
        if "generator" in self._info:
            self.limitations.append(
                "Its scenes were generated, so its scores may not transfer to real sensor data."
            )

    @staticmethod
    def get_extra_files(settings: Mapping[str, Any]) -> dict[str, bytes]:
        if settings["encoders"] != "frozen" or not _get_image_sensors(settings):
            return {}
        from tidetune.maritime.maft.nn.weights import resolve_resnet_weights

        backbone = build_backbone(resolve_resnet_weights() if settings["pretrained"] else None)
        return {BACKBONE_FILE: safetensors.torch.save(backbone.resnet.state_dict())}

    def get_class_names(self, count: int) -> list[str]:
        return list(self._info["classes"])

    def get_thresholds(self, classes: Sequence[str]) -> list[float]:
        return []

    def find_mismatches(self, info: Mapping[str, Any]) -> list[str]:
        """Class order in `info` is not compared, because labels are matched by name."""
        mismatches, expected, image_sensors = ([], self._info, _get_image_sensors(self._settings))
        features = info.get("ais_features")
        if "ais" in self.sensors and features not in (expected["ais_features"], ["none"]):
            mismatches.append(
                f"its AIS features are {features}, and the model's {expected['ais_features']}. "
                "Import it with --for MODEL"
            )
        if image_sensors and info.get("image_size") != expected["image_size"]:
            mismatches.append(
                f"its image size is {info.get('image_size')} px, and the model's "
                f"{expected['image_size']}. Make it with --image-size {expected['image_size']}"
            )
        high_depth = [sensor for sensor in image_sensors if sensor in info.get("levels", {})]
        return mismatches + [f"its {text}" for text in find_depth_mismatches(high_depth, expected)]

    def fill_placeholders(self, rows: pa.Table) -> pa.Table:
        columns = {name: rows[name] for name in rows.column_names}
        labels: Any = pa.repeat(self._info["classes"][0], len(rows))
        if (is_labeled := self.get_label_mask(rows)) is not None:
            labels = pc.if_else(is_labeled, rows["label"].cast(pa.string()), labels)
        return pa.table(dict.fromkeys(SENSORS, pa.nulls(len(rows))) | columns | {"label": labels})

    def get_label_mask(self, rows: pa.Table) -> np.ndarray | None:
        if "label" not in rows.column_names:
            return None
        return pc.is_in(rows["label"].cast(pa.string()), pa.array(self._info["classes"])).to_numpy()

    def build_view(self, arrays: Arrays) -> Arrays:
        samples = self._task.view(arrays, {**self._settings, "encoders": "finetune"}, False)
        if self._backbone:
            for sensor in _get_image_sensors(self._settings):
                present = arrays["present"][:, SENSORS.index(sensor)]
                samples[sensor] = compute_pooled_features(self._backbone, arrays[sensor], present)
        return samples

    def get_targets(self, samples: Arrays) -> np.ndarray:
        return samples["label"]

    def identify_samples(
        self, rows: pa.Table, arrays: Arrays, samples: Arrays
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`label` is copied from `rows`, so labels unknown to the model are preserved."""
        row_sensors = [
            "+".join(name for name in self.sensors if present[SENSORS.index(name)])
            for present in samples["present"]
        ]
        names = [name for name in _ID_COLUMNS if name in rows.column_names]
        columns = {
            name: rows[name] if name == "line" else rows[name].cast(pa.string()) for name in names
        }
        return np.arange(len(rows)), {"sensors": pa.array(row_sensors, pa.string())} | columns

    def build_network(self, module: nn.Module) -> nn.Module:
        if self._backbone:
            return EndToEndModel(
                copy.deepcopy(self._backbone), module, _get_image_sensors(self._settings)
            )
        return fuse_batch_norms(module)

    def build_inputs(self, arrays: Arrays) -> Arrays:
        return {name: arrays[name] for name in (*self.sensors, "present")}

    def preprocess_sample(self, readings: Mapping[str, Any]) -> Arrays:
        return preprocess_sample(readings, self.sensors, self._info)

    def skip_absent_sensors(self, network: nn.Module) -> nn.Module:
        """CPU only: on a GPU, `images.any()` would synchronize and break CUDA graph capture."""
        for parent in list(network.modules()):
            for name, child in parent.named_children():
                if isinstance(child, Backbone):
                    setattr(parent, name, ZeroInputCache(child))
        return network


class ZeroInputCache(nn.Module):
    """Caches the backbone's output for all-zero images, which represent absent sensors."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self._cache: dict[tuple[int, ...], Tensor] = {}

    def forward(self, images: Tensor) -> Tensor:
        if images.any():
            return self.backbone(images)
        if images.shape not in self._cache:
            self._cache[images.shape] = self.backbone(images)
        return self._cache[images.shape].clone()


class EndToEndModel(nn.Module):
    """Prepends the frozen `backbone` to a `head` that was trained on its features."""

    def __init__(self, backbone: nn.Module, head: nn.Module, image_sensors: list[str]) -> None:
        super().__init__()
        self.backbone, self.head, self._get_image_sensors = backbone, head, image_sensors

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        # Round to float16 to match the stored features that `head` was trained on.
        features = {
            name: self.backbone(batch[name]).half().float() for name in self._get_image_sensors
        }
        return self.head({**batch, **features})
