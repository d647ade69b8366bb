"""Surrogates of the final score in its own unit, whose disagreement measures their uncertainty."""

import numpy as np

from tidetune.tuning.surrogate.encoding import Encoding
from tidetune.tuning.surrogate.gaussian_process import Inputs, Kernel, Posterior
from tidetune.tuning.surrogate.history import History, compute_correlation_z_score

_RESAMPLE_COUNT, _MAX_OBSERVATIONS = 20, 192
_FIT_ITERATIONS, _REFIT_ITERATIONS = 40, 4
_GROWTHS = 1 / 3, 1, 3
_MAX_GAP_RATIO = 5
_MIN_Z_SCORE = 2.5


class Ensemble:
    """The first member is fitted to every trial, and the others to bootstrap resamples of them."""

    def __init__(
        self, encoding: Encoding, history: History, sample: np.ndarray, rng: np.random.Generator
    ) -> None:
        """`sample` has uniform points of the space."""
        self._encoding, scores = encoding, np.array(history.scores)[:, 0]
        selected = history.select_observations(scores, rng, _MAX_OBSERVATIONS)
        features = encoding.compute_features(history.get_points(selected))
        fidelities, trials = (np.array(x)[selected] for x in (history.fidelities, history.trials))
        inputs = Inputs(features, fidelities, trials, features[:, :0])
        scores = _clip_outliers(scores[selected], features, encoding.compute_features(sample))
        self._mean, self._std = scores.mean(), scores.std() or 1
        targets = (scores - self._mean) / self._std
        # Poor regions are seen only at early epochs, so their effects must be rescaled.
        kernels = (
            Kernel(encoding.groups, growth=growth).fit(inputs, targets, _FIT_ITERATIONS)
            for growth in (_GROWTHS if np.ptp(fidelities) else [1])
        )
        kernel = min(kernels, key=lambda kernel: kernel.compute_loss(inputs, targets)[0])
        self._members = [Posterior(kernel, inputs, targets)]
        held_out = np.full((_RESAMPLE_COUNT, len(targets)), np.nan)
        numbers = np.unique(trials)
        for predictions in held_out:
            is_drawn = np.isin(trials, rng.choice(numbers, len(numbers)))
            resample = inputs.select_rows(is_drawn), targets[is_drawn]
            self._members.append(Posterior(kernel.fit(*resample, _REFIT_ITERATIONS), *resample))
            for fidelity in 0, 1:
                rows = ~is_drawn & (fidelities == fidelity)
                predictions[rows] = self._members[-1].predict_mean(features[rows], fidelity)
        self.is_predictive = any(
            _is_correlated(held_out[:, fidelities == level], targets[fidelities == level])
            for level in (0, 1)
        )
        """Whether members predict the first or last scores of trials that they did not see."""

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Return (members, points) scores after the last epoch."""
        features = self._encoding.compute_features(points)
        targets = np.array([member.predict_mean(features) for member in self._members])
        return self._mean + self._std * targets


def _clip_outliers(scores: np.ndarray, features: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Bound the worst scores, so that a few diverging trials do not account for all the variance.

    Trials cluster near the optimum, so the typical score is that of the trials nearest `sample`.
    """
    is_finite = np.isfinite(scores)
    finite, located = scores[is_finite], features[is_finite]
    nearest = (np.square(located).sum(1) - 2 * sample @ located.T).argmin(axis=1)
    typical_gap = finite.max() - np.median(finite[nearest]) or np.inf
    return np.maximum(scores, max(finite.min(), finite.max() - _MAX_GAP_RATIO * typical_gap))


def _is_correlated(predictions: np.ndarray, targets: np.ndarray) -> bool:
    """Test Spearman's correlation. `predictions` is (members, targets), with NaN where absent."""
    is_predicted = np.isfinite(predictions).any(axis=0)
    means = np.nanmean(predictions[:, is_predicted], axis=0)
    return compute_correlation_z_score(means, targets[is_predicted]) > _MIN_Z_SCORE
