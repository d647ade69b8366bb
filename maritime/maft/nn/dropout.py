"""Faster CPU dropout: `nn.Dropout` generates a separate random number for each element."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class FastDropout(nn.Dropout):
    """Uses 16 bits of a 64-bit random integer per element, so `p` is floored to steps of 2**-16."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)
        count, threshold = values.numel(), int(self.p * _LEVELS)
        random_bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
        mask = (
            random_bits.view(torch.int16)[:count].ge_(threshold - _LEVELS // 2).view(values.shape)
        )
        return (values * mask.to(values.dtype)).mul_(_LEVELS / (_LEVELS - threshold))
