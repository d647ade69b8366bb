"""Screening: train several heads on one forward pass of shared, trainable encoders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tidetune.core.objectives import Objectives
from tidetune.core.task import Params
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.training.data_loader import Block, DataLoaderCache
from tidetune.training.shard_cache import Arrays
from tidetune.training.trainer import Trainer


class Cohort(nn.Module):
    """Maps a batch to outputs of shape [row, member, ...]."""

    def __init__(self, encoders: nn.Module, heads: Sequence[nn.Module], clip: float) -> None:
        super().__init__()
        self.encoders, self.heads, self._clip = encoders, nn.ModuleList(heads), clip

    def get_clip_groups(self) -> list[nn.Module]:
        return [self.encoders, *self.heads]

    def forward(self, batch: Block) -> Tensor:
        encoded = self.encoders(batch)
        return torch.stack(
            [
                head({k: self._isolate_gradient(v) for k, v in encoded.items()}).float()
                for head in self.heads
            ],
            dim=1,
        )

    def _isolate_gradient(self, features: Tensor) -> Tensor:
        """Return a per-member view whose hook keeps non-finite gradients out of the encoders."""
        if not features.requires_grad:
            return features
        view = features.view_as(features)
        view.register_hook(self._clip_gradient)
        return view

    def _clip_gradient(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0, 0, 0)
        scale = (self._clip / (gradient.float().norm() + 1e-6)).clamp(max=1) if self._clip else 1
        return (gradient * scale / len(self.heads)).to(gradient.dtype)


class _CohortTask:
    """Adapts `task` to a cohort. `loss` returns one element per member."""

    def __init__(self, task: TaskWithDefaults, members: Sequence[Params]) -> None:
        self._task, self._members = task, members

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def build(self, params: Params) -> Cohort:
        heads = [self._task.build_head(member) for member in self._members]
        return Cohort(self._task.build_encoders(params), heads, params["clip"])

    def initialise(self, cohort: Cohort, params: Params, summary: Arrays) -> None:
        self._task.initialise(cohort.encoders, params, summary)
        for head, member in zip(cohort.heads, self._members, strict=True):
            self._task.initialise(head, member, summary)

    def loss(self, outputs: Tensor, batch: Block, params: Params) -> Tensor:
        pairs = zip(outputs.unbind(1), self._members, strict=True)
        return torch.stack([self._task.loss(output, batch, member) for output, member in pairs])


def train_cohort(
    task: TaskWithDefaults,
    loaders: DataLoaderCache,
    members: Sequence[dict[str, Any]],
    seed: int,
    epochs: int,
    objectives: Objectives,
    rank_parts: Sequence[str],
) -> Iterator[list[Mapping[str, float] | None]]:
    """After each epoch, yield every member's best metrics so far, or None if it diverged."""
    cohort_task: Any = _CohortTask(task, members)
    trainer = Trainer(cohort_task, loaders, members[0], seed, epochs, objectives, rank_parts)
    best: list[Mapping[str, float] | None] = [None] * len(members)
    for _ in range(epochs):
        trainer.train_epoch()
        predictions = trainer.evaluator.predict(trainer.rank_loader)
        for index, member in enumerate(members):
            losses: Any = predictions.loss
            output = replace(predictions, outputs=predictions.outputs[:, index], loss=losses[index])
            if not output.is_finite:
                best[index] = None
                continue
            metrics = trainer.evaluator.compute_metrics(
                output, task.fit(output.outputs, output.rows, member)
            )
            del metrics["parameters"]  # it counts the entire cohort
            best[index] = max(best[index] or metrics, metrics, key=objectives.get_rank_key)
        yield list(best)
