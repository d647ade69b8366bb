"""The ResNet encoders that all MAFT candidates in a screening cohort share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tidetune.maritime.maft.nn.encoders import SensorEncoder
from tidetune.maritime.maft.nn.model import EncoderInputs, ModalityDropout
from tidetune.maritime.maft.sensors import SENSORS


class SharedEncoders(nn.Module):
    """Replaces a batch's images with features, the input format of a frozen-encoder MAFT.

    Modality dropout is applied once, here, so no candidate needs an image that was not encoded.
    """

    def __init__(self, settings: Mapping[str, Any], complete: bool) -> None:
        super().__init__()
        self.modality_dropout = ModalityDropout(settings, complete)
        self.inputs = EncoderInputs(settings)
        image_keys = [name for name in self.inputs.names if name != "ais"]
        backbone_factory = (
            nn.Identity if settings["encoders"] == "frozen" else self.inputs.build_backbone
        )
        self.encoders = nn.ModuleDict(
            {name: SensorEncoder(backbone_factory()) for name in image_keys}
        )

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mask, capacity = self.modality_dropout(batch["present"])
        output = dict(batch) | {"present": batch["present"].clone()}
        for column, sensor in enumerate(self.modality_dropout.sensors):
            output["present"][:, SENSORS.index(sensor)] = mask[:, column]
        values, mask, capacity = self.inputs(batch, mask, capacity)
        for column, (name, encoder) in enumerate(self.encoders.items()):
            output[name] = encoder(values[name], mask[:, column], capacity)
        return output
