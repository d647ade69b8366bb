"""Run a training function without Ray, in processes of its own, for `check` and `replay`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from tidetune.api.checkpoints import check_restorable, get_checkpoint_uri, open_checkpoints
from tidetune.api.config_loader import load_recorded_config
from tidetune.api.datasets import open_recorded_dataset
from tidetune.cluster.scheduling.trial_phase import build_checkpoint_metadata
from tidetune.core import messages
from tidetune.core.errors import InputError, RunFailedError, SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.rows import TrialRow
from tidetune.core.task_loader import Model
from tidetune.core.utils.formatting import format_param
from tidetune.search_spaces.space import Params
from tidetune.storage.record.repository import RecordRepository
from tidetune.training.backend import DivergedError, TrainingSpec
from tidetune.training.functions.backend import FunctionBackend
from tidetune.training.functions.training import FunctionTraining
from tidetune.training.input_checks import check_function
from tidetune.training.run_context import RunContext

DRY_RUN_TIMEOUT_SECONDS = 60


@contextmanager
def _start_training(
    context: RunContext, run: TrainingSpec, timeout: float | None = None
) -> Iterator[FunctionTraining]:
    check_function(context.config, context.dataset)
    with (
        closing(FunctionBackend(context, is_isolated=True, timeout=timeout)) as backend,
        closing(backend.start_training(run)) as training,
    ):
        yield training


def dry_run_function(context: RunContext, samples: Sequence[Params]) -> float | None:
    """Run one epoch, save it and evaluate it. Return its seconds, or None after a timeout.

    The baseline must succeed, and so must one of `samples`: a search tolerates some failures.
    """
    baseline = context.config.baseline
    try:
        if baseline is not None:
            _run_first_epoch(context, baseline)
        for params in samples[:-1]:
            with suppress(InputError):
                return _run_first_epoch(context, params)
        return _run_first_epoch(context, samples[-1])
    except TimeoutError:
        return None


def _run_first_epoch(context: RunContext, params: Params) -> float:
    config = context.config
    try:
        run = messages.TrialSpec(0, params, config.spec.seed)
        with _start_training(context, run, DRY_RUN_TIMEOUT_SECONDS) as training:
            progress = training.run_epoch()
            assert progress is not None
            if config.spec.confirm and context.confirm_group_count != 0:
                if config.scores_held_out_groups:
                    _run_until_checkpoint(training)
                training.score_confirmation()
            return progress.epoch.seconds
    except (RunFailedError, DivergedError) as error:
        values = ", ".join(f"{name}={format_param(value)}" for name, value in params.items())
        raise InputError(f"{config.spec.model} failed with {values}: {error}") from None


def _run_until_checkpoint(training: FunctionTraining) -> None:
    deadline = time.monotonic() + DRY_RUN_TIMEOUT_SECONDS
    while not (training.has_passed_checkpoint or training.is_finished):
        if time.monotonic() > deadline:
            raise TimeoutError
        training.run_epoch()


def replay_function(
    repository: RecordRepository, name: str, trial: TrialRow, restore: bool, model: Model | None
) -> dict[str, float]:
    """Return the best epoch's metrics. `restore` rewrites the checkpoint, if the score repeats."""
    search, store = repository.open(name).get_search(), repository.with_search_store(name).store
    config = load_recorded_config(search, model=model)
    config = replace(config, epochs=config.get_trial_epochs(trial.number))
    dataset = open_recorded_dataset(search, config.spec, store, Observer())
    if restore:
        get_checkpoint_uri(repository, name, trial)
    threshold = None if restore else (math.inf, math.inf)
    params = config.space.restore_params(trial.params)
    run = messages.TrialSpec(trial.number, params, trial.seed, retention_threshold=threshold)
    context = RunContext(config, dataset, store, search.memory_limit or math.inf)
    try:
        with _start_training(context, run) as training:
            for _ in range(trial.epochs):
                if training.is_finished or not training.run_epoch():
                    break
            best = training.get_result()
            if restore:
                check_restorable(trial, best.metrics[search.metric])
                if best.files is None:
                    raise SearchFailedError("The replay passed no `checkpoint` to `trial.report`.")
                checkpoints = open_checkpoints(repository, name)
                checkpoints.commit_checkpoint(
                    checkpoints.upload_blobs(trial.number, best.files),
                    build_checkpoint_metadata(config, trial, {}, search.fingerprint),
                )
            return best.metrics
    except (RunFailedError, DivergedError) as error:
        raise SearchFailedError(f"The replay failed, though the trial did not. {error}") from None
