"""Executes the driver's runs in one worker, for any `Backend`. Imports neither torch nor Ray."""

import socket
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from threading import Event

from tidetune.core import messages
from tidetune.core.utils.text import format_error
from tidetune.core.utils.tracebacks import format_user_error
from tidetune.training.backend import Backend, Training
from tidetune.training.checkpoint_writer import CheckpointWriter
from tidetune.training.failures import classify_failure
from tidetune.training.functions.backend import FunctionBackend
from tidetune.training.run_context import RunContext
from tidetune.training.shard_cache import ShardSource

Results = Generator[messages.Result]


class Worker:
    """Once `stop_event` is set, a trial stores its resume state after every epoch."""

    def __init__(
        self,
        context: RunContext,
        source: ShardSource,
        node: str = "",
        stop_event: Event | None = None,
    ) -> None:
        self._context, self._config = context, context.config
        self._stop_event = stop_event or Event()
        self._backend = _create_backend(context, source, node or socket.gethostname())
        self._writer = CheckpointWriter(context.checkpoints)

    def execute_run(self, run: messages.RunSpec) -> Results:
        """Yield results until `run` ends. An exception from the model is yielded as a `Failure`.

        Close the generator to stop a run early.
        """
        describe_error = format_user_error if self._config.is_function else format_error
        with closing(self._dispatch_run(run)) as results:
            while True:
                try:
                    result = next(results, None)
                except BaseException as error:  # stop signals are handled by the driver
                    result = classify_failure(error, describe_error)
                    result.is_worker_broken = self._is_device_broken()
                if result is None:
                    return
                yield result  # outside `except`, so the traceback has released the run's tensors

    def close(self) -> None:
        self._writer.close()
        self._backend.close()

    def _is_device_broken(self) -> bool:
        return self._backend.is_device_broken()

    def _dispatch_run(self, run: messages.RunSpec) -> Results:
        if isinstance(run, messages.TrialSpec):
            with closing(self._start_trial(run)) as training:
                result: messages.Result = yield from self._run_trial(run, training)
        elif isinstance(run, messages.ConfirmationSpec):
            with closing(self._backend.start_training(run)) as training:
                yield from _iter_epochs(training)
                result = training.score_confirmation()
        elif isinstance(run, messages.HoldoutSpec):
            result = self._evaluate_holdout(run)
        else:
            yield from self._backend.execute_custom_run(run)
            return
        yield result

    def _start_trial(self, run: messages.TrialSpec) -> Training:
        state = self._context.checkpoints.load_state(run.number) if run.resumed else None
        return self._backend.start_training(run, state)

    def _run_trial(
        self, run: messages.TrialSpec, training: Training
    ) -> Generator[messages.Result, None, messages.TrialResult]:
        save_every = self._config.spec.save_every
        next_save = time.monotonic() + save_every
        while (progress := training.run_epoch()) and not training.is_finished:
            # Save before an epoch that may cross the deadline, where a stalled trial is killed.
            is_near_deadline = time.time() + 2 * progress.epoch.seconds >= run.deadline
            may_stop = self._stop_event.is_set() or (is_near_deadline and not run.is_baseline)
            # A slow store postpones a save, unless `save_every: 0` asks for every epoch.
            is_due = time.monotonic() >= next_save and not (save_every and self._writer.is_busy)
            if (may_stop or is_due) and training.can_dump_state(may_stop):
                progress.state = self._writer.upload_state(
                    run.number, training.dump_state, wait=may_stop
                )
                next_save = time.monotonic() + save_every
            yield progress
        best, upload = training.get_result(), None
        if best.files and run.could_retain(self._config.objectives.get_rank_key(best.metrics)):
            upload = self._writer.upload_checkpoint(run.number, best.files)
        return messages.TrialResult(
            progress, best.fitted, best.details, upload, (best.epoch, best.metrics)
        )

    def _evaluate_holdout(self, run: messages.HoldoutSpec) -> messages.HoldoutResult:
        context, result = self._context, messages.HoldoutResult()
        identity = {"search_id": self._config.origin.get("id"), "fingerprint": context.fingerprint}
        for number in run.numbers:
            uri = context.checkpoints.get_uri(number)
            if scores := self._backend.score_test_split(uri, identity):
                result.by_trial[number] = scores
        return result


def _create_backend(context: RunContext, source: ShardSource, node: str) -> Backend:
    if context.config.is_function:
        return FunctionBackend(context, node)
    from tidetune.training.task_backend import TaskBackend  # deferred: imports torch

    return TaskBackend(context, source, node)


def _iter_epochs(training: Training) -> Iterator[messages.EpochResult]:
    while not training.is_finished and (progress := training.run_epoch()):
        yield progress
