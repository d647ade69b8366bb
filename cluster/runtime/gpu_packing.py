"""Chooses the number of trials per GPU by profiling increasing concurrency on one GPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import ShardSource

_PROFILING_SECONDS = 1.5
_TIMEOUT_SECONDS = 300
_CONTEXT_BYTES = 6e8
"""CUDA context size per process, which PyTorch's memory statistics exclude."""
_MEMORY_FRACTION = 0.75
"""Leaves headroom for hyperparameters that need more memory than the profiled ones."""
_MIN_SPEEDUP = 1.15
"""Minimum speedup per doubling: higher concurrency gives TPE fewer results per sample."""


@dataclass(frozen=True)
class MemoryFootprint:
    required: float
    available: float


def select_trial_count(
    max_count: int, footprint: MemoryFootprint, measure_throughput: Callable[[int], float]
) -> int:
    """Double the count, up to `max_count`, while `footprint` fits and throughput improves."""
    max_count = min(max_count, int(_MEMORY_FRACTION * footprint.available / footprint.required))
    count, best = 1, measure_throughput(1) if max_count > 1 else 0.0
    while 2 * count <= max_count and (rate := measure_throughput(2 * count)) > _MIN_SPEEDUP * best:
        count, best = 2 * count, rate
    return count


@ray.remote
class _ProfilingActor:
    """Runs a trial's training loop on a single shard."""

    def __init__(self, context: RunContext, source: ShardSource) -> None:
        from tidetune.training.data_loader import DataLoaderCache
        from tidetune.training.devices import require_device

        self._context, self._task = context, context.create_task()
        self._loaders = DataLoaderCache(
            source,
            context.dataset.get_profiling_subset(),
            require_device(context.config.spec.resources.cpus, context.uses_gpu),
        )

    def warm_up(self, sample_params: Sequence[dict[str, Any]]) -> MemoryFootprint:
        """Train one epoch for each of `sample_params`, and keep the last trainer for timing."""
        import torch

        from tidetune.training.trainer import Trainer

        context, required = self._context, 0.0
        on_gpu = self._loaders.device.type == "cuda"
        for params in sample_params:
            self._trainer = Trainer(
                self._task, self._loaders, params, 0, 10**6, context.config.objectives, ["rank"]
            )
            self._trainer.run_epoch()
            loader = self._trainer.train_loader
            rows = sum(shard.rows for shard in context.dataset.shards)
            data_bytes = min(
                context.memory_limit,
                loader.nbytes * rows / context.dataset.get_profiling_subset().shards[0].rows,
            )
            model_bytes = (
                torch.cuda.max_memory_reserved() if on_gpu else psutil.Process().memory_info().rss
            )
            required = max(required, model_bytes + data_bytes + _CONTEXT_BYTES * on_gpu)
        total = torch.cuda.mem_get_info()[1] if on_gpu else psutil.virtual_memory().total
        return MemoryFootprint(required, total)

    def measure_epoch_rate(self) -> float:
        started, epochs = time.perf_counter(), 0
        while time.perf_counter() < started + _PROFILING_SECONDS:
            self._trainer.run_epoch()
            epochs += 1
        return epochs / (time.perf_counter() - started)


def profile_trials_per_gpu(
    context: RunContext,
    source: ShardSource,
    sample_params: Sequence[dict[str, Any]],
    max_count: int,
) -> int:
    """`sample_params` represent the search space. Ray's errors propagate if profiling fails."""
    group = placement_group([{"GPU": 1, "CPU": max_count * context.config.spec.resources.cpus}])
    actor_class = _ProfilingActor.options(  # type: ignore[attr-defined]
        num_gpus=int(1e4 / max_count) / 1e4,
        num_cpus=context.config.spec.resources.cpus,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    )
    actors = [actor_class.remote(context, source) for _ in range(max_count)]
    warm_count = 1

    def measure_throughput(count: int) -> float:
        nonlocal warm_count
        ray.get(
            [actor.warm_up.remote(sample_params[-1:]) for actor in actors[warm_count:count]],
            timeout=_TIMEOUT_SECONDS,
        )
        warm_count = count
        rates = [actor.measure_epoch_rate.remote() for actor in actors[:count]]
        return sum(ray.get(rates, timeout=_TIMEOUT_SECONDS))

    try:
        footprint = ray.get(actors[0].warm_up.remote(sample_params), timeout=_TIMEOUT_SECONDS)
        return select_trial_count(max_count, footprint, measure_throughput)
    finally:
        remove_placement_group(group)  # also kills its actors
