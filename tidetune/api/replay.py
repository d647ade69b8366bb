"""Reload, rescore or retrain one trial of a recorded search."""

import math
from typing import Any

import safetensors.torch
from torch import nn

from tidetune.api.checkpoints import (
    check_restorable,
    get_checkpoint_identity,
    get_checkpoint_uri,
    open_checkpoints,
)
from tidetune.api.config_loader import load_recorded_config
from tidetune.api.datasets import open_recorded_dataset
from tidetune.cluster.scheduling.trial_phase import build_checkpoint_metadata
from tidetune.core.errors import InputError, SearchFailedError, StorageError
from tidetune.core.observer import Observer
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.core.task_loader import Model
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.record.repository import RecordRepository
from tidetune.storage.record.writer import to_json_value
from tidetune.training.backend import DivergedError
from tidetune.training.devices import preserve_thread_count
from tidetune.training.evaluator import Evaluator, load_evaluator
from tidetune.training.local_runner import LocalRunner

_LOSS_TOLERANCE = 0.01  # relative; devices differ in precision and order of summation


@preserve_thread_count()
def load_model(
    repository: RecordRepository, name: str, trial: TrialRow, model: Model | None
) -> nn.Module:
    _, runner = _create_runner(repository, name, model)
    evaluator, _ = _load_trial(repository, name, trial, runner)
    return evaluator.model.cpu().eval()


@preserve_thread_count()
def score_checkpoint(
    repository: RecordRepository, name: str, trial: TrialRow, split: str, model: Model | None
) -> dict[str, float]:
    config, runner = _create_runner(repository, name, model)
    parts = {"validation": config.rank_parts, "test": ("test",)}
    if split not in parts:
        raise InputError(f"There is no split {split!r} to score. Use validation or test.")
    evaluator, fitted = _load_trial(repository, name, trial, runner)
    return runner.compute_metrics(evaluator, fitted, parts[split])


@preserve_thread_count()
def replay_task(
    repository: RecordRepository, name: str, trial: TrialRow, restore: bool, model: Model | None
) -> dict[str, float]:
    """Return the best epoch's metrics. `restore` rewrites the checkpoint, if the score repeats."""
    config, runner = _create_runner(repository, name, model)
    objectives = config.objectives
    trainer = runner.create_trainer(
        config.space.restore_params(trial.params),
        config.get_trial_epochs(trial.number),
        trial.seed,
        config.rank_parts,
        objectives,
    )
    trainer.costs = {key: trial.metrics[key] for key in trial.metrics.keys() & {"latency_ms"}}
    try:
        while trainer.epoch < trial.epochs:
            trainer.run_epoch()
    except DivergedError as error:
        raise SearchFailedError(
            f"The replay diverged, though the trial did not. {error}"
        ) from error
    best = trainer.restore_best_epoch()
    if restore:
        get_checkpoint_uri(repository, name, trial)
        check_restorable(trial, best.metrics[objectives.primary])
        fingerprint = repository.open(name).get_search().fingerprint
        metadata = build_checkpoint_metadata(config, trial, to_json_value(best.fitted), fingerprint)
        open_checkpoints(repository, name).save(
            trial.number, safetensors.torch.save(best.weights), metadata
        )
    return best.metrics


@preserve_thread_count()
def check_code_change(
    repository: RecordRepository, config: SearchConfig, observer: Observer
) -> None:
    """Raise InputError unless the current code reproduces each checkpoint's validation loss."""
    record = repository.open(config.name)
    dataset = open_recorded_dataset(record.get_search(), config.spec, repository.store, observer)
    runner = _build_runner(record.get_search(), config, dataset)
    observer.stage("Rescoring the checkpoints with the edited code")
    for trial in (row for row in record.get_trials() if row.checkpoint):
        try:
            evaluator, fitted = _load_trial(repository, config.name, trial, runner)
            loss = runner.compute_metrics(evaluator, fitted, config.rank_parts)["loss"]
        except StorageError:
            raise
        except Exception as error:  # the task's code may raise any type
            problem = f"fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        else:
            if math.isclose(loss, trial.metrics["loss"], rel_tol=_LOSS_TOLERANCE, abs_tol=1e-9):
                continue
            problem = f"has a validation loss of {loss:.4g}, not {trial.metrics['loss']:.4g}"
        raise InputError(
            f"The edited code of {config.name} is a different model: the checkpoint of trial "
            f"{trial.number} {problem}. Restore the code, or start a new search."
        )


def load_config_and_dataset(
    repository: RecordRepository, name: str, model: Model | None
) -> tuple[SearchConfig, Dataset]:
    row, store = repository.open(name).get_search(), repository.with_search_store(name).store
    config = load_recorded_config(row, model=model)
    return config, open_recorded_dataset(row, config.spec, store, Observer())


def _create_runner(
    repository: RecordRepository, name: str, model: Model | None
) -> tuple[SearchConfig, LocalRunner]:
    config, dataset = load_config_and_dataset(repository, name, model)
    return config, _build_runner(repository.open(name).get_search(), config, dataset)


def _build_runner(search: SearchRow, config: SearchConfig, dataset: Dataset) -> LocalRunner:
    memory_limit, resources = search.memory_limit or math.inf, config.spec.resources
    return LocalRunner(
        config.task.load_class(),
        dataset,
        resources.cpus,
        memory_limit,
        allow_gpu=resources.gpus != 0,
    )


def _load_trial(
    repository: RecordRepository, name: str, trial: TrialRow, runner: LocalRunner
) -> tuple[Evaluator, dict[str, Any]]:
    expected = get_checkpoint_identity(repository.open(name).get_search(), trial)
    uri = get_checkpoint_uri(repository, name, trial)
    return load_evaluator(runner.task, uri, runner.loaders.device, expected)
