"""The trial phase: samples hyperparameters, prunes trials and records their results."""

import logging
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tidetune.cluster.scheduling.checkpoint_manager import CheckpointManager
from tidetune.core import messages
from tidetune.core.errors import SearchFailedError
from tidetune.core.rows import TrialRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.search_spaces.space import Params
from tidetune.storage.record.writer import RecordWriter
from tidetune.tuning.pruning.pruner import Pruner
from tidetune.tuning.sampler import Sampler

# Abort after `_MAX_INITIAL_FAILURES` if every finished trial has failed, or after
# `_MAX_CONSECUTIVE_FAILURES` at any time.
_MAX_INITIAL_FAILURES, _MAX_CONSECUTIVE_FAILURES = 4, 20
_ABORT_TIMEOUT_SECONDS = 5

log = logging.getLogger(__name__)


def derive_seed(*parts: object) -> int:
    return random.Random("/".join(map(str, parts))).getrandbits(31)


def build_checkpoint_metadata(
    config: SearchConfig, row: TrialRow, fitted: dict[str, Any], fingerprint: str | None
) -> dict[str, Any]:
    return {
        "model": config.spec.model,
        "search": config.name,
        "trial": row.number,
        "epoch": row.best_epoch,
        "settings": row.params,
        "fitted": fitted,
        "fingerprint": fingerprint,
    }


