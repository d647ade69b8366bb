"""Progress of searches and other commands on standard error: live on a terminal, else logged."""

import heapq
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tidetune.cli.rendering.console import (
    build_table,
    format_cell,
    format_duration,
    log_line,
    progress_console,
)
from tidetune.cli.rendering.tables import format_trial_line, log_dashboard_url
from tidetune.core.objectives import get_merit_key
from tidetune.core.observer import Observer
from tidetune.core.rows import BASELINE_TRIAL, TrialRow
from tidetune.core.utils.formatting import format_param
from tidetune.core.utils.progress import ProgressCallback
from tidetune.core.utils.tracebacks import TracebackFilter

if TYPE_CHECKING:  # every command imports this module, and the schema is slow to build
    from tidetune.search_spaces.config import SearchConfig

_MAX_LIVE_ROWS = 12
_REPEAT_INTERVAL_SECONDS = 60
LOG_INTERVAL_SECONDS = 5.0


class _LiveObserver(Observer):
    def __init__(self) -> None:
        self._stage = "Starting"
        self._progress: Callable[[], tuple[int, int]] | None = None
        self._config: SearchConfig | None = None
        self._trials: Mapping[int, TrialRow] = {}
        self._start_time = time.monotonic()
        self._spinner = Spinner("dots")
        self._tracebacks = TracebackFilter()

    def say(self, text: str) -> None:
        log_line(text)

    def step(self, text: str) -> None:
        if not progress_console.is_terminal:
            log_line(text)

    def stage(self, text: str, progress: Callable[[], tuple[int, int]] | None = None) -> None:
        self._stage, self._progress, self._config = text, progress, None
        if not progress_console.is_terminal:
            log_line(text)

    def searching(self, search: SearchConfig, trials: Mapping[int, TrialRow]) -> None:
        epochs = f"{search.epochs} epoch{'s' * (search.epochs > 1)}"
        self.stage(f"Searching {search.name}: {search.trials} trials of {epochs}")
        log_dashboard_url(search.name)
        self._start_time = time.monotonic()
        self._trials, self._config = trials, search

    def trial_ended(self, row: TrialRow) -> None:
        if self._config and not progress_console.is_terminal:
            log_line(
                f"{format_trial_line(row, self._config.searched_names)} | "
                f"{self._format_status(self._config)}"
            )
        if trace := self._tracebacks.select_new(row.error or ""):
            log_line(f"Trial {row.number}: {trace}")

    def __rich__(self) -> RenderableType:
        config = self._config
        if config is None:
            completed, total = self._progress() if self._progress else (0, 0)
            self._spinner.text = Text(
                self._stage + (f" ({completed:,} of {total:,})" if total else "")
            )
            return self._spinner
        self._spinner.text = Text(f"{config.name}: {self._format_status(config)}")
        top_rows = heapq.nsmallest(_MAX_LIVE_ROWS, list(self._trials.values()), key=_get_sort_key)
        # As many hyperparameters as fit the terminal width, in search-file order.
        names = config.searched_names[: max(0, (progress_console.width - 40) // 10)]
        rows = (
            [
                f"{row.number}{' base' if row.number == config.baseline_number else ''}",
                row.state,
                f"{row.epochs}/{config.get_trial_epochs(row.number)}",
                row.score,
                *(format_param(row.params[name]) for name in names),
            ]
            for row in top_rows
        )
        return Group(self._spinner, build_table(["trial", "state", "epoch", "score", *names], rows))

    def _format_status(self, config: SearchConfig) -> str:
        rows = list(self._trials.values())
        finished_count = sum(row.is_finished for row in rows)
        parts = [f"{finished_count} of {config.trials} trials"]
        best = min(rows, key=get_merit_key, default=None)
        if best and best.merit is not None:
            parts.append(f"best {format_cell(best.score)} (trial {best.number})")
        remaining = _estimate_remaining_seconds(rows, config)
        if remaining is not None and finished_count < config.trials:
            limit = (config.spec.budget.time or math.inf) - (time.monotonic() - self._start_time)
            parts.append(f"about {format_duration(max(0, min(remaining, limit)))} left")
        return ", ".join(parts)


def _estimate_remaining_seconds(rows: Sequence[TrialRow], config: SearchConfig) -> float | None:
    """Estimate the baseline separately, since it often costs many times more than other trials."""
    durations = [row.seconds for row in rows[1:] if row.is_finished]
    if not durations:
        return None
    baseline = rows[BASELINE_TRIAL]
    epoch_seconds = baseline.seconds / max(1, baseline.epochs)
    baseline_seconds = (
        0 if baseline.is_finished else epoch_seconds * (config.epochs - baseline.epochs)
    )
    other_seconds = statistics.fmean(durations) * (config.trials - 1 - len(durations))
    slots = 1 + sum(row.state == "running" for row in rows[:-1])
    return max(baseline_seconds, (baseline_seconds + other_seconds) / slots)


class _WarningHandler(logging.Handler):
    """Prints warnings, such as retry reasons, each at most once per `_REPEAT_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._last_printed_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.created > self._last_printed_at.get(text, 0) + _REPEAT_INTERVAL_SECONDS:
            self._last_printed_at[text] = record.created
            log_line(text)


def _get_sort_key(row: TrialRow) -> tuple[bool, bool, float, int]:
    """Sort running trials first, then by descending `merit`, then by descending `number`."""
    return row.state != "running", *get_merit_key(row), -row.number


@contextmanager
def show_live_progress() -> Iterator[Observer]:
    progress, handler, logger = (_LiveObserver(), _WarningHandler(), logging.getLogger("tidetune"))
    with ExitStack() as stack:
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        if progress_console.is_terminal:
            stack.enter_context(Live(progress, console=progress_console, transient=True))
        yield progress


@contextmanager
def track_stages(first_stage: str = "Starting", *, log: bool = True) -> Iterator[ProgressCallback]:
    """Show a progress bar on a terminal. Otherwise, if `log`, log the percentage periodically."""
    from rich.progress import Progress

    next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
    is_log = not progress_console.is_terminal
    with Progress(console=progress_console, transient=True, disable=is_log) as progress:
        task = progress.add_task(first_stage, total=None)

        def update_progress(stage: str, completed: int, total: int) -> None:
            nonlocal next_log_time
            progress.update(task, description=stage, completed=completed, total=total)
            if log and is_log and time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
                log_line(f"{stage}: {completed / max(total, 1):.0%}")

        yield update_progress


@contextmanager
def show_progress_bar(stage: str) -> Iterator[Callable[[int, int], None]]:
    """Track a single `stage` without logging. The callback takes the completed count and total."""
    with track_stages(stage, log=False) as on_progress:
        yield partial(on_progress, stage)
