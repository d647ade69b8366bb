"""Low-latency inference on a single sample."""

import numpy as np
import torch
from torch import Tensor, nn

from tidetune.training.cuda_graph import GraphedStep
from tidetune.training.devices import flush_denormals
from tidetune.training.evaluator import copy_to_device, run_forward
from tidetune.training.shard_cache import Arrays


class SingleSamplePredictor:
    """Mutates `network`. On a GPU it replays a CUDA graph, so input shapes must not change."""

    def __init__(self, network: nn.Module, device: torch.device, bf16: bool) -> None:
        self._network, self._device, self._bf16 = network.to(device).eval(), device, bf16
        for layer in network.modules() if bf16 else ():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.bfloat16()  # autocast would recast every weight on each call
        self._graph = GraphedStep(1) if device.type == "cuda" else None
        self._outputs = torch.empty(0)

    @torch.inference_mode()
    @flush_denormals()
    def __call__(self, inputs: Arrays) -> np.ndarray:
        batch = copy_to_device(inputs, self._device)
        if not self._graph:
            return run_forward(self._network, batch, self._device, self._bf16).cpu().numpy()
        # The CUDA graph wrapper reads the batch size from batch["group"].
        self._graph(self._run_forward, batch | {"group": batch[next(iter(batch))]})
        return self._outputs.cpu().numpy()

    def _run_forward(self, batch: dict[str, Tensor]) -> None:
        self._outputs = run_forward(self._network, batch, self._device, self._bf16)
