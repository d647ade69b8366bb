"""Ranks completed trials, and selects the finalists and the checkpoints to retain."""

import bisect

import numpy as np

from tidetune.core.objectives import Objectives, dominates, get_leaderboard_key
from tidetune.core.rows import BASELINE_TRIAL, TrialRow
from tidetune.search_spaces.schema import SearchFile


class Leaderboard:
    """Ranks the eligible trials, best first, and selects whose checkpoints to retain."""

    def __init__(self, spec: SearchFile) -> None:
        self._spec, self._objectives = spec, Objectives(spec.objective)
        self._finalist_count = spec.confirm.finalists if spec.confirm else 0
        self.baseline_number = None if spec.baseline is None else BASELINE_TRIAL
        self.ranked: list[TrialRow] = []
        self._front: list[TrialRow] = []
        self.incumbents: list[TrialRow] = []
        """Earlier winners. An extension keeps them as finalists, whatever their rank."""

    def add_trial(self, row: TrialRow) -> list[TrialRow]:
        """Insert `row`, and return the trials that it removes from the Pareto front."""
        if row.merit is None:
            return []
        if row.test and row.checkpoint:
            self.incumbents.append(row)
        bisect.insort(self.ranked, row, key=get_leaderboard_key)
        if not self._objectives.is_multi_objective:
            return []
        values, dominated = self._get_values(row), []
        row.pareto = not any(dominates(self._get_values(other), values) for other in self._front)
        if row.pareto:
            dominated = [
                other for other in self._front if dominates(values, self._get_values(other))
            ]
            for other in dominated:
                other.pareto = False
            self._front = [other for other in (*self._front, row) if other.pareto]
        return dominated

    @property
    def best_trial(self) -> int | None:
        return self.ranked[0].number if self.ranked else None

    def get_finalists(self) -> list[TrialRow]:
        count, baseline = self._finalist_count, self.baseline_number
        top = [row for row in self.ranked[: count + 1] if row.number != baseline][:count]
        finalists = {row.number: row for row in (*top, *self.incumbents)} if count else {}
        return [row for row in finalists.values() if row.number != baseline]

    def select_reference(self) -> TrialRow | None:
        """Return the trial to compare with if there is no baseline: the median completed one, or
        else the best that is not a finalist, or else the last."""
        index = min(max(len(self.ranked) // 2, self._finalist_count), len(self.ranked) - 1)
        return self.ranked[index] if index > 0 else None

    def get_retained_trials(self) -> set[int]:
        rows = (*self.ranked[: self._spec.keep], *self.get_finalists(), *self._front)
        return {row.number for row in rows}

    def get_retention_threshold(self) -> tuple[float, float] | None:
        """Return the rank key below which a new trial's checkpoint cannot be retained."""
        count = max(self._spec.keep, self._finalist_count + 1)
        if self._objectives.is_multi_objective or len(self.ranked) < count:
            return None
        return self._objectives.get_rank_key(self.ranked[count - 1].metrics)

    def _get_values(self, row: TrialRow) -> np.ndarray:
        return np.array(self._objectives.get_signed_objectives(row.metrics))
