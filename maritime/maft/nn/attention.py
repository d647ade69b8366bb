"""Recompute the fusion layers' attention weights, which the fused kernel does not return."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from tidetune.maritime.maft.nn.fusion import FusionLayer


def compute_attention_weights(
    model: nn.Module, run_inference: Callable[[], object], present: np.ndarray
) -> np.ndarray | None:
    """Weights [layer, head, query, key] while `run_inference` calls `model` on one sample.

    The tokens are [CLS], then the sensors selected by `present`. None if `model` has no attention.
    """
    layers = [module for module in model.modules() if isinstance(module, FusionLayer)]
    if not layers:
        return None
    projections: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hook = layer.query_key_value.register_forward_hook(
                lambda _module, _inputs, projected: projections.append(projected[0].detach())
            )
            hooks.callback(hook.remove)
        run_inference()
    active_projections = torch.stack(projections).cpu().double()[:, [True, *present.tolist()]]
    # `query` and `key` are [layer, head, token, feature].
    query, key, _ = active_projections.unflatten(-1, (3, layers[0].heads, -1)).permute(
        2, 0, 3, 1, 4
    )
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1).numpy()
