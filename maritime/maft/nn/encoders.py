"""Per-sensor token encoders. Masked rows affect neither outputs nor BatchNorm statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tidetune.maritime.maft.nn.backbone import FEATURE_DIM, Backbone


class Standardizer(nn.Module):
    """Subtracts the training split's per-feature mean and applies one scalar `scale`.

    Per-feature scaling would amplify low-variance features, which are mostly noise, and the model
    would be slower to learn to compare a ship's heading with its AIS course.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, moments: Tensor) -> None:
        """`moments` [3, feature] holds the count, the sum and the sum of squares."""
        mean, mean_square = moments[1:] / moments[0].clamp(min=1)
        std = (mean_square - mean**2).mean().clamp(min=0).sqrt()
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(std > 1e-6, 1 / std, 1))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale


class SensorEncoder(nn.Module):
    """Applies `layers` to the unmasked rows, with tensor shapes independent of the mask."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self._norms = [m for m in self.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]

    def forward(self, values: Tensor, mask: Tensor, capacity: int) -> Tensor:
        """Return one token per row; tokens are undefined where `mask` is false.

        In training, `capacity` rows are encoded. It must be at least `mask.sum()`.
        """
        if not (self.training and self._norms):
            return self.layers(zero_masked_rows(mask, values))
        count = mask.sum()
        # Pad to `capacity` by repeating unmasked rows, so BatchNorm statistics use only real data.
        positions = torch.arange(capacity, device=mask.device) % count.clamp(min=1)
        rows = (~mask).to(torch.uint8).argsort(stable=True)[positions]
        for norm in self._norms:
            norm.training = capacity > 1  # one row has no variance: use running statistics
        with self._update_statistics_if(count > 1):
            tokens = self.layers(zero_masked_rows(mask[rows], values[rows]))
        return tokens.index_select(0, (mask.cumsum(0) - 1).clamp(0, capacity - 1))

    @contextmanager
    def _update_statistics_if(self, condition: Tensor) -> Iterator[None]:
        """Restore the running statistics unless `condition` is true, without a host sync."""
        # `.data` bypasses autograd's version check: these buffers are saved but unused in training.
        statistics = [
            buffer.data
            for norm in self._norms
            for buffer in (norm.running_mean, norm.running_var)
            if buffer is not None
        ]
        previous_values = torch.cat(statistics)
        yield
        new_values = torch.where(condition, torch.cat(statistics), previous_values)
        torch._foreach_copy_(statistics, new_values.split([len(values) for values in statistics]))


def zero_masked_rows(mask: Tensor, values: Tensor) -> Tensor:
    return values.masked_fill(~mask.view(-1, *[1] * (values.dim() - 1)), 0)


def build_image_encoder(
    width: int, frozen: bool, backbone_factory: Callable[[], Backbone] = Backbone
) -> SensorEncoder:
    """If `frozen`, the encoder's input is precomputed backbone features instead of images."""
    return SensorEncoder(
        Standardizer(FEATURE_DIM) if frozen else backbone_factory(), nn.Linear(FEATURE_DIM, width)
    )


def build_hidden_layer(
    in_features: int, out_features: int, dropout: float, *, batch_norm: bool = False
) -> list[nn.Module]:
    norm = [nn.BatchNorm1d(out_features)] if batch_norm else []
    return [nn.Linear(in_features, out_features), nn.ReLU(), *norm, nn.Dropout(dropout)]


def build_ais_encoder(feature_count: int, width: int, dropout: float) -> SensorEncoder:
    return SensorEncoder(
        Standardizer(feature_count),
        *build_hidden_layer(feature_count, 64, dropout, batch_norm=True),
        *build_hidden_layer(64, 128, dropout, batch_norm=True),
        nn.Linear(128, width),
    )
