"""The paper's cross-entropy loss, with optional soft labels and margin regression."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from tidetune.maritime.mfgcn.data.segments import MAX_MARGIN, MIN_MARGIN


def compute_loss(
    outputs: Tensor, margins: Tensor, weight: Tensor, params: Mapping[str, Any]
) -> Tensor:
    """Positives are rare, so `label_softness` and `margin_weight` also learn from near misses."""
    logits, estimates = outputs.tensor_split([margins.shape[1]], dim=1)
    softness = params["label_softness"]
    target = (-margins / softness).sigmoid() if softness else (margins < 0).to(logits.dtype)
    positive_loss = params["class_weight"] * target * functional.softplus(-logits)
    losses = positive_loss + (1 - target) * functional.softplus(logits)
    if estimates.shape[1]:
        # Scaled so that a typical target is near zero, the estimate's initial value.
        margin_targets = margins.clamp(MIN_MARGIN, MAX_MARGIN) / 4 - 2
        errors = functional.smooth_l1_loss(estimates, margin_targets, reduction="none", beta=0.3)
        losses = losses + params["margin_weight"] * errors
    return (losses.mean(1) * weight).sum() / weight.sum()
