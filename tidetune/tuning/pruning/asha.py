"""Asynchronous successive halving (ASHA), single- or multi-objective."""

import math
from typing import Any

import numpy as np

from tidetune.core.objectives import Metrics, Objectives, dominates
from tidetune.search_spaces.schema import Stopping

_DEFAULT_FACTOR = 3


class AshaPolicy:
    """A trial passes a rung if its best metrics so far are in the top 1 / `factor` there.

    Multi-objective trials are ranked by domination count, so a trial on the rung's Pareto front is
    never pruned.
    """

    def __init__(self, objectives: Objectives, stopping: Stopping | None, max_epochs: int) -> None:
        self._objectives, self._factor = (
            objectives,
            (stopping and stopping.factor) or _DEFAULT_FACTOR,
        )
        self.pass_rates: dict[int, float] = {}
        """By rung epoch."""
        epoch = (stopping.after or max(2, round(max_epochs / 9))) if stopping else max_epochs
        while epoch < max_epochs:
            self.pass_rates[epoch] = 1 / self._factor
            epoch *= self._factor
        width = max(2, len(objectives.directions))
        self._values = {epoch: np.empty((0, width)) for epoch in self.pass_rates}
        self._dominator_counts = {epoch: np.empty(0, dtype=int) for epoch in self.pass_rates}

    def add_epoch(self, number: int, epoch: int, metrics: Metrics) -> None:
        if epoch not in self.pass_rates:
            return
        objectives, others = self._objectives, self._values[epoch]
        if objectives.is_multi_objective:
            values = np.array(objectives.get_signed_objectives(metrics))
            self._dominator_counts[epoch] = np.append(
                self._dominator_counts[epoch] + dominates(values, others),
                dominates(others, values).sum(),
            )
        else:
            values = np.array(objectives.get_rank_key(metrics))
        self._values[epoch] = np.vstack([others, values])

    def exclude_trial(self, number: int, reason: str | None = None) -> None:
        """A rung ranks every trial that reached it, whether or not that trial can win."""

    def find_cause(self, number: int, epoch: int) -> dict[str, Any] | None:
        """Judge the trial that was added last."""
        if epoch not in self.pass_rates:
            return None
        values = self._values[epoch]
        pass_count, cutoff = math.ceil(len(values) / self._factor), None
        if self._objectives.is_multi_objective:
            counts = self._dominator_counts[epoch]
            rank = (counts < counts[-1]).sum()
            reason = "too many of them were better in every objective"
        else:
            scores, ties = values.T
            rank = ((scores > scores[-1]) | ((scores == scores[-1]) & (ties > ties[-1]))).sum()
            cutoff = self._objectives.sign * float(np.sort(scores)[-pass_count])
            reason = f"it was not in the top 1/{self._factor}"
        if rank < pass_count:
            return None
        return {"cutoff": cutoff, "trial_count": len(values), "reason": reason}
