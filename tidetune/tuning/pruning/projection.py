"""The default pruning policy: projects each curve to the last epoch, and learns its own error."""

import math
from typing import Any

import numpy as np

from tidetune.core.objectives import Metrics, Objectives

# Epochs are counted in units of a fiftieth of a trial, or single epochs in a shorter one.
_UNITS_PER_TRIAL = 50
_LAST_CHECK_SHARE, _LAST_RUNG_SHARE = 0.85, 0.4
_PASS_RATES = {1: 1 / 3, 2: 1 / 2, 4: 1 / 2, 8: 1 / 2, 16: 2 / 3}
"""By rung, in units: the share of trials that may pass it."""

# A projection repeats the gain of the last doubling of epochs for each doubling that remains, times
# one of these factors. The optimistic one is larger early, when a curve may still be accelerating.
_EXPECTED_FACTOR, _OPTIMISTIC_FACTOR, _EARLY_FACTOR = 0.5, 1.3, 5
_TOP_SHARE, _LEADER_COUNT, _QUOTA_HORIZON = 0.5, 3, 48
_PROBE_BASE, _PROBE_UNITS = 3, 4
_QUOTA_REASON = "enough trials had already been promoted"
_FINE_RESOLUTION = 2e-4


def _is_probe(number: int) -> bool:
    """Probes skip the rungs. Without them, the curves that rungs reject would never be seen."""
    return number <= 2 or number == _PROBE_BASE ** round(math.log(number, _PROBE_BASE))


def _is_anticorrelated(early: np.ndarray, late: np.ndarray) -> bool:
    """Whether the correlation is more than one standard error below zero."""
    if len(early) < 3 or not (np.ptp(early) and np.ptp(late)):
        return False
    return bool(np.corrcoef(early, late)[0, 1] * math.sqrt(len(early) - 1) < -1)


