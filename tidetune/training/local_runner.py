"""In-process training without Ray, for replays, dry runs, profiling and tests."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from tidetune.core.errors import InputError
from tidetune.core.objectives import COST_METRICS, Objectives
from tidetune.core.registry import BUILTIN_TASKS
from tidetune.core.splits import SPLIT_PARTS
from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.core.utils.formatting import format_param
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.datasets.reader import Dataset
from tidetune.training.data_loader import Block, DataLoaderCache
from tidetune.training.devices import prepare_device
from tidetune.training.evaluator import Evaluator
from tidetune.training.input_checks import (
    check_shard_stats,
    create_validated_task,
    format_member_location,
    wrap_task_errors,
)
from tidetune.training.screening import train_cohort
from tidetune.training.shard_cache import ShardCache, get_view
from tidetune.training.trainer import Trainer

_PROBE_BATCH_BYTES = 2**20
_MAX_FULL_DRY_RUN_BYTES = 32 * 2**20


class LocalRunner:
    """Trains `task` on `dataset` repeatedly, with the decoded shards cached between runs."""

    def __init__(
        self,
        task: type,
        dataset: Dataset,
        threads: int = 1,
        memory_limit: float = float("inf"),
        allow_gpu: bool = True,
    ) -> None:
        self.task = apply_task_defaults(task)(dataset.info)
        self._defaults = get_default_params(type(self.task))
        self._objectives = Objectives(dict([next(iter(self.task.metrics.items()))]))
        self.shards = ShardCache(self.task, dataset, memory_limit)
        self.loaders = DataLoaderCache(
            self.shards, dataset, prepare_device(threads, allow_gpu), memory_limit
        )

    def create_trainer(
        self,
        params: Mapping[str, Any],
        epochs: int,
        seed: int = 0,
        rank_parts: Sequence[str] = SPLIT_PARTS["validation"],
        objectives: Objectives | None = None,
    ) -> Trainer:
        """Hyperparameters missing from `params` take their defaults."""
        objectives, params = objectives or self._objectives, self._defaults | dict(params)
        return Trainer(self.task, self.loaders, params, seed, epochs, objectives, rank_parts)

    def screen_cohort(
        self, members: Sequence[Mapping[str, Any]], epochs: int, seed: int = 0
    ) -> list[Mapping[str, float] | None]:
        """Return each member's metrics at its best epoch, or None if it diverged."""
        member_params = [self._defaults | dict(member) for member in members]
        ranking = self._objectives, SPLIT_PARTS["validation"]
        *_, last = train_cohort(self.task, self.loaders, member_params, seed, epochs, *ranking)
        return last

    def compute_metrics(
        self, evaluator: Evaluator, fitted: Mapping[str, Any], parts: Sequence[str]
    ) -> dict[str, float]:
        loader = self.loaders.get_loader(parts, get_view(self.task, dict(evaluator.params)))
        return evaluator.compute_metrics(evaluator.predict(loader), fitted)

    def train_model(self, params: Mapping[str, Any], epochs: int, seed: int = 0) -> dict[str, Any]:
        """Return the `curve`, the `best_epoch`, and its `validation` and `test` metrics."""
        trainer = self.create_trainer(params, epochs, seed)
        curve = [trainer.run_epoch() for _ in range(epochs)]
        best = trainer.restore_best_epoch()
        test = self.compute_metrics(trainer.evaluator, best.fitted, ["test"])
        return {"curve": curve, "best_epoch": best.epoch, "validation": best.metrics, "test": test}


