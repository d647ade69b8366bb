"""Samples training rows with replacement, in proportion to a task's weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tidetune.core.errors import InputError
from tidetune.core.task import TaskDefaults
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.training.data_loader import Block, DataLoader


class WeightedSampler:
    """Draws `loader.sample_count` rows per epoch. Streaming does not change their distribution."""

    def __init__(
        self, task: TaskWithDefaults, params: Mapping[str, Any], loader: DataLoader
    ) -> None:
        self._task, self._params = task, params
        self._summary, self._sample_count = loader.compute_summary(), loader.sample_count
        self._total_weight = sum(map(np.sum, map(self._compute_weights, loader.iter_blocks())))
        if not self._total_weight:
            raise InputError(
                "The task's compute_sample_weights returned 0 for every training sample. "
                "At least one weight must be positive."
            )

    def start_epoch(self, generator: np.random.Generator) -> Callable[[Block], np.ndarray]:
        """Return a function that maps each block of one epoch to its sampled row indices."""
        remaining_count, remaining_weight = self._sample_count, self._total_weight

        def sample_rows(block: Block) -> np.ndarray:
            nonlocal remaining_count, remaining_weight
            weights = self._compute_weights(block)
            block_weight = weights.sum()
            if not block_weight:
                return np.empty(0, np.int64)
            # Successive binomial draws give a multinomial draw over all blocks.
            probability = block_weight / max(remaining_weight, block_weight)
            count = generator.binomial(remaining_count, probability)
            remaining_count -= count
            remaining_weight -= block_weight
            # Batch norm cannot train on a block's single row.
            return generator.choice(len(weights), count * (count > 1), p=weights / block_weight)

        return sample_rows

    def _compute_weights(self, block: Block) -> np.ndarray:
        names = [name for name in (*self._task.targets, "group") if name in block]
        rows = {name: block[name].to("cpu", copy=True).numpy() for name in names}
        weights = self._task.compute_sample_weights(rows, self._params, self._summary)
        weights = np.asarray(weights, np.float64)
        if weights.shape != rows["group"].shape:
            raise InputError(
                f"The task's compute_sample_weights returned shape {weights.shape} for "
                f"{len(rows['group'])} rows. Return one weight per row."
            )
        if len(invalid := weights[~(np.isfinite(weights) & (weights >= 0))]):
            raise InputError(
                f"The task's compute_sample_weights returned {invalid[0]}. "
                "Weights must be finite and at least 0."
            )
        return weights


def create_sampler(
    task: TaskWithDefaults, params: Mapping[str, Any], loader: DataLoader
) -> WeightedSampler | None:
    """Return None unless `task` overrides `compute_sample_weights`."""
    method = getattr(task.compute_sample_weights, "__func__", None)
    is_default = method is TaskDefaults.compute_sample_weights
    return None if is_default else WeightedSampler(task, params, loader)