class ProjectionPolicy:
    """Prunes a trial that cannot catch the best one, or that ranks low at a rung.

    Both tests are calibrated on the leaders, the best trials that trained longer: neither would
    have rejected a leader at the same epoch. They therefore relax where early scores mislead.
    """

    def __init__(self, objectives: Objectives, max_epochs: int, trial_budget: int) -> None:
        self._objectives, self._max_epochs, self._trial_budget = (
            objectives,
            max_epochs,
            trial_budget,
        )
        self._unit = unit = max(1, max_epochs // _UNITS_PER_TRIAL)
        self.pass_rates = {
            units * unit: rate
            for units, rate in _PASS_RATES.items()
            if units * unit <= _LAST_RUNG_SHARE * max_epochs
        }
        # Column `c` has each trial's best signed score after `c + 1` units.
        self._column_count = int(_LAST_CHECK_SHARE * max_epochs) // unit if self.pass_rates else 0
        self._scores = np.empty((0, self._column_count))
        self._best_scores, self._first_losses = np.empty(0), np.empty(0)
        self._epochs, self._is_excluded = np.empty(0, dtype=int), np.empty(0, dtype=bool)
        self._is_over_quota = np.empty(0, dtype=bool)

    def add_epoch(self, number: int, epoch: int, metrics: Metrics) -> None:
        if (missing := number + 1 - len(self._epochs)) > 0:
            padding = (0, max(missing, number // 4))
            self._scores = np.pad(self._scores, (padding, (0, 0)), constant_values=np.nan)
            self._best_scores = np.pad(self._best_scores, padding, constant_values=-np.inf)
            self._first_losses = np.pad(self._first_losses, padding)
            self._epochs = np.pad(self._epochs, padding)
            self._is_excluded = np.pad(self._is_excluded, padding)
            self._is_over_quota = np.pad(self._is_over_quota, padding)
        score, tiebreaker = self._objectives.get_rank_key(metrics)
        self._best_scores[number], self._epochs[number] = score, epoch
        if epoch == self._unit:
            self._first_losses[number] = tiebreaker
        if (column := self._get_column(epoch)) is not None:
            self._scores[number, column] = score

    def exclude_trial(self, number: int, reason: str | None = None) -> None:
        """Do not require other trials to beat trial `number`. `reason` is why it was pruned."""
        self._is_over_quota[number : number + 1] = reason == _QUOTA_REASON
        self._is_excluded[number : number + 1] = True

    def find_cause(self, number: int, epoch: int) -> dict[str, Any] | None:
        if (column := self._get_column(epoch)) is None:
            return None
        incumbent = self._best_scores[~self._is_excluded].max()
        reached = np.flatnonzero(np.isfinite(self._scores[:, column]))

        def build_cause(reason: str, cutoff: float | None = None) -> dict[str, Any]:
            cutoff = None if cutoff is None else self._objectives.sign * float(cutoff)
            return {"cutoff": cutoff, "trial_count": len(reached), "reason": reason}

        is_probe = _is_probe(number)
        if column == 0 and not is_probe and (twin := self._find_twin(number)) is not None:
            return build_cause(f"it repeated the curve of trial {twin} exactly")
        if self._best_scores[number] >= incumbent or (is_probe and column + 1 < _PROBE_UNITS):
            return None
        index, scores = reached.searchsorted(number), self._scores[reached, column]
        starts, doublings = self._get_gain_starts(reached, column, number if is_probe else None)
        gains = np.maximum(scores - starts, 0) * doublings

        def invert_projection(target: float, factor: float) -> float:
            """Return the score from which this trial would be projected to `target`."""
            slope = factor * doublings
            return min(target, (target + slope * starts[index]) / (1 + slope))

        epochs, best_scores = self._epochs[reached], self._best_scores[reached]
        projections = scores + _EXPECTED_FACTOR * gains
        is_complete = epochs == self._max_epochs
        if _is_anticorrelated(projections[is_complete], best_scores[is_complete]):
            return None
        longer = np.flatnonzero(epochs > epoch)
        leaders = longer[np.argsort(-best_scores[longer], kind="stable")[:_LEADER_COUNT]]
        factor = _OPTIMISTIC_FACTOR + _EARLY_FACTOR / (column + 1) ** 1.5
        bounds = scores + factor * gains
        target = incumbent - (best_scores - bounds)[leaders].max(initial=0)
        if bounds[index] < target:
            reason = "its curve was too low or too flat to reach the best score"
            return build_cause(reason, invert_projection(target, factor))
        if epoch not in self.pass_rates or is_probe:
            return None
        ordered = np.sort(projections)[::-1]
        proven = leaders[epochs[leaders] >= min(self._max_epochs, 4 * epoch)]
        target = projections[proven].min(initial=ordered[math.ceil(_TOP_SHARE * len(reached)) - 1])
        if projections[index] < target:
            reason = "its projected score was in the lower half"
            return build_cause(reason, invert_projection(target, _EXPECTED_FACTOR))
        # While the sampler improves quickly, most trials rank high, and training them all would use
        # the budget on trials that are soon beaten. Near the end, few better ones can follow.
        share = math.prod(rate for rung, rate in self.pass_rates.items() if rung <= epoch)
        is_first = projections[index] == ordered[0]
        quota = share * np.count_nonzero(self._epochs) + (2 if is_first else 1)
        if len(longer) >= quota and self._trial_budget - number > _QUOTA_HORIZON:
            return build_cause(_QUOTA_REASON)
        return None

    def _get_column(self, epoch: int) -> int | None:
        units, remainder = divmod(epoch, self._unit)
        return units - 1 if units <= self._column_count and not remainder else None

    def _get_gain_starts(
        self, reached: np.ndarray, column: int, probe: int | None
    ) -> tuple[np.ndarray, float]:
        """Return the scores at half the epochs, and how many more such intervals a trial has.

        Only a probe counts gains below the median first score: most are recoveries from divergence.
        """
        first_scores, units = self._scores[:, 0], column + 1
        floor = np.median(first_scores[np.isfinite(first_scores)])
        half = max(1, units // 2)
        earlier = self._scores[reached, half - 1] if column else np.full(len(reached), floor)
        starts = np.where(reached == probe, earlier, np.maximum(earlier, floor))
        return starts, math.log(self._max_epochs / units / self._unit, max(2, units / half))

    def _find_twin(self, number: int) -> int | None:
        """Return a longer trial whose first metrics were identical, if that predicts the rest."""
        keys = self._scores[:, 0] + 1j * self._first_losses  # complex, to compare pairs
        longer = np.flatnonzero(self._epochs > self._unit)
        twins = longer[(keys[longer] == keys[number]) & ~self._is_over_quota[longer]]
        if not twins.size:
            return None
        ordered = longer[np.argsort(keys[longer], kind="stable")]
        are_tied = np.diff(keys[ordered]) == 0
        differences = self._scores[ordered[1:][are_tied]] - self._scores[ordered[:-1][are_tied]]
        if np.nansum(np.abs(differences)) > 0:
            return None  # some hyperparameter takes effect only later
        # A coarse metric, such as the accuracy on a small set, ties by chance.
        for values in np.append(keys.real, self._scores[longer]), keys.imag:
            distinct = np.unique(values[np.isfinite(values)])
            spread = distinct[-1] - np.median(distinct)
            if np.diff(distinct).min(initial=np.inf) < _FINE_RESOLUTION * spread:
                return int(twins[0])
        return None
