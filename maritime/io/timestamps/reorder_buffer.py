"""Reorder a feed's reports and estimate the event time when their timestamps disagree.

State is updated per report, from earlier reports only, so results do not depend on chunk size.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tidetune.maritime.io.diagnostics import Diagnostics

MAX_CLOCK_SKEW = 120
"""Maximum difference, in seconds, between a report's timestamp and the feed's event time."""
CLOCK_SKEW_REASON = "reports out of step with the feed's time"

_MAX_ADVANCE = 30
"""Seconds that one report may advance the event time; more needs `_CONFIRMATIONS` in a row."""
_CONFIRMATIONS = 5
_WINDOW_SIZE, _QUORUM = 64, 48
_COOLDOWN_AFTER_OUTLIER, _COOLDOWN_AFTER_RESET = 200, 10_000
"""For this many reports, advancing the event time by over `MAX_CLOCK_SKEW` requires a quorum."""
_MAX_STALLED_REPORTS = 100_000


@dataclass(frozen=True)
class OrderedBatch[Report]:
    watermark: float
    """Steps up to this time are closed. Infinity ends a session; the next has a new watermark."""
    reports: list[Report]
    """Reports up to `watermark` that no earlier batch contained, in arrival order."""


class ReorderBuffer[Report]:
    """Closes a step, every `step` seconds, once the event time is `allowed_lateness` past it."""

    def __init__(self, step: int, allowed_lateness: float, diagnostics: Diagnostics) -> None:
        self._step, self._allowed_lateness, self._diagnostics = step, allowed_lateness, diagnostics
        self.late_count = 0
        """Number of reports that arrived after their step closed; only later steps use them."""
        self._event_time = self._watermark = self._emitted_until = -math.inf
        self._count = self._advanced_at = self._cooldown_end = 0
        self._window: deque[float] = deque(maxlen=_WINDOW_SIZE)
        self._lateness: deque[float] = deque([0.0] * _WINDOW_SIZE, _WINDOW_SIZE)
        self._pending: dict[int, tuple[float, Report]] = {}
        self._expired: dict[int, tuple[float, Report]] = {}

    def add_report(self, time: float, report: Report | None) -> Iterator[OrderedBatch[Report]]:
        """Add `report`, or only `time` if it is None. Yield batches that must be emitted now."""
        self._count += 1
        self._drop_if_skewed(self._count - _WINDOW_SIZE)
        if self._window and time < self._window[-1] - MAX_CLOCK_SKEW:
            self._start_cooldown(_COOLDOWN_AFTER_OUTLIER)
        self._window.append(time)
        if self._is_expired(time) and self._is_expired(
            quorum_time := self._get_ranked_time(_QUORUM - 1)
        ):
            yield self._reset_session(quorum_time)
        if self._is_expired(time):
            if report is not None:
                self._expired[self._count] = time, report
            return
        if report is not None:
            yield from self._buffer_report(time, report)
        self._lateness.append(max(0.0, self._event_time - time))
        if time > self._event_time:
            self._advance_time(time)

    def poll_batches(self) -> Iterator[OrderedBatch[Report]]:
        """Yield one batch for the steps closed since the last emitted batch, if any."""
        if self._watermark > self._emitted_until:
            yield self._emit_batch(self._watermark)

    def flush_pending(self) -> OrderedBatch[Report]:
        """Emit all pending reports, accepting the last timestamp without confirmation."""
        self._event_time = max([self._event_time, *list(self._window)[-1:]])
        for index in range(self._count - _WINDOW_SIZE + 1, self._count + 1):
            self._drop_if_skewed(index)
        return self._emit_batch(math.inf)

    def _buffer_report(self, time: float, report: Report) -> Iterator[OrderedBatch[Report]]:
        if self._count - self._advanced_at > _MAX_STALLED_REPORTS:
            self._diagnostics.count_dropped("reports while the feed's time stood still", 1)
            return
        if time <= self._watermark:
            # Emit closed steps first, so that they exclude this report even if not yet polled.
            self.late_count += 1
            yield from self.poll_batches()
        self._pending[self._count] = time, report

    def _advance_time(self, time: float) -> None:
        event_time, latest_times = self._event_time, list(self._window)[-_CONFIRMATIONS:]
        in_cooldown = self._count < self._cooldown_end
        if len(latest_times) == _CONFIRMATIONS and (
            not in_cooldown or min(latest_times) <= event_time + MAX_CLOCK_SKEW
        ):
            event_time = max(event_time, min(latest_times))
        elif time > event_time + MAX_CLOCK_SKEW and len(self._window) == _WINDOW_SIZE:
            event_time = max(event_time, self._get_ranked_time(_WINDOW_SIZE - _QUORUM))
        for timestamp in latest_times:
            if event_time < timestamp <= event_time + _MAX_ADVANCE:
                event_time = timestamp
        if event_time > self._event_time:
            self._event_time, self._advanced_at = event_time, self._count
            # A fast receiver clock makes all other reports appear late, so extend the delay.
            delay = max(self._allowed_lateness, sorted(self._lateness)[_QUORUM - 1])
            self._watermark = max(
                self._watermark, (math.ceil((event_time - delay) / self._step) - 1) * self._step
            )

    def _get_ranked_time(self, rank: int) -> float:
        """Return the recent timestamp at ascending `rank`, or inf until the window is full."""
        return sorted(self._window)[rank] if len(self._window) == _WINDOW_SIZE else math.inf

    def _is_expired(self, time: float) -> bool:
        return time < self._watermark - MAX_CLOCK_SKEW

    def _drop_if_skewed(self, index: int) -> None:
        """Drop report number `index` if it is still skewed when it leaves the window."""
        is_ahead = (
            index in self._pending and self._pending[index][0] > self._event_time + MAX_CLOCK_SKEW
        )
        if (self._pending if is_ahead else self._expired).pop(index, None):
            self._diagnostics.count_dropped(CLOCK_SKEW_REASON, 1)

    def _start_cooldown(self, report_count: int) -> None:
        self._cooldown_end = max(self._cooldown_end, self._count + report_count)

    def _reset_session(self, quorum_time: float) -> OrderedBatch[Report]:
        """Start a new session after the feed rewinds or the event time followed a wrong clock."""
        final_batch = self._emit_batch(math.inf)
        self._pending, self._expired = self._expired, {}
        self._event_time, self._watermark, self._emitted_until = quorum_time, -math.inf, -math.inf
        self._advanced_at = self._count
        self._start_cooldown(_COOLDOWN_AFTER_RESET)
        self._diagnostics.add_note("The feed's time moved backward, so all tracks were reset.")
        return final_batch

    def _emit_batch(self, watermark: float) -> OrderedBatch[Report]:
        ready = [index for index, (time, _) in self._pending.items() if time <= watermark]
        self._emitted_until = watermark
        return OrderedBatch(watermark, [self._pending.pop(index)[1] for index in ready])
