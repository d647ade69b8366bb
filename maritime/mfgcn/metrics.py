"""Rare-event metrics over instants sorted by ship and time."""

from collections.abc import Iterable, Mapping

import numpy as np

from tidetune.maritime.mfgcn.data.segments import GRID, Arrays

METRICS = {
    "ap": "max",
    "f1": "max",
    "precision": "max",
    "recall": "max",
    "events_caught": "max",
    "lead_time": "max",
    "false_alarms_per_hour": "min",
}


def compute_pr_curve(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return precision, recall and threshold at each positive's score, in descending order.

    Thresholds at negatives' scores add no recall, so they are omitted.
    """
    thresholds, ties = np.unique(scores[targets], return_counts=True)
    alarms = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    true_positives = ties[::-1].cumsum()
    return true_positives / alarms[::-1], true_positives / true_positives[-1], thresholds[::-1]


def compute_ap(scores: np.ndarray, targets: np.ndarray) -> float:
    if not targets.any():
        return np.nan
    precision, recall, _ = compute_pr_curve(scores, targets)
    return float(precision @ np.diff(recall, prepend=0))


def fit_threshold(scores: np.ndarray, targets: np.ndarray, default: float) -> float:
    """Return the threshold that maximizes F1, or `default` if `targets` has no positive."""
    if not targets.any():
        return default
    precision, recall, thresholds = compute_pr_curve(scores, targets)
    lowest = float(thresholds[(precision * recall / (precision + recall)).argmax()])
    below = scores[scores < lowest]
    return (lowest + float(below.max())) / 2 if len(below) else float(np.nextafter(lowest, -np.inf))


def compute_task_metrics(
    scores: np.ndarray, thresholds: Iterable[float], rows: Arrays
) -> list[dict[str, float]]:
    """Return `METRICS`, `accuracy` and the `events` count for each column of `scores`."""
    contiguous = np.zeros(len(scores), bool)
    contiguous[1:] = np.diff(rows["time"]) == GRID
    contiguous[1:] &= (np.diff(rows["ship"]) == 0) & (np.diff(rows["group"]) == 0)
    results = []
    for task, threshold in enumerate(thresholds):
        targets, alarm = rows["margins"][:, task] < 0, scores[:, task] > threshold
        true_positives, positives, alarms = (
            int(flags.sum()) for flags in (targets & alarm, targets, alarm)
        )
        by_instant = {
            "ap": compute_ap(scores[:, task], targets),
            "f1": 2 * true_positives / (positives + alarms) if positives else np.nan,
            "precision": true_positives / max(alarms, 1) if positives else np.nan,
            "recall": true_positives / positives if positives else np.nan,
            "accuracy": (targets == alarm).mean() if len(targets) else np.nan,
        }
        by_event = _compute_event_metrics(targets, alarm, contiguous, rows["waits"][:, task])
        results.append({name: float(value) for name, value in (by_instant | by_event).items()})
    return results


def average_metrics(per_task: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each metric over the tasks for which it is not NaN."""
    table = np.array([[metrics[name] for name in METRICS] for metrics in per_task])
    defined_counts = np.isfinite(table).sum(axis=0)
    means = np.nansum(table, axis=0) / np.where(defined_counts, defined_counts, np.nan)
    return dict(zip(METRICS, means.tolist(), strict=True))


def _find_runs(flags: np.ndarray, contiguous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start index of each contiguous run of `flags`, and each row's latest run."""
    starts = flags & ~(np.roll(flags, 1) & contiguous)
    return np.flatnonzero(starts), starts.cumsum() - 1


def _compute_event_metrics(
    targets: np.ndarray, alarm: np.ndarray, contiguous: np.ndarray, waits: np.ndarray
) -> dict[str, float]:
    """An event is a run of positives. A false alarm is a run of alarms that overlaps no event."""
    event_starts, event = _find_runs(targets, contiguous)
    alarm_starts, alarm_run = _find_runs(alarm, contiguous)
    true_positives = np.flatnonzero(targets & alarm)
    detected, first_hit = np.unique(event[true_positives], return_index=True)
    starts = event_starts[detected]
    lead_times = (waits[starts] - (true_positives[first_hit] - starts) * GRID).clip(min=0)
    false_alarms = len(alarm_starts) - len(np.unique(alarm_run[true_positives]))
    return {
        "events": len(event_starts),
        "events_caught": len(detected) / len(event_starts) if len(event_starts) else np.nan,
        "lead_time": lead_times.mean() if len(detected) else 0.0 if len(event_starts) else np.nan,
        "false_alarms_per_hour": false_alarms / (len(targets) * GRID / 3600)
        if len(targets)
        else np.nan,
    }