def get_probe_batch(trainer: Trainer) -> Block:
    """Return a training batch, truncated: a full one of large images takes minutes on a CPU."""
    loader = trainer.train_loader
    max_size = max(2, _PROBE_BATCH_BYTES * loader.sample_count // loader.nbytes)
    return next(loader.iter_batches(min(trainer.evaluator.params["batch_size"], max_size)))


def train_locally(
    task: type, dataset: Dataset, params: Mapping[str, Any], epochs: int, seed: int = 0
) -> dict[str, Any]:
    """Call `LocalRunner.train` once."""
    return LocalRunner(task, dataset).train_model(params, epochs, seed)


def merge_validation_into_train(dataset: Dataset) -> Dataset:
    """For the final fit. The result has neither a validation nor a test split."""
    shards = dataset.get_shards([*SPLIT_PARTS["train"], *SPLIT_PARTS["validation"]])
    return replace(dataset, shards=tuple(replace(shard, part="train") for shard in shards))


def dry_run_task(
    config: SearchConfig, dataset: Dataset, samples: Sequence[Mapping[str, Any]]
) -> None:
    """Train one step and score validation data. Raise InputError where the search would fail."""
    create_validated_task(config, dataset)
    is_custom = config.spec.model not in BUILTIN_TASKS
    samples = samples if is_custom else ()
    first_shards = tuple(
        shard for part in dataset.groups for shard in dataset.get_shards([part])[:1]
    )
    is_small = is_custom and sum(shard.size for shard in dataset.shards) <= _MAX_FULL_DRY_RUN_BYTES
    if not is_small and len(first_shards) < len(dataset.shards):
        # A failure here is inconclusive: a rare class can be absent from the first shards.
        with suppress(InputError):
            return _dry_run_dataset(config, replace(dataset, shards=first_shards), samples)
    return _dry_run_dataset(config, dataset, samples)


def _dry_run_dataset(
    config: SearchConfig, dataset: Dataset, samples: Sequence[Mapping[str, Any]]
) -> None:
    """The baseline must succeed, and so must one of `samples`: a search tolerates some failures."""
    resources = config.spec.resources
    memory_limit = resources.memory or psutil.virtual_memory().total / 4
    baseline = config.get_baseline()
    with wrap_task_errors(config, dataset):
        runner = LocalRunner(
            config.task.load_class(),
            dataset,
            resources.cpus,
            memory_limit,
            allow_gpu=resources.gpus != 0,
        )
        stats = runner.shards.get_stats(dataset.shards, get_view(runner.task, baseline))
        check_shard_stats(dataset, stats, math.inf)
        _dry_run_trial(config, runner, baseline)
        if samples and config.spec.screen:
            runner.screen_cohort([baseline], epochs=1)
    for count, params in enumerate(samples, start=1):
        try:
            with wrap_task_errors(config, dataset):
                _dry_run_trial(config, runner, params)
            break
        except InputError as error:
            if count == len(samples):
                values = ", ".join(
                    f"{name}={format_param(params[name])}" for name in config.spec.space
                )
                raise InputError(f"Every sampled trial failed. With {values}: {error}") from error


def _dry_run_trial(config: SearchConfig, runner: LocalRunner, params: Mapping[str, Any]) -> None:
    trainer = runner.create_trainer(params, config.epochs, rank_parts=config.rank_parts)
    trainer.train_step(get_probe_batch(trainer))
    if _find_scoring_problem(config, runner, trainer):
        # Rule out a metric that is undefined only for an untrained model, such as precision.
        trainer = runner.create_trainer(params, config.epochs, rank_parts=config.rank_parts)
        trainer.train_epoch()
        if problem := _find_scoring_problem(config, runner, trainer):
            raise InputError(problem)


def _find_scoring_problem(
    config: SearchConfig, runner: LocalRunner, trainer: Trainer
) -> str | None:
    """Describe a non-finite output or objective on the data that ranks or confirms trials."""
    task, evaluator = runner.task, trainer.evaluator
    loaders = {"rank": trainer.rank_loader}
    if config.spec.confirm:
        view = get_view(task, dict(evaluator.params))
        loaders["confirm"] = runner.loaders.get_loader(["confirm"], view)
    for purpose, loader in loaders.items():
        predictions = evaluator.predict(loader)
        if not predictions.is_finite:
            return (
                f"The model's outputs or its {format_member_location(config, 'loss')} are not "
                "finite on validation data. Check the data for null or NaN, or lower `lr`."
            )
        if purpose == "rank":
            fitted = task.fit(predictions.outputs, predictions.rows, evaluator.params)
            task.details(predictions.outputs, predictions.rows, fitted)
        metrics = evaluator.compute_metrics(predictions, fitted)
        for name in config.objectives.directions:
            if name not in metrics and name not in COST_METRICS:
                raise InputError(
                    f"{format_member_location(config, 'score')} does not return the objective "
                    f"{name}. The metrics are {', '.join(metrics)}. Return {name}, or change "
                    "`objective`."
                )
            if not math.isfinite(metrics.get(name, 0)):
                return (
                    f"The objective {name} is {metrics[name]} on the {loader.sample_count:,} "
                    f"validation samples that {purpose} trials. Add validation "
                    f"data with every class, change `objective`, or fix "
                    f"{format_member_location(config, 'score')}."
                )
    return None
