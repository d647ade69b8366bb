"""A recorded search as the runs that an experiment tracker stores: one, and one for each trial."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tidetune.analysis.comparison import compute_best_so_far
from tidetune.analysis.trial_text import describe_pruning, get_roles
from tidetune.core.rows import EpochRow, SearchRow, TrialRow
from tidetune.storage.record.reader import Record


class Point(NamedTuple):
    step: int
    timestamp: float
    values: dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    trial: int | None
    """None for the search's own run."""
    state: str
    started_at: float
    finished_at: float | None
    params: dict[str, Any]
    points: list[Point]
    properties: dict[str, str]
    """Text that can change while `params` and `points` do not. Empty where it does not apply."""


def build_tracked_runs(record: Record) -> tuple[SearchRow, list[TrackedRun]]:
    """Return the search and its runs. The search's own run is first."""
    search, trials = record.get_search(), record.get_trials()
    epochs_by_trial = defaultdict(list)
    for epoch in record.get_epochs():
        epochs_by_trial[epoch.trial].append(epoch)
    trial_runs = (_build_trial_run(search, row, epochs_by_trial[row.number]) for row in trials)
    return search, [_build_search_run(search, trials), *trial_runs]


def to_markdown_literal(text: str) -> str:
    """Return `text` as a code block. Trackers render notes as Markdown, with links and images."""
    return textwrap.indent("\n".join(text.splitlines()), "    ")


def _build_search_run(search: SearchRow, trials: Sequence[TrialRow]) -> TrackedRun:
    history, by_number = compute_best_so_far(trials), {trial.number: trial for trial in trials}
    points = [
        Point(epochs, _get_end_time(by_number[number]), {f"best_so_far/{search.metric}": score})
        for epochs, score, number in zip(
            history["epochs"], history["score"], history["trial"], strict=True
        )
    ]
    properties = {
        "state": search.state,
        "model": search.model,
        "objectives": json.dumps(search.objectives, ensure_ascii=False),
        "best": "" if search.best is None else str(search.best),
        "verdict": search.verdict,
        "reason": (search.confirmation or {}).get("reason") or search.error or "",
        "fingerprint": search.fingerprint or "",
        "versions": json.dumps(search.versions),
        "tags": json.dumps(search.tags, ensure_ascii=False),
        "note": search.note or "",
    }
    times = search.created_at, search.finished_at
    return TrackedRun(None, search.state, *times, {}, points, properties)


def _build_trial_run(search: SearchRow, trial: TrialRow, epochs: Sequence[EpochRow]) -> TrackedRun:
    points = [Point(row.epoch, row.at, dict(_iter_values("epoch", row.metrics))) for row in epochs]
    # Trackers show a curve's last value, and a trial's score is that of its best epoch.
    summary = dict(_iter_values("best", trial.metrics))
    summary |= _iter_values("test", (trial.test or {}).get("metrics", {}))
    points.append(Point(trial.best_epoch or 0, _get_end_time(trial), summary))
    properties = {
        "state": trial.state,
        "role": " ".join(get_roles(search, trial)),
        "seed": str(trial.seed),
        "checkpoint": trial.checkpoint or "",
        "reason": trial.error or describe_pruning(trial.pruning) or "",
    }
    times = trial.started_at, trial.finished_at
    return TrackedRun(trial.number, trial.state, *times, trial.params, points, properties)


def _get_end_time(trial: TrialRow) -> float:
    return trial.finished_at or trial.started_at


def _iter_values(prefix: str, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, int | float):  # an undefined metric is null
            yield f"{prefix}/{name}", float(value)
