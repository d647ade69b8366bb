"""The `Backend` of a `Task`: the built-in loop, on one device."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import psutil
import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

from tidetune.core import messages
from tidetune.core.rows import EpochRow
from tidetune.core.utils.liveness import call_with_progress
from tidetune.storage.checkpoints import WEIGHTS_BLOB
from tidetune.storage.record.writer import to_json_value
from tidetune.training.ablation import (
    FixedViewLoaders,
    evaluate_estimator,
    evaluate_model,
    measure_costs,
)
from tidetune.training.backend import TrainingResult, TrainingSpec
from tidetune.training.bootstrap_summary import summarize_bootstrap
from tidetune.training.data_loader import DataLoaderCache
from tidetune.training.devices import DeviceLock, find_gpu_problem, get_device_name, require_device
from tidetune.training.evaluator import Evaluator, load_evaluator
from tidetune.training.run_context import RunContext
from tidetune.training.screening import train_cohort
from tidetune.training.shard_cache import ShardSource, get_view
from tidetune.training.trainer import Trainer

_TRACKED_METHODS = ("build", "initialise", "loss", "fit", "score", "details")


class TaskBackend:
    def __init__(self, context: RunContext, source: ShardSource, node: str) -> None:
        self.config, self.task, self.node = context.config, context.create_task(), node
        for name in _TRACKED_METHODS:
            vars(self.task)[name] = partial(call_with_progress, getattr(self.task, name))
        self.device = require_device(self.config.spec.resources.cpus, context.uses_gpu)
        self.loaders = DataLoaderCache(source, context.dataset, self.device, context.memory_limit)
        measures_latency = "latency_ms" in self.config.objectives.directions
        self._lock = DeviceLock(context.session_id) if measures_latency else None

    def start_training(self, run: TrainingSpec, state: bytes | None = None) -> _TaskTraining:
        started_at, trainer = time.perf_counter(), self._create_trainer(run)
        if state:
            trainer.load_state(state)
        if isinstance(run, messages.TrialSpec) and self._lock and not trainer.costs:
            with self._lock.acquire(exclusive=True):
                trainer.costs = {
                    "latency_ms": trainer.evaluator.measure_latency_ms(trainer.rank_loader)
                }
        return _TaskTraining(self, run.number, trainer, started_at)

    def score_test_split(self, uri: str, identity: Mapping[str, Any]) -> dict[str, Any]:
        evaluator, fitted = load_evaluator(self.task, uri, self.device, identity)
        loader = self.loaders.get_loader(["test"], get_view(self.task, dict(evaluator.params)))
        predictions = evaluator.predict(loader, by_group=self.config.objectives.primary == "loss")
        resampled = evaluator.bootstrap_metrics(predictions, fitted)
        return _to_plain_json(
            {
                "metrics": evaluator.compute_metrics(predictions, fitted),
                **summarize_bootstrap(resampled, predictions.rows["group"]),
                "details": self.task.details(predictions.outputs, predictions.rows, fitted),
            }
        )

    def execute_custom_run(self, run: messages.RunSpec) -> Iterator[messages.Result]:
        if isinstance(run, messages.CohortSpec):
            yield from self._run_cohort(run)
        elif isinstance(run, messages.VariantSpec):
            yield from self._run_variant(run)
        else:
            assert isinstance(run, messages.CostSpec)
            yield self._measure_costs(run)

    def is_device_broken(self) -> bool:
        return self.device.type == "cuda" and find_gpu_problem() is not None

    def close(self) -> None:
        pass

    def acquire_shared_lock(self) -> AbstractContextManager[None]:
        return self._lock.acquire(exclusive=False) if self._lock else nullcontext()

    def _run_cohort(self, run: messages.CohortSpec) -> Iterator[messages.Result]:
        ranking = self.config.objectives, self.config.rank_parts
        epochs = train_cohort(self.task, self.loaders, run.members, run.seed, run.epochs, *ranking)
        for epoch, metrics in enumerate(epochs, start=1):
            yield messages.ScreeningResult(epoch, metrics)

    def _run_variant(self, run: messages.VariantSpec) -> Iterator[messages.Result]:
        started, best_epoch = time.perf_counter(), None
        loaders = FixedViewLoaders(self.loaders, get_view(self.task, run.view_params))
        if run.variant.estimator:
            splits = {"train": ["train"], "validation": self.config.rank_parts, "test": ["test"]}
            split_loaders = {split: loaders.get_loader(parts) for split, parts in splits.items()}
            with threadpool_limits(self.config.spec.resources.cpus):
                scores, counts = evaluate_estimator(run, self.task, split_loaders)
        else:
            trainer = self._create_trainer(run, loaders)
            training = _TaskTraining(self, run.repeat, trainer)
            while not training.is_finished:
                yield training.run_epoch()
            best, test = trainer.restore_best_epoch(), loaders.get_loader(["test"])
            scores, counts = evaluate_model(run, trainer.evaluator, best.fitted, test)
            best_epoch = best.epoch
        seconds = time.perf_counter() - started
        yield messages.VariantResult(
            to_json_value(scores), to_json_value(counts), best_epoch, seconds
        )

    def _measure_costs(self, run: messages.CostSpec) -> messages.CostResult:
        """Uses untrained models, since costs depend only on tensor shapes."""
        costs = {}
        for variant, params in run.params.items():
            evaluator = Evaluator(self.task, params, self.task.build(params), self.device)
            loader = self.loaders.get_loader(["rank"], get_view(self.task, params))
            costs[variant] = measure_costs(evaluator, loader)
        threads = self.config.spec.resources.cpus
        cpu_label = f"{threads} CPU thread{'s' * (threads > 1)}"
        return messages.CostResult(
            costs, cpu_label if self.device.type == "cpu" else get_device_name(self.device)
        )

    def _create_trainer(
        self, run: TrainingSpec | messages.VariantSpec, loaders: DataLoaderCache | None = None
    ) -> Trainer:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # release cached memory to colocated trials
            torch.cuda.reset_peak_memory_stats()
        with self.acquire_shared_lock():
            return Trainer(
                self.task,
                loaders or self.loaders,
                run.params,
                run.seed,
                self.config.epochs,
                self.config.objectives,
                self.config.rank_parts,
            )


class _TaskTraining:
    def __init__(
        self, backend: TaskBackend, number: int, trainer: Trainer, started_at: float = 0
    ) -> None:
        self._backend, self._number, self._trainer = backend, number, trainer
        self._started_at = started_at

    @property
    def is_finished(self) -> bool:
        return self._trainer.epoch >= self._backend.config.epochs

    def run_epoch(self) -> messages.EpochResult:
        backend, trainer = self._backend, self._trainer
        loaders = (trainer.train_loader, trainer.rank_loader)
        with backend.acquire_shared_lock():
            started = time.perf_counter()
            initial_wait = sum(loader.wait_seconds for loader in loaders)
            metrics = trainer.run_epoch()
            seconds = time.perf_counter() - started
        row = EpochRow(
            trial=self._number,
            epoch=trainer.epoch,
            score=metrics[backend.config.objectives.primary],
            metrics=metrics,
            seconds=seconds,
            wait_seconds=sum(loader.wait_seconds for loader in loaders) - initial_wait,
            samples_per_second=trainer.train_loader.sample_count / seconds,
            memory_bytes=torch.cuda.max_memory_allocated()
            if backend.device.type == "cuda"
            else psutil.Process().memory_info().rss,
            node=backend.node,
            device=get_device_name(backend.device),
        )
        assert trainer.best is not None
        return messages.EpochResult(row, trainer.best.epoch, trainer.best.metrics)

    def can_dump_state(self, is_stopping: bool) -> bool:
        return True

    def dump_state(self) -> bytes:
        return self._trainer.dump_state()

    def get_result(self) -> TrainingResult:
        best = self._trainer.restore_best_epoch()

        def iter_files() -> Iterator[tuple[str, bytes]]:
            yield WEIGHTS_BLOB, safetensors.torch.save(best.weights)

        fitted, details = _to_plain_json(best.fitted), _to_plain_json(best.details)
        return TrainingResult(best.epoch, best.metrics, iter_files(), fitted, details)

    def score_confirmation(self) -> messages.ConfirmationResult:
        backend, evaluator = self._backend, self._trainer.evaluator
        fitted, metric = (
            self._trainer.restore_best_epoch().fitted,
            backend.config.objectives.primary,
        )
        view = get_view(backend.task, dict(evaluator.params))
        loader = backend.loaders.get_loader(["confirm"], view)
        predictions = evaluator.predict(loader, by_group=metric == "loss")
        return messages.ConfirmationResult(
            evaluator.compute_metrics(predictions, fitted)[metric],
            evaluator.bootstrap_metrics(predictions, fitted)[metric],
            time.perf_counter() - self._started_at,
        )

    def close(self) -> None:
        pass


def _to_plain_json(value: Any) -> Any:
    """Raise here, and not on the driver, if the task returned a value that cannot be stored."""

    def reject_value(item: Any) -> None:
        raise TypeError(
            f"`fit` or `details` returned a value of type {type(item).__name__}. "
            "Return only numbers, strings, arrays, lists and dicts."
        )

    return json.loads(json.dumps(to_json_value(value), default=reject_value))
