"""Worker-side ablation: fits estimators, evaluates variants and measures their costs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

import torch
from torch.profiler import ProfilerActivity, profile

from tidetune.core import messages
from tidetune.core.ablation import OVERALL
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.training.data_loader import Block, DataLoader, DataLoaderCache
from tidetune.training.evaluator import Evaluator
from tidetune.training.shard_cache import Arrays, View

Evaluation = tuple[dict[str, dict], dict[str, Any]]

_COPY_BATCH_SIZE = 4096


class FixedViewLoaders(DataLoaderCache):
    """Wraps a worker's `loaders` to return a fixed `view`, regardless of the requested one."""

    def __init__(self, loaders: DataLoaderCache, view: View) -> None:
        self._loaders, self.view, self.device = loaders, view, loaders.device

    def get_loader(self, parts: Sequence[str], view: View = ()) -> DataLoader:
        return self._loaders.get_loader(parts, self.view)


@dataclass
class _TransformedLoader:
    """A data loader that applies `transform` to each batch."""

    loader: DataLoader
    transform: Callable[[Block], Block]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def iter_batches(self, size: int) -> Iterator[Block]:
        return map(self.transform, self.loader.iter_batches(size))


def evaluate_model(
    run: messages.VariantSpec, evaluator: Evaluator, fitted: Mapping[str, Any], test: DataLoader
) -> Evaluation:
    def evaluate_loader(loader: DataLoader) -> Evaluation:
        predictions = evaluator.predict(loader)
        return run.assess(evaluator.task, predictions.outputs, predictions.rows, fitted)

    scores, counts = evaluate_loader(test)
    for scope, transform in run.variant.conditions.items():
        scores[scope] = evaluate_loader(cast(DataLoader, _TransformedLoader(test, transform)))[0][
            OVERALL
        ]
    return scores, counts


def evaluate_estimator(
    run: messages.VariantSpec, task: TaskWithDefaults, loaders: Mapping[str, DataLoader]
) -> Evaluation:
    """`loaders` has the keys train, validation and test."""
    assert run.variant.estimator is not None
    splits = {split: _load_all_arrays(loader) for split, loader in loaders.items()}
    outputs = run.variant.estimator(task, run.params, splits, run.seed)
    fitted = task.fit(outputs["validation"], splits["validation"], run.params)
    return run.assess(task, outputs["test"], splits["test"], fitted)


def measure_costs(evaluator: Evaluator, loader: DataLoader) -> dict[str, float]:
    latency = evaluator.measure_latency_ms(loader)
    weight_bytes = sum(tensor.nbytes for tensor in evaluator.model.state_dict().values())
    return {
        "parameters": evaluator.count_parameters(),
        "latency_ms": latency,
        "memory_mb": (weight_bytes + _measure_peak_bytes(evaluator, next(loader.iter_batches(1))))
        / 1e6,
    }


@torch.no_grad()
def _measure_peak_bytes(evaluator: Evaluator, batch: Block) -> int:
    """Profile one forward pass's allocations. Process RSS would include earlier runs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        evaluator.forward(batch)
    allocations = sorted(
        (event.start_ns(), event.nbytes())
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == evaluator.device.type
    )
    return max(accumulate((size for _, size in allocations), initial=0))


def _load_all_arrays(loader: DataLoader) -> Arrays:
    batches = [
        {name: column.cpu() for name, column in batch.items()}
        for batch in loader.iter_batches(_COPY_BATCH_SIZE)
    ]
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}
