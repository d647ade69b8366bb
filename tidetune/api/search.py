"""Start or resume a search in this process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tidetune.api.config_loader import (
    DataSource,
    SearchSource,
    apply_file_edits,
    find_code_changes,
    load_config,
    load_recorded_config,
    load_warm_start,
    resolve_data_location,
)
from tidetune.api.datasets import open_recorded_dataset, prepare_dataset
from tidetune.api.results import Results
from tidetune.cluster.runtime.driver import prepare_cluster
from tidetune.cluster.scheduling.lease import acquire_lease
from tidetune.core.errors import InputError, SearchFailedError
from tidetune.core.observer import Observer
from tidetune.core.rows import BASELINE_TRIAL
from tidetune.core.task_loader import Model
from tidetune.core.utils.retry import call_with_retry
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.checkpoints import CheckpointStore
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.record import epoch_extension
from tidetune.storage.record.repository import RecordRepository, get_report_key
from tidetune.storage.record.reset import reset_runs
from tidetune.storage.record.writer import RecordWriter


def search(
    source: SearchSource,
    *,
    name: str | None = None,
    data: DataSource | None = None,
    trials: int | None = None,
    overrides: Sequence[str] = (),
    store: str | Path | None = None,
    db: str | None = None,
    observer: Observer | None = None,
) -> Results:
    """Run a search to completion.

    `source` is a search file, a preset name, or a mapping with a search file's keys. In a mapping,
    `model` may be a training function or a task class. `data` is a location, a DataFrame or an
    Arrow table.
    """
    repository, observer = RecordRepository(store, db), observer or Observer()
    config = load_config(
        source, repository, name=name, data=data, trials=trials, overrides=overrides
    )
    name = config.name
    repository.check_name_available(name)
    dataset = prepare_dataset(config.spec, repository.store, observer)
    with prepare_cluster(config, dataset, observer) as context:
        context.check_store(repository.store)
        repository.create(config.to_row(repository.store.uri))
        with (
            _store_report_on_exit(repository, name, observer),
            acquire_lease(repository, name) as lease,
        ):
            context.run_search(lease, repository.store)
    return Results(repository, name)


def resume(
    name: str,
    *,
    trials: int | None = None,
    data: DataSource | None = None,
    model: Model | None = None,
    as_recorded: bool = False,
    retry_failed: bool = False,
    accept_code_change: bool = False,
    store: str | Path | None = None,
    db: str | None = None,
    observer: Observer | None = None,
) -> Results:
    """Resume a search from its record, or extend it to a total of `trials`.

    `data` is the new location of a relocated dataset. `model` is the function or the task class,
    required if it is not importable by name.
    `retry_failed` reruns failed trials and confirmation runs.
    `accept_code_change` asserts that edits to the task's code affect no recorded score.
    """
    observer = observer or Observer()
    repository = RecordRepository(store, db).with_search_store(name)
    config = prepare_resume(
        repository,
        name,
        trials,
        data,
        model,
        as_recorded,
        observer,
        retry_failed,
        accept_code_change,
    )
    row = repository.open(name).get_search()
    dataset = open_recorded_dataset(row, config.spec, repository.store, observer)
    return run_recorded_search(repository, config, observer, dataset, job=None)


def prepare_resume(
    repository: RecordRepository,
    name: str,
    trials: int | None,
    data: DataSource | None,
    model: Model | None,
    as_recorded: bool,
    observer: Observer,
    retry_failed: bool = False,
    accept_code_change: bool = False,
) -> SearchConfig:
    """Return the configuration to resume with. The record is unchanged until it is claimed."""
    repository.wait_until_released(name, observer.say)
    record, notices = repository.open(name), list[str]()
    row, recorded_trials = record.get_search(), record.get_trials()
    if not as_recorded:
        options = {"budget.trials": "--trials"} if trials is not None else {}
        options |= {"data": "--data"} if data is not None else {}
        apply_file_edits(row, record, model, options, notices.append)
    if retry_failed:
        row.origin.setdefault("retry", "failed")
    code, changed = find_code_changes(row, model)
    if changed and all(trial.score is None for trial in recorded_trials):
        notices.append(f"{', '.join(changed)} has changed. No trial has a score, so all restart.")
        row.origin |= {"code": code, "retry": "all"}
    elif changed and accept_code_change:
        notices.append(f"Accepting the change to {', '.join(changed)}. Recorded scores are kept.")
        change = {"modules": changed, "trial_count": len(recorded_trials), "at": time.time()}
        row.origin |= {"code": code, "code_changes": [*row.origin.get("code_changes", ()), change]}
    row.origin.setdefault("code", code)
    location = None if data is None else resolve_data_location(data, repository.store)
    if epoch_extension.has_pending_extension(row):
        plan = epoch_extension.plan_extension(row, recorded_trials)
        trials = max(trials or row.spec["budget"]["trials"], plan.trial_count)
        notices.append(plan.describe(trials))
    config = load_recorded_config(row, trials, location, model)
    load_warm_start(config, repository)
    if config.trials < len(recorded_trials):
        raise InputError(
            f"The search {name} already has {len(recorded_trials)} trials, and "
            f"{'budget.trials' if trials is None else '--trials'} is the total. "
            f"Give at least {len(recorded_trials)}."
        )
    if changed and accept_code_change and not config.is_function:  # it cannot be rescored
        from tidetune.api.replay import check_code_change  # deferred: imports torch

        check_code_change(repository, config, observer)
    for notice in notices:
        observer.say(notice)
    return config


def apply_pending_retry(
    record: RecordWriter, repository: RecordRepository, observer: Observer
) -> None:
    """Reset the runs that `origin["retry"]` selects. Only the driver does, so a job can too."""
    origin = record.get_search().origin
    if not (scope := origin.pop("retry", None)):
        return
    trials = [row for row in record.get_trials() if scope == "all" or row.state == "failed"]
    run_count = sum(run.score is None for run in record.get_confirmations())
    observer.say(f"Retrying {len(trials)} trial(s) and {run_count} failed confirmation run(s).")
    for row in trials:
        CheckpointStore(repository.store, record.name).delete_state(row.number)
    call_with_retry(lambda: reset_runs(record, trials))
    record.write(origin=origin, **({"screened": []} if scope == "all" else {}))


def apply_pending_extension(
    record: RecordWriter, repository: RecordRepository, config: SearchConfig
) -> None:
    """Apply added epochs to the record and to `config.origin`, which workers receive later."""
    search = record.get_search()
    if not epoch_extension.has_pending_extension(search):
        return
    plan = epoch_extension.plan_extension(search, record.get_trials())
    checkpoints = CheckpointStore(repository.store, record.name, search.origin.get("id"))
    for row in plan.restarted:
        checkpoints.delete_state(row.number)
    if plan.old_baseline:  # the retrained baseline will replace its files
        plan.old_baseline.checkpoint = checkpoints.copy_checkpoint(
            BASELINE_TRIAL, plan.old_baseline.number
        )
    origin = call_with_retry(lambda: epoch_extension.apply_epoch_extension(record, plan))
    config.origin.update(origin)
    record.publish()  # before the baseline's old location is cleared


def run_recorded_search(
    repository: RecordRepository,
    config: SearchConfig,
    observer: Observer,
    dataset: Dataset | None = None,
    **changes: Any,
) -> Results:
    """Acquire the lease first, so that the state is "running" during dataset preparation."""
    claim = acquire_lease(repository, config.name, **config.get_resume_columns(), **changes)
    with _store_report_on_exit(repository, config.name, observer), claim as lease:
        row = lease.record.get_search()
        dataset = dataset or open_recorded_dataset(row, config.spec, repository.store, observer)
        with prepare_cluster(config, dataset, observer) as context:
            context.check_store(repository.store)
            apply_pending_retry(lease.record, repository, observer)
            apply_pending_extension(lease.record, repository, config)
            context.run_search(lease, repository.store)
    return Results(repository, config.name)


def store_report(repository: RecordRepository, name: str, observer: Observer) -> None:
    from tidetune.dashboards.report import render_report

    observer.stage("Writing the report")
    page = call_with_retry(lambda: render_report(repository.open(name))).encode()
    call_with_retry(lambda: repository.store.put(get_report_key(name), page))


@contextmanager
def _store_report_on_exit(
    repository: RecordRepository, name: str, observer: Observer
) -> Iterator[None]:
    """Store the report when the search succeeds or raises SearchFailedError."""
    try:
        yield
    except SearchFailedError:
        if "failed" in repository.open(name).count_trials_by_state():
            observer.say(f"After a repair, run `tidetune resume {name} --retry-failed`.")
        store_report(repository, name, observer)
        raise
    store_report(repository, name, observer)
