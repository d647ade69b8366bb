"""MAFT's `Task` implementation. Neither importing it nor calling `decode` imports torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tidetune.core.errors import InputError
from tidetune.maritime.maft import metrics
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS, SENSORS, parse_sensors

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow as pa
    from torch import Tensor, nn

Arrays = dict[str, np.ndarray]
Settings = Mapping[str, Any]

REQUIRED_INFO = ("classes", "image_size", "ais_features")


class MaftTask:
    settings: ClassVar[Mapping[str, Any]] = {
        "layers": {"default": 6, "min": 1, "help": "Transformer layers"},
        "heads": {"default": 8, "min": 1, "help": "attention heads"},
        "width": {"default": 320, "min": 1, "help": "size of each token"},
        "dropout": {"default": 0.2, "min": 0, "below": 1, "help": "in fusion and the AIS encoder"},
        "modality_dropout": {
            "default": 0.3,
            "min": 0,
            "below": 1,
            "help": "probability that a training sample loses each sensor",
        },
        "norm": {
            "default": "post",
            "choices": ["post", "pre"],
            "help": "LayerNorm after or before each sublayer",
        },
        "fusion": {
            "default": "attention",
            "choices": ["attention", "early", "mid", "decision"],
            "help": "the paper's Transformer, or one of its baselines",
        },
        "encoders": {
            "default": "finetune",
            "choices": ["finetune", "frozen"],
            "shared": True,
            "help": "train the image encoders, or compute their outputs once",
        },
        "sensors": {
            "default": "all",
            "shared": True,
            "help": "all, or any of aerial, sar, acoustic and ais joined by +",
        },
        "pretrained": {
            "default": True,
            "shared": True,
            "help": "start the image encoders from ImageNet weights",
        },
        "lr": 5e-4,
        "weight_decay": 0.01,
        "batch_size": 32,
        "warmup_epochs": 0,
        "clip": 1.0,
    }
    metrics: ClassVar[Mapping[str, str]] = {"macro_f1": "max", "accuracy": "max", "ece": "min"}
    epochs: ClassVar[int] = 60
    rules: ClassVar[Sequence[str]] = (
        "width % heads == 0",
        "fusion != 'early' or encoders == 'finetune'",  # no pretrained ResNet takes stacked images
    )
    columns: ClassVar[Sequence[str]] = ("group", "label", *SENSORS)
    view_settings: ClassVar[Sequence[str]] = ("encoders", "sensors", "pretrained")
    head_settings: ClassVar[Sequence[str]] = ("layers", "heads", "width", "dropout", "norm")
    screen_when: ClassVar[str] = "encoders == 'finetune' and sensors != 'ais'"
    mixed_precision: ClassVar[bool] = True
    static_step: ClassVar[bool] = True

    def __init__(self, info: Mapping[str, Any]) -> None:
        self.info = info

    def check(self, values: Mapping[str, Sequence[Any]]) -> None:
        active_sensors = {sensor for text in values["sensors"] for sensor in parse_sensors(text)}
        if active_sensors & IMAGE_CHANNELS.keys():
            _get_weights_path(pretrained=any(values["pretrained"]))

    def decode(self, rows: pa.Table) -> Arrays:
        from tidetune.maritime.maft.data.decoding import decode_rows

        if missing := [key for key in REQUIRED_INFO if key not in self.info]:
            raise InputError(
                f"The dataset's manifest has no {', '.join(missing)} under info, which MAFT needs. "
                "Make a dataset with `tidetune data generate maft`."
            )
        return decode_rows(rows, self.info)

    def view(self, arrays: Arrays, settings: Settings, training: bool) -> Arrays:
        """Drop unused sensors and, if `encoders` is "frozen", replace images with features."""
        active_sensors = parse_sensors(settings["sensors"])
        samples = {
            name: arrays[name] for name in arrays if name in active_sensors or name not in SENSORS
        }
        if settings["encoders"] == "frozen":
            from tidetune.maritime.maft.nn.backbone import compute_frozen_features

            for sensor in IMAGE_CHANNELS.keys() & active_sensors:
                present = arrays["present"][:, SENSORS.index(sensor)]
                weights_path = _get_weights_path(settings["pretrained"])
                samples[sensor] = compute_frozen_features(arrays[sensor], present, weights_path)
        return samples

    def summarise(self, samples: Arrays) -> Arrays:
        """Return the count, sum and sum of squares of AIS features and frozen image features."""
        moments = {}
        for column, sensor in enumerate(SENSORS):
            if sensor in samples and samples[sensor].ndim == 2:
                features = samples[sensor][samples["present"][:, column]].astype(np.float64)
                moments[sensor] = np.stack([(features**power).sum(axis=0) for power in range(3)])
        return moments

    def build(self, settings: Settings) -> nn.Module:
        from tidetune.maritime.maft.nn.model import Maft

        return Maft(
            settings,
            class_count=len(self.info["classes"]),
            ais_feature_count=len(self.info["ais_features"]),
            complete=self.info.get("complete", False),
        )

    def build_encoders(self, settings: Settings) -> nn.Module:
        from tidetune.maritime.maft.nn.shared_encoders import SharedEncoders

        return SharedEncoders(settings, self.info.get("complete", False))

    def build_head(self, settings: Settings) -> nn.Module:
        return self.build({**settings, "encoders": "frozen", "modality_dropout": 0})

    def initialise(self, model: nn.Module, settings: Settings, summary: Arrays) -> None:
        import torch

        from tidetune.maritime.maft.nn.backbone import Backbone
        from tidetune.maritime.maft.nn.encoders import Standardizer

        for sensor, encoder in model.get_submodule("encoders").named_children():
            for module in encoder.modules():
                # Screening features have no `summary` entry and stay unscaled, as in fine-tuning.
                if isinstance(module, Standardizer) and sensor in summary:
                    module.fit(torch.tensor(summary[sensor]))
                elif isinstance(module, Backbone) and (
                    weights_path := _get_weights_path(settings["pretrained"])
                ):
                    module.load_weights(weights_path)

    def loss(self, outputs: Tensor, batch: Mapping[str, Tensor], settings: Settings) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(outputs, batch["label"])

    def score(self, outputs: np.ndarray, rows: Arrays, fitted: Settings) -> dict[str, float]:
        return metrics.compute_scores(outputs, rows["label"])

    def details(self, outputs: np.ndarray, rows: Arrays, fitted: Settings) -> dict[str, Any]:
        return metrics.compute_details(outputs, rows["label"], self.info["classes"])


def _get_weights_path(pretrained: bool) -> Path | None:
    from tidetune.maritime.maft.nn.weights import resolve_resnet_weights

    return resolve_resnet_weights() if pretrained else None
