"""The ResNet-18 image backbone: fine-tuned with the model, or frozen and evaluated once."""

from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from tidetune.maritime.maft.nn.convolution import use_fast_convs

FEATURE_DIM = 512
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PIXELS_PER_BATCH = 32 * 64 * 64


class Backbone(nn.Module):
    """Maps uint8 images [row, y, x, 1 or 3 channels] to pooled features [row, 512]."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        # Imported lazily: torchvision is slow to import, and frozen-encoder trials do not need it.
        from torchvision.models import resnet18

        super().__init__()
        self.resnet = resnet18()
        self.resnet.fc = nn.Identity()
        # ReLU and max pooling commute; pooling first reduces the ReLU's input to a quarter.
        self.resnet.relu, self.resnet.maxpool = self.resnet.maxpool, self.resnet.relu
        use_fast_convs(self.resnet)
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD), persistent=False)

    def load_weights(self, weights_path: Path) -> None:
        state = {k: v for k, v in load_file(weights_path).items() if not k.startswith("fc.")}
        self.resnet.load_state_dict(state)

    def forward(self, images: Tensor) -> Tensor:
        # Broadcasting expands a grayscale image to three channels, and the permuted view of
        # [row, y, x, channel] is already in channels-last order.
        return self.resnet(((images - self.mean) / self.std).permute(0, 3, 1, 2))


def compute_frozen_features(
    images: np.ndarray, present: np.ndarray, weights_path: Path | None
) -> np.ndarray:
    return compute_pooled_features(_get_frozen_backbone(weights_path), images, present)


def compute_pooled_features(
    backbone: nn.Module, images: np.ndarray, present: np.ndarray
) -> np.ndarray:
    """Return float16 features for the rows where `present` is true, and zeros for the others.

    The forward pass always uses float32, so the result does not depend on CPU support for bf16.
    """
    features = np.zeros((len(images), FEATURE_DIM), np.float16)
    rows = np.flatnonzero(present)
    batch_size = max(1, PIXELS_PER_BATCH // (images.shape[1] * images.shape[2]))
    with torch.inference_mode():
        for start in range(0, len(rows), batch_size):
            batch_rows = rows[start : start + batch_size]
            features[batch_rows] = backbone(torch.from_numpy(images[batch_rows])).numpy()
    return features


def build_backbone(weights_path: Path | None) -> Backbone:
    # A fixed seed gives every process the same random initialization when `weights_path` is None.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        backbone = Backbone().eval()
    if weights_path:
        backbone.load_weights(weights_path)
    return backbone


def fuse_batch_norms(model: nn.Module) -> nn.Module:
    """Fuse each BatchNorm of `model` into the preceding convolution, in place, for inference."""
    for module in list(model.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                fused_conv = fuse_conv_bn_eval(conv, norm).to(memory_format=torch.channels_last)
                setattr(module, conv_name, fused_conv)
                setattr(module, norm_name, nn.Identity())
    return model


@cache
def _get_frozen_backbone(weights_path: Path | None) -> nn.Module:
    return fuse_batch_norms(build_backbone(weights_path))
