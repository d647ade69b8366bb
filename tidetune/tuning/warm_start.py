"""Summarizes earlier searches for `warm_start`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tidetune.core.rows import TrialRow
from tidetune.search_spaces.config import SearchConfig

_MAX_TRIALS, _MAX_TOTAL_TRIALS = 100, 800


def summarize_source(
    config: SearchConfig, trials: Sequence[TrialRow], direction: str
) -> list[dict[str, Any]]:
    """Return `trials` of an earlier search, best first, as `params` and a signed `score`.

    The summary is recorded with `config`, so that a resumed search does not depend on its sources.
    `direction` is that of the source's own objective, which applies if it lacks this search's.
    """
    metric, scored = config.objectives.primary, [row for row in trials if row.score is not None]
    if all(row.metrics.get(metric) is not None for row in scored):
        scores = {row.number: config.objectives.sign * row.metrics[metric] for row in scored}
    else:
        sign = 1 if direction == "max" else -1
        scores = {row.number: sign * row.score for row in scored if row.score is not None}
    if not scores:
        return []
    worst = min(scores.values())
    names = config.space.distributions.keys()
    entries = [
        {
            "params": {name: value for name, value in row.params.items() if name in names},
            "score": scores.get(row.number, worst),
        }
        for row in trials
        if row.number in scores or row.state == "diverged"
    ]
    entries.sort(key=lambda entry: entry["score"], reverse=True)
    limit = min(_MAX_TRIALS, _MAX_TOTAL_TRIALS // len(config.spec.warm_start))
    if len(entries) <= limit:
        return entries
    # The best trials locate the optimum, and an even sample of the rest shows where not to look.
    rest = np.linspace(limit // 3, len(entries) - 1, limit - limit // 3).round().astype(int)
    return entries[: limit // 3] + [entries[index] for index in rest]