class TrialPhase:
    """A finished row enters `trials`, which the observer reads, only once it is durable."""

    def __init__(
        self,
        config: SearchConfig,
        record: RecordWriter,
        manager: CheckpointManager,
        trials: dict[int, TrialRow],
        on_end: Callable[[TrialRow], None],
        deadline: float,
    ) -> None:
        self._config, self._record, self._manager = config, record, manager
        self._trials, self._reported_trials, self._on_end = dict(trials), trials, on_end
        self._durable: deque[TrialRow] = deque()
        self._objectives = config.objectives
        self._pruner = Pruner(config)
        epochs = record.get_epochs()
        self._pruner.restore_curves(trials, epochs)
        self._sampler = Sampler(config, list(trials.values()), epochs)
        self._unfinished = deque(row for row in trials.values() if not row.is_finished)
        self._resumable = {row.number for row in self._unfinished}
        self._deadline = deadline
        self._failures: list[TrialRow] = []
        self._fingerprint = record.get_search().fingerprint
        self.exhausted = False
        self.reserved_count = 0
        """Trials of the budget that wait for `enqueue_reserved`."""

    @property
    def is_past_deadline(self) -> bool:
        return time.time() >= self._deadline

    def enqueue_reserved(self, candidates: Iterable[Params]) -> None:
        self._sampler.enqueue_params(candidates)
        self.reserved_count = 0

    def get_next_run(self) -> messages.TrialSpec | None:
        number = self._unfinished[0].number if self._unfinished else len(self._trials)
        is_baseline = number == self._config.baseline_number
        if self.is_past_deadline and not is_baseline:
            return None
        if self._unfinished:
            row = self._unfinished.popleft()
            row.state = "running"
        elif self.exhausted or number >= self._config.trials - self.reserved_count:
            return None
        elif (params := self._sampler.sample_params(number)) is None:
            self.exhausted = True
            return None
        else:
            seed = derive_seed(self._config.spec.seed, "trial", number)
            row = self._trials[number] = TrialRow(number, params, seed)
        self._manager.write_rows(row)
        self._reported_trials[number] = row
        return messages.TrialSpec(
            number,
            row.params,
            row.seed,
            resumed=number in self._resumable,
            retention_threshold=None if is_baseline else self._manager.retention_threshold,
            deadline=self._deadline,
            is_baseline=is_baseline,
        )

    def report_durable_results(self) -> None:
        while self._durable:
            self._report_trial(self._durable.popleft())

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        assert isinstance(run, messages.TrialSpec)
        row = self._trials[run.number] = replace(self._trials[run.number])
        if isinstance(result, messages.Failure) and result.cause == "deadline":
            row.state = "interrupted"  # it may only be slow, so `resume` continues it
            self._manager.write_rows(row)
        elif isinstance(result, messages.Failure):
            self._fail_trial(row, result)
        elif isinstance(result, messages.TrialResult):
            if result.last_epoch:
                self._record_epoch(row, result.last_epoch, is_last=True)
            self._complete_trial(row, result)
        else:
            assert isinstance(result, messages.EpochResult)
            self._record_epoch(row, result)
        if row.state == "running":
            self._reported_trials[row.number] = row
            return True
        if row.is_finished:
            self._sampler.on_trial_complete(row)
            self._pruner.on_trial_complete(row)
            has_state = row.number in self._resumable
            self._manager.commit_trial(row.number, has_state, lambda: self._durable.append(row))
        else:
            self._report_trial(row)
        self._check_failures(row)
        return False

    def _report_trial(self, row: TrialRow) -> None:
        self._reported_trials[row.number] = row
        self._on_end(row)

    def _record_epoch(
        self, row: TrialRow, progress: messages.EpochResult, is_last: bool = False
    ) -> None:
        epoch = progress.epoch
        is_new = epoch.epoch > row.epochs  # a resumed trial repeats the epochs since its last save
        row.epochs = max(row.epochs, epoch.epoch)
        row.best_epoch, row.metrics = progress.best_epoch, progress.best_metrics
        row.score = row.metrics[self._objectives.primary]
        row.node, row.device, row.seconds = epoch.node, epoch.device, row.seconds + epoch.seconds
        if is_new:
            self._sampler.on_epoch(row)
            pruning = self._pruner.on_epoch(row)
            row.pruning = None if is_last else pruning  # a function may return before `epochs`
        if row.pruning:
            row.state, row.finished_at = "pruned", time.time()
        elif progress.state:
            self._resumable.add(row.number)
            is_baseline = row.number == self._config.baseline_number
            if progress.state.is_stored and self.is_past_deadline and not is_baseline:
                row.state = "interrupted"
        self._manager.write_rows(row, epoch)
        if progress.state:
            self._manager.add_state(progress.state, is_obsolete=row.is_finished)

    def _complete_trial(self, row: TrialRow, result: messages.TrialResult) -> None:
        row.state, row.finished_at, row.details = "completed", time.time(), result.details
        row.best_epoch, row.metrics = result.best or (row.best_epoch, row.metrics)
        row.score = row.metrics[self._objectives.primary]
        # Only the baseline can violate a constraint. It is still compared, but cannot win.
        if not self._config.space.find_violated_rule(row.params):
            row.merit = self._objectives.get_rank_key(row.metrics)[0]
        metadata = build_checkpoint_metadata(self._config, row, result.fitted, self._fingerprint)
        self._manager.complete_trial(row, result.checkpoint, metadata)

    def _fail_trial(self, row: TrialRow, failure: messages.Failure) -> None:
        log.info("Trial %d: %s\n%s", row.number, failure.message, failure.trace)
        row.state = "diverged" if failure.cause == "diverged" else "failed"
        row.error, row.finished_at, row.score = failure.message, time.time(), None
        self._manager.write_rows(row)

    def _check_failures(self, row: TrialRow) -> None:
        self._failures = [*self._failures, row] if row.state == "failed" else []
        if len(self._failures) < _MAX_INITIAL_FAILURES:
            return
        finished = (
            row
            for row in self._trials.values()
            if row.is_finished or row.number == self._config.baseline_number
        )
        all_failed = all(row.state == "failed" for row in finished)
        if all_failed or len(self._failures) >= _MAX_CONSECUTIVE_FAILURES:
            self._manager.wait_until_idle(_ABORT_TIMEOUT_SECONDS)
            self.report_durable_results()
            first = self._failures[0]
            raise SearchFailedError(
                f"{len(self._failures)} consecutive trials failed, so the search was aborted. "
                f"The first error, in trial {first.number}: {first.error}"
            )
