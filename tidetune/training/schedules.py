"""Learning rate schedules. Each is a function of training progress, so resuming is exact."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tidetune.core.errors import InputError
from tidetune.core.task_loader import TaskWithDefaults


def compute_learning_rate(
    params: Mapping[str, Any], epochs: int, start: float, end: float
) -> float:
    """Return the learning rate of the step from `start` to `end`, both in fractional epochs."""
    warmup = params["warmup_epochs"]
    lr = params["lr"] * (min(1, end / warmup) if warmup else 1)
    if params["schedule"] == "cosine":
        lr *= (1 + math.cos(math.pi * start / epochs)) / 2
    return lr


class Schedule:
    """Sets the learning rates of `optimizer`, by the task's scheduler or else by `params`."""

    def __init__(
        self,
        task: TaskWithDefaults,
        optimizer: Optimizer,
        params: Mapping[str, Any],
        epochs: int,
        sample_count: int,
    ) -> None:
        self._optimizer, self._epochs, self._sample_count = optimizer, epochs, sample_count
        self._group_params = [
            {**params, "lr": float(group["lr"])} for group in optimizer.param_groups
        ]
        # The scheduler steps once per `_interval` samples. Counting samples instead of batches
        # keeps `step_count` exact for streamed data, where each block ends in a partial batch.
        step_size = params["batch_size"] * params["accumulation_steps"]
        intervals = {"epoch": sample_count, "step": step_size}
        if task.scheduler_interval not in intervals:
            raise InputError(
                f"The task's scheduler_interval is {task.scheduler_interval!r}. "
                "Use 'epoch' or 'step'."
            )
        self._interval = intervals[task.scheduler_interval]
        self._steps_per_epoch = math.ceil(sample_count / self._interval)
        self._step_count = 0
        self.scheduler = task.build_scheduler(optimizer, params, epochs * self._steps_per_epoch)

    def move_to_device(self, device: torch.device) -> None:
        """Store the rates in tensors, so that they can change between CUDA graph replays."""
        for group in self._optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"], device=device)

    def prepare_step(self, epoch: int, start: int, end: int, losses: Sequence[float]) -> None:
        """Set the rates for samples `start` to `end` of `epoch`, after the validation `losses`."""
        if self.scheduler is not None:
            self.advance_scheduler(epoch, start, losses)
            return
        epoch_start, epoch_end = (epoch + index / self._sample_count for index in (start, end))
        for group, params in zip(self._optimizer.param_groups, self._group_params, strict=True):
            lr = compute_learning_rate(params, self._epochs, epoch_start, epoch_end)
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def advance_scheduler(self, epoch: int, start: int, losses: Sequence[float]) -> None:
        """Step the scheduler up to sample `start` of `epoch`. A resumed run replays every step:
        a scheduler's `state_dict` can hold objects that only pickle can store."""
        if self.scheduler is None:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            if isinstance(self.scheduler, ReduceLROnPlateau):
                for loss in losses[self._step_count :]:
                    self.scheduler.step(loss)
                self._step_count = len(losses)
                return
            while self._step_count < epoch * self._steps_per_epoch + start // self._interval:
                self.scheduler.step()
                self._step_count += 1
