"""Decides from workers' heartbeats when a run has hung. Independent of Ray."""

import math
from dataclasses import dataclass

from tidetune.core import messages

DEFAULT_TIMEOUT_SECONDS = 1800
_OPAQUE_TIMEOUT_SECONDS = 86400
"""For an ablation's estimator or a training function, whose steps report no progress."""
_DEADLINE_TIMEOUT_SECONDS, _DEADLINE_GRACE_SECONDS = 15, 10
"""The stall that interrupts a trial, once `budget.time` expired at least the grace period ago."""
_STALL_FACTOR = 10


@dataclass
class _RunState:
    progress_count: int | None = None
    stall_seconds: float = 0.0


def format_timeout_error(seconds: float, location: str) -> str:
    return (
        f"Timed out: no progress for {seconds:.0f} s{f' in {location}' if location else ''}. "
        "If one step needs longer, raise `stall_timeout` in the search file."
    )


class StallDetector:
    """`timeout` is the search file's `stall_timeout`. None selects the adaptive default."""

    def __init__(self, timeout: float | None, is_function: bool = False) -> None:
        self._timeout, self._is_function = timeout, is_function
        self._states: dict[str, _RunState] = {}
        self._max_recovered_seconds = 0.0
        self._has_results = False

    def record_result(self, run_id: str, result: messages.Result) -> None:
        state = self._states.pop(run_id, _RunState())
        if not isinstance(result, messages.Failure):
            self._has_results = True
            self._record_recovery(state)

    def check_run(
        self,
        run_id: str,
        run: messages.RunSpec,
        heartbeat: messages.Heartbeat,
        elapsed_seconds: float,
        now: float,
    ) -> messages.Failure | None:
        """Return a failure if `run` must be killed. `elapsed_seconds` is since the last check."""
        state = self._states.setdefault(run_id, _RunState())
        if heartbeat.progress_count != state.progress_count:
            self._record_recovery(state)
            state.progress_count, state.stall_seconds = heartbeat.progress_count, 0.0
            return None
        state.stall_seconds += elapsed_seconds
        if state.stall_seconds >= self._get_timeout(run):
            message = format_timeout_error(state.stall_seconds, heartbeat.location)
            return messages.Failure("timeout", message)
        if (
            isinstance(run, messages.TrialSpec)
            and now >= run.deadline + _DEADLINE_GRACE_SECONDS
            and state.stall_seconds >= self._get_deadline_timeout(run)
        ):
            return messages.Failure(
                "deadline",
                f"made no progress for {state.stall_seconds:.0f} s in "
                f"{heartbeat.location or 'its worker'}, and `budget.time` has expired",
            )
        return None

    def _record_recovery(self, state: _RunState) -> None:
        self._max_recovered_seconds = max(self._max_recovered_seconds, state.stall_seconds)

    def _get_timeout(self, run: messages.RunSpec) -> float:
        if self._is_function or (isinstance(run, messages.VariantSpec) and run.variant.estimator):
            return self._timeout or _OPAQUE_TIMEOUT_SECONDS
        return self._timeout or max(
            DEFAULT_TIMEOUT_SECONDS, _STALL_FACTOR * self._max_recovered_seconds
        )

    def _get_deadline_timeout(self, run: messages.TrialSpec) -> float:
        if not run.is_baseline:
            return _DEADLINE_TIMEOUT_SECONDS
        # The baseline runs past the deadline, unless measured steps show that a stall is abnormal.
        if not self._has_results:
            return math.inf
        return max(_DEADLINE_TIMEOUT_SECONDS, _STALL_FACTOR * self._max_recovered_seconds)
