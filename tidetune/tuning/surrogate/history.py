"""The observations that the surrogate is fitted to, and their transform to targets."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

MAX_OBSERVATIONS = 128
"""Bounds the cost of a proposal, which is cubic in this, for any number of trials."""
_REFERENCE_COUNT, _LOWER_SCALE = 12, 0.5


class Curve(NamedTuple):
    point: np.ndarray
    scores: Mapping[int, Sequence[float]]
    """By epoch, the best objective values so far, signed so that higher is better. They are
    -inf if the trial diverged or failed."""


class History:
    """The first and the latest observation of each trial.

    Together they show how early scores relate to late ones, at two rows for each trial.
    """

    def __init__(self, max_epochs: int, curves: Iterable[Curve] = ()) -> None:
        self._max_epochs = max_epochs
        self.points: list[np.ndarray] = []
        self.trials: list[int] = []
        """For each observation, the index in `points`."""
        self.fidelities: list[float] = []
        self.scores: list[Sequence[float]] = []
        for curve in curves:
            self.add_curve(curve)

    def add_curve(self, curve: Curve) -> None:
        for epoch in sorted({min(curve.scores), max(curve.scores)}):
            self.trials.append(len(self.points))
            self.fidelities.append(
                1 if epoch >= self._max_epochs else math.log(max(1, epoch), self._max_epochs)
            )
            self.scores.append(curve.scores[epoch])
        self.points.append(curve.point)

    def copy(self) -> History:
        history = History(self._max_epochs)
        history.points, history.trials = self.points.copy(), self.trials.copy()
        history.fidelities, history.scores = self.fidelities.copy(), self.scores.copy()
        return history

    def select_observations(
        self, targets: np.ndarray, rng: np.random.Generator, limit: int = MAX_OBSERVATIONS
    ) -> np.ndarray:
        """Return at most `limit` indexes: the best third, then a sample that favors late epochs."""
        if len(targets) <= limit:
            return np.arange(len(targets))
        trials, best = np.array(self.trials), np.argsort(-targets, kind="stable")[: limit // 3]
        priorities = rng.random(len(targets)) + 0.5 * (np.array(self.fidelities) > 0)
        priorities[best] += 2
        priorities[np.isin(trials, trials[best[:8]])] += 2
        return np.argsort(-priorities)[:limit]

    def get_points(self, observations: np.ndarray) -> np.ndarray:
        return np.array([self.points[self.trials[index]] for index in observations])


def compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return mid-ranks in (0, 1). Ties share one."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2 / len(values)


def compute_correlation_z_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation, in standard errors of that of independent values."""
    if len(first) < 3 or not (np.ptp(first) and np.ptp(second)):
        return 0
    correlation = np.corrcoef(compute_quantiles(first), compute_quantiles(second))[0, 1]
    return correlation * math.sqrt(len(first) - 1)


def compute_targets(scores: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Map (n, objectives) `scores` to standardized targets.

    Scores above a pivot keep their distances, which locate the optimum. The rest are replaced by
    their ranks, which removes heavy tails. The pivot is the median of the first scores, as the
    median of all would follow the search to its optimum and turn that into a spike.

    `weights` scalarize several objectives, as in ParEGO.
    """
    values = scores[:, 0]
    if scores.shape[1] > 1:
        regrets = np.column_stack([compute_quantiles(-column) for column in scores.T])
        regrets *= 1 if weights is None else weights
        values = -regrets.max(1) - 0.05 * regrets.sum(1)
    finite = values[np.isfinite(values)]
    pivot = np.median(finite[:_REFERENCE_COUNT]) if finite.size else 0
    is_low = values < pivot
    targets = np.maximum(values - pivot, 0)
    targets /= np.sqrt(np.square(targets).sum() / max(1, (targets > 0).sum())) or 1
    targets[is_low] = _LOWER_SCALE * ndtri(compute_quantiles(values[is_low]) / 2)
    return (targets - targets.mean()) / (targets.std() or 1)
