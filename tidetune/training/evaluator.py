"""Batched prediction, metrics and latency measurement."""

import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tidetune.core.metrics import iter_bootstrap_indices
from tidetune.core.task_loader import TaskWithDefaults, get_default_params
from tidetune.storage.checkpoints import read_checkpoint
from tidetune.training.data_loader import Block, DataLoader
from tidetune.training.devices import flush_denormals, has_bf16
from tidetune.training.shard_cache import Arrays

_EVAL_BATCH_BYTES, _MAX_EVAL_BATCH_SIZE = 16 * 2**20, 512
_OUTPUTS, _GROUP_LOSSES = "<outputs>", "<group losses>"  # distinct from task array names
_LATENCY_WARMUPS, _LATENCY_RUNS = 3, 21


@dataclass(frozen=True)
class Predictions:
    outputs: np.ndarray
    rows: Arrays
    loss: float
    """For a cohort, a list with one loss per member."""
    group_losses: np.ndarray | None
    """Per row, the mean loss of its group. Required to bootstrap the loss."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and not np.isnan(self.outputs).any()


def compute_batch_size(sample_count: int, total_bytes: int, max_batch_bytes: int) -> int:
    return min(_MAX_EVAL_BATCH_SIZE, max(1, max_batch_bytes * sample_count // total_bytes))


def copy_to_device(arrays: Arrays, device: torch.device, rows: slice = slice(None)) -> Block:
    """Copy `rows` of each array, even on the CPU, since a model may mutate its batch."""
    return {name: torch.tensor(array[rows], device=device) for name, array in arrays.items()}


def run_forward(model: nn.Module, batch: Block, device: torch.device, bf16: bool) -> Tensor:
    # A CUDA graph would capture stale casts from the autocast cache.
    with torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False):
        outputs = model(batch)
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


class Evaluator:
    """Runs `model` on `device`, with the fastest memory format and precision for it."""

    def __init__(
        self,
        task: TaskWithDefaults,
        params: Mapping[str, Any],
        model: nn.Module,
        device: torch.device,
    ) -> None:
        self.task, self.params, self.device = task, params, device
        self.model = model.to(device)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self._bf16 = task.mixed_precision and has_bf16(device)

    def forward(self, batch: Block) -> Tensor:
        return run_forward(self.model, batch, self.device, self._bf16)

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a contiguous CPU copy of the `state_dict`, as safetensors requires."""
        return {
            name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.model.state_dict().items()
        }

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @torch.no_grad()
    @flush_denormals()
    def predict(self, loader: DataLoader, by_group: bool = False) -> Predictions:
        self.model.eval()
        batch_size = compute_batch_size(loader.sample_count, loader.nbytes, _EVAL_BATCH_BYTES)
        loss, start = torch.zeros((), device=self.device), 0
        # Preallocated: small tensors between freed batches would fragment the heap, and memory
        # would grow with the split size.
        buffers: dict[str, Tensor] = {}
        for batch in loader.iter_batches(batch_size):
            outputs = self.forward(batch)
            loss = loss + self.task.loss(outputs, batch, self.params) * len(outputs)
            parts = {_OUTPUTS: outputs}
            parts |= {n: batch[n] for n in (*self.task.targets, "group") if n in batch}
            if by_group:
                parts[_GROUP_LOSSES] = self._compute_group_losses(outputs, batch)
            for key, part in parts.items():
                if key not in buffers:
                    buffers[key] = part.new_empty(loader.sample_count, *part.shape[1:])
                buffers[key][start : start + len(part)] = part
            start += len(outputs)
        arrays = {key: tensor.cpu().numpy() for key, tensor in buffers.items()}
        all_outputs, group_losses = arrays.pop(_OUTPUTS), arrays.pop(_GROUP_LOSSES, None)
        mean_loss: Any = (loss.double() / loader.sample_count).tolist()
        return Predictions(all_outputs, arrays, mean_loss, group_losses)

    def _compute_group_losses(self, outputs: Tensor, batch: Block) -> Tensor:
        losses = torch.empty(len(outputs), device=self.device)
        for group in batch["group"].unique():
            mask = batch["group"] == group
            rows = {name: column[mask] for name, column in batch.items()}
            losses[mask] = self.task.loss(outputs[mask], rows, self.params)
        return losses

    def compute_metrics(
        self, predictions: Predictions, fitted: Mapping[str, Any]
    ) -> dict[str, float]:
        scores = self.task.score(predictions.outputs, predictions.rows, fitted)
        return {
            "loss": predictions.loss,
            **{name: float(value) for name, value in scores.items()},
            "parameters": self.count_parameters(),
        }

    def bootstrap_metrics(
        self, predictions: Predictions, fitted: Mapping[str, Any]
    ) -> dict[str, list[float]]:
        """Return each metric's value on every bootstrap resample of the groups."""
        scores: dict[str, list[float]] = {}
        for indices, draws in iter_bootstrap_indices(predictions.rows["group"]):
            rows = {name: column[indices] for name, column in predictions.rows.items()}
            metrics = self.task.score(predictions.outputs[indices], rows | {"group": draws}, fitted)
            if predictions.group_losses is not None:
                metrics = metrics | {"loss": predictions.group_losses[indices].mean()}
            for name, value in metrics.items():
                scores.setdefault(name, []).append(float(value))
        return scores

    @torch.no_grad()
    def measure_latency_ms(self, loader: DataLoader) -> float:
        """Return the median latency at batch size 1."""
        self.model.eval()
        batch = next(loader.iter_batches(1))
        times = []
        for _ in range(_LATENCY_WARMUPS + _LATENCY_RUNS):
            started = time.perf_counter()
            self.forward(batch).cpu()
            times.append(time.perf_counter() - started)
        return 1000 * statistics.median(times[_LATENCY_WARMUPS:])


def load_evaluator(
    task: TaskWithDefaults,
    checkpoint: str,
    device: torch.device,
    expected: Mapping[str, Any] | None = None,
) -> tuple[Evaluator, dict[str, Any]]:
    """Return the checkpoint's model and the values that `Task.fit` fitted on validation data."""
    manifest, weights = read_checkpoint(checkpoint, expected)
    params = get_default_params(type(task)) | manifest["settings"]  # backfill new ones
    model = task.build(params)
    model.load_state_dict(safetensors.torch.load(weights))
    return Evaluator(task, params, model, device), manifest["fitted"]
