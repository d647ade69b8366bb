"""Advances a training function from one `Trial.report` to the next."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tidetune.core import messages
from tidetune.core.errors import InputError, RunFailedError
from tidetune.core.rows import EpochRow
from tidetune.core.utils.liveness import record_progress
from tidetune.core.utils.locked_directories import create_trial_directory
from tidetune.search_spaces.config import SearchConfig
from tidetune.storage.checkpoint_files import iter_files, list_files
from tidetune.training.backend import DivergedError, TrainingResult, TrainingSpec
from tidetune.training.functions import protocol, resume_state
from tidetune.training.functions.rank_groups import RankGroup

_STOP_TIMEOUT_SECONDS = 60
"""How long a pruned function has to unwind before its ranks are discarded."""


class FunctionTraining:
    """A `Training`. `release` receives `ranks` on close, and whether they can be used again."""

    def __init__(
        self,
        config: SearchConfig,
        run: TrainingSpec,
        state: bytes | None,
        node: str,
        ranks: RankGroup,
        release: Callable[[RankGroup, bool], None],
        timeout: float | None = None,
    ) -> None:
        self._config, self._run, self._state, self._node = config, run, state, node
        self._ranks, self._release, self._timeout = ranks, release, timeout
        self._exit_stack = ExitStack()
        self._directory = self._exit_stack.enter_context(create_trial_directory())
        self._progress = resume_state.Progress()
        self._latest_directory: Path | None = None  # this epoch's checkpoint, once it is saved
        self._started_at = time.perf_counter()
        self._is_paused = self._has_checkpoint = self.is_finished = False
        self._is_reusable = True

    def run_epoch(self) -> messages.EpochResult | None:
        if self._latest_directory and self._latest_directory != self._progress.best_directory:
            shutil.rmtree(self._latest_directory)
        self._latest_directory = None
        reports = self._advance(protocol.Continue()) if self._is_paused else self._start_function()
        if self.is_finished and self._progress.epoch:
            return None
        self._has_checkpoint = any(report.has_checkpoint for report in reports)
        self._record_metrics(reports[0].metrics)
        if self._is_paused and self._progress.epoch == self._config.epochs:
            self._advance(protocol.Continue())  # the code after the function's loop
        return self._build_epoch_result(reports)

    @property
    def has_passed_checkpoint(self) -> bool:
        """Whether any report so far had a `checkpoint`."""
        return self._progress.checkpoint_metrics is not None

    def can_dump_state(self, is_stopping: bool) -> bool:
        # An empty state lets the driver interrupt a function that passes no `checkpoint`.
        return self._has_checkpoint or (is_stopping and not self.has_passed_checkpoint)

    def dump_state(self) -> bytes:
        """Without a checkpoint the state is empty, and the trial restarts from epoch 0."""
        if not self._has_checkpoint:
            return b""
        return resume_state.dump_state(self._progress, self._save_checkpoint())

    def get_result(self) -> TrainingResult:
        """Return the best epoch that had a `checkpoint`, or the best epoch if none had one."""
        progress = self._progress
        assert progress.best_metrics is not None
        if progress.checkpoint_metrics is None:
            return TrainingResult(progress.best_epoch, progress.best_metrics, None)
        files = iter_files(progress.best_directory) if progress.best_directory else None
        return TrainingResult(progress.checkpoint_epoch, progress.checkpoint_metrics, files)

    def score_confirmation(self) -> messages.ConfirmationResult:
        metric, directory = self._config.objectives.primary, self._progress.best_directory
        if not self._config.scores_held_out_groups:
            return messages.ConfirmationResult(self.get_result().metrics[metric], [], self._seconds)
        if directory is None:
            raise InputError(
                "The evaluator has no checkpoint to score. Pass `checkpoint` to "
                "`trial.report`, or remove `add_evaluator`."
            )
        self._stop_function()
        request = protocol.Evaluate(self._run.params, directory, "confirm", metric)
        scores: protocol.Scores = self._call_ranks(request, only_first=True)[0]
        return messages.ConfirmationResult(
            scores.metrics[metric], scores.resampled[metric], self._seconds, len(scores.groups)
        )

    def close(self) -> None:
        with suppress(RunFailedError, TimeoutError):  # the run already has its outcome
            self._stop_function()
        self._release(self._ranks, self._is_reusable)
        self._exit_stack.close()

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._started_at

    def _start_function(self) -> list[protocol.Reported]:
        run, state, self._state = self._run, self._state, None
        if state:
            self._progress, directory = resume_state.load_state(state, self._directory)
            del state
            reports = self._advance(
                protocol.Train(run.number, run.params, run.seed, self._progress.epoch, directory)
            )
            if any(report.has_resumed for report in reports):
                return reports
            self._stop_function()  # its model is untrained, so continuing would skip epochs
            self._progress = resume_state.Progress()
        return self._advance(protocol.Train(run.number, run.params, run.seed))

    def _advance(self, command: protocol.Train | protocol.Continue) -> list[protocol.Reported]:
        replies = self._call_ranks(command)
        reports = [
            reply.report if isinstance(reply, protocol.Returned) else reply for reply in replies
        ]
        if len({type(reply) for reply in replies}) > 1 or None in replies:
            self._is_reusable = False
            raise InputError(
                "The function raised TrialStopped itself, or some of its ranks returned while "
                "others called `trial.report`. Call it on every rank, equally often."
            )
        self.is_finished = isinstance(replies[0], protocol.Returned)
        self._is_paused = not self.is_finished
        return reports

    def _stop_function(self) -> None:
        if self._is_paused:
            self._call_ranks(protocol.Continue(should_stop=True), timeout=_STOP_TIMEOUT_SECONDS)

    def _call_ranks(
        self, message: Any, only_first: bool = False, timeout: float | None = None
    ) -> list[Any]:
        self._is_reusable = self._is_paused = False
        try:
            replies = self._ranks.call_ranks(
                message, only_first=only_first, timeout=timeout or self._timeout
            )
        except RunFailedError:
            self._is_reusable = self._ranks.is_reusable_after_failure
            raise
        self._is_reusable = True
        record_progress()
        return replies

    def _record_metrics(self, metrics: dict[str, float]) -> None:
        progress, objectives = self._progress, self._config.objectives
        progress.epoch += 1
        for name in objectives.directions:
            if not math.isfinite(metrics[name]):
                raise DivergedError(f"{name} was {metrics[name]} in epoch {progress.epoch}.")
        rank_key = objectives.get_rank_key(metrics)

        def is_improvement(previous: dict[str, float] | None) -> bool:
            return previous is None or rank_key > objectives.get_rank_key(previous)

        if is_improvement(progress.best_metrics):
            progress.best_epoch, progress.best_metrics = progress.epoch, metrics
        if self._has_checkpoint and is_improvement(progress.checkpoint_metrics):
            if progress.best_directory:
                shutil.rmtree(progress.best_directory)
            progress.checkpoint_epoch, progress.checkpoint_metrics = progress.epoch, metrics
            should_save = self._could_use_checkpoint(rank_key)
            progress.best_directory = self._save_checkpoint() if should_save else None

    def _could_use_checkpoint(self, rank_key: tuple[float, float]) -> bool:
        if isinstance(self._run, messages.TrialSpec):
            return self._run.could_retain(rank_key)
        return self._config.scores_held_out_groups

    def _save_checkpoint(self) -> Path:
        """Have the ranks save, at most once an epoch. A lower rank's file replaces a higher's."""
        if self._latest_directory is None:
            parent = Path(tempfile.mkdtemp(dir=self._directory))
            replies = self._call_ranks(protocol.Save(parent))
            self._is_paused = all(reply is None for reply in replies)
            merged = parent / "0"
            for source in (parent / str(rank) for rank in range(1, len(replies))):
                for name in list_files(source):
                    (merged / name).parent.mkdir(parents=True, exist_ok=True)
                    if not (merged / name).exists():
                        (source / name).rename(merged / name)
                shutil.rmtree(source)
            if not list_files(merged):
                raise InputError(
                    "`checkpoint` wrote no file. Write into the directory that it receives."
                )
            self._latest_directory = merged
        return self._latest_directory

    def _build_epoch_result(self, reports: list[protocol.Reported]) -> messages.EpochResult:
        first, progress = reports[0], self._progress
        assert progress.best_metrics is not None
        row = EpochRow(
            trial=self._run.number,
            epoch=progress.epoch,
            score=first.metrics[self._config.objectives.primary],
            metrics=first.metrics,
            seconds=first.seconds,
            wait_seconds=0,
            samples_per_second=0,
            memory_bytes=sum(report.memory_bytes for report in reports),
            node=self._node,
            device=first.device if len(reports) == 1 else f"{len(reports)} x {first.device}",
        )
        return messages.EpochResult(row, progress.best_epoch, progress.best_metrics)
