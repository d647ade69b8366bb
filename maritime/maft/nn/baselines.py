"""The paper's baselines for attention fusion: early, mid and decision fusion."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from tidetune.maritime.maft.nn.backbone import Backbone
from tidetune.maritime.maft.nn.encoders import build_hidden_layer, zero_masked_rows
from tidetune.maritime.maft.sensors import IMAGE_CHANNELS

STACK_KEY = "images"
"""Key of early fusion's single image encoder and, in screening, of that encoder's features."""


class MidFusion(nn.Module):
    """Mid fusion: a two-layer MLP on the concatenated tokens. The classifier is the third layer."""

    def __init__(self, token_count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.out_features = 4 * width
        self.layers = nn.Sequential(
            *build_hidden_layer(token_count * width, self.out_features, dropout),
            *build_hidden_layer(self.out_features, self.out_features, dropout),
        )

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        return self.layers(tokens.masked_fill(~present[..., None], 0).flatten(1))


class DecisionFusion(nn.Module):
    """Decision fusion: the mean logits of per-sensor classifiers, over the sensors present."""

    def __init__(self, token_count: int, width: int, dropout: float, class_count: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                *build_hidden_layer(width, 4 * width, dropout), nn.Linear(4 * width, class_count)
            )
            for _ in range(token_count)
        )

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        logits = torch.stack([head(tokens[:, i]) for i, head in enumerate(self.heads)], dim=1)
        sensor_count = present.sum(dim=1, keepdim=True).clamp(min=1)
        return logits.masked_fill(~present[..., None], 0).sum(dim=1) / sensor_count


class StackedBackbone(Backbone):
    """Early fusion's ResNet, whose first convolution takes the channels of all image sensors."""

    def __init__(self, sensors: Sequence[str]) -> None:
        super().__init__()
        self._sensors = sensors
        self.mean, self.std = (
            self._stack_channels(rgb, torch.mean) for rgb in (self.mean, self.std)
        )
        self._expand_input_conv()

    def load_weights(self, weights_path: Path) -> None:
        rgb_backbone = Backbone()
        rgb_backbone.load_weights(weights_path)
        self.resnet = rgb_backbone.resnet
        self._expand_input_conv()

    def _expand_input_conv(self) -> None:
        """Replicate the `conv1` filters per sensor, scaled to average the per-image responses."""
        conv = self.resnet.conv1
        filters = self._stack_channels(conv.weight.detach().movedim(1, -1), torch.sum).movedim(
            -1, 1
        )
        conv.in_channels = filters.shape[1]
        conv.weight = nn.Parameter(filters.contiguous() / len(self._sensors))

    def _stack_channels(self, rgb: Tensor, to_gray: Callable[..., Tensor]) -> Tensor:
        by_channels = {3: rgb, 1: to_gray(rgb, dim=-1, keepdim=True)}
        return torch.cat([by_channels[IMAGE_CHANNELS[name]] for name in self._sensors], dim=-1)


def stack_images(batch: Mapping[str, Tensor], sensors: Sequence[str], mask: Tensor) -> Tensor:
    """Return [row, y, x, channel], zeroing images where their sensor's `mask` column is false."""
    images = [zero_masked_rows(mask[:, column], batch[name]) for column, name in enumerate(sensors)]
    return torch.cat(images, dim=-1)
