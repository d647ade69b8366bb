"""Selects a search's pruning policy, and applies the exemptions that every policy shares."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from tidetune.core.rows import EpochRow, TrialRow
from tidetune.search_spaces.config import SearchConfig
from tidetune.tuning.pruning.asha import AshaPolicy
from tidetune.tuning.pruning.projection import ProjectionPolicy


class Pruner:
    def __init__(self, config: SearchConfig) -> None:
        self._objectives, stopping = config.objectives, config.spec.stopping
        self._config, self._baseline_number = config, config.baseline_number
        self.policy: AshaPolicy | ProjectionPolicy
        if stopping and not (
            stopping.after or stopping.factor or self._objectives.is_multi_objective
        ):
            self.policy = ProjectionPolicy(self._objectives, config.epochs, config.trials)
        else:
            self.policy = AshaPolicy(self._objectives, stopping, config.epochs)

    def restore_curves(self, trials: Mapping[int, TrialRow], epochs: Iterable[EpochRow]) -> None:
        """`epochs` are ordered by trial and epoch."""
        for number, curve in groupby(epochs, key=lambda epoch: epoch.trial):
            if self._config.get_trial_epochs(number) < self._config.epochs:
                continue  # a shorter schedule anneals earlier, which would bias the policy
            best = None
            for epoch in curve:
                best = max(best or epoch.metrics, epoch.metrics, key=self._objectives.get_rank_key)
                self.policy.add_epoch(number, epoch.epoch, best)
            self.on_trial_complete(trials[number])

    def on_epoch(self, row: TrialRow) -> dict[str, Any] | None:
        """Add the latest epoch of `row`. To prune the trial, return its `TrialRow.pruning`."""
        self.policy.add_epoch(row.number, row.epochs, row.metrics)
        if row.number == self._baseline_number:
            self.policy.exclude_trial(row.number)  # it needs a challenger, however good it is
        if not self._config.is_prunable(row.number):
            return None
        warmup_epochs = row.params.get("warmup_epochs")
        if isinstance(warmup_epochs, int | float) and row.epochs <= warmup_epochs:
            return None
        decision = self.policy.find_cause(row.number, row.epochs)
        return decision and {"epoch": row.epochs, "score": row.score} | decision

    def on_trial_complete(self, row: TrialRow) -> None:
        if row.number == self._baseline_number or (row.is_finished and row.state != "completed"):
            self.policy.exclude_trial(row.number, (row.pruning or {}).get("reason"))
