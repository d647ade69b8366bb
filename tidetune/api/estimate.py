"""Estimates a search's time, memory and storage locally by timing steps on one shard."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from tidetune.api.duration_estimate import estimate_duration
from tidetune.cluster.runtime.resources import Capacity
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.space import Params
from tidetune.storage.datasets.reader import Dataset
from tidetune.training.devices import get_device_name, get_local_node
from tidetune.training.input_checks import create_validated_task, wrap_task_errors
from tidetune.training.local_runner import LocalRunner, get_probe_batch

_TIMED_SECONDS, _MAX_TIMED_STEPS = 0.3, 20
_FORWARD_COST_RATIO = 1 / 3
"""The cost of a forward pass as a fraction of a training step."""
_RAY_BYTES, _WORKER_BYTES = 1e9, 8e8
_WEIGHT_COPIES = 5
"""Weights, gradients, two Adam moments, and the best epoch's copy."""


@dataclass(frozen=True)
class _Cost:
    epoch_seconds: float
    weight_bytes: int
    activation_bytes: float
    data_bytes: float


def estimate_search_cost(
    config: SearchConfig, dataset: Dataset, sample_params: Sequence[Params], scale: float = 1
) -> dict[str, Any]:
    """`sample_params` represent the space. The full dataset is `scale` times `dataset`."""
    spec, sample = config.spec, dataset.get_profiling_subset()
    create_validated_task(config, dataset)
    runner = LocalRunner(
        config.task.load_class(), sample, spec.resources.cpus, allow_gpu=spec.resources.gpus != 0
    )
    eval_rows = sum(shard.rows for shard in dataset.get_shards(config.rank_parts))
    rows = dataset.count_rows("train") + _FORWARD_COST_RATIO * eval_rows
    total_rows = sum(shard.rows for shard in dataset.shards)
    shard_counts = [scale * count / sample.shards[0].rows for count in (rows, total_rows)]
    with wrap_task_errors(config, dataset):
        baseline, *sampled = (
            _measure_cost(runner, params, *shard_counts)
            for params in (config.get_baseline(), *sample_params)
        )
    epoch_seconds = statistics.mean(cost.epoch_seconds for cost in sampled)

    node = get_local_node()
    slots = Capacity.from_nodes(
        spec.resources.model_copy(update={"gpus": None}), [node]
    ).count_slots([node])
    retained = max(spec.keep, spec.confirm.finalists) + 1 if spec.confirm else spec.keep
    costs = [baseline, *sampled]
    model_bytes = max(_WEIGHT_COPIES * cost.weight_bytes + cost.activation_bytes for cost in costs)
    memory_limit = spec.resources.memory or psutil.virtual_memory().total / 2
    data_bytes = min(memory_limit, (slots + 1) * max(cost.data_bytes for cost in costs))
    return {
        "hardware": f"{get_device_name(runner.loaders.device)}, {slots} trials at once",
        "seconds": estimate_duration(config, epoch_seconds, baseline.epoch_seconds, slots),
        "memory_bytes": round(_RAY_BYTES + data_bytes + slots * (_WORKER_BYTES + model_bytes)),
        "stored_bytes": round(retained * statistics.mean(cost.weight_bytes for cost in sampled)),
    }


def _measure_cost(
    runner: LocalRunner, params: Params, epoch_shards: float, total_shards: float
) -> _Cost:
    """`epoch_shards` and `total_shards` are the epoch and dataset sizes, in sampled shards."""
    trainer = runner.create_trainer(params, epochs=1, rank_parts=["rank"])
    loader, batch_size = trainer.train_loader, trainer.evaluator.params["batch_size"]
    batch = get_probe_batch(trainer)
    samples, saved_bytes = len(batch["group"]), {}
    weights = trainer.evaluator.copy_weights()

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is not None:
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        trainer.train_step(batch)
    started, steps = time.perf_counter(), 0
    while not steps or (
        steps < _MAX_TIMED_STEPS and time.perf_counter() < started + _TIMED_SECONDS
    ):
        trainer.train_step(batch)
        steps += 1
    if runner.loaders.device.type == "cuda":
        torch.cuda.synchronize()
    per_sample = (time.perf_counter() - started) / (steps * samples)
    return _Cost(
        epoch_seconds=per_sample * loader.sample_count * epoch_shards,
        weight_bytes=sum(value.nbytes for value in weights.values()),
        activation_bytes=sum(saved_bytes.values()) * batch_size / samples,
        data_bytes=loader.nbytes * total_shards,
    )
