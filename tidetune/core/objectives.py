"""Objective directions, rank keys and Pareto dominance. No I/O."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidetune.core.rows import TrialRow

Metrics = Mapping[str, float]

# Metrics that depend only on the hyperparameters, not on the epoch.
COST_METRICS = ("latency_ms", "parameters")


@dataclass(frozen=True)
class Objectives:
    directions: Mapping[str, str]
    """Maps each metric name to "max" or "min"."""

    @property
    def primary(self) -> str:
        """The metric that determines a trial's score and best epoch."""
        return min(self.directions, key=lambda name: name in COST_METRICS)

    @property
    def sign(self) -> int:
        return 1 if self.directions[self.primary] == "max" else -1

    @property
    def is_multi_objective(self) -> bool:
        return len(self.directions) > 1

    def get_rank_key(self, metrics: Metrics) -> tuple[float, float]:
        """Higher is better. Validation loss, if there is one, breaks ties."""
        return self.sign * metrics[self.primary], -_get_loss(metrics)

    def get_signed_objectives(self, metrics: Metrics) -> list[float]:
        """Return each objective's value, negated for "min" so that higher is better."""
        return [
            metrics[name] if direction == "max" else -metrics[name]
            for name, direction in self.directions.items()
        ]


def _get_loss(metrics: Metrics) -> float:
    """A training function need not report `loss`. A missing one ranks last, as in SQL."""
    loss = metrics.get("loss")
    return loss if loss is not None and math.isfinite(loss) else sys.float_info.max


def dominates(first: np.ndarray, second: np.ndarray) -> Any:
    """Whether `first` Pareto-dominates `second`, maximizing. Broadcasts over leading axes."""
    return (first >= second).all(axis=-1) & (first > second).any(axis=-1)


def get_merit_key(row: TrialRow) -> tuple[bool, float]:
    """Sort by descending `merit`. Trials that are not eligible to win have none, and sort last."""
    return row.merit is None, -(row.merit or 0)


def get_leaderboard_key(row: TrialRow) -> tuple[bool, float, float, int]:
    """Sort eligible trials best first, in the same order as the record's SQL `RANKING`."""
    return *get_merit_key(row), _get_loss(row.metrics), row.number
