"""The Multimodal Attention Fusion Transformer.

From "Late-Fusion of Heterogeneous Maritime Data Using Self-Attention for Interpretable Anomaly
Detection" (Hasan, Ahmad, Gocer and Bhuiyan, 2026).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tidetune.maritime.maft.nn.backbone import Backbone
from tidetune.maritime.maft.nn.baselines import (
    STACK_KEY,
    DecisionFusion,
    MidFusion,
    StackedBackbone,
    stack_images,
)
from tidetune.maritime.maft.nn.encoders import build_ais_encoder, build_image_encoder
from tidetune.maritime.maft.nn.fusion import Fusion
from tidetune.maritime.maft.nn.modality_dropout import drop_modalities, get_max_retained_rows
from tidetune.maritime.maft.sensors import SENSORS, parse_sensors


class ModalityDropout(nn.Module):
    """Maps `present` to a mask [row, active sensor] and an upper bound on rows per image sensor."""

    def __init__(self, settings: Mapping[str, Any], complete: bool) -> None:
        super().__init__()
        self.sensors = parse_sensors(settings["sensors"])
        self._rate = settings["modality_dropout"]
        self._ais_column = self.sensors.index("ais") if "ais" in self.sensors else None
        # The number of dropped images is guaranteed only if every row has AIS as a fallback.
        self._skips_dropped_images = complete and self._ais_column is not None

    def forward(self, present: Tensor) -> tuple[Tensor, int]:
        mask = torch.stack([present[:, SENSORS.index(sensor)] for sensor in self.sensors], dim=1)
        if not (self.training and self._rate):
            return mask, len(mask)
        mask = drop_modalities(mask, self._rate, fallback_column=self._ais_column)
        return mask, get_max_retained_rows(
            len(mask), self._rate
        ) if self._skips_dropped_images else len(mask)


class EncoderInputs:
    """Assigns encoder inputs: one sensor each or, in early fusion, all images in one stack."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        sensors, is_early = parse_sensors(settings["sensors"]), settings["fusion"] == "early"
        self._stacked_sensors = [sensor for sensor in sensors if is_early and sensor != "ais"]
        self.names = (
            (STACK_KEY, *sensors[len(self._stacked_sensors) :])
            if self._stacked_sensors
            else sensors
        )

    def build_backbone(self) -> Backbone:
        return StackedBackbone(self._stacked_sensors) if self._stacked_sensors else Backbone()

    def __call__(
        self, batch: Mapping[str, Tensor], mask: Tensor, capacity: int
    ) -> tuple[Mapping[str, Tensor], Tensor, int]:
        """Convert `batch`, `mask` and `capacity` from per-sensor to per-encoder form."""
        if not self._stacked_sensors:
            return batch, mask, capacity
        image_mask, other_mask = mask.tensor_split([len(self._stacked_sensors)], dim=1)
        if STACK_KEY not in batch:  # in screening, the shared encoder has already set its features
            batch = {**batch, STACK_KEY: stack_images(batch, self._stacked_sensors, image_mask)}
        return batch, torch.cat([image_mask.any(dim=1, keepdim=True), other_mask], dim=1), len(mask)


class Maft(nn.Module):
    """Maps a batch to class logits.

    The batch has a tensor for each active sensor, and `present` [row, 4] in the order of
    `SENSORS`. `complete` guarantees that every training row has every sensor.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        *,
        class_count: int,
        ais_feature_count: int,
        complete: bool,
    ) -> None:
        super().__init__()
        width, dropout = settings["width"], settings["dropout"]
        self.modality_dropout = ModalityDropout(settings, complete)
        self.sensors = self.modality_dropout.sensors
        self.inputs = EncoderInputs(settings)
        frozen = settings["encoders"] == "frozen"
        self.encoders = nn.ModuleDict(
            {
                name: build_ais_encoder(ais_feature_count, width, dropout)
                if name == "ais"
                else build_image_encoder(width, frozen, self.inputs.build_backbone)
                for name in self.inputs.names
            }
        )
        self.fusion, self.classifier = _build_head(settings, len(self.encoders), class_count)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.classifier(self.fusion(*self.encode_sensors(batch)))

    def encode_sensors(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the tokens [row, encoder, width] and their validity mask [row, encoder]."""
        values, mask, capacity = self.inputs(batch, *self.modality_dropout(batch["present"]))
        row_count = len(mask)
        tokens = [
            encoder(values[name], mask[:, column], row_count if name == "ais" else capacity)
            for column, (name, encoder) in enumerate(self.encoders.items())
        ]
        return torch.stack(tokens, dim=1), mask


def _build_head(
    settings: Mapping[str, Any], token_count: int, class_count: int
) -> tuple[nn.Module, nn.Module]:
    """Return the fusion module and the classifier."""
    width, dropout = settings["width"], settings["dropout"]
    if settings["fusion"] == "decision":
        return DecisionFusion(token_count, width, dropout, class_count), nn.Identity()
    if settings["fusion"] != "attention":
        concatenation = MidFusion(token_count, width, dropout)
        return concatenation, nn.Linear(concatenation.out_features, class_count)
    attention = Fusion(
        token_count,
        layers=settings["layers"],
        heads=settings["heads"],
        width=width,
        dropout=dropout,
        pre_norm=settings["norm"] == "pre",
    )
    return attention, nn.Linear(width, class_count)
