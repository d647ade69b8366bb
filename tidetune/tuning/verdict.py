"""Decides which confirmation runs are worth making, and what they show. No I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from tidetune.core.rows import BASELINE_TRIAL
from tidetune.tuning.significance import (
    FALSE_POSITIVE_RATE,
    ConfirmationScores,
    Difference,
    estimate_difference,
)

_RELATIVE_MARGIN = 0.005

_INTERIM_SHARE = 0.4
"""Each look at more seeds is another chance of an error. The looks before the last divide this
share of a finalist's level, for the variance between seeds only: the groups stay the same."""

_FUTILITY_CONFIDENCE = 0.9
"""A finalist gets no more seeds once it is this likely to stay insignificant with all of them."""


@dataclass(frozen=True)
class Contender:
    """A finalist or the baseline. Scores are signed so that higher is better."""

    rank_score: float
    runs: ConfirmationScores
    cost: float | None
    """None if the trial violates a constraint, and cannot be recommended."""

    @property
    def mean(self) -> float:
        return float(np.nanmean(self.runs.scores))

    @property
    def estimate(self) -> float:
        """The score on both validation halves. It orders contenders, but is not evidence."""
        return (self.rank_score + self.mean) / 2


@dataclass(frozen=True)
class Verdict:
    is_better: bool
    winner: int
    leader: int
    """The best estimate. It differs from `winner` if a cheaper trial is shown to be equivalent."""
    margin: float


@dataclass(frozen=True)
class Contest:
    """The baseline, and the finalists that have a score for each of their seeds."""

    contenders: Mapping[int, Contender]
    tails: Mapping[int, float]
    """Each finalist's one-sided significance level."""
    group_count: int
    seed_counts: Sequence[int]
    """The seed counts at which a finalist may be tested."""
    reference: int = BASELINE_TRIAL
    """The baseline, or the trial in its role if the search has none."""

    @property
    def finalists(self) -> list[int]:
        """Best estimate first."""
        numbers = (number for number in self.contenders if number != self.reference)
        return sorted(numbers, key=lambda number: -self.contenders[number].estimate)

    def get_difference(self, number: int, other: int | None = None) -> Difference:
        other = self.reference if other is None else other
        runs = self.contenders[number].runs, self.contenders[other].runs
        return estimate_difference(*runs, self.group_count)

    def get_interval(self, number: int) -> tuple[float, float]:
        """Return the interval of a finalist's score minus the baseline's."""
        difference, tail = self.get_difference(number), self.tails[number]
        seed_tail = tail * self._get_look_share(len(self.contenders[number].runs.scores))
        half_width = difference.get_half_width(tail, seed_tail)
        return difference.mean - half_width, difference.mean + half_width

    def select_open_finalist(self) -> int | None:
        """Return the finalist for which more seeds could change the outcome, if there is one."""
        for number in self.finalists:
            if self.get_interval(number)[0] > 0:
                return None  # the others have lower estimates, or cannot become significant
            if self._can_become_significant(number):
                return number
        return None

    def compute_verdict(self, margin: float | None = None) -> Verdict:
        contenders = self.contenders
        better = [number for number in self.finalists if self.get_interval(number)[0] > 0]
        costs = {n: cost for n in better or contenders if (cost := contenders[n].cost) is not None}
        leader = max(costs, key=lambda number: (contenders[number].estimate, -costs[number]))
        best_estimate = contenders[leader].estimate
        margin = _RELATIVE_MARGIN * abs(best_estimate) if margin is None else margin
        cheaper = sorted((n for n in costs if costs[n] < costs[leader]), key=costs.__getitem__)
        for number in cheaper:
            loss = self.get_difference(leader, number)
            max_loss = loss.mean + loss.get_half_width(FALSE_POSITIVE_RATE / len(cheaper))
            if max_loss <= margin and best_estimate - contenders[number].estimate <= margin:
                return Verdict(bool(better), number, leader, margin)
        return Verdict(bool(better), leader, leader, margin)

    def _get_look_share(self, seed_count: int) -> float:
        interim_count = len(self.seed_counts) - 1
        if seed_count < self.seed_counts[-1]:
            return _INTERIM_SHARE / interim_count
        return 1 - _INTERIM_SHARE if interim_count else 1

    def _can_become_significant(self, number: int) -> bool:
        difference, tail = self.get_difference(number), self.tails[number]
        count, max_count = len(self.contenders[number].runs.scores), self.seed_counts[-1]
        if count >= max_count or difference.seed_count < 2:
            return count < max_count  # the baseline failed, so further seeds replace those
        required = difference.get_half_width(
            tail, tail * self._get_look_share(max_count), max_count
        )
        drift_std = math.sqrt(difference.seed_variance * (1 / count - 1 / max_count))
        return difference.mean + stdtrit(count - 1, _FUTILITY_CONFIDENCE) * drift_std > required
