"""Schedules runs phase by phase, with retries. Independent of Ray."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from tidetune.core import messages
from tidetune.core.errors import SearchFailedError, StorageError
from tidetune.core.observer import Observer

_MAX_WORKER_FAILURES = 4
"""A run fails after losing its worker this many times, as it is the probable cause."""

log = logging.getLogger(__name__)


class Phase(Protocol):
    def get_next_run(self) -> messages.RunSpec | None:
        """Return None when the phase has no more runs to start."""

    def on_result(self, run: messages.RunSpec, result: messages.Result) -> bool:
        """Return whether `run` should continue."""


@runtime_checkable
class ReportingPhase(Protocol):
    def report_durable_results(self) -> None:
        """Report the results that background writes have made durable since the last call."""


class QueuedPhase:
    """Base class of the phases whose `runs` are known in advance, and start in order."""

    def __init__(self, runs: Iterable[messages.RunSpec]) -> None:
        self._pending = deque(runs)
        self.total, self.done = len(self._pending), 0

    def get_next_run(self) -> messages.RunSpec | None:
        return self._pending.popleft() if self._pending else None


@dataclass(eq=False)
class Attempt:
    run: messages.RunSpec
    exclusive: bool = False
    """Whether to reserve a full device: for timing, or after running out of memory colocated."""
    retry_count: int = 0


def _format_label(run: messages.RunSpec) -> str:
    return f"Trial {run.number}" if isinstance(run, messages.TrialSpec) else "A run"


class Controller:
    """Starts each phase once the previous one has finished and its writes are complete."""

    def __init__(self, phases: Iterator[Phase], observer: Observer) -> None:
        self._phases, self._observer = phases, observer
        self._phase: Phase | None = next(self._phases)
        self._queued: deque[Attempt] = deque()
        self._awaiting_device: set[Attempt] = set()
        self.running: set[Attempt] = set()

    @property
    def finished(self) -> bool:
        return self._phase is None

    @property
    def _has_pending_writes(self) -> bool:
        return False

    def raise_if_failed(self) -> None:
        """Re-raise any exception from a background thread."""

    def report_durable_results(self) -> None:
        """Call this periodically, so that the observer runs only on the scheduling thread."""
        if isinstance(self._phase, ReportingPhase):
            self._phase.report_durable_results()

    def get_next_attempt(self) -> Attempt | None:
        """Return None if no attempt can start until a running attempt or a write finishes."""
        # Start nothing while an exclusive attempt is pending, so that a device drains.
        while self._phase and not self._awaiting_device:
            if not self._queued and (run := self._phase.get_next_run()):
                self._queued.append(Attempt(run, exclusive=isinstance(run, messages.CostSpec)))
            if self._queued:
                attempt = self._queued.popleft()
                self.running.add(attempt)
                if attempt.exclusive:
                    self._awaiting_device.add(attempt)
                return attempt
            if self.running or self._has_pending_writes:
                break
            self.report_durable_results()
            self.raise_if_failed()
            self._phase = next(self._phases, None)
        return None

    def on_result(self, attempt: Attempt, result: messages.Result) -> bool:
        """Return whether `attempt` should continue."""
        assert self._phase is not None
        self.report_durable_results()
        self._awaiting_device.discard(attempt)
        if isinstance(result, messages.Failure):
            # Neither is the run's fault, so it stays unfinished and is resumable.
            if result.cause == "storage":
                raise StorageError(result.message)
            if result.cause == "device":
                raise SearchFailedError(result.message)
            if retry := self._create_retry(attempt, result):
                self._queued.append(retry)
                self.running.remove(attempt)
                return False
            if result.cause == "deadline":
                self._observer.say(f"{_format_label(attempt.run)} {result.message}.")
            elif result.cause == "memory":
                result.message = (
                    f"Too large: out of memory on an exclusive device. {result.message}"
                )
        should_continue = self._phase.on_result(attempt.run, result)
        if not should_continue:
            self.running.remove(attempt)
        return should_continue

    def _create_retry(self, attempt: Attempt, failure: messages.Failure) -> Attempt | None:
        run, label = attempt.run, _format_label(attempt.run)
        if isinstance(run, messages.TrialSpec):
            run = replace(run, resumed=True)
        if failure.cause == "memory" and not attempt.exclusive:
            self._observer.say(f"{label} ran out of memory. Retrying on an exclusive device.")
            return replace(attempt, run=run, exclusive=True)
        if failure.cause == "lost" and attempt.retry_count + 1 < _MAX_WORKER_FAILURES:
            log.info("%s", failure.message)
            self._observer.say(f"{label} lost its worker or its data. Retrying.")
            return replace(attempt, run=run, retry_count=attempt.retry_count + 1)
        return None
