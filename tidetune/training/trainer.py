"""The training loop. A run is determined by its hyperparameters, seed and data."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tidetune.core.errors import InputError
from tidetune.core.objectives import COST_METRICS, Objectives
from tidetune.core.task import LOOP_SETTINGS
from tidetune.core.task_loader import TaskWithDefaults
from tidetune.core.utils.liveness import record_progress
from tidetune.storage.record.writer import to_json_value
from tidetune.training.backend import DivergedError
from tidetune.training.cuda_graph import GraphedStep, Step
from tidetune.training.data_loader import Block, DataLoaderCache
from tidetune.training.devices import flush_denormals, seed_everything
from tidetune.training.evaluator import Evaluator
from tidetune.training.optimizers import (
    FusedOptimizer,
    dump_optimizer_state,
    load_optimizer_state,
)
from tidetune.training.schedules import Schedule
from tidetune.training.shard_cache import get_view
from tidetune.training.weighted_sampler import create_sampler


@dataclass(frozen=True)
class BestEpoch:
    epoch: int
    metrics: dict[str, float]
    fitted: dict[str, Any]
    details: dict[str, Any]
    weights: dict[str, Tensor]


class Trainer:
    def __init__(
        self,
        task: TaskWithDefaults,
        loaders: DataLoaderCache,
        params: dict[str, Any],
        seed: int,
        epochs: int,
        objectives: Objectives,
        rank_parts: Sequence[str],
    ) -> None:
        # A trial that an earlier release recorded lacks the newer `LOOP_SETTINGS`.
        params = {name: spec["default"] for name, spec in LOOP_SETTINGS.items()} | params
        params = copy.deepcopy(params)  # the task may mutate a list or a mapping
        self._task, self._params, self._seed = task, params, seed
        self._objectives = objectives
        view = get_view(task, copy.deepcopy(params))
        self.train_loader = loaders.get_loader(["train"], view)
        self.rank_loader = loaders.get_loader(rank_parts, view)
        self._sampler = create_sampler(task, params, self.train_loader)
        seed_everything(seed, 0)
        model = task.build(params)
        task.initialise(model, params, self.train_loader.compute_summary())
        self.evaluator = Evaluator(task, params, model, loaders.device)
        self.epoch = 0
        self.best: BestEpoch | None = None
        self.costs: dict[str, float] = {}
        """Measured once, and added to every epoch's metrics."""

        self._parameters = [value for value in model.parameters() if value.requires_grad]
        parts = getattr(model, "get_clip_groups", lambda: [model])()  # a cohort's members
        self._clip_groups = [list(part.parameters()) for part in parts]
        custom_optimizer = task.build_optimizer(model, params)
        if not isinstance(custom_optimizer, torch.optim.Optimizer | None):
            raise InputError(
                f"The task's build_optimizer returned {type(custom_optimizer).__name__}. Return "
                "one torch.optim.Optimizer, with a parameter group for each learning rate."
            )
        self._optimizer = custom_optimizer or FusedOptimizer(self._parameters, params)
        self._schedule = Schedule(
            task, self._optimizer, params, epochs, self.train_loader.sample_count
        )
        self._validation_losses: list[float] = []
        self._loss_sum = torch.zeros((), device=loaders.device)
        self._graph: GraphedStep | None = None
        # A replay would ignore the host-side state of a task's own optimizer or scheduler.
        is_builtin = custom_optimizer is None and self._schedule.scheduler is None
        if task.static_step and is_builtin and loaders.device.type == "cuda":
            self._schedule.move_to_device(loaders.device)
            self._graph = GraphedStep(params["batch_size"], params["accumulation_steps"])

    def run_epoch(self) -> dict[str, float]:
        """Train one more epoch, and return its validation metrics."""
        train_loss = self.train_epoch().item()
        if not math.isfinite(train_loss):
            raise DivergedError(f"The training loss was {train_loss} in epoch {self.epoch}.")
        predictions = self.evaluator.predict(self.rank_loader)
        if not predictions.is_finite:
            raise DivergedError(f"Validation outputs were not finite in epoch {self.epoch}.")
        self._validation_losses.append(predictions.loss)
        fitted = self._task.fit(predictions.outputs, predictions.rows, self._params)
        metrics = self.evaluator.compute_metrics(predictions, fitted) | self.costs
        metrics["train_loss"] = train_loss
        for name in self._objectives.directions.keys() - COST_METRICS:
            if not math.isfinite(metrics[name]):
                raise DivergedError(f"{name} was {metrics[name]} in epoch {self.epoch}.")
        rank_key = self._objectives.get_rank_key
        if self.best is None or rank_key(metrics) > rank_key(self.best.metrics):
            details = self._task.details(predictions.outputs, predictions.rows, fitted)
            self.best = BestEpoch(
                self.epoch, metrics, fitted, details, self.evaluator.copy_weights()
            )
        return metrics

    def restore_best_epoch(self) -> BestEpoch:
        """Load the best epoch's weights into the model, which ends training."""
        assert self.best is not None
        self.evaluator.model.load_state_dict(self.best.weights)
        return self.best

    @flush_denormals()
    def train_epoch(self) -> Tensor:
        """Return the mean loss as a device tensor, without host synchronization."""
        # Reseed every epoch, so that the resume state needs no RNG state.
        shuffle = seed_everything(self._seed, self.epoch + 1)
        step: Step = partial(self._graph, self.train_step) if self._graph else self.train_step
        self.evaluator.model.train()
        self._loss_sum.zero_()
        start = 0
        sample_rows = self._sampler.start_epoch(shuffle) if self._sampler else None
        epoch_batches = self.train_loader.iter_batches(
            self._params["batch_size"], shuffle, sample_rows
        )
        for batches in batched(epoch_batches, self._params["accumulation_steps"], strict=False):
            end = start + sum(len(batch["group"]) for batch in batches)
            self._schedule.prepare_step(self.epoch, start, end, self._validation_losses)
            step(*batches)
            record_progress()
            start = end
        self.epoch += 1
        return self._loss_sum / start

    def train_step(self, *batches: Block) -> None:
        """Take one optimizer step on the mean loss of the samples in `batches`."""
        self._optimizer.zero_grad()
        sizes = [len(batch["group"]) for batch in batches]
        for batch, size in zip(batches, sizes, strict=True):
            inputs = self._task.augment_batch(batch, self._params)
            if not isinstance(inputs, Mapping):
                raise InputError(
                    f"The task's augment_batch returned {type(inputs).__name__}. Return the batch."
                )
            loss = self._task.loss(self.evaluator.forward(inputs), inputs, self._params).sum()
            (loss if len(batches) == 1 else loss * (size / sum(sizes))).backward()
            self._loss_sum.add_(loss.detach(), alpha=size)
        for parameters in self._clip_groups if self._params["clip"] else ():
            torch.nn.utils.clip_grad_norm_(parameters, self._params["clip"], foreach=True)
        self._optimizer.step()

    def dump_state(self) -> bytes:
        """Serialize the state for `load_state` as safetensors: stores contain no pickles."""
        assert self.best is not None
        best = {name: value for name, value in vars(self.best).items() if name != "weights"}
        best["details"] = to_json_value(best["details"])
        best["fitted"] = to_json_value(best["fitted"])
        optimizer, tensors = dump_optimizer_state(self._optimizer, self._parameters)
        progress = {
            "epoch": self.epoch,
            "costs": self.costs,
            "best": best,
            "optimizer": optimizer,
            "validation_losses": self._validation_losses,
        }
        text = bytearray(json.dumps(progress, default=lambda array: array.tolist()).encode())
        tensors["progress/json"] = torch.frombuffer(text, dtype=torch.uint8)
        tensors |= {f"model/{name}": value for name, value in self.evaluator.copy_weights().items()}
        tensors |= {f"best/{name}": value for name, value in self.best.weights.items()}
        return safetensors.torch.save(tensors)

    def load_state(self, serialized: bytes) -> None:
        sections: dict[str, dict[str, Tensor]] = {}
        for key, value in safetensors.torch.load(serialized).items():
            section, _, name = key.partition("/")
            sections.setdefault(section, {})[name] = value
        progress = json.loads(sections.pop("progress")["json"].numpy().tobytes())
        self.epoch, self.costs = progress["epoch"], progress["costs"]
        self.best = BestEpoch(**progress["best"], weights=sections.pop("best"))
        self.evaluator.model.load_state_dict(sections.pop("model"))
        self._validation_losses = progress.get("validation_losses", [])
        self._schedule.advance_scheduler(self.epoch, 0, self._validation_losses)
        optimizer = progress.get("optimizer", {})
        load_optimizer_state(self._optimizer, self._parameters, optimizer, sections)
