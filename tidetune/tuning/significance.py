"""Confidence intervals for the difference of two trials, and the error rate of each. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri, stdtrit

FALSE_POSITIVE_RATE = 0.05
"""The maximum probability of ever calling a finalist better that is not, over all extensions."""

_EXTENSION_RESERVE = 0.005
"""The part of that rate left to extensions. After n of them, 1 / (n + 1) of it remains."""

_POWER = 0.8
_SIGN_TEST_SEED_COUNT = 8
"""This many equal differences are significant even by a sign test."""


@dataclass(frozen=True)
class ConfirmationScores:
    """One trial's confirmation scores, signed so that higher is better. A failed run is NaN."""

    scores: np.ndarray
    """Shape [seed]."""
    resampled: np.ndarray
    """Shape [seed, bootstrap resample]."""


@dataclass(frozen=True)
class Difference:
    """A mean paired difference. Seeds and groups are crossed random effects."""

    mean: float
    seed_count: int
    group_count: int
    """0 if no groups were held out, so that the interval covers seeds only."""
    seed_variance: float
    """The variance that one seed adds, without the interaction that `group_variance` includes."""
    group_variance: float
    """The variance of `mean` over resamples of the groups."""

    def get_half_width(
        self, tail: float, seed_tail: float | None = None, seed_count: int | None = None
    ) -> float:
        """Return the half-width of an interval that excludes probability `tail` on each side.

        Each variance has its own t quantile (Banerjee's interval). Satterthwaite's pooled degrees
        of freedom would double the error rate with few groups. `seed_tail` replaces `tail` for
        the seeds, and `seed_count` predicts the half-width with that many seeds.
        """
        seed_count = seed_count or self.seed_count
        if seed_count < 2:
            return math.inf
        seed_width = stdtrit(seed_count - 1, 1 - (seed_tail or tail)) * math.sqrt(
            self.seed_variance / seed_count
        )
        if not self.group_count:
            return seed_width
        # Equal differences in all groups are no stronger evidence than a sign test.
        is_constant = self.group_variance <= 1e-12 * self.mean**2
        if is_constant and 0.5**self.group_count > tail:
            return math.inf
        group_width = stdtrit(self.group_count - 1, 1 - tail) * math.sqrt(self.group_variance)
        return math.hypot(group_width, seed_width)

    def count_required_groups(self, effect: float, tail: float) -> int:
        """Return about how many groups detect `effect` with `_POWER`, given enough seeds."""
        count = math.ceil(-math.log2(tail))
        group_std = math.sqrt(self.group_variance * self.group_count)
        while (stdtrit(count - 1, 1 - tail) + ndtri(_POWER)) * group_std > effect * count**0.5:
            count = math.ceil(1.1 * count)
        return count


def estimate_difference(
    first: ConfirmationScores, second: ConfirmationScores, group_count: int
) -> Difference:
    """Return `first` minus `second`, on the seeds for which both have a score."""
    count = min(len(first.scores), len(second.scores))
    by_seed = first.scores[:count] - second.scores[:count]
    is_paired = np.isfinite(by_seed)
    resampled = (first.resampled[:count] - second.resampled[:count])[is_paired]
    by_seed, resampled = by_seed[is_paired], resampled[:, np.isfinite(resampled).all(axis=0)]
    mean = float(by_seed.mean()) if len(by_seed) else math.nan
    if not group_count and len(by_seed) > 1:
        variance = by_seed.var(ddof=1)
        if variance <= 1e-12 * mean**2 and len(by_seed) < _SIGN_TEST_SEED_COUNT:
            # A coarse metric repeats a difference by chance, so use the unpaired variance.
            variance = sum(runs.scores[:count][is_paired].var(ddof=1) for runs in (first, second))
        return Difference(mean, len(by_seed), 0, float(variance), 0)
    if min(resampled.shape) < 2:
        return Difference(mean, len(by_seed), group_count, math.inf, math.inf)
    interaction = (resampled - by_seed[:, None]).var(axis=0, ddof=1).mean()
    seed_variance = max(0.0, by_seed.var(ddof=1) - interaction)
    group_variance = resampled.mean(axis=0).var(ddof=1) * group_count / (group_count - 1)
    return Difference(mean, len(by_seed), group_count, seed_variance, group_variance)


def allocate_tails(batches: Sequence[Sequence[int]], group_count: int) -> dict[int, float]:
    """Divide FALSE_POSITIVE_RATE between finalists, and return each one's one-sided level.

    `batches` holds the finalists that the search, and then each extension, tested first, in rank
    order. A finalist's level never changes, so testing it again on the same data costs nothing.
    """
    tails: dict[int, float] = {}
    # Sharing a baseline correlates the tests by 0.5. With few groups, each test's own variance
    # estimate is noisy enough to make them nearly independent.
    correlation = 0.5 if group_count >= 20 else 0.0

    def compute_excess_rate(scale: float, weights: np.ndarray, limit: float) -> float:
        all_tails = np.append([*tails.values()], scale * weights)
        return _compute_familywise_rate(all_tails, correlation) - limit

    for index, batch in enumerate(batches, start=1):
        # Independent groups ranked them, so those likeliest to be better can have larger levels.
        weights = np.arange(1, len(batch) + 1) ** -0.5
        limit = FALSE_POSITIVE_RATE - _EXTENSION_RESERVE / index
        scale = brentq(compute_excess_rate, 0, FALSE_POSITIVE_RATE, args=(weights, limit))
        tails |= zip(batch, (scale * weights).tolist(), strict=True)
    return tails


def _compute_familywise_rate(tails: np.ndarray, correlation: float) -> float:
    """Return Dunnett's probability that any of the equally correlated tests errs."""
    baseline_errors = np.linspace(-6, 6, 61)  # the integration grid, in standard deviations
    thresholds = ndtri(1 - tails) - math.sqrt(correlation) * baseline_errors[:, None]
    pass_rates = ndtr(thresholds / math.sqrt(1 - correlation)).prod(axis=1)
    return float(1 - np.average(pass_rates, weights=np.exp(-(baseline_errors**2) / 2)))
