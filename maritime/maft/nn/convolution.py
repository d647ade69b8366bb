"""Faster algorithms for training ResNet's 3 x 3 convolutions on a CPU."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidetune.maritime.maft.nn.winograd import WinogradConv

# Both limits are measured break-even points against oneDNN.
_MATMUL_MIN_CHANNELS_PER_PIXEL = 32
_WINOGRAD_MIN_SIDE = 7


class FastConv(nn.Conv2d):
    """A ResNet-style 3 x 3 convolution: padding 1, no bias, one group.

    Evaluation, and therefore export, always uses torch's own convolution.
    """

    def forward(self, feature_maps: Tensor) -> Tensor:
        if not (self.training and feature_maps.is_cpu):
            return super().forward(feature_maps)
        stride = self.stride[0]
        height, width = (-(-side // stride) for side in feature_maps.shape[2:])
        if height * width * _MATMUL_MIN_CHANNELS_PER_PIXEL <= self.out_channels:
            return self._convolve_by_matmul(feature_maps, height, width)
        # Winograd's transforms amplify rounding errors, which rules out bf16.
        is_full_precision = feature_maps.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
        if stride == 1 and min(height, width) >= _WINOGRAD_MIN_SIDE and is_full_precision:
            return WinogradConv.apply(feature_maps, self.weight)
        return super().forward(feature_maps)

    def _convolve_by_matmul(self, feature_maps: Tensor, height: int, width: int) -> Tensor:
        """oneDNN reorders the weights once per pass and their gradient twice. For small outputs
        that costs more than the arithmetic, whereas a matmul uses the existing memory layout."""
        taps, pixel_indices = _index_taps(*feature_maps.shape[2:], self.stride[0])
        pixels = functional.pad(feature_maps.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).flatten(1, 2)
        patches = pixels.index_select(1, pixel_indices).view(len(pixels), height, width, -1)
        weights = self.weight.permute(0, 2, 3, 1).flatten(1, 2)
        if len(taps) < weights.shape[1]:
            weights = weights[:, taps.start : taps.stop]
        return functional.linear(patches, weights.flatten(1)).permute(0, 3, 1, 2)


@cache
def _index_taps(height: int, width: int, stride: int) -> tuple[range, Tensor]:
    """Return the range of kernel taps to apply, and the padded map's pixels that they read.

    Leading and trailing taps that read only padding are excluded: on a 1 x 1 map, eight of nine.
    """
    shape = (height + 2, width + 2)
    indices, is_inside = (
        grid.unfold(0, 3, stride).unfold(1, 3, stride).reshape(-1, 9)
        for grid in (
            torch.arange(math.prod(shape)).view(shape),
            functional.pad(torch.ones(height, width, dtype=torch.bool), (1, 1, 1, 1)),
        )
    )
    used_taps = is_inside.any(0).nonzero().flatten().tolist()
    taps = range(used_taps[0], used_taps[-1] + 1)
    return taps, indices[:, taps].flatten()


def use_fast_convs(network: nn.Module) -> None:
    """Convert eligible layers of `network` in place, preserving weights and `state_dict` keys."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and (layer.kernel_size, layer.padding) == ((3, 3), (1, 1)):
            layer.__class__ = FastConv
